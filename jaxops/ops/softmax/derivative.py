"""The Jacobians of softmax and log-softmax, as linear ops on the forward result `y`.

`y` alone tells which entries were dropped, so neither the logits nor the mask is saved.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import Op, Results, Signature, bind
from jaxops.ops.arguments import accumulator_dtype
from jaxops.ops.mosaic import mosaic_kernel
from jaxops.ops.softmax.rows import along_last_axis, signature_over
from pallas_kernels import softmax_backward as backward_kernel


@dataclass(frozen=True)
class JacobianOptions:
    axes: tuple[int, ...]
    log: bool


def tangent_of(
    y: jax.Array, logits_tangent: jax.Array, forward_options: Any, implementation: str | None
) -> jax.Array:
    """The tangent of `y`, given that of the logits in the same shape and dtype."""
    options = JacobianOptions(forward_options.axes, forward_options.log)
    op = _LOG_SOFTMAX_TANGENT if options.log else _SOFTMAX_TANGENT
    return bind(op, options, implementation, y=y, tangent=logits_tangent)[0]


def is_dropped(y: jax.Array, log: bool) -> jax.Array:
    return y == (-jnp.inf if log else 0)


def _signature(options: JacobianOptions) -> Signature:
    return signature_over(options.axes, ("tangent", "y"))


def _xla(options: JacobianOptions, tangent: jax.Array, y: jax.Array, *, backward: bool) -> Results:
    dtype, dropped = accumulator_dtype(y.dtype), is_dropped(y, options.log)
    total = functools.partial(jnp.sum, axis=options.axes, keepdims=True)
    kept = jnp.where(dropped, 0, tangent.astype(dtype))
    probabilities = jnp.exp(y.astype(dtype)) if options.log else y.astype(dtype)

    if not options.log:  # diag(p) - outer(p, p), which is its own transpose.
        result = probabilities * (kept - total(probabilities * kept))
    elif backward:
        result = kept - probabilities * total(kept)
    else:
        result = kept - total(probabilities * kept)
    return (jnp.where(dropped, 0, result).astype(y.dtype),)


def _adapt(
    launch: Callable[..., jax.Array],
    options: JacobianOptions,
    tangent: jax.Array,
    y: jax.Array,
    *,
    backward: bool,
) -> Results:
    launch = functools.partial(launch, log=options.log, tangent=not backward)
    return (along_last_axis(launch, options.axes, jnp.broadcast_to(y, tangent.shape), tangent),)


def _tangent_op(forward_name: str) -> Op:
    """The tangent op of softmax or log-softmax, whose transpose is the backward op."""

    def jacobian(suffix: str, transpose: Callable[[], Op], *, backward: bool) -> Op:
        kernel = mosaic_kernel(backward_kernel, functools.partial(_adapt, backward=backward))
        xla = functools.partial(_xla, backward=backward)
        return Op(forward_name + suffix, _signature, xla, transpose=transpose, kernels=(kernel,))

    tangent: Op = jacobian("_tangent", lambda: backward, backward=False)
    backward: Op = jacobian("_backward", lambda: tangent, backward=True)
    return tangent


_SOFTMAX_TANGENT = _tangent_op("softmax")
_LOG_SOFTMAX_TANGENT = _tangent_op("log_softmax")
