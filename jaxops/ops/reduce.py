"""`reduce`: masked reductions, by name or with any associative function, in plain JAX."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks, dispatch
from jaxops.dispatch import broadcast_alike
from jaxops.ops.arrays import accumulator_dtype, axis_labels, cast, widened
from jaxops.ops.moments import average, count_kept, masked, moments
from jaxops.ops.user_functions import call

Reduction = Literal["sum", "mean", "max", "min", "var", "std"]
BinaryFunction = Callable[[jax.Array, jax.Array], jax.Array]

_NAMES = get_args(Reduction)
_message = functools.partial(_checks.message, "reduce")


def reduce(
    x: ArrayLike,
    op: Reduction | Callable[[jax.Array, jax.Array], jax.Array],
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
            The function must be associative, but needs neither commutativity nor an identity.
        axis: an axis, a tuple of axes, or None for all.
        where: a mask that broadcasts to `x`; true means keep. Masked entries, even NaN, affect
            neither the result nor its gradient. If all are masked the result is `initial`, or else
            zero.
        keepdims: keep the reduced axes, with size 1.
        initial: a scalar that counts as one more entry, before the first. Not for "mean", "var" and
            "std".
        ddof: "var" and "std" divide by `count - ddof`, and are zero if that is not positive.
    """
    if not callable(op) and not (isinstance(op, str) and op in _NAMES):
        error = ValueError if isinstance(op, str) else TypeError
        raise error(_message("op", f"is {op!r}", f"be one of {_NAMES} or a function of two arrays"))
    x = _checks.array("reduce", "x", x)
    if op in ("max", "min") and jnp.iscomplexobj(x):
        rule = f'not be complex: "{op}" needs real numbers'
        raise TypeError(_message("x", f"has dtype {x.dtype}", rule))
    axes = _checks.axes("reduce", axis, x.shape)
    keep = _checks.where("reduce", where, x)
    keepdims = _checks.flag("reduce", "keepdims", keepdims)
    start, ddof = _initial(op, initial, x), _ddof(op, ddof)

    given = {"x": x, "keep": keep, "start": start}
    operands = {name: each for name, each in given.items() if each is not None}
    # A custom reduction slices along its axes, so those cannot stay sharded.
    gathered = {str(axis) for axis in axes} if callable(op) else set()
    labels = [
        tuple(None if label in gathered else label for label in axis_labels(each))
        for each in operands.values()
    ]
    aligned = dispatch.align_labelled(operands, labels)
    x, keep, start = aligned["x"], aligned.get("keep"), aligned.get("start")
    if callable(op):
        y = _custom_reduction(op, x, axes, keep, start)
    else:
        y = _named_reduction(x, keep, start, name=op, axes=axes, ddof=ddof)
    return jax.lax.expand_dims(y, axes) if keepdims else y


def _initial(op: object, value: ArrayLike | None, x: jax.Array) -> jax.Array | None:
    if value is None:
        return None
    if op in ("mean", "var", "std"):
        raise ValueError(_message("initial", "is given", f'be left out: "{op}" takes none'))
    initial = _checks.array("reduce", "initial", value)
    if initial.ndim:
        raise ValueError(_message("initial", f"has shape {initial.shape}", "be a scalar"))
    for kind in (jnp.inexact, jnp.complexfloating):
        if jnp.issubdtype(initial.dtype, kind) and not jnp.issubdtype(x.dtype, kind):
            found = f"has dtype {initial.dtype}"
            rule = f"be a value that `x`, of dtype {x.dtype}, can hold"
            raise TypeError(_message("initial", found, rule, "Cast one of them."))
    if not isinstance(value, jax.core.Tracer) and not jnp.issubdtype(x.dtype, jnp.inexact):
        dtype = jax.eval_shape(jnp.sum, x).dtype if op == "sum" else x.dtype
        least, most = _dtype_range(dtype)
        if not least <= np.asarray(value).item() <= most:
            rule = f"fit the result, whose dtype, {dtype}, holds only {least} to {most}"
            raise ValueError(_message("initial", f"is {value}", rule))
    elif op != "sum" and all(jnp.issubdtype(each.dtype, jnp.integer) for each in (x, initial)):
        # A traced value cannot be refused. It saturates, since a cast would wrap it.
        (least, most), own = _dtype_range(x.dtype), jnp.iinfo(initial.dtype)
        initial = jnp.clip(initial, max(least, own.min), min(most, own.max))
    return initial


def _ddof(op: object, value: object) -> float:
    ddof = _checks.number("reduce", "ddof", value, least=0, allow_bool=False)
    if ddof and op not in ("var", "std"):
        raise ValueError(_message("ddof", f"is {value}", "be 0", 'Only "var" and "std" take one.'))
    return ddof


# Named reductions


