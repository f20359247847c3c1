"""`softmax` and `log_softmax`: the public functions and their argument checks."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.ops import eager
from jaxops.ops.arrays import with_rank
from jaxops.ops.softmax.op import LOG_SOFTMAX, SOFTMAX, FilledOptions, SoftmaxOptions


def softmax(
    x: ArrayLike,
    axis: int | Sequence[int] | None = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    is_causal: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """The softmax of `x * scale + bias` over the entries that are kept.

    An entry is dropped, and comes out as zero, if `where` or `is_causal` masks it or it is `-inf`.
    What a dropped entry holds, even NaN, reaches neither the result nor a gradient. A row with
    nothing to keep is all zeros.

    >>> softmax(jnp.array([0.0, jnp.nan, 0.0]), where=jnp.array([True, False, True]))
    Array([0.5, 0. , 0.5], dtype=float32)

    Args:
        x: the logits. Half precision is reduced in float32.
        axis: the axis or axes that sum to one; None for all of them.
        where: a boolean or integer mask that broadcasts against `x`. True means keep.
        scale: a number, or an array that broadcasts against `x`.
        bias: an array that broadcasts against `x`.
        is_causal: for `x` of `[..., queries, keys]`, keep only `key <= query`.
        implementation: "xla", "pallas", "interpret", or None for the fastest.

    Returns:
        An array of `x`'s dtype.
    """
    return _apply(SOFTMAX, x, axis, where, scale, bias, is_causal, implementation)


def log_softmax(
    x: ArrayLike,
    axis: int | Sequence[int] | None = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    is_causal: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """The logarithm of `softmax`, with the same arguments, computed without underflow.

    A dropped entry comes out as `-inf`, and has no gradient.

    >>> log_softmax(jnp.array([3.0, 5.0]), where=jnp.array([True, False]))
    Array([  0., -inf], dtype=float32)
    """
    return _apply(LOG_SOFTMAX, x, axis, where, scale, bias, is_causal, implementation)


def filled_softmax(
    x: jax.Array,
    axes: Sequence[int],
    where: Any,
    fill: float,
    scale: Any,
    bias: Any,
    is_causal: bool,
) -> jax.Array:
    """`jax.nn.softmax(jnp.where(keep, x * scale + bias, fill), axes)`, for `fuse` alone."""
    return _apply(SOFTMAX, x, axes, where, scale, bias, is_causal, None, fill)


def _apply(
    op: dispatch.Op,
    x: Any,
    axis: Any,
    where: Any,
    scale: Any,
    bias: Any,
    is_causal: Any,
    implementation: str | None,
    fill: float | None = None,
) -> jax.Array:
    implementation = dispatch.requested(op, implementation)
    x = _numbers(op.name, "x", x)
    axes = _checks.axes(op.name, axis, x.shape)

    others = {}
    if where is not None:
        others["where"] = _mask(op.name, where)
    if bias is not None:
        others["bias"] = _numbers(op.name, "bias", bias)
    if not isinstance(scale, numbers.Real):
        others["scale"], scale = _numbers(op.name, "scale", scale), 1.0
    elif not math.isfinite(scale):
        raise ValueError(f"{op.name}: `scale` is {scale}, but must be finite.")

    for name, other in others.items():
        if jnp.iscomplexobj(other) and not jnp.iscomplexobj(x):
            raise TypeError(f"{op.name}: `{name}` is complex, but must be real, as `x` is.")

    shape = _common_shape(op.name, x, others)
    queries = None
    if _checks.flag(op.name, "is_causal", is_causal):
        if x.ndim < 2:
            raise ValueError(
                f"{op.name}: `is_causal` needs `x` of shape [..., queries, keys], but it has shape "
                f"{x.shape}. For one query, pass `where` instead."
            )
        queries = shape[-2]

    static = (axes, op is LOG_SOFTMAX, float(scale), queries)
    options = SoftmaxOptions(*static) if fill is None else FilledOptions(*static, fill)
    return _compute(op, options, implementation, shape, others | {"x": x})


@eager.as_one_program
def _compute(
    op: dispatch.Op,
    options: SoftmaxOptions,
    implementation: str | None,
    shape: tuple[Any, ...],
    given: dispatch.Operands,
) -> jax.Array:
    """Of checked operands, which broadcast to `shape`."""
    x, others = given["x"], {name: each for name, each in given.items() if name != "x"}
    if options.queries is not None:
        others["positions"] = jax.lax.broadcasted_iota(jnp.int32, (options.queries, 1), 0)
    operands = {name: with_rank(other, len(shape)) for name, other in others.items()}
    operands["x"] = x if x.shape == shape else jnp.broadcast_to(x, shape)
    (y,) = dispatch.bind(op, options, implementation, **dispatch.align(op, options, **operands))
    return y


def _numbers(op: str, name: str, value: Any) -> jax.Array:
    """An inexact array. Integers become the default float, as they do in `jax.nn.softmax`."""
    converted = _checks.array(op, name, value)
    if converted.dtype == bool:
        raise TypeError(
            f"{op}: `{name}` has dtype bool, but must hold numbers. Pass a mask as `where`."
        )
    return converted if jnp.issubdtype(converted.dtype, jnp.inexact) else converted.astype(float)


def _mask(op: str, where: Any) -> jax.Array:
    mask = _checks.array(op, "where", where)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(
            f"{op}: `where` has dtype {mask.dtype}, but must be boolean or integer, with true for "
            "keep. Pass an additive mask (0 and -inf) as `bias`."
        )
    return mask


def _common_shape(op: str, x: jax.Array, others: dict[str, jax.Array]) -> tuple[Any, ...]:
    shape = x.shape
    for name, other in others.items():
        try:
            shape = jnp.broadcast_shapes(shape, other.shape)
        except (ValueError, TypeError):
            raise ValueError(
                f"{op}: `{name}` has shape {other.shape}, which does not broadcast against "
                f"{shape}, the shape of `x`. Axes line up from the right: add any that are "
                f"missing, as in {name}[:, None, None, :]."
            ) from None
    return shape
