"""Padding sequences to one length, and grouping them so that little padding is needed."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxops.batching.arguments import check_choice, check_count, generator_for
from jaxops.batching.ragged import Fields, Sequences, as_given, run_indices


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

    _iterates_over_fields: ClassVar[bool] = True  # So it is refused as a list of sequences.

    def __iter__(self) -> Iterator[Any]:
        return iter((self.values, self.mask))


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


def group_by_length(
    lengths: ArrayLike,
    max_tokens: int,
    strategy: Strategy = "longest",
    *,
    multiple_of: int = 1,
    seed: int | None = None,
) -> list[np.ndarray]:
    """Indices of batches that each hold at most `max_tokens` once padded.

    Each index is in one batch. Every batch but one has as many rows as its padded length allows,
    so a strategy with few lengths gives few shapes.

    >>> [batch.tolist() for batch in group_by_length([2, 8, 3, 7, 1], 16)]
    [[1, 3], [2, 0, 4]]

    Args:
        lengths: int `[sequences]`, such as `Ragged.lengths`.
        max_tokens: the most that rows times padded length may be.
        strategy: what will be passed to `pad`.
        multiple_of: likewise.
        seed: shuffles the batches, and sequences of equal length among them. Without it the
            longest come first, so that running out of memory happens at once.
    """
    max_tokens = check_count("max_tokens", max_tokens)
    check_count("multiple_of", multiple_of)
    check_strategy(strategy)
    sizes, generator = _as_lengths(lengths), generator_for(seed)
    order = generator.permutation(len(sizes)) if generator else np.arange(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]

    batches = []
    while len(order):
        longest = int(sizes[order[0]])
        remedy = f"Cut or drop sequence {order[0]}."
        length = padded_length(longest, strategy, name="strategy", remedy=remedy)
        length = round_up(length, multiple_of)
        if length > max_tokens:
            raise ValueError(
                f"sequence {order[0]} alone has length {length} once padded, but max_tokens is "
                f"{max_tokens}"
            )
        rows = max_tokens // max(length, 1)
        batches.append(order[:rows])
        order = order[rows:]
    if generator:
        return [batches[index] for index in generator.permutation(len(batches))]
    return batches


def _as_lengths(lengths: ArrayLike) -> np.ndarray:
    rule = "lengths must hold one integer a sequence, such as [len(s) for s in sequences]"
    try:
        sizes = np.asarray(lengths)
    except ValueError:
        raise TypeError(f"{rule}, but it holds sequences") from None
    if sizes.ndim != 1 or (sizes.size and sizes.dtype.kind not in "iu"):
        raise TypeError(f"{rule}, but it is {sizes.dtype}{list(sizes.shape)}")
    if sizes.min(initial=0) < 0:
        raise ValueError(f"lengths must not be negative, but one is {sizes.min()}")
    return sizes.astype(np.int64)
