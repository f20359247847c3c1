"""Streaming the lines of a file that may be compressed."""

import gzip
import importlib
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import IO, Any

from jaxops.text.load.reading import decode_lines, detect_encoding

# A block and the rest of its last line take at most twice this, which is below any limit on the
# length of a line of JSONL.
BLOCK_BYTES = 1 << 19

# From whole lines of UTF-8 to a value for each line, or None to have them decoded one by one.
BlockParser = Callable[[bytes], list[bytes] | None]

# Refused by name. Read as text with `skip_bad`, a few lines of their noise would pass as documents.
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
    file: IO[bytes], limit: int, parse_block: BlockParser | None = None
) -> Iterator[str | bytes | None]:
    """Each line as `decode_lines` gives it, or as bytes where `parse_block` has parsed it."""
    stream, errors = _decompressed(file)
    try:
        encoding = detect_encoding(stream.read(4))
        stream.seek(0)
        if parse_block is None or encoding != "utf-8":
            yield from decode_lines(stream, encoding, limit)
            return
        while block := stream.read(BLOCK_BYTES):
            is_full = len(block) == BLOCK_BYTES  # A small file is not worth importing Arrow for.
            block += stream.readline(BLOCK_BYTES)
            if is_full and (parsed := parse_block(block)) is not None:
                yield from parsed
            else:
                yield from decode_lines(
                    io.BufferedReader(_ToLineEnd(block, stream)), encoding, limit
                )
    except errors as error:
        raise DamagedStreamError(str(error)) from error
    finally:
        stream.close()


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
    """A stream of the content, and the exceptions that it raises if the data is damaged.

    The compression is detected by the first bytes, since a file's name may be wrong.
    """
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
    is_skippable_frame = magic[1:] == b"\x2a\x4d\x18"  # pzstd's files begin with one.
    if magic == b"\x28\xb5\x2f\xfd" or is_skippable_frame:
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        zstd = import_extra(module, "zstd", file.name)
        options = {zstd.DecompressionParameter.window_log_max: 31}  # For `zstd --long=31`.
        return zstd.ZstdFile(file, options=options), (EOFError, zstd.ZstdError)
    return file, ()
