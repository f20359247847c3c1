"""`softmax` and `log_softmax`: the public functions and their argument checks."""

import numbers
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.ops import eager
from jaxops.ops.arrays import with_rank
from jaxops.ops.mosaic import XlaOrPallas
from jaxops.ops.softmax.op import LOG_SOFTMAX, SOFTMAX
from jaxops.ops.softmax.xla import SoftmaxOptions


def softmax(
    x: ArrayLike,
    axis: int | Sequence[int] | None = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    is_causal: bool = False,
    implementation: XlaOrPallas | None = None,
) -> jax.Array:
    """The softmax of `x * scale + bias` over the entries that are kept.

    An entry is dropped, and comes out as zero, if `where` or `is_causal` masks it or it is `-inf`.
    The value of a dropped entry, even NaN, affects neither the result nor any gradient. A row whose
    entries are all dropped is all zeros.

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
    return check_and_apply(SOFTMAX, x, axis, where, scale, bias, is_causal, implementation)


def log_softmax(
    x: ArrayLike,
    axis: int | Sequence[int] | None = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    is_causal: bool = False,
    implementation: XlaOrPallas | None = None,
) -> jax.Array:
    """The logarithm of `softmax`, with the same arguments, computed without underflow.

    A dropped entry comes out as `-inf`, and has no gradient.

    >>> log_softmax(jnp.array([3.0, 5.0]), where=jnp.array([True, False]))
    Array([  0., -inf], dtype=float32)
    """
    return check_and_apply(LOG_SOFTMAX, x, axis, where, scale, bias, is_causal, implementation)


def check_and_apply(
    op: dispatch.Op,
    x: ArrayLike,
    axis: int | Sequence[int] | None,
    where: ArrayLike | None,
    scale: ArrayLike,
    bias: ArrayLike | None,
    is_causal: bool,
    implementation: str | None,
    make_options: Callable[..., SoftmaxOptions] = SoftmaxOptions,
) -> jax.Array:
    implementation = dispatch.requested(op, implementation)
    x = _inexact_array(op.name, "x", x)
    axes = _checks.axes(op.name, axis, x.shape)

    others = {}
    if where is not None:
        fix = "Pass an additive mask (0 and -inf) as `bias`."
        others["where"] = _checks.mask(op.name, "where", where, fix)
    if bias is not None:
        others["bias"] = _inexact_array(op.name, "bias", bias)
    if isinstance(scale, numbers.Real):
        static_scale = _checks.number(op.name, "scale", float(scale))
    else:
        others["scale"], static_scale = _inexact_array(op.name, "scale", scale), 1.0

    for name, other in others.items():
        if jnp.iscomplexobj(other) and not jnp.iscomplexobj(x):
            raise TypeError(_checks.message(op.name, name, "is complex", "be real, as `x` is"))

    shape = _broadcast_shape(op.name, x, others)
    queries = None
    if _checks.flag(op.name, "is_causal", is_causal):
        if x.ndim < 2:
            rule = "have shape [..., queries, keys] for `is_causal`"
            fix = "For one query, pass `where` instead."
            raise ValueError(_checks.message(op.name, "x", f"has shape {x.shape}", rule, fix))
        queries = shape[-2]

    options = make_options(axes, op is LOG_SOFTMAX, static_scale, queries)
    return _compute(op, options, implementation, shape, others | {"x": x})


@eager.as_one_program
def _compute(
    op: dispatch.Op,
    options: SoftmaxOptions,
    implementation: str | None,
    shape: tuple[int, ...],
    given: dispatch.Operands,
) -> jax.Array:
    """Apply `op` to checked operands, which broadcast to `shape`."""
    x, others = given["x"], {name: each for name, each in given.items() if name != "x"}
    if options.queries is not None:
        others["positions"] = jax.lax.broadcasted_iota(jnp.int32, (options.queries, 1), 0)
    operands = {name: with_rank(other, len(shape)) for name, other in others.items()}
    operands["x"] = x if x.shape == shape else jnp.broadcast_to(x, shape)
    (y,) = dispatch.bind(op, options, implementation, **dispatch.align(op, options, **operands))
    return y


def _inexact_array(function: str, name: str, value: object) -> jax.Array:
    """Integers become the default float, as they do in `jax.nn.softmax`."""
    array = _checks.array(function, name, value)
    if array.dtype == bool:
        fix = "Pass a mask as `where`."
        raise TypeError(_checks.message(function, name, "has dtype bool", "hold numbers", fix))
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)


def _broadcast_shape(function: str, x: jax.Array, others: dispatch.Operands) -> tuple[int, ...]:
    """The result's shape. As in `jax.nn.softmax`, it may be larger than that of `x`."""
    shape = x.shape
    for name, other in others.items():
        try:
            shape = jnp.broadcast_shapes(shape, other.shape)
        except (ValueError, TypeError):
            found, rule = f"has shape {other.shape}", f"broadcast against {shape}, the shape of `x`"
            fix = (
                "Axes line up from the right. "
                f"Add any that are missing, as in {name}[:, None, None, :]."
            )
            raise ValueError(_checks.message(function, name, found, rule, fix)) from None
    return shape
