"""Filling large results on the host, where page faults and index arrays cost the most."""

import math
from typing import Any

import numpy as np

from jaxops.batching.ragged import run_indices

_HUGE_PAGE = 1 << 21
_LONG_RUN = 64  # From here on, a slice for each run beats an index for each value.


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, on huge pages where that pays: their faults take a tenth of the time."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE // 2:  # At most half of the memory goes unused.
        return np.empty(shape, dtype)
    # NumPy asks for huge pages from 4 MiB on, and gets them wherever a whole one fits.
    memory = np.empty(size + -size % _HUGE_PAGE + _HUGE_PAGE, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    return memory[start : start + size].view(dtype).reshape(shape)


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray | slice:
    """An index for these runs. Where they follow one another it is a slice, which is free."""
    if len(starts) == 1 or (len(starts) and np.array_equal(starts[1:], (starts + lengths)[:-1])):
        return slice(starts[0], starts[-1] + lengths[-1])
    return run_indices(starts, lengths)


def copy_runs(
    target: np.ndarray, to: np.ndarray, source: np.ndarray, at: np.ndarray, lengths: np.ndarray
) -> None:
    """`target[to : to + length] = source[at : at + length]` for each run of two flat arrays."""
    if lengths.sum() < _LONG_RUN * len(lengths):
        target[runs(to, lengths)] = source[runs(at, lengths)]
        return
    into, out_of = target.data, source.view(target.dtype).data  # These slice faster than arrays.
    for begin, start, length in zip(to.tolist(), at.tolist(), lengths.tolist(), strict=True):
        into[begin : begin + length] = out_of[start : start + length]
