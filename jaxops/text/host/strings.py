"""Text as arrays of bytes."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from jaxops.text.layout import check_integer
from jaxops.text.types import TextBatch, check_batch


def as_list(items: Any, name: str, of: str) -> list[Any]:
    """An ordered collection as a list, refusing what would be split or shuffled by accident."""
    if isinstance(items, str | bytes | bytearray):
        raise TypeError(f"{name} must be a list of {of}, but it is one string. Pass [{name}].")
    if isinstance(items, Mapping | Set) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list of {of}, but it is a {type(items).__name__}")
    return items if isinstance(items, list) else list(items)


def to_utf8(strings: Iterable[str | bytes], name: str) -> list[bytes]:
    """Encode each string. Bytes are passed through as they are."""
    items = as_list(strings, name, "strings")
    try:
        return list(map(str.encode, items))
    except (TypeError, UnicodeEncodeError):
        return [_encode(item, f"{name}[{index}]") for index, item in enumerate(items)]


def _encode(item: Any, name: str) -> bytes:
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if not isinstance(item, str):
        raise TypeError(f"{name} must be str or bytes, but it is a {type(item).__name__}")
    try:
        return item.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} has a lone surrogate, U+{ord(item[error.start]):04X} at character "
            f"{error.start}, which UTF-8 cannot hold. Was it decoded with errors='surrogateescape'?"
        ) from None


def from_strings(strings: Iterable[str | bytes], width: int | None = None) -> TextBatch:
    """Put strings in a `TextBatch` of NumPy arrays.

    `width` is in bytes, and a longer string is an error. By default it is the next power of two,
    so that a jitted function sees few shapes.

    >>> from_strings(["héllo", ""]).lengths
    array([6, 0], dtype=int32)
    """
    encoded = to_utf8(strings, "strings")
    lengths = np.fromiter(map(len, encoded), np.int32, len(encoded))
    longest = int(lengths.max(initial=0))
    if width is None:
        width = 1 << max(longest - 1, 15).bit_length()
    elif longest > check_integer("width", width, 0):
        raise ValueError(
            f"strings[{lengths.argmax()}] has {longest} bytes, but width is {width}. "
            "Raise width, or leave it out."
        )
    rows = bytearray().join([row.ljust(width, b"\0") for row in encoded])
    return TextBatch(np.frombuffer(rows, np.uint8).reshape(len(encoded), width), lengths)


def to_strings(batch: TextBatch) -> Any:
    """The rows of `batch` as strings, in lists nested like its leading axes.

    Bytes that are not UTF-8, such as a character that was cut off, become U+FFFD.
    """
    check_batch(batch, "batch")
    data, lengths = np.asarray(batch.data), np.asarray(batch.lengths)
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= data.shape[-1]:
        raise ValueError(
            f"batch.lengths must be from 0 to the width, {data.shape[-1]}, "
            f"but they are from {lengths.min()} to {lengths.max()}"
        )
    strings = np.empty(lengths.shape, object)
    for row in np.ndindex(lengths.shape):
        strings[row] = data[row][: lengths[row]].tobytes().decode(errors="replace")
    return strings.tolist()
