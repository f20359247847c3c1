"""Arranging tokenized texts in rows, in NumPy: truncation, windows, special tokens and padding."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops import _checks
from jaxops.batching.padding import padding_mask
from jaxops.batching.ragged import Ragged, run_indices
from jaxops.text.host.chunks import Tokenized, core_count, empty_on_huge_pages, run_in_threads
from jaxops.text.layout import FILL_VALUES, Layout, Padding
from jaxops.text.stages.post_processors import Part
from jaxops.text.types import Encoding

_TOKENS_PER_THREAD = 1 << 18  # Writing fewer takes less time than waking another thread.
_LONG_RUN = 64  # From this mean length on, copying run by run beats indexing value by value.


class _Windows(NamedTuple):
    """Which tokens each row of the result holds. Without `stride` there is one row an input."""

    inputs: np.ndarray  # [rows]: the input that the row comes from.
    skipped: list[np.ndarray]  # [rows] for each sequence: the tokens before the window.
    kept: list[np.ndarray]  # [rows] for each sequence: the tokens in the window.


class Sequences(NamedTuple):
    """The first text of every input, or the second: the texts of `tokenized` from `first` on."""

    tokenized: Tokenized
    first: int


def assemble(
    function: str,
    sequences: Sequence[Sequences],
    valid: np.ndarray,
    layout: Layout,
    stride: int | None,
    padding: Padding | None = None,
    width_for: Callable[[int], int] = int,
) -> Encoding[Any, np.ndarray]:
    """Rows of `width_for(longest)` tokens. With no `padding`, the per-token fields are `Ragged`."""
    totals = [tokenized.lengths[first : first + len(valid)] for tokenized, first in sequences]
    kept = layout.kept_lengths(totals)
    _check_room(function, totals, kept, layout, stride)
    truncated = _total(kept) < _total(totals)
    windows = _windows(totals, kept, stride, from_left=layout.truncation_side == "left")
    lengths = _total(windows.kept) + layout.special_count

    has_offsets = "start" in sequences[0].tokenized.parts[0]
    shape: tuple[int, ...]
    if padding is None:
        splits = np.concatenate([[0], np.cumsum(lengths)])
        shape, begins = (splits[-1],), splits[:-1]
    else:
        shape = len(lengths), (width := width_for(int(lengths.max(initial=0))))
        splits = np.arange(len(lengths) + 1) * width
        begins = splits[:-1] + (padding.side == "left") * (width - lengths)
    fills = {"ids": 0 if padding is None else padding.id} | (FILL_VALUES if has_offsets else {})
    result = {name: empty_on_huge_pages(shape, np.int32) for name in fills}
    result["mask"] = empty_on_huge_pages(shape, bool)
    result.setdefault("type_ids", np.zeros(shape, np.int32))  # Free until it is written to.
    flat = {name: array.reshape(-1) for name, array in result.items()}

    def write_rows(first: int, stop: int) -> None:
        rows, span = slice(first, stop), slice(splits[first], splits[stop])
        for name, fill in fills.items():
            flat[name][span] = fill
        if padding is None:
            flat["mask"][span] = True
        else:
            padding_mask(lengths[rows], shape[-1], padding.side, out=result["mask"][rows])
        cursors = begins[rows]
        for part in layout.template:
            cursors = cursors + _write_part(flat, cursors, part, layout, sequences, windows, rows)

    thread_count = max(min(core_count(), flat["ids"].size // _TOKENS_PER_THREAD), 1)
    bounds = [len(lengths) * index // thread_count for index in range(thread_count + 1)]
    run_in_threads([functools.partial(write_rows, *each) for each in itertools.pairwise(bounds)])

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
    """The sum over each row's one or two sequences."""
    return functools.reduce(np.add, counts)


