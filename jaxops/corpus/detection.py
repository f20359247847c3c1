"""Which format a file has, by its name and first bytes, and refusing files that are not data."""

import re
from pathlib import Path
from typing import IO

from jaxops.corpus import streams
from jaxops.corpus.formats import Format, RecordReader
from jaxops.corpus.parquet_records import is_parquet, open_parquet

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".jsonlines", ".json"
_TEXT_SUFFIXES = ".txt", ".text", ".md"
_TABLE_SUFFIXES: dict[str, Format] = {".csv": "csv", ".tsv": "tsv"}
_COMPRESSION_SUFFIXES = ".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"
_DATA_SUFFIXES = *_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".txt", ".text", ".parquet"

_START_BYTES = 1 << 20  # More than an error page has.

# Read as text with `skip_bad`, a few lines of these would pass as documents.
_UNPACK = "Unpack it, and name the files in it."
_REFUSED = {
    rb"PK(\x03\x04|\x05\x06)": f"a zip archive. {_UNPACK}",
    rb".{257}ustar(\0|  \0)": f"a tar archive. {_UNPACK}",
    rb"7z\xbc\xaf\x27\x1c": f"a 7z archive. {_UNPACK}",
    rb"Rar!\x1a\x07": f"a RAR archive. {_UNPACK}",
    rb"\x04\x22\x4d\x18": "compressed with lz4. Unpack it, or use gzip, zstd, xz or bzip2.",
    rb"ARROW1\0\0|FEA1\0|\xff\xff\xff\xff...\0": "an Arrow file. Convert it to Parquet or JSONL.",
    rb"%PDF-\d\.\d\s+%": "a PDF file. Extract its text first.",
    rb"version https://git-lfs\S+\s+oid ": "a Git LFS pointer, not the file. Run `git lfs pull`.",
}
# A web server's error page, or an object store's.
_MARKUP = re.compile(
    r"(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?"
    r"(<!doctype html|<html\b|<head>\s*<|<(title|h1)>[45]\d\d\b|<error>\s*<code>)",
    re.I | re.S,
)
_ARRAY_OF_OBJECTS = re.compile(r'\[\s*\{\s*"')
_OBJECT_ON_SEVERAL_LINES = re.compile(r'\{[ \t]*[\r\n]\s*"')


def check_not_empty(path: Path) -> None:
    """Even with no documents these formats have some bytes, so none means a failed download."""
    suffix = path.suffix.lower()
    if suffix in (*_COMPRESSION_SUFFIXES, ".parquet") and not path.stat().st_size:
        raise ValueError(
            f"{path} is empty, which a whole {suffix} file never is. Download it again, or leave "
            "it out."
        )


def detect_format(
    path: Path, format: Format | None, reader: RecordReader, *, is_resumed: bool = False
) -> Format:
    """`format`, or else the detected one. Raises now if the file is clearly unreadable.

    Args:
        is_resumed: tokens are stored already, maybe by a release that refused fewer kinds of file.
    """
    name = Path(path.name.lower())
    is_named_compressed = name.suffix in _COMPRESSION_SUFFIXES
    suffix = Path(name.stem).suffix if is_named_compressed else name.suffix
    with path.open("rb") as file:
        if format in (None, "parquet") and is_parquet(file):
            open_parquet(file, reader.field, reader.chat)
            return "parquet"
        try:
            data = streams.first_bytes(file, _START_BYTES)
        except streams.DamagedFileError:
            data = b""  # Reading its records will say how far it is whole.
        is_whole = len(data) < _START_BYTES
        encoding = streams.choose_encoding(data, reader.encoding)
        start = data.decode(encoding, "replace").removeprefix("\ufeff").lstrip()
        is_named_data = is_named_compressed or suffix in _DATA_SUFFIXES
        may_be_markup = format == "text" or suffix in (".html", ".htm", ".xml", ".md")
        if not is_resumed:
            _refuse_other_files(path, file, data)
            if is_whole and is_named_data and not may_be_markup:
                _refuse_error_page(path, start)
        format = format or _by_name_and_start(path, suffix, start, is_whole)
        if format == "parquet":
            open_parquet(file, reader.field, reader.chat)
        elif reader.chat and format not in ("jsonl", "json") and start:
            raise ValueError(f"{path} is read as {format}, but --chat needs JSONL, JSON or Parquet")
        elif format in ("csv", "tsv"):
            next(reader.records(file, format), None)  # Checks the header.
    return format


def _refuse_other_files(path: Path, file: IO[bytes], data: bytes) -> None:
    for signature, description in _REFUSED.items():
        if re.match(signature, data, re.S):
            raise ValueError(f"{path} is {description}")
    if streams.compression_of(data):
        raise ValueError(f"{path} is compressed twice. Unpack it once.")
    file.seek(0)
    if data.startswith(b"PAR1\x15") and streams.compression_of(file.read(10)):
        raise ValueError(f"{path} is a Parquet file inside a compressed one. Unpack it.")


def _refuse_error_page(path: Path, start: str) -> None:
    if _MARKUP.match(start):
        raise ValueError(
            f"{path} is an HTML or XML page, such as a failed download leaves. Download it again, "
            "or pass --format text to tokenize the markup."
        )


def _by_name_and_start(path: Path, suffix: str, start: str, is_whole: bool) -> Format:
    if suffix == ".parquet":
        return "parquet"
    if suffix in _TABLE_SUFFIXES:
        return _TABLE_SUFFIXES[suffix]
    first, *rest = re.split("[\r\n]", start, maxsplit=1)
    first, has_more = first.rstrip(), bool("".join(rest).strip())
    # One whole array with more lines after it is a stray line of JSONL or of text.
    opens_array = start.startswith("[") and not (has_more and first.endswith("]"))
    is_json = _OBJECT_ON_SEVERAL_LINES.match(start) or (
        opens_array and _ARRAY_OF_OBJECTS.match(start)
    )
    if suffix in _TEXT_SUFFIXES:
        is_jsonl = first.startswith('{"') and (first.endswith("}") or not (rest or is_whole))
        if is_jsonl or (is_json and opens_array):
            raise ValueError(
                f"{path} is named as text but begins as JSON. Pass --format "
                f"{'jsonl' if is_jsonl else 'json'} or --format text."
            )
        return "text"
    if is_json or (suffix == ".json" and opens_array):
        return "json"
    return "jsonl" if suffix in _JSON_SUFFIXES or start.startswith("{") else "text"
