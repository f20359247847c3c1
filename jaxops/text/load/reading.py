"""Reading a tokenizer's files, however they were saved: byte order marks and line ends."""

import codecs
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeAlias

Json: TypeAlias = Any  # Whatever `json.loads` returns.

MAX_FILE_BYTES = 1 << 27
MAX_ITEMS = 1 << 23  # Lines or JSON values. Once parsed, each can take thirty times its bytes.

# UTF-32's little-endian mark begins with UTF-16's, so it must come first.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_NUMBER = re.compile(r"(-?)(\d+)\.?(\d*)(?:[eE]([-+]?\d{1,3}))?")
_LFS_POINTER = b"version https://git-lfs"
_KEPT_CHARACTERS = 300  # Of each end of a long message, which say where it went wrong and the fix.


def detect_encoding(start: bytes, among: Collection[str] = ("utf-32", "utf-16")) -> str:
    """The encoding whose byte order mark a file's first four bytes begin with, or else "utf-8"."""
    marked = (name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks))
    return next((name for name in marked if name in among), "utf-8")


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A tokenizer's file. It is read once, so that what is parsed is what is hashed.

    Its bytes are decoded only when `text` is asked for, so it can hold a binary file too.
    """

    path: Path
    data: bytes = dataclasses.field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "TextFile":
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES} bytes")
        return cls(path, data)

    def check_present(self) -> None:
        """Refuse a file that only stands in for the real one: an empty one, or an LFS pointer."""
        if not self.data or self.data.isspace():
            raise ValueError(f"{self.path} is empty")
        if self.data.removeprefix(codecs.BOM_UTF8).startswith(_LFS_POINTER):
            raise ValueError(
                f"{self.path} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
            )

    @functools.cached_property
    def text(self) -> str:
        """UTF-8, or UTF-16 with a byte order mark, with its line ends turned into LF."""
        self.check_present()
        encoding = detect_encoding(self.data, among=["utf-16"])
        try:
            text = self.data.decode("utf-8-sig" if encoding == "utf-8" else encoding)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{self.path} is not {error.encoding.upper()} text at byte {error.start}: it is "
                "cut off, in another encoding or binary."
            ) from None
        if not text or text.isspace():
            raise ValueError(f"{self.path} is empty")
        # A token may contain CR, so CR alone ends a line only in a file that has no LF.
        return text.replace("\r\n" if "\n" in text else "\r", "\n")

    def digest(self) -> bytes:
        """A SHA-256 of the text, however it was saved, or of the bytes if they are not text."""
        try:
            return hashlib.sha256(self.text.rstrip().encode()).digest()
        except ValueError:
            return hashlib.sha256(self.data).digest()

    def lines(self) -> list[str]:
        """Split at line feeds only: tokens may hold the other characters that can end a line."""
        self._check_count("\n", "lines")
        return self.text.rstrip("\n \t").split("\n")

    def json(self, parse_float: Callable[[str], float] | None = None) -> Json:
        self._check_count(",[{", "values")
        try:
            value = json.loads(self.text, parse_float=parse_float)
            if _SURROGATE_ESCAPE.search(self.text):
                json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            point = ord(error.object[error.start])
            raise ValueError(
                f"{self.path} has a lone surrogate, \\u{point:04x}, which is not text"
            ) from None
        except ValueError as error:
            raise ValueError(
                f"{self.path} is not valid JSON, and may be cut off: {error}"
            ) from None
        except RecursionError:
            raise ValueError(f"{self.path} is nested too deeply to be a tokenizer file") from None
        return value

    def _check_count(self, marks: str, items: str) -> None:
        if len(self.text) > MAX_ITEMS and sum(map(self.text.count, marks)) > MAX_ITEMS:
            raise ValueError(f"{self.path} has more than {MAX_ITEMS} {items}, which is the limit")


def tokenizers_float(text: str) -> float:
    """A JSON number as `tokenizers` reads it, which can be one bit away from the nearest float.

    It rounds the digits that fit in 64 bits, then scales them by a power of ten.
    """
    match = _NUMBER.fullmatch(text)
    if match is None or len(match[2]) > 19:
        return float(text)
    sign, whole, fraction, exponent = match.groups()
    fraction = fraction[:400]
    while int(whole + fraction) >= 1 << 64:
        fraction = fraction[:-1]
    power = int(exponent or 0) - len(fraction)
    if abs(power) > 308:
        return float(text)
    digits, scale = float(int(whole + fraction)), float(10 ** abs(power))
    value = digits * scale if power >= 0 else digits / scale
    return -value if sign else value


def one_line(message: object) -> str:
    """An error message as one short, printable line, whatever it quotes from a file."""
    text = str(message).strip()
    if len(text) > 2 * _KEPT_CHARACTERS:
        text = f"{text[:_KEPT_CHARACTERS]} ... {text[-_KEPT_CHARACTERS:]}"
    text = "".join(c if c.isprintable() else " " if c == "\n" else ascii(c)[1:-1] for c in text)
    return text if len(text) <= 3 * _KEPT_CHARACTERS else one_line(text)
