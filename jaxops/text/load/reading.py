"""Reading text and JSON files, however they were saved."""

import codecs
import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 1 << 27
MAX_ITEMS = 1 << 23  # Lines or JSON values. Parsed, each can take thirty times its bytes.

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_NUMBER = re.compile(r"(-?)(\d+)\.?(\d*)(?:[eE]([-+]?\d{1,3}))?")
_LFS_POINTER = "version https://git-lfs"


def _read_text(path: Path) -> str:
    """The text of a file in UTF-8, or in UTF-16 with a byte-order mark, with LF line ends."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES} bytes")
    encoding = (
        "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        hint = " SentencePiece models must first be converted to tokenizer.json."
        raise ValueError(
            f"{path} is not {error.encoding.upper()} text at byte {error.start}: it is cut off, in "
            f"another encoding or binary.{hint if path.suffix.lower() == '.model' else ''}"
        ) from None
    if not text or text.isspace():
        raise ValueError(f"{path} is empty")
    if text.startswith(_LFS_POINTER):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return text.replace("\r\n" if "\n" in text else "\r", "\n")


@dataclasses.dataclass(frozen=True)
class TextFile:
    """Read once, so that the fingerprint is of the very text that was parsed."""

    path: Path
    text: str = dataclasses.field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "TextFile":
        return cls(path, _read_text(path))

    def lines(self) -> list[str]:
        """Split at line feeds only: tokens may hold the other characters that can end a line."""
        self._check_count("\n", "lines")
        return self.text.rstrip("\n \t").split("\n")

    def json(self, parse_float: Callable[[str], float] | None = None) -> Any:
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


def reference_float(text: str) -> float:
    """A JSON number as the reference reads it, which can be one bit away from the nearest float.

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


_END = 300  # Characters kept of each end, where a message has its place and its remedy.


def one_line(message: object) -> str:
    """Short, and safe to print, however long or strange the text that `message` quotes."""
    text = str(message).strip()
    if len(text) > 2 * _END:
        text = f"{text[:_END]} ... {text[-_END:]}"
    text = "".join(c if c.isprintable() else " " if c == "\n" else ascii(c)[1:-1] for c in text)
    return text if len(text) <= 3 * _END else one_line(text)
