"""Padding rows to one length."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

Strategy = Literal["longest", "power_of_two", "max_length"] | int | Sequence[int]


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


def padding_mask(lengths: np.ndarray, length: int, side: str) -> np.ndarray:
    """bool[rows, length]: true where rows of these lengths lie, with the padding on `side`."""
    columns = np.arange(length, dtype=np.int32)
    return columns < lengths[:, None] if side == "right" else columns >= length - lengths[:, None]


def place(values: np.ndarray, mask: np.ndarray, fill: Any) -> np.ndarray:
    """`values` where `mask` is true, in order, and `fill` elsewhere."""
    padded = np.full(mask.shape + values.shape[1:], fill, values.dtype)
    padded[mask] = values
    return padded
