"""Letting go of the pages of a memory-mapped file, which otherwise count as this process's."""

import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

# Touching a page maps its neighbours too, up to a huge page, even those that were just released.
_NEIGHBOURHOOD = 2 << 20


def releaser(array: Any) -> Callable[[int, int], None] | None:
    """A function that unmaps the rows `start:stop` of `array`, if it views a file.

    Nothing is lost: the pages stay in the file cache, written or not, and return when touched.
    """
    owner, mode = array, None
    while isinstance(owner, np.ndarray):
        owner, mode = owner.base, getattr(owner, "mode", mode)
    # With mode "c" the pages are the only copy of what was written to them.
    if not isinstance(owner, mmap.mmap) or mode not in ("r", "r+", "w+") or not array.size:
        return None
    if not array.ndim or not hasattr(mmap, "MADV_DONTNEED"):
        return None
    origin = np.frombuffer(owner, np.uint8).ctypes.data
    (row_low, row_high), stride = byte_bounds(array[:1]), array.strides[0]

    def release(start: int, stop: int) -> None:
        ends = start * stride, (stop - 1) * stride  # The stride may be negative.
        low, high = row_low + min(ends), row_high + max(ends)
        first = max(low - low % _NEIGHBOURHOOD - origin, 0)
        owner.madvise(mmap.MADV_DONTNEED, first, high - origin - first)

    return release


def bytes_a_row(array: np.ndarray) -> int:
    """What touching a row maps: in a view that skips rows or columns, the gap as well."""
    own = array[:1].nbytes
    return max(own, min(abs(array.strides[0]), own + _NEIGHBOURHOOD))
