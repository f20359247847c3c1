"""`reduce`: the public function and its checks."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.dispatch import broadcast_alike
from jaxops.ops.arrays import accumulator_dtype, axis_labels, cast, widened
from jaxops.ops.moments import average, count_of, masked, moments
from jaxops.ops.user_functions import call


def reduce(
    x: ArrayLike,
    op: str | Callable[[jax.Array, jax.Array], jax.Array],
    axis: int | Sequence[int] | None = None,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    ddof: float = 0,
) -> jax.Array:
    """Reduce `x` over `axis`, with half precision accumulated in float32.

    >>> reduce(jnp.array([-3.0, jnp.nan, -1.0]), "max", where=jnp.array([1, 0, 1]))
    Array(-1., dtype=float32)

    Args:
        x: an array of numbers or booleans.
        op: "sum", "mean", "max", "min", "var", "std", or an elementwise function of two arrays.
            That must be associative; it need not commute, nor have an identity.
        axis: an axis, a tuple of axes, or None for all.
        where: a mask that broadcasts to `x`; true means keep. The rest, even NaN, reaches neither
            the result nor its gradient. Where nothing is kept the result is `initial`, or else
            zero.
        keepdims: keep the reduced axes, with size 1.
        initial: a scalar that counts as one more entry, before the first. Not for "mean", "var" and
            "std".
        ddof: "var" and "std" divide by the count less this, and are zero if that is not positive.
    """
    if not callable(op) and not (isinstance(op, str) and op in NAMES):
        error = ValueError if isinstance(op, str) else TypeError
        raise error(
            f"reduce: `op` is {op!r}, but must be one of {NAMES} or a function of two arrays."
        )
    x = _checks.array("reduce", "x", x)
    if op in ("max", "min") and jnp.iscomplexobj(x):
        raise TypeError(f'reduce: `x` has dtype {x.dtype}, but "{op}" needs real numbers.')
    axes = _checks.axes("reduce", axis, x.shape)
    keep = _checks.where("reduce", where, x)
    keepdims = _checks.flag("reduce", "keepdims", keepdims)
    start, ddof = _initial(op, initial, x), _ddof(op, ddof)

    given = {"x": x, "keep": keep, "start": start}
    operands = {name: each for name, each in given.items() if each is not None}
    gathered = {str(axis) for axis in axes} if callable(op) else set()  # Slices cannot be split.
    labels = [
        tuple(None if label in gathered else label for label in axis_labels(each))
        for each in operands.values()
    ]
    aligned = dispatch.align_labelled(operands, labels)
    x, keep, start = aligned["x"], aligned.get("keep"), aligned.get("start")
    if callable(op):
        y = fold(op, x, axes, keep, start)
    else:
        y = by_name(x, keep, start, name=op, axes=axes, ddof=ddof)
    return jax.lax.expand_dims(y, axes) if keepdims else y


def _initial(op: Any, value: Any, x: jax.Array) -> jax.Array | None:
    if value is None:
        return None
    if op in ("mean", "var", "std"):
        raise ValueError(f'reduce: `initial` is given, but "{op}" takes none. Leave it out.')
    initial = _checks.array("reduce", "initial", value)
    if initial.ndim:
        raise ValueError(f"reduce: `initial` has shape {initial.shape}, but must be a scalar.")
    for kind in (jnp.inexact, jnp.complexfloating):
        if jnp.issubdtype(initial.dtype, kind) and not jnp.issubdtype(x.dtype, kind):
            raise TypeError(
                f"reduce: `initial` has dtype {initial.dtype}, but must be a value that `x`, of "
                f"dtype {x.dtype}, can hold. Cast one of them."
            )
    if not isinstance(value, jax.core.Tracer) and not jnp.issubdtype(x.dtype, jnp.inexact):
        held = jax.eval_shape(jnp.sum, x).dtype if op == "sum" else x.dtype
        least, most = range_of(held)
        if not least <= np.asarray(value).item() <= most:
            raise ValueError(
                f"reduce: `initial` is {value}, but the result, of dtype {held}, holds only "
                f"{least} to {most}."
            )
    return initial


def _ddof(op: Any, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"reduce: `ddof` is {value!r}, but must be a Python number. "
            "Under jax.jit, make it a static argument."
        )
    if not float(value) >= 0:
        raise ValueError(f"reduce: `ddof` is {value}, but must not be negative.")
    if value and op not in ("var", "std"):
        raise ValueError(f'reduce: `ddof` is {value}, but only "var" and "std" take one.')
    return float(value)


# The reductions that have names, on XLA's own.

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


# Reducing with any associative function.
#
# `jax.lax.reduce` would not do: it reorders the entries, and it needs an identity. Here each value
# carries a flag that says whether it is present, and one that is absent acts as the identity.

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
