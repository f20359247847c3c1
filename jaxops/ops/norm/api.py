"""`layer_norm` and `rms_norm`: the public functions and their argument checks."""

import jax
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.ops import eager
from jaxops.ops.norm.op import LAYER_NORM, RMS_NORM
from jaxops.ops.norm.xla import Norm, NormOptions


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
) -> jax.Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, over the last axis.

    The variance is taken around the mean, so it stays accurate when the mean is large. Half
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
    return _apply(LAYER_NORM, x, scale, offset, epsilon)


def rms_norm(x: ArrayLike, scale: ArrayLike | None = None, *, epsilon: float = 1e-6) -> jax.Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over the last axis.

    Half precision is computed in float32 and rounded once.

    >>> rms_norm(jnp.array([-4.0, 4.0]), epsilon=0.0)
    Array([-1.,  1.], dtype=float32)

    Args:
        x: `[..., features]`.
        scale: `[features]`, or None for ones. Gemma's checkpoints store `scale - 1`, so add 1 to
            theirs in float32: in bfloat16 the sum would be rounded.
        epsilon: added to the mean square.

    Returns:
        An array of `x`'s shape and dtype.
    """
    return _apply(RMS_NORM, x, scale, None, epsilon)


def _apply(
    op: dispatch.Op, x: ArrayLike, scale: ArrayLike | None, offset: ArrayLike | None, epsilon: float
) -> jax.Array:
    x = _checks.rows(op.name, x)
    per = f"feature of `x`, whose shape is {x.shape}"
    operands = {
        "x": x,
        "scale": _checks.optional_vector(op.name, "scale", scale, x.shape[-1], per),
        "offset": _checks.optional_vector(op.name, "offset", offset, x.shape[-1], per),
    }
    norm = Norm(op is LAYER_NORM, _checks.number(op.name, "epsilon", epsilon, least=0))
    # The forward op has no kernel, but it hands `use_implementation`'s choice to the backward op.
    return _compute(op, NormOptions(norm), dispatch.requested(op, None), operands)


@eager.as_one_program
def _compute(
    op: dispatch.Op,
    options: NormOptions,
    implementation: str | None,
    operands: dict[str, jax.Array | None],
) -> jax.Array:
    return dispatch.bind(op, options, implementation, **dispatch.align(op, options, **operands))[0]
