"""Rows of different lengths, end to end."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """Row `i` is `values[row_splits[i] : row_splits[i + 1]]`. A pytree.

    >>> rows = Ragged(np.array([7, 8, 9]), np.array([0, 1, 1, 3]))
    >>> rows.tolist(), rows.lengths
    ([[7], [], [8, 9]], array([1, 0, 2]))
    """

    values: Any
    row_splits: Any

    @property
    def lengths(self) -> Any:
        return self.row_splits[1:] - self.row_splits[:-1]

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= (row := operator.index(index)) < len(self):
            raise IndexError(f"there is no row {row} in a Ragged of {len(self)}")
        row %= len(self)
        return self.values[self.row_splits[row] : self.row_splits[row + 1]]

    def __iter__(self) -> Iterator[Any]:
        splits = np.asarray(self.row_splits).tolist()
        return (self.values[start:stop] for start, stop in itertools.pairwise(splits))

    def tolist(self) -> list[list[Any]]:
        return [row.tolist() for row in self]


def run_indices(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each run, end to end."""
    indices = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    indices += np.arange(len(indices))
    return indices
