"""The reductions that have names, on XLA's own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.ops.arrays import accumulator_dtype, cast, widened
from jaxops.ops.moments import average, count_of, masked, moments

NAMES = ("sum", "mean", "max", "min", "var", "std")


@functools.partial(jax.jit, static_argnames=("name", "axes", "ddof"))
def by_name(
    x: jax.Array,
    keep: jax.Array | None,
    initial: jax.Array | None,
    *,
    name: str,
    axes: tuple[int, ...],
    ddof: float,
) -> jax.Array:
    if name in ("max", "min"):
        return jax.lax.squeeze(_extreme(x, keep, initial, name, axes), axes)
    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    dtype = x.dtype if is_inexact or name == "sum" else jnp.result_type(float)
    wide = cast(x, accumulator_dtype(dtype))
    if name == "sum":
        y = masked(wide, keep).sum(axes, keepdims=True)  # Under x64 this widens integers again.
        y = y if initial is None else y + cast(initial, y.dtype)
        dtype = dtype if is_inexact else y.dtype
    elif name == "mean":
        y = average(masked(wide, keep).sum(axes, keepdims=True), count_of(wide, axes, keep))
    else:
        y, dtype = _spread(wide, keep, name, axes, ddof), jnp.finfo(dtype).dtype
    return jax.lax.squeeze(cast(y, dtype), axes)


def _spread(
    x: jax.Array, keep: jax.Array | None, name: str, axes: tuple[int, ...], ddof: float
) -> jax.Array:
    count, _, _, variance = moments(x, axes, keep)
    if ddof:
        enough = count > ddof
        variance *= jnp.where(enough, count, 0) / jnp.where(enough, count - ddof, 1)
    if name == "var":
        return variance
    is_flat = variance == 0  # Where the root has an infinite slope.
    return jnp.where(is_flat, 0, jnp.sqrt(jnp.where(is_flat, 1, variance)))


def _extreme(
    x: jax.Array, keep: jax.Array | None, initial: Any, name: str, axes: tuple[int, ...]
) -> jax.Array:
    dtype, x = x.dtype, widened(x)  # The derivative counts ties, in the dtype of `x`.
    of_nothing = jnp.zeros((), x.dtype) if initial is None else cast(initial, x.dtype)
    if any(x.shape[axis] == 0 for axis in axes):
        return cast(jnp.zeros_like(x.sum(axes, keepdims=True), x.dtype) + of_nothing, dtype)

    over_axes, of_two = (jnp.max, jnp.maximum) if name == "max" else (jnp.min, jnp.minimum)
    y = over_axes(masked(x, keep, range_of(x.dtype)[name == "min"]), axes, keepdims=True)
    if initial is not None:
        y = of_two(y, of_nothing)
    if keep is not None:
        y = jnp.where(keep.any(axes, keepdims=True), y, of_nothing)
    return cast(y, dtype)


def range_of(dtype: Any) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (-jnp.inf, jnp.inf) if jnp.issubdtype(dtype, jnp.floating) else (False, True)
