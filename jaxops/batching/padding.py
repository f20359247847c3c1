"""Padding sequences to one length, and grouping them so that little padding is needed."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args, overload

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxops import _checks
from jaxops.batching.ragged import (
    Array,
    EitherArray,
    Fields,
    PadValue,
    Sequences,
    run_indices,
    unwrap_unnamed,
)

PadStrategy = Literal["longest", "power_of_two"] | int | Sequence[int]
Strategy = PadStrategy | Literal["max_length"]  # What `text.tokenize` takes.
Side = Literal["left", "right"]

# An array, or a dict of arrays if the sequences were given as a dict.
Values = TypeVar("Values", bound=Array | Mapping[str, Array], covariant=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded(Generic[Values]):
    """Sequences padded to one length. A pytree, which also unpacks as `values, mask`.

    Attributes:
        values: `[rows, length, ...]`, or a dict of such arrays.
        mask: bool `[rows, length]`, false on padding.
        truncated: bool `[rows]`, true where the sequence was truncated.
    """

    values: Values
    mask: EitherArray
    truncated: EitherArray | None = None

    _iterates_over_fields: ClassVar[bool] = True  # So it is refused as a list of sequences.

    def __iter__(self) -> Iterator[Any]:  # An iterator cannot give each item its own type.
        return iter((self.values, self.mask))


@overload
def pad(  # type: ignore[overload-overlap]
    sequences: Mapping[str, Sequences],
    strategy: PadStrategy = ...,
    *,
    multiple_of: int = ...,
    value: PadValue = ...,
    side: Side = ...,
    truncate: bool = ...,
    truncation_side: Side = ...,
) -> Padded[dict[str, np.ndarray]]: ...
@overload
def pad(
    sequences: Sequences,
    strategy: PadStrategy = ...,
    *,
    multiple_of: int = ...,
    value: PadValue = ...,
    side: Side = ...,
    truncate: bool = ...,
    truncation_side: Side = ...,
) -> Padded[np.ndarray]: ...
def pad(
    sequences: Sequences | Mapping[str, Sequences],
    strategy: PadStrategy = "longest",
    *,
    multiple_of: int = 1,
    value: PadValue = 0,
    side: Side = "right",
    truncate: bool = False,
    truncation_side: Side = "right",
) -> Padded:
    """Pad sequences along their first axis, into NumPy arrays. Call it outside `jit`.

    >>> pad([[1, 2, 3], [4]], "power_of_two").values.tolist()
    [[1, 2, 3, 0], [4, 0, 0, 0]]

    Args:
        sequences: a list of arrays `[length, ...]`, a `Ragged`, or a dict of those with matching
            lengths.
        strategy: `"longest"`, `"power_of_two"`, a fixed length, or a list of bucket lengths, of
            which the shortest that fits is used.
        multiple_of: round the strategy's length up to a multiple of this.
        value: what to pad with. A dict gives a value for each field it names; the others get 0.
        side: where the padding goes.
        truncate: truncate and flag a sequence that is too long for the strategy. Otherwise that is
            an error.
        truncation_side: the end that loses tokens.
    """
    _checks.integer("pad", "multiple_of", multiple_of, least=1)
    _checks.choice("pad", "side", side, get_args(Side))
    _checks.choice("pad", "truncation_side", truncation_side, get_args(Side))
    padded_length("pad", "strategy", strategy, 0)  # Refuse a bad one before the work.
    fields = Fields.read("pad", sequences)
    pad_values = fields.pad_values("pad", value)

    kept = fields.lengths
    if truncate and not isinstance(strategy, str):
        kept = np.minimum(kept, int(np.max(strategy)))
    longest = int(kept.max(initial=0))
    fix = f"Pass truncate=True to truncate sequence {kept.argmax()}." if longest else ""
    length = padded_length("pad", "strategy", strategy, longest, fix)
    mask = padding_mask(kept, round_up(length, multiple_of), side)

    dropped = fields.lengths - kept
    kept_tokens: np.ndarray | slice = slice(None)
    if dropped.any():
        kept_tokens = run_indices(fields.starts + dropped * (truncation_side == "left"), kept)
    padded = {}
    for key, flat in fields.values.items():
        padded[key] = np.full(mask.shape + flat.shape[1:], pad_values[key], flat.dtype)
        padded[key][mask] = flat[kept_tokens]
    values: Any = unwrap_unnamed(padded)
    return Padded(values, mask, dropped > 0)


def group_by_length(
    lengths: ArrayLike,
    max_tokens: int,
    strategy: PadStrategy = "longest",
    *,
    multiple_of: int = 1,
    seed: int | None = None,
) -> list[np.ndarray]:
    """Group sequences of similar length into batches of at most `max_tokens`, padding included.

    It returns each batch's indices, and every index is in one batch. Every batch but one has as
    many rows as its padded length allows, so a strategy with few lengths gives few shapes.

    >>> [batch.tolist() for batch in group_by_length([2, 8, 3, 7, 1], 16)]
    [[1, 3], [2, 0, 4]]

    Args:
        lengths: int `[sequences]`, such as `Ragged.lengths`.
        max_tokens: the limit on a batch's rows times its padded length.
        strategy: the one that you will pass to `pad`.
        multiple_of: the one that you will pass to `pad`.
        seed: shuffles the batches, and which batch sequences of equal length go to. Without it the
            longest come first, so that a job that will run out of memory does so at once.
    """
    max_tokens = _checks.integer("group_by_length", "max_tokens", max_tokens, least=1)
    _checks.integer("group_by_length", "multiple_of", multiple_of, least=1)
    padded_length("group_by_length", "strategy", strategy, 0)  # Refuse a bad one before the work.
    sizes, generator = _as_lengths(lengths), random_generator("group_by_length", seed)
    order = generator.permutation(len(sizes)) if generator else np.arange(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]

    batches = []
    while len(order):
        longest = int(sizes[order[0]])
        fix = f"Truncate or drop sequence {order[0]}."
        length = padded_length("group_by_length", "strategy", strategy, longest, fix)
        length = round_up(length, multiple_of)
        if length > max_tokens:
            found = f"is {max_tokens}"
            rule = f"be at least {length}, the padded length of sequence {order[0]}"
            raise ValueError(_checks.message("group_by_length", "max_tokens", found, rule))
        rows = max_tokens // max(length, 1)
        batches.append(order[:rows])
        order = order[rows:]
    if generator:
        return [batches[index] for index in generator.permutation(len(batches))]
    return batches


def _as_lengths(lengths: ArrayLike) -> np.ndarray:
    def message(found: str, rule: str) -> str:
        return _checks.message("group_by_length", "lengths", found, rule)

    rule = "hold one integer for each sequence, such as [len(s) for s in sequences]"
    try:
        sizes = np.asarray(lengths)
    except ValueError:
        raise TypeError(message("holds sequences", rule)) from None
    if sizes.ndim != 1 or (sizes.size and sizes.dtype.kind not in "iu"):
        raise TypeError(message(f"is {sizes.dtype}{list(sizes.shape)}", rule))
    if sizes.min(initial=0) < 0:
        raise ValueError(message(f"holds {sizes.min()}", "not be negative"))
    if sizes.max(initial=0) > np.iinfo(np.int64).max:
        raise ValueError(message(f"holds {sizes.max()}", "fit in int64"))
    return sizes.astype(np.int64)


def random_generator(function: str, seed: int | None) -> np.random.Generator | None:
    if seed is None:
        return None
    return np.random.default_rng(_checks.integer(function, "seed", seed, least=0))


def round_up(count: int, multiple: int) -> int:
    return count + -count % int(multiple)


def padded_length(function: str, name: str, strategy: object, longest: int, fix: str = "") -> int:
    """The length that `strategy`, the argument called `name`, gives to rows of up to `longest`."""
    if isinstance(strategy, str) and strategy in ("longest", "power_of_two"):
        return longest if strategy == "longest" else 1 << max(longest - 1, 0).bit_length()
    try:
        buckets = np.asarray(strategy)
    except ValueError:  # Lists of different lengths, as when two arguments are swapped.
        buckets = np.asarray(None)
    if buckets.dtype.kind not in "iu" or buckets.ndim > 1 or not buckets.size or buckets.min() < 1:
        rule = "be 'longest', 'power_of_two', a positive length or a list of them"
        raise ValueError(_checks.message(function, name, f"is {strategy!r:.60}", rule))
    if longest > buckets.max():
        rule = f"fit a row of length {longest}"
        raise ValueError(_checks.message(function, name, f"is {strategy}", rule, fix))
    return int(buckets[buckets >= longest].min())


def padding_mask(
    lengths: np.ndarray, length: int, side: Side, out: np.ndarray | None = None
) -> np.ndarray:
    """bool `[rows, length]`, true on the tokens of rows of these `lengths` padded on `side`."""
    dtype = np.min_scalar_type(length)  # The narrower the dtype, the faster the comparison.
    columns = np.arange(length, dtype=dtype)
    columns = columns if side == "right" else columns[::-1].copy()
    return np.less(columns, lengths.astype(dtype)[:, None], out=out)
