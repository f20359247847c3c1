"""Arranging tokenized texts in rows on the host: truncation, windows and special tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops.batching.ragged import Ragged, run_indices
from jaxops.text.chunks import Tokenized
from jaxops.text.encoding import Encoding
from jaxops.text.layout import BLANK, Layout


class _Windows(NamedTuple):
    """For each row of the result: its input, and of each sequence the tokens skipped and kept."""

    inputs: np.ndarray
    skipped: list[np.ndarray]
    kept: list[np.ndarray]


def assemble(
    sequences: Sequence[Tokenized], valid: np.ndarray, layout: Layout, stride: int | None
) -> Encoding:
    """An `Encoding` whose per-token fields are `Ragged`."""
    totals = [sequence.lengths for sequence in sequences]
    kept = layout.kept_lengths(totals)
    _check_room(totals, kept, layout, stride)
    truncated = np.sum(kept, axis=0) < np.sum(totals, axis=0)
    windows = _windows(totals, kept, stride, from_left=layout.truncation_side == "left")
    lengths = sum(windows.kept) + layout.specials
    row_splits = np.concatenate([[0], np.cumsum(lengths)])

    has_offsets = "start" in sequences[0].fields
    blanks = {"ids": 0} | (BLANK if has_offsets else {"type_ids": 0})
    result: dict[str, np.ndarray] = {name: np.zeros(row_splits[-1], np.int32) for name in blanks}
    cursors = row_splits[:-1]
    for part in layout.template:
        targets: np.ndarray | slice
        values: dict[str, Any]
        if part.sequence is None:
            values = blanks | {"ids": part.token, "type_ids": part.type_id}
            targets, cursors = cursors, cursors + 1
        else:
            sequence, sizes = sequences[part.sequence], windows.kept[part.sequence]
            firsts = sequence.starts[windows.inputs] + windows.skipped[part.sequence]
            sources = runs(firsts, sizes)
            fields = {name: field[sources] for name, field in sequence.fields.items()}
            is_first = run_indices(0 * sizes, sizes) == 0 if has_offsets else None
            values = layout.token_values(part, fields, is_first)
            targets = runs(cursors, sizes)
            cursors = cursors + sizes
        for name, value in values.items():
            if np.ndim(value) or value:
                result[name][targets] = value

    if has_offsets:
        result["offsets"] = np.column_stack([result.pop("start"), result.pop("end")])
    result["mask"] = np.ones(row_splits[-1], bool)
    return Encoding(
        lengths=np.asarray(lengths, np.int32),
        truncated=truncated[windows.inputs],
        valid=valid[windows.inputs],
        source_rows=None if stride is None else windows.inputs.astype(np.int32),
        **{name: Ragged(values, row_splits) for name, values in result.items()},
    )


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray | slice:
    """An index for these runs. Where they follow one another it is a slice, which is free."""
    if len(starts) and np.array_equal(starts[1:], starts[:-1] + lengths[:-1]):
        return slice(starts[0], starts[-1] + lengths[-1])
    return run_indices(starts, lengths)


def _check_room(
    totals: list[np.ndarray], kept: list[np.ndarray], layout: Layout, stride: int | None
) -> None:
    is_cut = [size < total for size, total in zip(kept, totals, strict=True)]
    if layout.is_pair and layout.truncation != "longest_first":
        target = int(layout.truncation == "only_second")
        for row in np.flatnonzero((is_cut[0] | is_cut[1]) & (kept[target] == 0))[:1]:
            raise ValueError(
                f"row {row} cannot fit max_length={layout.max_length} with "
                f"truncation={layout.truncation!r}: the other text alone has "
                f"{totals[1 - target][row]} tokens. Raise max_length, or use 'longest_first'."
            )
    for cut, size in zip(is_cut, kept, strict=True):
        for row in np.flatnonzero(cut & (size <= stride))[:1] if stride is not None else ():
            raise ValueError(
                f"stride={stride} leaves no room to advance: a window of row {row} holds "
                f"{size[row]} of the text's tokens. Lower stride, or raise max_length."
            )


def _windows(
    totals: list[np.ndarray], kept: list[np.ndarray], stride: int | None, from_left: bool
) -> _Windows:
    rows = np.arange(len(totals[0]))
    if stride is None:
        skipped = [(total - size) * from_left for total, size in zip(totals, kept, strict=True)]
        return _Windows(rows, skipped, kept)

    steps = [np.maximum(size - stride, 1) for size in kept]
    counts = [
        1 - (size - total) // step for total, size, step in zip(totals, kept, steps, strict=True)
    ]
    first_count, second_count = (*counts, np.ones_like(rows))[:2]
    inputs = np.repeat(rows, first_count * second_count)
    ranks = run_indices(np.zeros_like(rows), first_count * second_count)
    # Every window of one text meets every window of the other. In the reference's order the first
    # windows of both lead, and the rest of those with the first text's first window come last.
    per_first, per_input = second_count[inputs], (first_count * second_count)[inputs]
    comes_last = ranks > per_input - per_first
    moved_up = np.where(ranks > 0, ranks + per_first - 1, 0)
    ranks = np.where(comes_last, ranks - (per_input - per_first), moved_up)

    windows = _Windows(inputs, [], [])
    for number, total, size, step in zip(
        np.divmod(ranks, per_first), totals, kept, steps, strict=False
    ):
        passed = number * step[inputs]
        own = np.minimum(size[inputs], total[inputs] - passed)
        windows.skipped.append(total[inputs] - passed - own if from_left else passed)
        windows.kept.append(own)
    return windows
