"""One scale, bias or mask for an op, from the several arrays that a group reads."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops.ops.arrays import accumulator_dtype


def numbered(stem: str, arrays: dict[str, jax.Array]) -> list[jax.Array]:
    """Those named `stem0`, `stem1` and so on."""
    return [array for name, array in arrays.items() if name.rstrip("0123456789") == stem]


def total_scale(scales: Sequence[jax.Array], divides: Sequence[bool], dtype: np.dtype) -> Any:
    wide = [scale.astype(accumulator_dtype(dtype)) for scale in scales]
    return math.prod(1 / x if invert else x for x, invert in zip(wide, divides, strict=True))


def total_bias(biases: Sequence[jax.Array], factors: Sequence[float], dtype: np.dtype) -> Any:
    if tuple(factors) in ((), (1.0,)):
        return biases[0] if biases else None
    wide = (bias.astype(accumulator_dtype(dtype)) for bias in biases)
    return functools.reduce(operator.add, map(operator.mul, wide, factors))


def total_mask(arrays: Sequence[jax.Array], negated: Sequence[bool]) -> jax.Array | None:
    """The mask that the arrays of some conditions make."""
    masks = [
        ~x.astype(bool) if flip else x.astype(bool) for x, flip in zip(arrays, negated, strict=True)
    ]
    return functools.reduce(operator.and_, masks) if masks else None
