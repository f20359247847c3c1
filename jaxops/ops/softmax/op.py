"""The `Op`s of softmax and log-softmax, and their derivative.

The derivative is computed from the result `y`, which also shows which entries were dropped. So
neither the logits nor the mask is saved for the backward pass.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops.dispatch import Call, Op, Operands, Results, Signature, bind, sample_mask
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.jacobian import tangent_op
from jaxops.ops.softmax import pallas, xla
from jaxops.ops.softmax.xla import JacobianOptions, SoftmaxOptions


def _signature(options: SoftmaxOptions) -> Signature:
    return _signature_over(options.axes, ("x", "where", "bias", "scale", "positions"))


def _jacobian_signature(options: JacobianOptions) -> Signature:
    return _signature_over(options.axes, ("tangent", "y"))


def _signature_over(axes: xla.Axes, names: Sequence[str]) -> Signature:
    """Operands and one result that all have the same axes, of which `axes` are reduced."""
    labels = " ".join(["...", *(f"axis{-axis}" for axis in range(min(axes, default=0), 0))])
    reduced = tuple(f"axis{-axis}" for axis in axes)
    return Signature(dict.fromkeys(names, labels), (labels,), reduced)


def _jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    (y,) = bind(call.op, call.options, call.implementation, **operands)
    of_logits = tangent_of_logits(call.options, y, operands, tangents)
    masked = "where" in operands or "positions" in operands
    return (y,), (tangent_of_result(call, y, of_logits, masked=masked),)


def tangent_of_logits(
    options: SoftmaxOptions, y: jax.Array, operands: Operands, tangents: Operands
) -> jax.Array:
    """The tangent of `x * scale + bias`, in `x`'s shape."""
    x = operands["x"]
    dtype = accumulator_dtype(x.dtype)
    terms = []
    if "x" in tangents and "scale" in operands:
        terms.append(cast(tangents["x"], dtype) * cast(operands["scale"], dtype))
    elif "x" in tangents:
        terms.append(
            tangents["x"] if options.scale == 1 else cast(tangents["x"], dtype) * options.scale
        )
    if "scale" in tangents:
        kept_x = jnp.where(xla.is_dropped(y, options.log), 0, x)  # `x` may hold NaN or -inf there.
        terms.append(cast(kept_x, dtype) * cast(tangents["scale"], dtype))
    if "bias" in tangents:
        # Broadcast by a product with ones, so that the gradient is summed in float32.
        terms.append(cast(tangents["bias"], dtype) * jnp.ones_like(x, dtype))
    return functools.reduce(lambda a, b: cast(a, dtype) + cast(b, dtype), terms)


def tangent_of_result(call: Call, y: jax.Array, of_logits: jax.Array, *, masked: bool) -> jax.Array:
    """The tangent of `y`, given that of the logits."""
    options = JacobianOptions(call.options.axes, call.options.log, masked)
    op = _LOG_SOFTMAX_TANGENT if options.log else _SOFTMAX_TANGENT
    return bind(op, options, call.implementation, y=y, tangent=cast(of_logits, y.dtype))[0]


def _sample(options: SoftmaxOptions, key: jax.Array, operands: Operands) -> Operands:
    if "where" in operands:
        operands = operands | {"where": sample_mask(key, operands["where"])}
    if "positions" not in operands:
        return operands
    shape = operands["positions"].shape
    return operands | {"positions": jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2)}


def _ops(name: str) -> tuple[Op, Op]:
    forward = Op(name, _signature, xla.forward, _jvp, kernels=(pallas.FORWARD,), sample=_sample)
    tangent = tangent_op(
        name,
        _jacobian_signature,
        xla.jacobian_product,
        tangent_kernels=(pallas.TANGENT,),
        backward_kernels=(pallas.BACKWARD,),
    )
    return forward, tangent


SOFTMAX, _SOFTMAX_TANGENT = _ops("softmax")
LOG_SOFTMAX, _LOG_SOFTMAX_TANGENT = _ops("log_softmax")
