"""Means and variances under a mask, for `reduce` and `batch_norm`.

`keep` is None or a boolean array of `x`'s rank. Results keep the reduced axes, with size 1.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Moments(NamedTuple):
    """The mean is `pivot + excess`. Subtracting the two in turn loses less than their sum would."""

    kept: jax.Array
    pivot: jax.Array
    excess: jax.Array
    variance: jax.Array


def masked(x: jax.Array, keep: jax.Array | None, fill: Any = 0) -> jax.Array:
    return x if keep is None else jnp.where(keep, x, jnp.asarray(fill, x.dtype))


def count_of(x: jax.Array, axes: Sequence[int], keep: jax.Array | None) -> jax.Array:
    """How many entries are kept, as a real number as wide as `x`."""
    dtype = jnp.finfo(x.dtype).dtype
    alike = [x.shape[axis] for axis in axes if keep is None or keep.shape[axis] == 1]
    repeats = math.prod((jnp.asarray(size, dtype) for size in alike), start=jnp.ones((), dtype))
    if keep is None:
        return jnp.broadcast_to(repeats, (1,) * x.ndim)
    return keep.sum(axes, dtype=jnp.int32, keepdims=True).astype(dtype) * repeats


def average(total: jax.Array, count: jax.Array) -> jax.Array:
    """Zero for a total of nothing."""
    return total / jnp.maximum(count, 1).astype(total.dtype)


def moments(
    x: jax.Array, axes: Sequence[int], keep: jax.Array | None, axis_name: Any = None
) -> Moments:
    """Two passes: the first finds a pivot near the mean, and the second sums around it.

    The pivot is itself off by the rounding of a long sum, which the second pass measures and takes
    out. So the results hold for any pivot, and no derivative need flow through it.
    """

    def total(values: jax.Array) -> jax.Array:
        return values.sum(axes, keepdims=True)

    def everywhere(*values: jax.Array) -> Any:
        return values if axis_name is None else jax.lax.psum(values, axis_name)

    x = masked(x, keep)
    count, rough = everywhere(count_of(x, axes, keep), total(jax.lax.stop_gradient(x)))
    pivot = average(rough, count)
    centred = masked(x - pivot, keep)
    linear, squares = everywhere(total(centred), total(_squared(centred)))
    excess = average(linear, count)
    variance = average(squares, count) - _squared(excess)
    return Moments(count, pivot, excess, jnp.where(variance < 0, 0, variance))


def _squared(x: jax.Array) -> jax.Array:
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)
