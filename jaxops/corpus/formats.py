"""The input formats: text, JSONL and Parquet.

A file is read as records: lines, paragraphs or rows. Each record gives one document or is a bad
record, which the caller may skip.
"""

import dataclasses
import functools
import importlib.util
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from jaxops.corpus.streams import (
    BlockParser,
    DamagedStreamError,
    import_extra,
    read_lines,
)
from jaxops.text.load.reading import UNDECODED, one_line

Format = Literal["text", "jsonl", "parquet"]
Unit = Literal["line", "paragraph", "file"]

# A record's content is a string if it is lines that are still to be parsed, and bytes if it is the
# document itself. It is None if it is too long to hold in memory, or is a null in Parquet.
Content = str | bytes | None
Record = tuple[int, Content]  # With the number of its first line or its row, from 1.

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".jsonlines", ".json"
_COMPRESSION_SUFFIXES = ".gz", ".gzip", ".zst", ".zstd"
_PARQUET_MAGIC = b"PAR1"
_PARQUET_BATCH_ROWS = 128  # Few, since documents can be large and a row group can be a whole file.

_NOT_UTF8 = "invalid UTF-8; the file must be UTF-8, or UTF-16 with a BOM"
_LONE_SURROGATE = "the text has an escape such as \\ud83d that is only half of a character"


class BadRecordError(Exception):
    """One record is unusable, and the message says why. Those after it can still be read."""


@dataclasses.dataclass(frozen=True)
class RecordReader:
    """Reads the records of files. Its fields are arguments of `tokenize_files`.

    They are stored in the manifest's `settings` under these names and in this order.
    """

    field: str
    unit: Unit
    max_document_bytes: int

    @property
    def _json_line_limit(self) -> int:
        """An escape takes up to six characters for a byte, and a line may have other fields."""
        return 6 * self.max_document_bytes + (1 << 20)

    def records(self, file: IO[bytes], format: Format, skip: int = 0) -> Iterator[Record]:
        """The records after the first `skip`. Blank lines are not records."""
        if format == "parquet":
            return _parquet_rows(file, self.field, skip)
        parse = None
        if format == "jsonl" and has_arrow():
            parse = functools.partial(parse_jsonl_block, field=self.field)
        return itertools.islice(self._line_records(file, format, parse), skip, None)

    def count(self, path: Path, format: Format) -> int:
        """The number of records, found without parsing them."""
        with path.open("rb") as file:
            if format == "parquet":
                return _open_parquet(file, self.field).metadata.num_rows
            return sum(1 for _ in self._line_records(file, format))

    def _line_records(
        self, file: IO[bytes], format: Format, parse_block: BlockParser | None = None
    ) -> Iterator[Record]:
        limit = self.max_document_bytes + 1 if format == "text" else self._json_line_limit
        lines = _numbered_lines(file, limit, parse_block)
        if format == "text" and self.unit != "line":
            return _join_lines(
                lines, self.max_document_bytes, by_paragraph=self.unit == "paragraph"
            )
        return (record for record in lines if not _is_blank(record[1]))

    def document(self, content: Content, format: Format) -> bytes:
        """A record's text, as valid UTF-8."""
        if content is None:
            raise BadRecordError(
                f"{self.field!r} is null" if format == "parquet" else self._too_long("more")
            )
        if isinstance(content, str):
            content = self._from_line(content, format)
        elif format == "parquet" and not content.isascii():
            try:
                content.decode()
            except UnicodeDecodeError:
                raise BadRecordError(_NOT_UTF8) from None
        if len(content) > self.max_document_bytes:
            raise BadRecordError(self._too_long(f"{len(content):,}"))
        return content

    def _from_line(self, line: str, format: Format) -> bytes:
        if "\0" in line:
            raise BadRecordError("it holds NUL bytes, like a binary file or UTF-16 with no BOM")
        if UNDECODED in line:
            raise BadRecordError(_NOT_UTF8)
        if format == "text":
            return (line if self.unit == "file" else line.removesuffix("\n")).encode()
        try:
            return self._json_field(line).encode()
        except UnicodeEncodeError:
            raise BadRecordError(_LONE_SURROGATE) from None

    def _json_field(self, line: str) -> str:
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            raise BadRecordError(f"broken JSON ({cause}); expected one object a line") from None
        except (RecursionError, ValueError):
            raise BadRecordError("JSON that is nested too deeply, or has a huge number") from None
        if not isinstance(record, dict):
            found = one_line(line.strip()[:40])
            raise BadRecordError(f"expected one JSON object a line, found {found}")
        if self.field not in record:
            raise BadRecordError(f"there is no field {self.field!r}, only {list(record)!s:.200}")
        if not isinstance(text := record[self.field], str):
            nested = "a list" if isinstance(text, list) else "an object"
            found = nested if isinstance(text, list | dict) else json.dumps(text)
            raise BadRecordError(f"{self.field!r} must be a string, found {found:.40}")
        return text

    def _too_long(self, size: str) -> str:
        limit = self.max_document_bytes
        return f"a document may have {limit:,} bytes (--max-document-bytes), and this has {size}"

    def detect(self, path: Path, format: Format | None) -> Format:
        """`format`, or else the detected one. Raises now if the file is clearly unreadable."""
        name = Path(path.name.lower())
        suffix = Path(name.stem).suffix if name.suffix in _COMPRESSION_SUFFIXES else name.suffix
        with path.open("rb") as file:
            if not file.read(1):
                return "text"
            is_parquet = suffix == ".parquet" or _is_parquet(file)
            if format == "parquet" or (format is None and is_parquet):
                _open_parquet(file, self.field)
                return "parquet"
            file.seek(0)
            lines = (line for _, line in _numbered_lines(file, self._json_line_limit))
            first = str(next(itertools.filterfalse(_is_blank, lines), "") or "")
        if format is not None:
            return format
        if suffix in (".csv", ".tsv"):
            raise ValueError(
                f"{path} is a table. Convert it to JSONL or Parquet, or pass --format text to "
                "take its lines as they are."
            )
        if suffix in (".txt", ".text", ".md"):
            if first.lstrip().startswith('{"') and first.rstrip().endswith("}"):
                raise ValueError(
                    f"{path} is named as text but begins as JSON. Pass --format jsonl or "
                    "--format text."
                )
            return "text"
        return "jsonl" if suffix in _JSON_SUFFIXES or first.lstrip().startswith("{") else "text"


