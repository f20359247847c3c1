"""The Jacobians of softmax and log-softmax, as linear ops on the forward result `y`.

`y` alone tells which entries were dropped, so neither the logits nor the mask is saved.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxops.dispatch import Op, Results, Signature, bind
from jaxops.ops.arrays import accumulator_dtype
from jaxops.ops.mosaic import mosaic_kernel
from jaxops.ops.softmax import xla as forms
from jaxops.ops.softmax.rows import along_last_axis, signature_over
from pallas_kernels.rows import softmax_backward as backward_kernel


@dataclass(frozen=True)
class JacobianOptions:
    axes: tuple[int, ...]
    log: bool
    masked: bool


def tangent_of(
    y: jax.Array, logits_tangent: jax.Array, options: JacobianOptions, implementation: str | None
) -> jax.Array:
    """The tangent of `y`, given that of the logits in the same shape and dtype."""
    op = _LOG_SOFTMAX_TANGENT if options.log else _SOFTMAX_TANGENT
    return bind(op, options, implementation, y=y, tangent=logits_tangent)[0]


def _signature(options: JacobianOptions) -> Signature:
    return signature_over(options.axes, ("tangent", "y"))


def _xla(options: JacobianOptions, tangent: jax.Array, y: jax.Array, *, backward: bool) -> Results:
    dtype = accumulator_dtype(y.dtype)
    product = forms.jacobian_product(
        y.astype(dtype),
        tangent.astype(dtype),
        options.axes,
        log=options.log,
        masked=options.masked,
        transposed=backward,
    )
    return (product.astype(y.dtype),)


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
        return Op(
            forward_name + suffix,
            _signature,
            xla,
            transpose=transpose,
            linear_operand="tangent",
            kernels=(kernel,),
        )

    tangent: Op = jacobian("_tangent", lambda: backward, backward=False)
    backward: Op = jacobian("_backward", lambda: tangent, backward=True)
    return tangent


_SOFTMAX_TANGENT = _tangent_op("softmax")
_LOG_SOFTMAX_TANGENT = _tangent_op("log_softmax")
