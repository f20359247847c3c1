"""What the forward and backward ops of softmax share: which axes make up a row."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxops.dispatch import Signature


def signature_over(axes: tuple[int, ...], names: Sequence[str]) -> Signature:
    """Operands and one result that all have the same axes, of which `axes` are reduced."""
    labels = " ".join(["...", *(f"axis{-axis}" for axis in range(min(axes, default=0), 0))])
    reduced = tuple(f"axis{-axis}" for axis in axes)
    return Signature(dict.fromkeys(names, labels), (labels,), reduced)


def along_last_axis(
    function: Callable[..., jax.Array], axes: tuple[int, ...], x: jax.Array, *others: object
) -> jax.Array:
    """`function(x, *others)`, which knows only the last axis, applied over `axes`.

    Each of `others` that is an array has `x`'s rank and broadcasts to it.
    """
    if axes == (-1,):
        return function(x, *others)
    last = tuple(range(-len(axes), 0))
    row_shape = tuple(x.shape[axis] for axis in axes)

    def as_rows(array: object) -> object:
        if not isinstance(array, jax.Array):
            return array
        moved = jnp.moveaxis(array, axes, last)
        leading = moved.shape[: moved.ndim - len(axes)]
        return jnp.broadcast_to(moved, leading + row_shape).reshape(*leading, math.prod(row_shape))

    rows = function(as_rows(x), *map(as_rows, others))
    return jnp.moveaxis(rows.reshape(rows.shape[:-1] + row_shape), last, axes)
