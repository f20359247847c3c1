"""Arranging tokenized texts in rows, in NumPy: truncation, windows, special tokens and padding."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops import _checks
from jaxops.batching.padding import padding_mask
from jaxops.batching.ragged import Ragged, run_indices
from jaxops.text.host.collector import Tokenized
from jaxops.text.host.runs import copy_runs, index_of_runs
from jaxops.text.host.threads import core_count, empty_on_huge_pages, run_in_threads
from jaxops.text.layout import FILL_VALUES, Layout, Padding
from jaxops.text.stages.post_processors import Part
from jaxops.text.types import Encoding

_TOKENS_PER_THREAD = 1 << 18  # Writing fewer takes less time than waking another thread.


class _Windows(NamedTuple):
    """Which tokens each row of the result holds. Without `stride` there is one row an input."""

    inputs: np.ndarray  # [rows]: the input that the row comes from.
    skipped: list[np.ndarray]  # [rows] for each sequence: the tokens before the window.
    kept: list[np.ndarray]  # [rows] for each sequence: the tokens in the window.


class Sequences(NamedTuple):
    """The first text of every input, or the second: the texts of `tokenized` from `first` on."""

    tokenized: Tokenized
    first: int


class Rows(NamedTuple):
    """The rows of the result, before they have any tokens."""

    windows: _Windows
    lengths: np.ndarray  # [rows], with special tokens.
    fields: dict[str, Any]  # Those of an `Encoding` that have one value a row.


def plan_rows(
    function: str,
    sequences: Sequence[Sequences],
    valid: np.ndarray,
    layout: Layout,
    stride: int | None,
) -> Rows:
    totals = [tokenized.lengths[first : first + len(valid)] for tokenized, first in sequences]
    kept = layout.kept_lengths(totals)
    _check_room(function, totals, kept, layout, stride)
    truncated = _total(kept) < _total(totals)
    windows = _windows(totals, kept, stride, from_left=layout.truncation_side == "left")
    lengths = _total(windows.kept) + layout.special_count
    fields = {"lengths": lengths.astype(np.int32), "truncated": truncated, "valid": valid}
    if stride is not None:
        fields |= {name: fields[name][windows.inputs] for name in ("truncated", "valid")}
        fields["source_rows"] = windows.inputs.astype(np.int32)
    return Rows(windows, lengths, fields)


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
    windows, lengths, per_row = plan_rows(function, sequences, valid, layout, stride)
    has_offsets = "start" in sequences[0].tokenized.fields
    shape: tuple[int, ...]
    if padding is None:
        splits = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=splits[1:])
        shape, begins = (int(splits[-1]),), splits[:-1]
    else:
        shape = len(lengths), (width := width_for(int(lengths.max(initial=0))))
        splits = np.arange(len(lengths) + 1) * width
        begins = splits[:-1] + (padding.side == "left") * (width - lengths)
    fills = ({} if padding is None else {"ids": padding.id}) | (FILL_VALUES if has_offsets else {})
    in_place = None
    if padding is None and stride is None and not per_row["truncated"].any():
        in_place = _ids_in_place(sequences, layout, splits)
    result = {name: empty_on_huge_pages(shape, np.int32) for name in fills}
    if padding is None:
        result["ids"] = empty_on_huge_pages(shape, np.int32) if in_place is None else in_place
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
            if part.sequence is None:
                flat["ids"][cursors] = part.token
                if part.type_id:
                    flat["type_ids"][cursors] = part.type_id
            elif in_place is None:
                _write_texts(flat, cursors, part, layout, sequences, windows, rows)
            cursors = cursors + (1 if part.sequence is None else windows.kept[part.sequence][rows])

    thread_count = max(min(core_count(), flat["ids"].size // _TOKENS_PER_THREAD), 1)
    bounds = [len(lengths) * index // thread_count for index in range(thread_count + 1)]
    run_in_threads([functools.partial(write_rows, *each) for each in itertools.pairwise(bounds)])

    if has_offsets:
        result["offsets"] = np.stack([result.pop("start"), result.pop("end")], axis=-1)
    per_token: dict[str, Any] = {
        name: each if padding else Ragged(each, splits) for name, each in result.items()
    }
    return Encoding(**per_row, **per_token)


def _total(counts: list[np.ndarray]) -> np.ndarray:
    """The sum over each row's one or two sequences."""
    return functools.reduce(np.add, counts)


def _write_texts(
    flat: dict[str, np.ndarray],
    cursors: np.ndarray,
    part: Part,
    layout: Layout,
    sequences: Sequence[Sequences],
    windows: _Windows,
    rows: slice,
) -> None:
    """Write into `rows` the tokens of the text that `part` of the template names.

    `flat` has the flattened fields of the result, and `cursors` each row's next position in them.
    """
    assert part.sequence is not None
    (tokenized, first), sizes = sequences[part.sequence], windows.kept[part.sequence][rows]
    texts = first + windows.inputs[rows]
    starts = tokenized.starts[texts] + windows.skipped[part.sequence][rows]
    if "start" not in tokenized.fields:  # No offsets, so there are only ids to copy.
        copy_runs(flat["ids"], cursors, tokenized.fields["ids"], starts, sizes)
        if part.type_id:
            flat["type_ids"][index_of_runs(cursors, sizes)] = part.type_id
        return
    sources, targets = index_of_runs(starts, sizes), index_of_runs(cursors, sizes)
    taken = {name: field[sources] for name, field in tokenized.fields.items()}
    is_first = run_indices(0 * sizes, sizes) == 0
    for name, value in layout.token_values(part, taken, is_first).items():
        flat[name][targets] = value


def _ids_in_place(
    sequences: Sequence[Sequences], layout: Layout, splits: np.ndarray
) -> np.ndarray | None:
    """The ids of whole, unpadded rows, less special tokens, if the texts already lie that way."""
    (tokenized, _), *others = sequences
    places = [place for place, part in enumerate(layout.template) if part.sequence is not None]
    if (
        others
        or len(places) != 1
        or layout.template[places[0]].type_id
        or len(tokenized.fields) > 1
    ):
        return None
    first, ids = int(tokenized.starts[:1].sum()) - places[0], tokenized.fields["ids"]
    # They do if the texts are spaced by as many entries as there are special tokens.
    is_whole = (
        len(ids) == splits[-1] + layout.special_count and layout.special_count == first + places[0]
    )
    return ids[first : first + splits[-1]] if is_whole else None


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
