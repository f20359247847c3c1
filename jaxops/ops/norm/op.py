"""The `Op`s of the norms, and their derivative, which saves only `x` and its row statistics."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxops.dispatch import Call, Op, Operands, Results, Signature, bind
from jaxops.ops.arrays import cast
from jaxops.ops.jacobian import tangent_op
from jaxops.ops.norm import pallas, xla
from jaxops.ops.norm.xla import NormOptions, normalize, per_feature, row_mean


def _signature(options: NormOptions) -> Signature:
    statistics = ("...",) * options.norm.statistics_count if options.statistics else ()
    return Signature({"x": "... k", "scale": "k", "offset": "k"}, ("... k", *statistics), ("k",))


def _jacobian_signature(options: tuple[()]) -> Signature:
    operands = {"tangent": "... k", "x": "... k", "mean": "...", "rstd": "...", "scale": "k"}
    return Signature(operands, ("... k",), ("k",))


def _jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    options = replace(call.options, statistics=True)
    y, *statistics = bind(call.op, options, call.implementation, **operands)

    # The checkpoint keeps the normalised `x` from being saved for the backward pass. XLA may still
    # share it with the forward pass where that is cheaper.
    tangent_of = functools.partial(tangent_of_normalize, call.implementation)
    y_tangent = jax.checkpoint(tangent_of, prevent_cse=False)(operands, statistics, tangents)
    y_tangent = cast(y_tangent, y.dtype)
    if not call.options.statistics:
        return (y,), (y_tangent,)
    of_statistics = tangents_of_statistics(operands["x"], statistics, tangents)
    return (y, *statistics), (y_tangent, *of_statistics)


def tangent_of_normalize(
    implementation: str | None,
    operands: Operands,
    statistics: Sequence[jax.Array],
    tangents: Operands,
) -> jax.Array:
    """The tangent of `normalize`, given that of at least one of `x`, `scale` and `offset`."""
    x, dtype = operands["x"], statistics[-1].dtype
    terms = []
    if "x" in tangents:
        mean, rstd = (None, *statistics)[-2:]
        op = _RMS_NORM_TANGENT if mean is None else _LAYER_NORM_TANGENT
        saved = {"x": x, "mean": mean, "rstd": rstd, "scale": operands.get("scale")}
        terms.append(bind(op, (), implementation, tangent=tangents["x"], **saved)[0].astype(dtype))
    if "scale" in tangents:
        terms.append(normalize(x, statistics, tangents["scale"]))
    if "offset" in tangents:
        ones = jnp.ones_like(x, dtype)  # A product with these broadcasts to `x`'s sharding too.
        terms.append(ones * per_feature(tangents["offset"], ones))
    return functools.reduce(operator.add, terms)


def tangents_of_statistics(
    x: jax.Array, statistics: Sequence[jax.Array], tangents: Operands
) -> Results:
    """For second derivatives: the first derivative is a function of the statistics."""
    if "x" not in tangents:
        return tuple(map(jnp.zeros_like, statistics))
    *mean, rstd = statistics
    x_tangent = tangents["x"].astype(rstd.dtype)
    of_rstd = -rstd * rstd * row_mean(normalize(x, statistics) * x_tangent)
    return (row_mean(x_tangent), of_rstd) if mean else (of_rstd,)


def _ops(name: str) -> tuple[Op, Op]:
    tangent = tangent_op(
        name, _jacobian_signature, xla.jacobian_product, backward_kernels=(pallas.BACKWARD,)
    )
    return Op(name, _signature, xla.forward, _jvp), tangent


LAYER_NORM, _LAYER_NORM_TANGENT = _ops("layer_norm")
RMS_NORM, _RMS_NORM_TANGENT = _ops("rms_norm")
