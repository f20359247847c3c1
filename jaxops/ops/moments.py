"""Means and variances under a mask, for `reduce` and `batch_norm`.

`keep` is None or a boolean array of `x`'s rank. Results keep the reduced axes, with size 1.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Moments(NamedTuple):
    """The mean is `pivot + correction`. Subtract them one at a time, for accuracy."""

    kept: jax.Array
    pivot: jax.Array
    correction: jax.Array
    variance: jax.Array


def masked(x: jax.Array, keep: jax.Array | None, fill: ArrayLike = 0) -> jax.Array:
    return x if keep is None else jnp.where(keep, x, jnp.asarray(fill, x.dtype))


def count_kept(x: jax.Array, axes: Sequence[int], keep: jax.Array | None) -> jax.Array:
    """How many entries are kept along `axes`, as a float of `x`'s precision."""
    dtype = jnp.finfo(x.dtype).dtype
    broadcast_sizes = [x.shape[axis] for axis in axes if keep is None or keep.shape[axis] == 1]
    repeats = math.prod(
        (jnp.asarray(size, dtype) for size in broadcast_sizes), start=jnp.ones((), dtype)
    )
    if keep is None:
        return jnp.broadcast_to(repeats, (1,) * x.ndim)
    return keep.sum(axes, dtype=jnp.int32, keepdims=True).astype(dtype) * repeats


def average(total: jax.Array, count: jax.Array) -> jax.Array:
    """`total / count`, or zero where the count is zero."""
    return total / jnp.maximum(count, 1).astype(total.dtype)


def moments(
    x: jax.Array, axes: Sequence[int], keep: jax.Array | None, axis_name: Hashable = None
) -> Moments:
    """The count, mean and variance, by the corrected two-pass algorithm.

    The first pass estimates the mean (the pivot). The second sums the deviations from it, which
    also measures its rounding error. The results hold for any pivot, so it needs no gradient.
    """

    def total(values: jax.Array) -> jax.Array:
        return values.sum(axes, keepdims=True)

    def across_devices(*values: jax.Array) -> tuple[jax.Array, ...]:
        return values if axis_name is None else jax.lax.psum(values, axis_name)

    x = masked(x, keep)
    count, rough_sum = across_devices(count_kept(x, axes, keep), total(jax.lax.stop_gradient(x)))
    pivot = average(rough_sum, count)
    centred = masked(x - pivot, keep)
    deviations, squares = across_devices(total(centred), total(_squared(centred)))
    correction = average(deviations, count)
    variance = average(squares, count) - _squared(correction)
    return Moments(count, pivot, correction, jnp.where(variance < 0, 0, variance))


def _squared(x: jax.Array) -> jax.Array:
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)
