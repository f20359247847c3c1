"""`from_strings` and `to_strings`: between Python strings and a `TextBatch`."""

from typing import Any

import numpy as np

from jaxops import _checks
from jaxops.text.host.runs import copy_runs
from jaxops.text.host.texts import Texts, encoded, read_texts
from jaxops.text.layout import INT32_MAX
from jaxops.text.types import TextBatch, check_batch


def from_strings(strings: Texts, width: int | None = None) -> TextBatch[np.ndarray]:
    """Put strings in a `TextBatch` of NumPy arrays. It takes the same columns as `tokenize`.

    `width` is in bytes, and a longer string is an error. By default it is the next power of two,
    so that a jitted function sees few shapes.

    >>> from_strings(["héllo", ""]).lengths
    array([6, 0], dtype=int32)
    """
    blocks = encoded("from_strings", "strings", read_texts("from_strings", "strings", strings))
    lengths = np.concatenate([np.zeros(0, np.int64), *(block.lengths for block in blocks)])
    longest = int(lengths.max(initial=0))
    if width is None:
        width = 1 << max(longest - 1, 15).bit_length()
    elif longest > _checks.integer("from_strings", "width", width, least=0, most=INT32_MAX):
        name, found = f"strings[{lengths.argmax()}]", f"has {longest} bytes"
        rule, fix = f"fit in width={width}", "Raise `width`, or leave it out."
        raise ValueError(_checks.message("from_strings", name, found, rule, fix))
    data, first = np.zeros((len(lengths), width), np.uint8), 0
    for block in blocks:
        rows = np.arange(first, first := first + len(block))
        copy_runs(
            data.reshape(-1), rows * width, block.values, block.row_splits[:-1], lengths[rows]
        )
    return TextBatch(data, lengths.astype(np.int32))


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
