"""`reduce`: the public function and its checks."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.ops.arrays import axis_labels
from jaxops.ops.reduce.folding import fold
from jaxops.ops.reduce.xla import NAMES, by_name, range_of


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