def _write_part(
    flat: dict[str, np.ndarray],
    cursors: np.ndarray,
    part: Part,
    layout: Layout,
    sequences: Sequence[Sequences],
    windows: _Windows,
    rows: slice,
) -> np.ndarray | int:
    """Write one part of the template into `rows`, and return its length in each.

    `flat` has the flattened fields of the result, and `cursors` each row's next position in them.
    """
    if part.sequence is None:
        flat["ids"][cursors] = part.token
        if part.type_id:
            flat["type_ids"][cursors] = part.type_id
        return 1
    (tokenized, first), sizes = sequences[part.sequence], windows.kept[part.sequence][rows]
    texts = first + windows.inputs[rows]
    starts = tokenized.starts[texts] + windows.skipped[part.sequence][rows]
    for fields, inside in tokenized.by_part(texts):
        to, at, lengths = cursors[inside], starts[inside], sizes[inside]
        if "start" not in fields:  # No offsets, so there are only ids to copy.
            _copy_runs(flat["ids"], to, fields["ids"], at, lengths)
            if part.type_id:
                flat["type_ids"][index_of_runs(to, lengths)] = part.type_id
            continue
        sources, targets = index_of_runs(at, lengths), index_of_runs(to, lengths)
        taken = {name: field[sources] for name, field in fields.items()}
        is_first = run_indices(0 * lengths, lengths) == 0
        for name, value in layout.token_values(part, taken, is_first).items():
            flat[name][targets] = value
    return sizes


def _check_room(
    function: str,
    totals: list[np.ndarray],
    kept: list[np.ndarray],
    layout: Layout,
    stride: int | None,
) -> None:
    """Raise for the first row in which truncation would empty a text, or windows cannot advance."""
    is_cut = [size < total for size, total in zip(kept, totals, strict=True)]
    if layout.is_pair and layout.truncation != "longest_first":
        target = int(layout.truncation == "only_second")
        for row in np.flatnonzero((is_cut[0] | is_cut[1]) & (kept[target] == 0))[:1]:
            rule = f"have room for both texts of row {row} with truncation={layout.truncation!r}"
            fix = (
                f"The other text alone has {totals[1 - target][row]} tokens. "
                "Raise `max_length`, or use 'longest_first'."
            )
            found = f"is {layout.max_length}"
            raise ValueError(_checks.message(function, "max_length", found, rule, fix))
    if stride is None:
        return
    for cut, size in zip(is_cut, kept, strict=True):
        for row in np.flatnonzero(cut & (size <= stride))[:1]:
            rule = f"be less than the {size[row]} tokens of a text in a window of row {row}"
            fix = "It leaves no room to advance. Lower `stride`, or raise `max_length`."
            raise ValueError(_checks.message(function, "stride", f"is {stride}", rule, fix))


def _windows(
    totals: list[np.ndarray], kept: list[np.ndarray], stride: int | None, from_left: bool
) -> _Windows:
    """`totals` and `kept` are each sequence's lengths before and after truncation, `[inputs]`."""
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
    # A pair gives a row for each combination (i, j) of its texts' windows. `tokenizers` orders
    # them as (0, 0), then all those with i > 0, and then (0, 1), (0, 2) and so on.
    per_first, per_input = second_count[inputs], (first_count * second_count)[inputs]
    comes_last = ranks > per_input - per_first
    moved_up = np.where(ranks > 0, ranks + per_first - 1, 0)
    ranks = np.where(comes_last, ranks - (per_input - per_first), moved_up)

    windows = _Windows(inputs, [], [])
    for number, total, size, step in zip(
        np.divmod(ranks, per_first), totals, kept, steps, strict=False
    ):
        passed = number * step[inputs]
        length = np.minimum(size[inputs], total[inputs] - passed)
        windows.skipped.append(total[inputs] - passed - length if from_left else passed)
        windows.kept.append(length)
    return windows


def index_of_runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray | slice:
    """An index of `[start : start + length]` for each run. Adjacent runs give a plain slice."""
    if len(starts) == 1 or (len(starts) and np.array_equal(starts[1:], (starts + lengths)[:-1])):
        return slice(starts[0], starts[-1] + lengths[-1])
    return run_indices(starts, lengths)


def _copy_runs(
    target: np.ndarray, to: np.ndarray, source: np.ndarray, at: np.ndarray, lengths: np.ndarray
) -> None:
    """`target[to : to + length] = source[at : at + length]` for each run of two flat arrays."""
    if lengths.sum() < _LONG_RUN * len(lengths):
        target[index_of_runs(to, lengths)] = source[index_of_runs(at, lengths)]
        return
    into, out_of = target.data, source.view(target.dtype).data  # Memoryviews slice faster.
    for begin, start, length in zip(to.tolist(), at.tolist(), lengths.tolist(), strict=True):
        into[begin : begin + length] = out_of[start : start + length]
