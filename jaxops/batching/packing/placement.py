"""Deciding where sequences go in packed rows, from their lengths alone."""

import bisect
from typing import Literal, NamedTuple

import numpy as np

from jaxops.batching.arguments import check_choice
from jaxops.batching.ragged import run_indices

PackingStrategy = Literal["best_fit", "concat"]
Overflow = Literal["error", "split", "truncate"]


class Pieces(NamedTuple):
    """Runs of tokens that each lie in one row, in the order of their sequences. None is empty."""

    sequences: np.ndarray  # Whose tokens they are.
    offsets: np.ndarray  # Where in that sequence they begin.
    sizes: np.ndarray
    rows: np.ndarray
    ranks: np.ndarray  # How many pieces are to its left in the row.

    @property
    def row_count(self) -> int:
        return int(self.rows.max(initial=-1)) + 1

    def select(self, which: np.ndarray) -> "Pieces":
        return Pieces(*(field[which] for field in self))


def check_options(strategy: PackingStrategy, overflow: Overflow) -> None:
    check_choice("strategy", strategy, ("best_fit", "concat"))
    check_choice("overflow", overflow, ("error", "split", "truncate"))


def kept_lengths(
    lengths: np.ndarray, length: int, strategy: PackingStrategy, overflow: Overflow, first: int = 0
) -> np.ndarray:
    """How much of each sequence is packed. Errors number the sequences from `first`."""
    if overflow == "error" and strategy == "best_fit":
        for index in np.flatnonzero(lengths > length)[:1]:
            raise ValueError(
                f"sequence {first + index} has length {lengths[index]}, but rows have length "
                f"{length}. Pass overflow='split' or overflow='truncate'."
            )
    return np.minimum(lengths, length) if overflow == "truncate" else lengths


def plan(lengths: np.ndarray, length: int, strategy: PackingStrategy) -> Pieces:
    if strategy == "concat":
        starts = lengths.cumsum() - lengths
        sequences, offsets, sizes = cut(starts % length, lengths, length)
        rows = (starts[sequences] + offsets) // length
        return Pieces(sequences, offsets, sizes, rows, count_up(np.bincount(rows)))
    sequences, offsets, sizes = cut(np.zeros_like(lengths), lengths, length)
    return Pieces(sequences, offsets, sizes, *best_fit(sizes, length))


def count_up(counts: np.ndarray) -> np.ndarray:
    """`range(count)` for each count, end to end."""
    return run_indices(np.zeros_like(counts), counts)


def cut(
    columns: np.ndarray, lengths: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each piece's sequence, offset and size, if sequences begin at `columns` and wrap."""
    counts = np.where(lengths > 0, -(-(columns + lengths) // length), 0)
    sequences = np.repeat(np.arange(len(lengths)), counts)
    row_starts = count_up(counts) * length - columns[sequences]
    offsets = np.maximum(row_starts, 0)
    return sequences, offsets, np.minimum(row_starts + length, lengths[sequences]) - offsets


def best_fit(sizes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and rank of each piece: largest first, each in the fullest row that holds it.

    Pieces of one size are alike, and so are rows with the same room. The loop therefore places a
    block of pieces in a range of rows at each step, and its cost follows the number of distinct
    sizes, not of pieces.
    """
    # (room, first row, rows, pieces in each), sorted. The empty rows are one range that is ample.
    ranges = [(length, 0, len(sizes), 0)]
    blocks = []  # (first row, rows, pieces a row, first rank), in the order they are placed.
    distinct, counts = np.unique(sizes, return_counts=True)
    for size, left in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            room, first, available, held = ranges.pop(bisect.bisect_left(ranges, (size,)))
            # A row that was the tightest fit stays so until it can take no more of this size.
            each = min(room // size, left)
            used = min(left // each, available)
            blocks.append((first, used, each, held))
            left -= used * each
            if room > each * size:
                bisect.insort(ranges, (room - each * size, first, used, held + each))
            if used < available:
                bisect.insort(ranges, (room, first + used, available - used, held))

    first_rows, row_counts, per_row, first_ranks = np.array(blocks, np.int64).reshape(-1, 4).T
    totals = row_counts * per_row
    down, across = np.divmod(count_up(totals), np.repeat(per_row, totals))
    # NumPy's stable sort takes linear time on 16-bit keys.
    order = np.argsort((length - sizes).astype(np.min_scalar_type(length)), kind="stable")
    rows, ranks = np.empty_like(sizes), np.empty_like(sizes)
    rows[order] = np.repeat(first_rows, totals) + down
    ranks[order] = np.repeat(first_ranks, totals) + across
    return rows, ranks
