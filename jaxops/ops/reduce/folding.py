"""Reducing with any associative function.

`jax.lax.reduce` would not do: it reorders the entries, and it needs an identity. Here each value
carries a flag that says whether it is present, and one that is absent acts as the identity.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import broadcast_alike
from jaxops.ops.arrays import cast, widened
from jaxops.ops.user_functions import call

Flagged = tuple[jax.Array, jax.Array | None]  # None means that all are present.


def fold(
    function: Callable[..., Any],
    x: jax.Array,
    axes: tuple[int, ...],
    keep: jax.Array | None,
    initial: jax.Array | None,
) -> jax.Array:
    """`function` over the kept entries of `axes`, in row-major order."""
    dtype, x = x.dtype, widened(x)
    if keep is not None:
        keep = _as_one_leading_axis(broadcast_alike(x, keep)[1], axes)
    x = _as_one_leading_axis(x, axes)

    combine = functools.partial(_combine, function)
    if not isinstance(length := x.shape[0], int):
        y, present = _in_sequence(combine, (x, keep))
    elif length:
        y, present = _in_pairs(combine, (x, keep))
    else:
        y = jnp.zeros_like(x.sum(0), x.dtype)
        present = jnp.zeros_like(y, bool)

    if initial is not None:
        first = jnp.zeros_like(y) + cast(initial, y.dtype)
        y, _ = combine((first, None if present is None else jnp.ones_like(present)), (y, present))
    elif present is not None:
        y = jnp.where(present, y, jnp.zeros_like(y))
    return cast(y, dtype)


def _as_one_leading_axis(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    moved, count = jnp.moveaxis(x, axes, range(len(axes))), len(axes)
    return moved.reshape(math.prod(moved.shape[:count]), *moved.shape[count:])


def _combine(function: Callable[..., Any], left: Flagged, right: Flagged) -> Flagged:
    (a, has_a), (b, has_b) = left, right
    if has_a is None or has_b is None:
        return _checked(call(function, a, b), a), None
    # Where one is absent `function` gets ones, and its result is dropped, so no NaN comes of it.
    both, one = has_a & has_b, jnp.ones((), a.dtype)
    y = _checked(call(function, jnp.where(both, a, one), jnp.where(both, b, one)), a)
    return jnp.where(both, y, jnp.where(has_a, a, b)), has_a | has_b


def _checked(result: Any, like: jax.Array) -> jax.Array:
    if getattr(result, "shape", None) != like.shape or result.dtype != like.dtype:
        came = jax.typeof(result) if isinstance(result, jax.Array) else type(result).__name__
        raise ValueError(
            f"reduce: `op` must be elementwise and keep the dtype, as jnp.maximum does, but from "
            f"two of {jax.typeof(like)} it made {came}. Cast `x` first if the dtype is to change."
        )
    return result


def _in_pairs(combine: Callable[..., Flagged], entries: Flagged) -> Flagged:
    """Neighbours combine, round after round, so rounding errors grow only with the logarithm."""

    def part(start: int, stop: int, step: int = 1) -> Flagged:
        return jax.tree.map(lambda each: jax.lax.slice_in_dim(each, start, stop, step), entries)

    leftovers = []  # The odd one out of each round, which is to the right of all that go on.
    while (count := len(entries[0])) > 1:
        if count % 2:
            leftovers.append(part(count - 1, count))
        entries = combine(part(0, count - 1, 2), part(1, count, 2))
    whole = functools.reduce(combine, reversed(leftovers), entries)
    return jax.tree.map(lambda each: jax.lax.squeeze(each, [0]), whole)


def _in_sequence(combine: Callable[..., Flagged], entries: Flagged) -> Flagged:
    """For a symbolic length, which gives no number of rounds."""
    x, keep = entries
    keep = jnp.ones_like(x, bool) if keep is None else keep
    nothing: Flagged = jnp.zeros_like(x[0]), jnp.zeros_like(keep[0])
    return jax.lax.scan(lambda *pair: (combine(*pair), None), nothing, (x, keep))[0]
