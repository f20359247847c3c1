"""`from_strings` and `to_strings`: between Python strings and a `TextBatch`."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeVar

import numpy as np

from jaxops import _checks
from jaxops.text.layout import INT32_MAX
from jaxops.text.types import TextBatch, check_batch

T = TypeVar("T")


def from_strings(strings: Iterable[str | bytes], width: int | None = None) -> TextBatch[np.ndarray]:
    """Put strings in a `TextBatch` of NumPy arrays.

    `width` is in bytes, and a longer string is an error. By default it is the next power of two,
    so that a jitted function sees few shapes.

    >>> from_strings(["héllo", ""]).lengths
    array([6, 0], dtype=int32)
    """
    encoded = to_utf8("from_strings", "strings", strings)
    lengths = np.fromiter(map(len, encoded), np.int32, len(encoded))
    longest = int(lengths.max(initial=0))
    if width is None:
        width = 1 << max(longest - 1, 15).bit_length()
    elif longest > _checks.integer("from_strings", "width", width, least=0, most=INT32_MAX):
        name, found = f"strings[{lengths.argmax()}]", f"has {longest} bytes"
        rule, fix = f"fit in width={width}", "Raise `width`, or leave it out."
        raise ValueError(_checks.message("from_strings", name, found, rule, fix))
    rows = bytearray().join([row.ljust(width, b"\0") for row in encoded])
    return TextBatch(np.frombuffer(rows, np.uint8).reshape(len(encoded), width), lengths)


def to_strings(batch: TextBatch) -> Any:  # The depth of the lists depends on the batch's shape.
    """The rows of `batch` as strings, in lists nested like its leading axes.

    Bytes that are not UTF-8, such as a character that was cut off, become U+FFFD.
    """
    check_batch("to_strings", "batch", batch)
    data, lengths = np.asarray(batch.data), np.asarray(batch.lengths)
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= data.shape[-1]:
        found = f"runs from {lengths.min()} to {lengths.max()}"
        rule = f"be from 0 to the width, {data.shape[-1]}"
        raise ValueError(_checks.message("to_strings", "batch.lengths", found, rule))
    strings = np.empty(lengths.shape, object)
    for row in np.ndindex(lengths.shape):
        strings[row] = data[row][: lengths[row]].tobytes().decode(errors="replace")
    return strings.tolist()


def as_list(function: str, name: str, items: Iterable[T], of: str) -> list[T]:
    """`items` as a list. Refuses a string, which would be split, and a set, which has no order."""
    rule = f"be a list of {of}"
    if isinstance(items, str | bytes | bytearray):
        raise TypeError(_checks.message(function, name, "is one string", rule, f"Pass [{name}]."))
    if isinstance(items, Mapping | Set) or not isinstance(items, Iterable):
        raise TypeError(_checks.message(function, name, f"is of type {type(items).__name__}", rule))
    return items if isinstance(items, list) else list(items)


def to_utf8(function: str, name: str, strings: Iterable[str | bytes]) -> list[bytes]:
    """Encode each string. Bytes are passed through as they are."""
    items = as_list(function, name, strings, "strings")
    try:  # The fast path, which raises at any item that is not a string.
        return list(map(str.encode, items))  # type: ignore[arg-type]
    except (TypeError, UnicodeEncodeError):
        return [_encode(function, f"{name}[{index}]", item) for index, item in enumerate(items)]


def _encode(function: str, name: str, item: object) -> bytes:
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if not isinstance(item, str):
        found = f"is of type {type(item).__name__}"
        raise TypeError(_checks.message(function, name, found, "be str or bytes"))
    try:
        return item.encode()
    except UnicodeEncodeError as error:
        found = f"has a lone surrogate, U+{ord(item[error.start]):04X} at character {error.start}"
        fix = "Was it decoded with errors='surrogateescape'?"
        raise ValueError(_checks.message(function, name, found, "be valid Unicode", fix)) from None
