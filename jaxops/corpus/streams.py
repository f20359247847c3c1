"""From a file's bytes to its text, whatever the compression, encoding and line ends."""

import codecs
import gzip
import importlib
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import IO, Any

BLOCK_BYTES = 1 << 19  # Twice this is less than any limit on a line of JSONL.

Shortcut = Callable[[bytes], list[bytes] | None]

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# What cannot be decoded becomes a lone surrogate, which no valid text holds, so that it spoils one
# line only. The built-in "surrogateescape" cannot do that for UTF-16.
UNDECODED = "\udcff"
_MARK_ERRORS = "jaxops.corpus.mark"
codecs.register_error(_MARK_ERRORS, lambda error: (UNDECODED, error.end))  # type: ignore[attr-defined]

# Read as text, these would be bad records with a few lines of noise among them that pass.
_OTHER_COMPRESSION = {
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "zip": rb"PK\x03\x04",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "lz4": rb"\x04\x22\x4d\x18",
}


class DamagedStreamError(Exception):
    """Compressed data that is corrupt or cut short."""


def import_extra(module: str, extra: str, path: object) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"reading {path} needs the {extra} extra: pip install 'jaxops[{extra}]'"
        ) from error


def read_lines(
    file: IO[bytes], limit: int, shortcut: Shortcut | None = None
) -> Iterator[str | bytes | None]:
    """Each line, ending in "\\n" unless it is the last; None for one of over `limit` characters.

    A `shortcut` is offered blocks of whole lines of UTF-8. What it gives stands for those lines.
    """
    stream, faults = _decompressed(file)
    try:
        start = stream.read(4)
        stream.seek(0)
        encoding = next((name for mark, name in _ENCODINGS.items() if start.startswith(mark)), None)
        if shortcut is None or encoding is not None:
            yield from _lines(stream, encoding or "utf-8", limit)
            return
        while block := stream.read(BLOCK_BYTES):
            is_whole = len(block) == BLOCK_BYTES  # A small file is not worth the shortcut.
            block += stream.readline(BLOCK_BYTES)
            if is_whole and (given := shortcut(block)) is not None:
                yield from given
            else:
                yield from _lines(io.BufferedReader(_ToLineEnd(block, stream)), "utf-8", limit)
    except faults as error:
        raise DamagedStreamError(str(error)) from error
    finally:
        stream.close()


def _lines(stream: IO[bytes], encoding: str, limit: int) -> Iterator[str | None]:
    with io.TextIOWrapper(stream, encoding, _MARK_ERRORS) as text:
        while line := text.readline(limit + 1):
            if len(line) <= limit or line[-1] == "\n":
                # Files that were joined with `cat` have byte order marks further on too.
                yield line.removeprefix("\ufeff")
                continue
            while line and line[-1] != "\n":
                line = text.readline(1 << 20)
            yield None


class _ToLineEnd(io.RawIOBase):
    """A block, and then as much of the stream as completes its last line."""

    def __init__(self, block: bytes, stream: IO[bytes]) -> None:
        self._block, self._stream = io.BytesIO(block), stream
        self._has_ended = block.endswith(b"\n")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._block.read(len(buffer))
        if not data and not self._has_ended:
            data = self._stream.readline(len(buffer))
            self._has_ended = data.endswith(b"\n")
        buffer[: len(data)] = data
        return len(data)


def _decompressed(file: IO[bytes]) -> tuple[Any, tuple[type[Exception], ...]]:
    """A stream of the content, and what it raises if damaged. Names can lie; first bytes do not."""
    start = file.read(10)
    file.seek(0)
    for name, signature in _OTHER_COMPRESSION.items():
        if re.match(signature, start):
            raise ValueError(
                f"{file.name} is compressed with {name}. Unpack it, or use gzip or zstd."
            )
    magic = start[:4]
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file), (EOFError, gzip.BadGzipFile, zlib.error)
    is_skippable_frame = magic[1:] == b"\x2a\x4d\x18"  # As pzstd begins its files.
    if magic == b"\x28\xb5\x2f\xfd" or is_skippable_frame:
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        zstd = import_extra(module, "zstd", file.name)
        options = {zstd.DecompressionParameter.window_log_max: 31}  # For `zstd --long=31`.
        return zstd.ZstdFile(file, options=options), (EOFError, zstd.ZstdError)
    return file, ()