def _is_blank(line: Content) -> bool:
    return isinstance(line, str) and (not line or line.isspace())


def _numbered_lines(
    file: IO[bytes], limit: int, parse_block: BlockParser | None = None
) -> Iterator[Record]:
    number = 0
    try:
        for number, line in enumerate(read_lines(file, limit, parse_block), 1):
            yield number, line
    except DamagedStreamError as error:
        raise ValueError(
            f"{file.name}, line {number + 1}: the compressed data is corrupt or cut short ({error})"
        ) from None


def _join_lines(lines: Iterator[Record], limit: int, *, by_paragraph: bool) -> Iterator[Record]:
    """Paragraphs, or the whole file as one record. No more than `limit` characters are held."""
    for is_gap, group in itertools.groupby(lines, lambda each: by_paragraph and _is_blank(each[1])):
        if is_gap:
            continue
        first, size, held = 0, 0, []
        for number, line in group:
            first = first or number
            size += limit + 2 if line is None else len(line)
            if size <= limit + 1:
                held.append(str(line))
        yield first, "".join(held) if size <= limit + 1 else None


# JSONL through Arrow


def has_arrow() -> bool:
    return importlib.util.find_spec("pyarrow") is not None


def parse_jsonl_block(block: bytes, field: str) -> list[bytes] | None:
    """The `field` of each line, as UTF-8, or None if any line is unusual and needs `json`.

    Arrow is several times as fast as `json`, and releases the GIL. But it ignores line breaks and
    cannot say which line is bad, so it gets only blocks in which every line is valid.
    """
    arrow, arrow_json = map(importlib.import_module, ("pyarrow", "pyarrow.json"))

    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n")
    if b"\r" in block or b"\0" in block or not block.endswith(b"\n"):
        return None
    # If every line is in braces, no object can span lines. So if Arrow then finds as many rows as
    # there are lines, each line is one object.
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)
    if (data[starts] != ord("{")).any() or (data[ends - 1] != ord("}")).any():
        return None
    try:
        arrow.array([block], arrow.binary()).cast(arrow.string())  # Checks that it is UTF-8.
        column = arrow_json.read_json(
            arrow.BufferReader(block),
            arrow_json.ReadOptions(use_threads=False, block_size=len(block)),
            arrow_json.ParseOptions(
                arrow.schema({field: arrow.string()}), unexpected_field_behavior="ignore"
            ),
        ).column(0)
        column.validate(full=True)  # An escape may be half of a character.
    except (arrow.ArrowException, UnicodeError):
        return None
    if len(column) != len(ends) or column.null_count:
        return None
    return column.cast(arrow.binary()).to_pylist()


# Parquet


def _is_parquet(file: IO[bytes]) -> bool:
    file.seek(0)
    if file.read(4) != _PARQUET_MAGIC:
        return False
    file.seek(-4, os.SEEK_END)
    return file.read(4) == _PARQUET_MAGIC


def _open_parquet(file: IO[bytes], field: str) -> Any:
    """A `pyarrow.parquet.ParquetFile` in which `field` is a column of text."""
    arrow = import_extra("pyarrow", "parquet", file.name)
    parquet = import_extra("pyarrow.parquet", "parquet", file.name)
    try:
        table = parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        schema = table.schema_arrow
        names = schema.names
        sizes = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{file.name} is not a whole Parquet file: {one_line(error)}") from None
    if sum(sizes) != table.metadata.num_rows or min(sizes, default=0) < 0:
        raise ValueError(f"{file.name} is corrupt: its row groups do not add up to its rows")
    if not table.metadata.num_rows:
        return table
    if names.count(field) != 1:
        raise ValueError(
            f"{file.name} must have one column named {field!r} (--field), but has {one_line(names)}"
        )
    kind = schema.field(field).type
    kind = kind.value_type if arrow.types.is_dictionary(kind) else kind
    if str(kind).removeprefix("large_").removesuffix("_view") not in ("string", "binary"):
        raise ValueError(
            f"{file.name}: the column {field!r} must hold strings, but holds {one_line(kind)}"
        )
    return table


def _parquet_rows(file: IO[bytes], field: str, skip: int) -> Iterator[tuple[int, bytes | None]]:
    """The number and the value of each row after the first `skip`."""
    table = _open_parquet(file, field)
    arrow = import_extra("pyarrow", "parquet", file.name)
    number = 0
    try:
        for group in range(table.num_row_groups):
            stop = number + table.metadata.row_group(group).num_rows
            if stop <= max(skip, number):
                number = stop
                continue
            for batch in table.iter_batches(
                _PARQUET_BATCH_ROWS, [group], [field], use_threads=False
            ):
                # As bytes, so that invalid UTF-8 spoils one row only.
                for value in batch.column(0).cast(arrow.large_binary()).to_pylist():
                    number += 1
                    if number > skip:
                        yield number, value
            if number != stop:  # Arrow silently skips a page whose header is damaged.
                raise arrow.ArrowInvalid(f"its row group should end at row {stop}")
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        cause = one_line(error)
        raise ValueError(f"{file.name}, row {number + 1}: the data is corrupt ({cause})") from None