# Not `eager.as_one_program`: without a `jit` here, tracing and an eager `grad` are slower.
@functools.partial(jax.jit, static_argnames=("name", "axes", "ddof"))
def _named_reduction(
    x: jax.Array,
    keep: jax.Array | None,
    initial: jax.Array | None,
    *,
    name: Reduction,
    axes: tuple[int, ...],
    ddof: float,
) -> jax.Array:
    if name in ("max", "min"):
        return jax.lax.squeeze(_max_or_min(x, keep, initial, name, axes), axes)
    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    dtype = x.dtype if is_inexact or name == "sum" else jnp.result_type(float)
    wide = cast(x, accumulator_dtype(dtype))
    if name == "sum":
        y = masked(wide, keep).sum(axes, keepdims=True)  # Under x64 this widens integers again.
        y = y if initial is None else y + cast(initial, y.dtype)
        dtype = dtype if is_inexact else y.dtype
    elif name == "mean":
        y = average(masked(wide, keep).sum(axes, keepdims=True), count_kept(wide, axes, keep))
    else:
        y, dtype = _var_or_std(wide, keep, name, axes, ddof), jnp.finfo(dtype).dtype
    return jax.lax.squeeze(cast(y, dtype), axes)


def _var_or_std(
    x: jax.Array, keep: jax.Array | None, name: Reduction, axes: tuple[int, ...], ddof: float
) -> jax.Array:
    count, _, _, variance = moments(x, axes, keep)
    if ddof:
        enough = count > ddof
        variance *= jnp.where(enough, count, 0) / jnp.where(enough, count - ddof, 1)
    if name == "var":
        return variance
    is_zero = variance == 0  # The gradient of sqrt is infinite there.
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variance)))


def _max_or_min(
    x: jax.Array,
    keep: jax.Array | None,
    initial: jax.Array | None,
    name: Reduction,
    axes: tuple[int, ...],
) -> jax.Array:
    dtype, x = x.dtype, widened(x)  # The gradient counts ties, which half precision cannot do.
    if_empty = jnp.zeros((), x.dtype) if initial is None else cast(initial, x.dtype)
    if any(x.shape[axis] == 0 for axis in axes):
        return cast(jnp.zeros_like(x.sum(axes, keepdims=True), x.dtype) + if_empty, dtype)

    over_axes, of_two = (jnp.max, jnp.maximum) if name == "max" else (jnp.min, jnp.minimum)
    y = over_axes(masked(x, keep, _dtype_range(x.dtype)[name == "min"]), axes, keepdims=True)
    if initial is not None:
        y = of_two(y, if_empty)
    if keep is not None:
        y = jnp.where(keep.any(axes, keepdims=True), y, if_empty)
    return cast(y, dtype)


def _dtype_range(dtype: DTypeLike) -> tuple[float, float]:
    """The lowest and the highest value of `dtype`."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (-jnp.inf, jnp.inf) if jnp.issubdtype(dtype, jnp.floating) else (False, True)


# Custom reductions. `jax.lax.reduce` reorders the entries and needs an identity element, so it is
# not used. Instead each value carries a mask, and a masked value acts as the identity.

Masked = tuple[jax.Array, jax.Array | None]  # Values, and which are present. None means all.


def _custom_reduction(
    function: BinaryFunction,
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
        y, present = _reduce_sequentially(combine, (x, keep))
    elif length:
        y, present = _reduce_pairwise(combine, (x, keep))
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


def _combine(function: BinaryFunction, left: Masked, right: Masked) -> Masked:
    (a, has_a), (b, has_b) = left, right
    if has_a is None or has_b is None:
        return _check_result(call(function, a, b), a), None
    # Where either is masked, `function` gets ones and its result is dropped, so it makes no NaN.
    both, one = has_a & has_b, jnp.ones((), a.dtype)
    y = _check_result(call(function, jnp.where(both, a, one), jnp.where(both, b, one)), a)
    return jnp.where(both, y, jnp.where(has_a, a, b)), has_a | has_b


def _check_result(result: jax.Array, like: jax.Array) -> jax.Array:
    if getattr(result, "shape", None) != like.shape or result.dtype != like.dtype:
        found = jax.typeof(result) if isinstance(result, jax.Array) else type(result).__name__
        raise ValueError(
            f"reduce: `op` must be elementwise and keep the dtype, as jnp.maximum does, but from "
            f"two of {jax.typeof(like)} it made {found}. Cast `x` first if the dtype is to change."
        )
    return result


def _reduce_pairwise(combine: Callable[..., Masked], entries: Masked) -> Masked:
    """A tree reduction over axis 0. Its rounding error grows with the log of the length."""

    def part(start: int, stop: int, step: int = 1) -> Masked:
        return jax.tree.map(lambda each: jax.lax.slice_in_dim(each, start, stop, step), entries)

    leftovers = []  # Each round's unpaired last entry. These are combined at the end, in order.
    while (count := len(entries[0])) > 1:
        if count % 2:
            leftovers.append(part(count - 1, count))
        entries = combine(part(0, count - 1, 2), part(1, count, 2))
    whole = functools.reduce(combine, reversed(leftovers), entries)
    return jax.tree.map(lambda each: jax.lax.squeeze(each, [0]), whole)


def _reduce_sequentially(combine: Callable[..., Masked], entries: Masked) -> Masked:
    """A scan over axis 0, for a symbolic length, where the depth of a tree is unknown."""
    x, keep = entries
    keep = jnp.ones_like(x, bool) if keep is None else keep
    initial: Masked = jnp.zeros_like(x[0]), jnp.zeros_like(keep[0])
    return jax.lax.scan(lambda *pair: (combine(*pair), None), initial, (x, keep))[0]
