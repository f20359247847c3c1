"""Arranging tokenized texts in rows on the host: truncation, windows and special tokens."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxops.batching.padding import padding_mask
from jaxops.batching.ragged import Ragged, run_indices
from jaxops.text.host.chunks import Tokenized, core_count, empty, side_by_side
from jaxops.text.layout import BLANK, Layout, Padding
from jaxops.text.stages.post_processors import Part
from jaxops.text.types import Encoding

_TOKENS_A_THREAD = 1 << 18  # Fewer are written before another thread has woken.


class _Windows(NamedTuple):
    """For each row of the result: its input, and of each sequence the tokens skipped and kept."""

    inputs: np.ndarray
    skipped: list[np.ndarray]
    kept: list[np.ndarray]


class Column(NamedTuple):
    """The first or the second text of each input: those of `tokenized` from `first` on."""

    tokenized: Tokenized
    first: int


def assemble(
    columns: Sequence[Column],
    valid: np.ndarray,
    layout: Layout,
    stride: int | None,
    padding: Padding | None = None,
    width_for: Callable[[int], int] = int,
) -> Encoding:
    """Rows of `width_for(longest)` tokens, or with no `padding`, fields that are `Ragged`."""
    totals = [tokenized.lengths[first : first + len(valid)] for tokenized, first in columns]
    kept = layout.kept_lengths(totals)
    _check_room(totals, kept, layout, stride)
    truncated = _total(kept) < _total(totals)
    windows = _windows(totals, kept, stride, from_left=layout.truncation_side == "left")
    lengths = _total(windows.kept) + layout.specials

    has_offsets = "start" in columns[0].tokenized.parts[0]
    shape: tuple[int, ...]
    if padding is None:
        splits = np.concatenate([[0], np.cumsum(lengths)])
        shape, begins = (splits[-1],), splits[:-1]
    else:
        shape = len(lengths), (width := width_for(int(lengths.max(initial=0))))
        splits = np.arange(len(lengths) + 1) * width
        begins = splits[:-1] + (padding.side == "left") * (width - lengths)
    blanks = {"ids": 0 if padding is None else padding.id} | (BLANK if has_offsets else {})
    result = {name: empty(shape, np.int32) for name in blanks} | {"mask": empty(shape, bool)}
    result.setdefault("type_ids", np.zeros(shape, np.int32))  # Untouched zeros take no time.
    flat = {name: array.reshape(-1) for name, array in result.items()}

    def write_rows(first: int, stop: int) -> None:
        rows, span = slice(first, stop), slice(splits[first], splits[stop])
        for name, blank in blanks.items():
            flat[name][span] = blank
        if padding is None:
            flat["mask"][span] = True
        else:
            padding_mask(lengths[rows], shape[-1], padding.side, out=result["mask"][rows])
        cursors = begins[rows]
        for part in layout.template:
            cursors = cursors + _write_part(flat, cursors, part, layout, columns, windows, rows)

    shares = max(min(core_count(), flat["ids"].size // _TOKENS_A_THREAD), 1)
    bounds = [len(lengths) * index // shares for index in range(shares + 1)]
    side_by_side([functools.partial(write_rows, *each) for each in itertools.pairwise(bounds)])

    if has_offsets:
        result["offsets"] = np.stack([result.pop("start"), result.pop("end")], axis=-1)
    return Encoding(
        lengths=np.asarray(lengths, np.int32),
        truncated=truncated[windows.inputs],
        valid=valid[windows.inputs],
        source_rows=None if stride is None else windows.inputs.astype(np.int32),
        **{name: each if padding else Ragged(each, splits) for name, each in result.items()},
    )


def _total(counts: list[np.ndarray]) -> np.ndarray:
    """Of each row's one or two sequences."""
    return functools.reduce(np.add, counts)


def _write_part(
    flat: dict[str, np.ndarray],
    cursors: np.ndarray,
    part: Part,
    layout: Layout,
    columns: Sequence[Column],
    windows: _Windows,
    rows: slice,
) -> np.ndarray | int:
    """Write one part of the template at the `cursors` of these rows, and give its lengths."""
    if part.sequence is None:
        flat["ids"][cursors] = part.token
        if part.type_id:
            flat["type_ids"][cursors] = part.type_id
        return 1
    (tokenized, first), sizes = columns[part.sequence], windows.kept[part.sequence][rows]
    texts = first + windows.inputs[rows]
    starts = tokenized.starts[texts] + windows.skipped[part.sequence][rows]
    for fields, own in tokenized.by_part(texts):
        if "start" not in fields:
            copy_runs(flat["ids"], cursors[own], fields["ids"], starts[own], sizes[own])
            if part.type_id:
                flat["type_ids"][runs(cursors[own], sizes[own])] = part.type_id
            continue
        sources, targets = runs(starts[own], sizes[own]), runs(cursors[own], sizes[own])
        taken = {name: field[sources] for name, field in fields.items()}
        is_first = run_indices(0 * sizes[own], sizes[own]) == 0
        for name, value in layout.token_values(part, taken, is_first).items():
            flat[name][targets] = value
    return sizes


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


_LONG_RUN = 64  # From here on, a slice for each run beats an index for each value.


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
