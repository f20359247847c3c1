"""Batches of sequences of like length, so that little of each is padding."""

import numpy as np
from numpy.typing import ArrayLike

from jaxops.batching.arguments import check_count, generator_for
from jaxops.batching.padding import Strategy, check_strategy, padded_length, round_up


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
