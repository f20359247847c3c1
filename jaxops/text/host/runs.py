"""Copying runs of one flat array into another, with no Python for each run or each value."""

import numpy as np

from jaxops.batching.ragged import run_indices

_FEW_RUNS = 32  # Up to here, a loop over the runs is faster than sorting them by length.
_BATCH_BYTES = 1 << 20  # What is copied in one step passes through a buffer, which stays cached.


def index_of_runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray | slice:
    """An index of `[start : start + length]` for each run. Adjacent runs give a plain slice."""
    if len(starts) == 1 or (len(starts) and np.array_equal(starts[1:], (starts + lengths)[:-1])):
        return slice(starts[0], starts[-1] + lengths[-1])
    return run_indices(starts, lengths)


def copy_runs(
    target: np.ndarray, to: np.ndarray, source: np.ndarray, at: np.ndarray, lengths: np.ndarray
) -> None:
    """`target[to : to + length] = source[at : at + length]` for each run."""
    if len(to) <= _FEW_RUNS:
        for begin, start, length in zip(to.tolist(), at.tolist(), lengths.tolist(), strict=True):
            target[begin : begin + length] = source[start : start + length]
    else:
        _copy_as_windows(target, to, source, at, lengths)


def _copy_as_windows(
    target: np.ndarray, to: np.ndarray, source: np.ndarray, at: np.ndarray, lengths: np.ndarray
) -> None:
    """Two windows cover any run of up to twice their size: one at its start and one at its end.

    So the runs of each bit length take two indexed copies, which release the GIL.
    """
    bit_lengths = np.frexp(lengths)[1]
    for bits in range(max(int(bit_lengths.min()), 1), int(bit_lengths.max()) + 1):
        size, runs = 1 << bits - 1, np.flatnonzero(bit_lengths == bits)
        into, out_of = _windows(target, size), _windows(source, size)
        step = max(_BATCH_BYTES // into.itemsize, 1)
        for first in range(0, len(runs), step):
            batch = runs[first : first + step]
            begins, starts, rest = to[batch], at[batch], lengths[batch] - size
            into[begins] = out_of[starts]
            into[begins + rest] = out_of[starts + rest]


def _windows(array: np.ndarray, size: int) -> np.ndarray:
    """A view whose item `i` is all of `array[i : i + size]`."""
    item = np.dtype((np.void, size * array.itemsize))
    return np.ndarray(len(array) - size + 1, item, array, strides=array.strides)
