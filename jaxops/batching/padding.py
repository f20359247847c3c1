"""Padding rows to one length."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxops.batching.arguments import check_choice, check_count
from jaxops.batching.fields import Fields, Sequences, as_given
from jaxops.batching.ragged import run_indices

Strategy = Literal["longest", "power_of_two", "max_length"] | int | Sequence[int]
Side = Literal["left", "right"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """Sequences in rows of one length. A pytree, which unpacks as `values, mask`.

    Attributes:
        values: `[rows, length, ...]`, or a dict of such arrays.
        mask: bool `[rows, length]`, false on padding.
        truncated: bool `[rows]`: the sequence was cut.
    """

    values: Any
    mask: Any
    truncated: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.values, self.mask))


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
    padded_length(0, strategy, name="strategy")  # Refuse a bad strategy before the work.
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
    padded = {key: place(flat[sources], mask, fills[key]) for key, flat in fields.values.items()}
    return Padded(as_given(padded), mask, cut > 0)


def round_up(count: int, multiple: int) -> int:
    return count + -count % int(multiple)


def padded_length(longest: int, strategy: Any, *, name: str, remedy: str = "") -> int:
    """The length that `strategy`, the argument called `name`, gives to rows of up to `longest`."""
    if isinstance(strategy, str) and strategy in ("longest", "power_of_two"):
        return longest if strategy == "longest" else 1 << max(longest - 1, 0).bit_length()
    buckets = np.asarray(strategy)
    if buckets.dtype.kind not in "iu" or buckets.ndim > 1 or not buckets.size or buckets.min() < 1:
        raise ValueError(
            f"{name} must be 'longest', 'power_of_two', a positive length or a list of them, "
            f"but it is {strategy!r}"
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


def place(values: np.ndarray, mask: np.ndarray, fill: Any) -> np.ndarray:
    """`values` where `mask` is true, in order, and `fill` elsewhere."""
    padded = np.full(mask.shape + values.shape[1:], fill, values.dtype)
    padded[mask] = values
    return padded
