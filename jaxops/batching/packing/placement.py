"""Deciding where sequences go in packed rows, from their lengths alone."""

import bisect
from typing import Literal, NamedTuple, get_args

import numpy as np

from jaxops import _checks
from jaxops.batching.ragged import run_indices

PackingStrategy = Literal["best_fit", "concat"]
Overflow = Literal["error", "split", "truncate"]


class Pieces(NamedTuple):
    """Where each piece goes. Every field is int64 `[pieces]`, in the order of the sequences.

    A piece is a sequence, or the part of a split one that lies in one row. It is never empty, and
    becomes one segment of a `Packed`.
    """

    sequences: np.ndarray  # The index of the sequence that it comes from.
    offsets: np.ndarray  # Where in that sequence it starts.
    sizes: np.ndarray
    rows: np.ndarray
    ranks: np.ndarray  # How many pieces are to its left in the row.

    @property
    def row_count(self) -> int:
        return int(self.rows.max(initial=-1)) + 1

    def select(self, indices: np.ndarray) -> "Pieces":
        return Pieces(*(field[indices] for field in self))


def check_options(function: str, strategy: PackingStrategy, overflow: Overflow) -> None:
    _checks.choice(function, "strategy", strategy, get_args(PackingStrategy))
    _checks.choice(function, "overflow", overflow, get_args(Overflow))


def kept_lengths(
    function: str,
    lengths: np.ndarray,
    row_length: int,
    strategy: PackingStrategy,
    overflow: Overflow,
    first: int = 0,
) -> np.ndarray:
    """Each sequence's length after any truncation. Errors number the sequences from `first`."""
    if overflow == "error" and strategy == "best_fit":
        for index in np.flatnonzero(lengths > row_length)[:1]:
            found = f"has length {lengths[index]} in sequence {first + index}"
            rule = f"fit in rows of length {row_length}"
            fix = "Pass overflow='split' or overflow='truncate'."
            raise ValueError(_checks.message(function, "sequences", found, rule, fix))
    return np.minimum(lengths, row_length) if overflow == "truncate" else lengths


def place(lengths: np.ndarray, row_length: int, strategy: PackingStrategy) -> Pieces:
    """Split sequences of these `lengths` into pieces, and give each a row and a rank in it."""
    if strategy == "concat":
        starts = lengths.cumsum() - lengths
        sequences, offsets, sizes = _split_at_row_ends(starts % row_length, lengths, row_length)
        rows = (starts[sequences] + offsets) // row_length
        return Pieces(sequences, offsets, sizes, rows, aranges(np.bincount(rows)))
    sequences, offsets, sizes = _split_at_row_ends(np.zeros_like(lengths), lengths, row_length)
    return Pieces(sequences, offsets, sizes, *best_fit(sizes, row_length))


def aranges(counts: np.ndarray) -> np.ndarray:
    """`range(count)` for each count, concatenated."""
    return run_indices(np.zeros_like(counts), counts)


def _split_at_row_ends(
    columns: np.ndarray, lengths: np.ndarray, row_length: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each piece's sequence, offset and size, if sequence `i` starts at `columns[i]` and wraps."""
    counts = np.where(lengths > 0, -(-(columns + lengths) // row_length), 0)
    sequences = np.repeat(np.arange(len(lengths)), counts)
    row_starts = aranges(counts) * row_length - columns[sequences]  # As offsets in the sequence.
    offsets = np.maximum(row_starts, 0)
    return sequences, offsets, np.minimum(row_starts + row_length, lengths[sequences]) - offsets


def best_fit(sizes: np.ndarray, row_length: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and rank of each piece, by best-fit-decreasing bin packing.

    The largest pieces go first, each into the fullest row that has room for it. Pieces of one size
    are interchangeable, and so are rows with the same free space. Each step therefore places a
    block of equal pieces in a range of rows, and the loop's cost depends on the number of distinct
    sizes, not on the number of pieces.
    """
    # Sorted ranges of rows: (free space in each, first row, row count, pieces in each). At first
    # there is one, with an empty row for every piece.
    ranges = [(row_length, 0, len(sizes), 0)]
    blocks = []  # (first row, row count, pieces per row, first rank), in the order of placing.
    distinct, counts = np.unique(sizes, return_counts=True)
    for size, remaining in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while remaining:
            space, first, available, rank = ranges.pop(bisect.bisect_left(ranges, (size,)))
            # A row that was the tightest fit stays so until it can take no more of this size.
            per_row = min(space // size, remaining)
            used = min(remaining // per_row, available)
            blocks.append((first, used, per_row, rank))
            remaining -= used * per_row
            if space > per_row * size:
                bisect.insort(ranges, (space - per_row * size, first, used, rank + per_row))
            if used < available:
                bisect.insort(ranges, (space, first + used, available - used, rank))

    first_rows, row_counts, widths, first_ranks = np.array(blocks, np.int64).reshape(-1, 4).T
    totals = row_counts * widths
    row_in_block, rank_in_block = np.divmod(aranges(totals), np.repeat(widths, totals))
    # Largest first. The keys are narrowed since NumPy's stable sort takes linear time on 16 bits.
    order = np.argsort((row_length - sizes).astype(np.min_scalar_type(row_length)), kind="stable")
    rows, ranks = np.empty_like(sizes), np.empty_like(sizes)
    rows[order] = np.repeat(first_rows, totals) + row_in_block
    ranks[order] = np.repeat(first_ranks, totals) + rank_in_block
    return rows, ranks
