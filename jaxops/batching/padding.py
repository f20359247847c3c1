"""Padding rows to one length."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxops.batching.arguments import check_choice, check_count
from jaxops.batching.fields import Fields, Sequences, as_given
from jaxops.batching.padded import Padded
from jaxops.batching.ragged import run_indices

Strategy = Literal["longest", "power_of_two", "max_length"] | int | Sequence[int]
Side = Literal["left", "right"]


def pad(
    sequences: Sequences,
    strategy: Strategy = "longest",
    *,
    multiple_of: int = 1,
    value: Any = 0,
    side: Side = "right",
    truncate: bool = False,
    truncation_side: Side = "right",
) -> Padded:
    """Pad sequences along their first axis, into NumPy arrays. Call it outside `jit`.

    >>> pad([[1, 2, 3], [4]], "power_of_two").values.tolist()
    [[1, 2, 3, 0], [4, 0, 0, 0]]

    Args:
        sequences: a list of arrays `[length, ...]`, a `Ragged`, or a dict of those that line up.
        strategy: `"longest"`, `"power_of_two"`, a length, or a list of lengths of which the
            shortest that fits is taken.
        multiple_of: round the strategy's length up to a multiple of this.
        value: what to pad with. A dict gives one for each field it names; the others get 0.
        side: where the padding goes.
        truncate: cut and flag what is too long for the strategy, which is otherwise an error.
        truncation_side: the end to cut from.
    """
    check_count("multiple_of", multiple_of)
    check_choice("side", side, ("left", "right"))
    check_choice("truncation_side", truncation_side, ("left", "right"))
    check_strategy(strategy)
    fields = Fields.read(sequences)
    fills = fields.fills(value)

    kept = fields.lengths
    if truncate and not isinstance(strategy, str):
        kept = np.minimum(kept, int(np.max(strategy)))
    longest = int(kept.max(initial=0))
    remedy = f"Pass truncate=True to cut it (sequence {kept.argmax()})." if longest else ""
    length = padded_length(longest, strategy, name="strategy", remedy=remedy)
    mask = padding_mask(kept, round_up(length, multiple_of), side)

    cut = fields.lengths - kept
    sources: np.ndarray | slice = slice(None)
    if cut.any():
        sources = run_indices(fields.starts + cut * (truncation_side == "left"), kept)
    padded = {}
    for key, flat in fields.values.items():
        padded[key] = np.full(mask.shape + flat.shape[1:], fills[key], flat.dtype)
        padded[key][mask] = flat[sources]
    return Padded(as_given(padded), mask, cut > 0)


def round_up(count: int, multiple: int) -> int:
    return count + -count % int(multiple)


def check_strategy(strategy: Any) -> None:
    padded_length(0, strategy, name="strategy")


def padded_length(longest: int, strategy: Any, *, name: str, remedy: str = "") -> int:
    """The length that `strategy`, the argument called `name`, gives to rows of up to `longest`."""
    if isinstance(strategy, str) and strategy in ("longest", "power_of_two"):
        return longest if strategy == "longest" else 1 << max(longest - 1, 0).bit_length()
    try:
        buckets = np.asarray(strategy)
    except ValueError:  # Lists of different lengths, as when two arguments are swapped.
        buckets = np.asarray(None)
    if buckets.dtype.kind not in "iu" or buckets.ndim > 1 or not buckets.size or buckets.min() < 1:
        raise ValueError(
            f"{name} must be 'longest', 'power_of_two', a positive length or a list of them, "
            f"but it is {strategy!r:.60}"
        )
    if longest > buckets.max():
        raise ValueError(f"a row has length {longest}, but {name} is {strategy}. {remedy}".strip())
    return int(buckets[buckets >= longest].min())


def padding_mask(
    lengths: np.ndarray, length: int, side: str, out: np.ndarray | None = None
) -> np.ndarray:
    """bool[rows, length]: true where rows of these lengths lie, with the padding on `side`."""
    narrow = np.min_scalar_type(length)  # The comparison takes time in proportion to its bytes.
    columns = np.arange(length, dtype=narrow)
    columns = columns if side == "right" else columns[::-1].copy()
    return np.less(columns, lengths.astype(narrow)[:, None], out=out)
