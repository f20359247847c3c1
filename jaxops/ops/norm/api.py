"""`layer_norm` and `rms_norm`."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.dispatch import Call, Op, Operands, Results, Signature
from jaxops.ops import eager
from jaxops.ops.arrays import cast
from jaxops.ops.norm import op as derivative
from jaxops.ops.norm.xla import Norm, normalize


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
) -> jax.Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, over the last axis.

    The variance is taken around the mean, so a mean that dwarfs the spread does no harm. Half
    precision is computed in float32 and rounded once.

    >>> layer_norm(jnp.array([1000.0, 1002.0]), epsilon=0.0)
    Array([-1.,  1.], dtype=float32)

    Args:
        x: `[..., features]`.
        scale: `[features]`, or None for ones.
        offset: `[features]`, or None for zeros.
        epsilon: added to the variance.

    Returns:
        An array of `x`'s shape and dtype.
    """
    return _apply(_LAYER_NORM, x, scale, offset, epsilon)


def rms_norm(x: ArrayLike, scale: ArrayLike | None = None, *, epsilon: float = 1e-6) -> jax.Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over the last axis.

    Half precision is computed in float32 and rounded once.

    >>> rms_norm(jnp.array([-4.0, 4.0]), epsilon=0.0)
    Array([-1.,  1.], dtype=float32)

    Args:
        x: `[..., features]`.
        scale: `[features]`, or None for ones. Where a checkpoint stores it less one, as Gemma's do,
            pass `1 + scale`.
        epsilon: added to the mean square.

    Returns:
        An array of `x`'s shape and dtype.
    """
    return _apply(_RMS_NORM, x, scale, None, epsilon)


@dataclass(frozen=True)
class NormOptions:
    norm: Norm
    statistics: bool = False  # Whether they are results too, as the derivative needs.


def _apply(op: Op, x: Any, scale: Any, offset: Any, epsilon: Any) -> jax.Array:
    x = _checks.rows(op.name, x)
    per = f"feature of `x`, whose shape is {x.shape}"
    scale = _checks.vector(op.name, "scale", scale, x.shape[-1], per)
    offset = _checks.vector(op.name, "offset", offset, x.shape[-1], per)
    options = NormOptions(
        Norm(op is _LAYER_NORM, _checks.number(op.name, "epsilon", epsilon, least=0))
    )
    # There is no forward kernel, since XLA makes one pass of a norm; the backward op has one.
    implementation = dispatch.requested(op, None)
    return _compute(op, options, implementation, {"x": x, "scale": scale, "offset": offset})


@eager.as_one_program
def _compute(
    op: Op, options: NormOptions, implementation: str | None, operands: dict[str, Any]
) -> jax.Array:
    return dispatch.bind(op, options, implementation, **dispatch.align(op, options, **operands))[0]


def _signature(options: NormOptions) -> Signature:
    statistics = ("...",) * options.norm.statistics_count if options.statistics else ()
    return Signature({"x": "... k", "scale": "k", "offset": "k"}, ("... k", *statistics), ("k",))


def _xla(
    options: NormOptions,
    x: jax.Array,
    scale: jax.Array | None = None,
    offset: jax.Array | None = None,
) -> Results:
    statistics = options.norm.statistics(x)
    y = normalize(x, statistics, scale, offset).astype(x.dtype)
    return (y, *statistics) if options.statistics else (y,)


def _jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    options = replace(call.options, statistics=True)
    y, *statistics = dispatch.bind(call.op, options, call.implementation, **operands)

    # The checkpoint keeps the normalised `x` out of the residuals. XLA may still share it with the
    # forward pass where that is cheaper.
    tangent_of = functools.partial(derivative.tangent_of, call.implementation)
    y_tangent = jax.checkpoint(tangent_of, prevent_cse=False)(operands, statistics, tangents)
    y_tangent = cast(y_tangent, y.dtype)
    if not call.options.statistics:
        return (y,), (y_tangent,)
    of_statistics = derivative.tangents_of_statistics(operands["x"], statistics, tangents)
    return (y, *statistics), (y_tangent, *of_statistics)


_LAYER_NORM = Op("layer_norm", _signature, _xla, _jvp)
_RMS_NORM = Op("rms_norm", _signature, _xla, _jvp)
