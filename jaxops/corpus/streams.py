"""Streaming the text of a file that may be compressed. A bad byte spoils only its own line."""

import codecs
import contextlib
import gzip
import importlib
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import IO, Any

import numpy as np

from jaxops.batching import Ragged
from jaxops.corpus.records import Run
from jaxops.text.host.texts import is_utf8
from jaxops.text.load.reading import detect_encoding

# A block and the rest of its last line take at most twice this, which is below any limit on the
# length of a line of JSONL.
BLOCK_BYTES = 1 << 19

# From whole lines of UTF-8 to their documents, or None to have them decoded one by one.
BlockParser = Callable[[bytes], Run | None]

# Bad bytes are decoded as this lone surrogate, which no valid text holds. The built-in
# "surrogateescape" cannot do that for UTF-16.
UNDECODED = "\udcff"
_MARK_ERRORS = "jaxops.corpus.mark_undecoded"
codecs.register_error(_MARK_ERRORS, lambda error: (UNDECODED, error.end))  # type: ignore[attr-defined]

_SPACE_LEADS = 0xC2, 0xE1, 0xE2, 0xE3  # The first bytes of the spaces that are not ASCII.

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18",  # pzstd's files begin with a skippable frame.
    "xz": rb"\xfd7zXZ\x00",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}


class DamagedFileError(Exception):
    """The rest of a file cannot be read. The reader of its records says where it stopped."""


def import_extra(module: str, extra: str, path: object) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"reading {path} needs the {extra} extra: pip install 'jaxops[{extra}]'"
        ) from error


def compression_of(start: bytes) -> str | None:
    """Detected by the first bytes, since a file's name may be wrong."""
    return next((name for name, mark in _SIGNATURES.items() if re.match(mark, start, re.S)), None)


def first_bytes(file: IO[bytes], count: int) -> bytes:
    """The start of the content, after decompression."""
    with _decompressed(file) as stream:
        return stream.read(count)


def choose_encoding(start: bytes, given: str | None) -> str:
    """That of a byte order mark, or else the given one, or else UTF-8."""
    marked = detect_encoding(start)
    return marked if marked != "utf-8" or start.startswith(codecs.BOM_UTF8) else given or "utf-8"


@contextlib.contextmanager
def open_text(file: IO[bytes], encoding: str | None, newline: str | None) -> Iterator[IO[str]]:
    encoding = choose_encoding(first_bytes(file, 4), encoding)
    with (
        _decompressed(file) as stream,
        io.TextIOWrapper(stream, encoding, _MARK_ERRORS, newline) as text,
    ):
        yield text


def read_lines(
    file: IO[bytes], encoding: str | None, limit: int, parse_block: BlockParser | None = None
) -> Iterator[str | Run | None]:
    """Each line as `bounded_lines` gives it, but a run where `parse_block` has parsed many."""
    if parse_block is None or choose_encoding(first_bytes(file, 4), encoding) != "utf-8":
        with open_text(file, encoding, None) as text:
            yield from bounded_lines(text, limit)
        return
    with _decompressed(file) as stream:
        while block := stream.read(BLOCK_BYTES):
            is_full = len(block) == BLOCK_BYTES  # A small file is not worth importing Arrow for.
            block += stream.readline(BLOCK_BYTES)
            if is_full and (plain := _plain_lines(block)) and (parsed := parse_block(plain)):
                yield parsed
                continue
            lines = io.BufferedReader(_ToLineEnd(block, stream))
            with io.TextIOWrapper(lines, "utf-8", _MARK_ERRORS) as text:
                yield from bounded_lines(text, limit)


def _plain_lines(block: bytes) -> bytes | None:
    """The block with line feeds alone, or None unless it is whole lines with no NUL."""
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n")
    return None if b"\r" in block or b"\0" in block or not block.endswith(b"\n") else block


def parse_text_block(block: bytes) -> Run | None:
    """The lines that are not blank, or None if any is not UTF-8 or may have a byte order mark."""
    if not (block.isascii() or (is_utf8(block) and codecs.BOM_UTF8 not in block)):
        return None
    data = np.frombuffer(block, np.uint8)
    is_kept = data != ord("\n")
    ends = np.flatnonzero(~is_kept)
    starts = np.append(0, ends[:-1] + 1)
    has_text = ends > starts
    # Few lines both begin and end with a byte that a space may have there.
    first, last = data[starts], data[ends - 1]
    may_be_blank = ((first <= ord(" ")) | np.isin(first, _SPACE_LEADS)) & (
        (last <= ord(" ")) | (last >= 0x80)
    )
    for line in np.flatnonzero(has_text & may_be_blank).tolist():
        if block[starts[line] : ends[line]].decode().isspace():
            has_text[line] = is_kept[starts[line] : ends[line]] = False
    splits = np.append(0, (ends - starts)[has_text].cumsum())
    return Run(Ragged(data[is_kept], splits), len(ends))


def bounded_lines(text: IO[str], limit: int) -> Iterator[str | None]:
    """Each line with its end; None for one of over `limit` characters."""
    while line := text.readline(limit + 1):
        if len(line) <= limit or line[-1] == "\n":
            # Files that were joined with `cat` have byte order marks further on too.
            yield line.removeprefix("\ufeff")
            continue
        while line and line[-1] not in "\r\n":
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


@contextlib.contextmanager
def _decompressed(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The content from its start. Errors in decompressing it become `DamagedFileError`."""
    file.seek(0)
    compression = compression_of(file.read(10))
    file.seek(0)
    stream: Any = file
    errors: tuple[type[Exception], ...] = ()
    if compression == "gzip":
        stream, errors = gzip.GzipFile(fileobj=file), (EOFError, gzip.BadGzipFile, zlib.error)
    elif compression == "zstd":
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        zstd = import_extra(module, "zstd", file.name)
        options = {zstd.DecompressionParameter.window_log_max: 31}  # For `zstd --long=31`.
        stream, errors = zstd.ZstdFile(file, options=options), (EOFError, zstd.ZstdError)
    elif compression == "xz":
        import lzma  # Some builds of Python lack these two modules.

        stream = io.BufferedReader(_Concatenated(file, lzma.LZMADecompressor))
        errors = EOFError, lzma.LZMAError
    elif compression == "bzip2":
        import bz2

        stream = io.BufferedReader(_Concatenated(file, bz2.BZ2Decompressor))
        errors = EOFError, OSError
    try:
        yield stream
    except errors as error:
        raise DamagedFileError(f"the compressed data is corrupt or cut short ({error})") from error
    except UnicodeError as error:  # UTF-16 and UTF-32 refuse a whole stream that has no BOM.
        raise DamagedFileError(f"{error}. Name the byte order, as in utf-16-le") from error
    finally:
        if compression:
            stream.close()


class _Concatenated(io.RawIOBase):
    """The content of xz or bzip2 streams that follow one another, as parallel compressors write.

    `lzma.open` and `bz2.open` take a damaged stream after the first for the end of the file, and
    would lose the rest without an error.
    """

    def __init__(self, file: IO[bytes], new_decompressor: Callable[[], Any]) -> None:
        self._file, self._new_decompressor = file, new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            data = b""
            if self._decompressor.eof:
                data = self._decompressor.unused_data
                while not (data := data.lstrip(b"\0")):  # Streams may be padded with zeros.
                    if not (data := self._file.read(1 << 16)):
                        return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (data := self._file.read(1 << 16)):
                raise EOFError("the file ends inside a stream")
            content = self._decompressor.decompress(data, len(buffer))
        buffer[: len(content)] = content
        return len(content)
