"""Adapters to the softmax kernels, which reduce the last axis only."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops.dispatch import Results
from jaxops.ops.mosaic import mosaic_kernel
from jaxops.ops.softmax.xla import Axes, JacobianOptions, SoftmaxOptions, keep_mask
from pallas_kernels.rows import softmax, softmax_backward


def _forward(
    launch: Callable[..., jax.Array],
    options: SoftmaxOptions,
    x: jax.Array,
    where: jax.Array | None = None,
    bias: jax.Array | None = None,
    scale: jax.Array | None = None,
    positions: jax.Array | None = None,
) -> Results:
    # The kernel's causal mask numbers the queries from zero along axis -2. That is wrong for a
    # shard of the queries, or after the axes are moved, so those get an explicit mask.
    is_causal = positions is not None and options.axes == (-1,) and x.shape[-2] == options.queries
    if positions is not None and not is_causal:
        where = keep_mask(x, where, positions)
    launch = functools.partial(launch, is_causal=is_causal, log=options.log)
    scale_or_number = options.scale if scale is None else scale
    return (_over_axes(launch, options.axes, x, where, bias, scale_or_number),)


def _jacobian_product(
    launch: Callable[..., jax.Array],
    options: JacobianOptions,
    tangent: jax.Array,
    y: jax.Array,
    *,
    backward: bool,
) -> Results:
    launch = functools.partial(launch, log=options.log, tangent=not backward)
    return (_over_axes(launch, options.axes, jnp.broadcast_to(y, tangent.shape), tangent),)


def _over_axes(
    function: Callable[..., jax.Array], axes: Axes, x: jax.Array, *others: object
) -> jax.Array:
    """`function(x, *others)`, with `axes` moved to the end and flattened into one.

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


FORWARD = mosaic_kernel(softmax, _forward)
TANGENT = mosaic_kernel(softmax_backward, functools.partial(_jacobian_product, backward=False))
BACKWARD = mosaic_kernel(softmax_backward, functools.partial(_jacobian_product, backward=True))
