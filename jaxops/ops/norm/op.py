"""The derivative of a norm, from `x` and its row statistics alone."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import Op, Operands, Results, Signature, bind
from jaxops.ops.mosaic import mosaic_kernel
from jaxops.ops.norm.xla import normalize, per_feature, row_mean
from pallas_kernels.rows import norm_backward as backward_kernel


def tangent_of(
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
        known = {"x": x, "mean": mean, "rstd": rstd, "scale": operands.get("scale")}
        terms.append(bind(op, (), implementation, tangent=tangents["x"], **known)[0].astype(dtype))
    if "scale" in tangents:
        terms.append(normalize(x, statistics, tangents["scale"]))
    if "offset" in tangents:
        ones = jnp.ones_like(x, dtype)  # The product broadcasts it, with `x`'s sharding.
        terms.append(ones * per_feature(tangents["offset"], ones))
    return functools.reduce(operator.add, terms)


def tangents_of_statistics(
    x: jax.Array, statistics: Sequence[jax.Array], tangents: Operands
) -> Results:
    """Only second derivatives need these: the first derivative is a function of the statistics."""
    if "x" not in tangents:
        return tuple(map(jnp.zeros_like, statistics))
    *mean, rstd = statistics
    x_tangent = tangents["x"].astype(rstd.dtype)
    of_rstd = -rstd * rstd * row_mean(normalize(x, statistics) * x_tangent)
    return (row_mean(x_tangent), of_rstd) if mean else (of_rstd,)


def _signature(options: tuple[()]) -> Signature:
    operands = {"tangent": "... k", "x": "... k", "mean": "...", "rstd": "...", "scale": "k"}
    return Signature(operands, ("... k",), ("k",))


def _xla(
    options: tuple[()],
    tangent: jax.Array,
    x: jax.Array,
    rstd: jax.Array,
    mean: jax.Array | None = None,
    scale: jax.Array | None = None,
    *,
    backward: bool,
) -> Results:
    """The Jacobian is `scale` times a symmetric matrix, so transposing only moves `scale`."""
    normalized = normalize(x, (rstd,) if mean is None else (mean, rstd))
    vector = tangent.astype(rstd.dtype)
    if scale is not None and backward:
        vector *= per_feature(scale, vector)
    result = vector - normalized * row_mean(normalized * vector)[..., None]
    if mean is not None:
        result -= row_mean(vector)[..., None]
    result *= rstd[..., None]
    if scale is not None and not backward:
        result *= per_feature(scale, result)
    return (result.astype(x.dtype),)


def _adapt(
    launch: Callable[..., Any],
    options: tuple[()],
    tangent: jax.Array,
    x: jax.Array,
    rstd: jax.Array,
    mean: jax.Array | None = None,
    scale: jax.Array | None = None,
) -> Results:
    x = jnp.broadcast_to(x, tangent.shape)
    mean, rstd = jax.tree.map(lambda each: jnp.broadcast_to(each, x.shape[:-1]), (mean, rstd))
    return (launch(x, mean, rstd, scale, tangent),)


def _tangent_op(norm_name: str) -> Op:
    """The norm's tangent op. Its transpose, which training runs, is the one with a kernel."""
    tangent: Op = Op(
        f"{norm_name}_tangent",
        _signature,
        functools.partial(_xla, backward=False),
        transpose=lambda: backward,
        linear_operand="tangent",
    )
    backward = Op(
        f"{norm_name}_backward",
        _signature,
        functools.partial(_xla, backward=True),
        transpose=lambda: tangent,
        linear_operand="tangent",
        kernels=(mosaic_kernel(backward_kernel, _adapt),),
    )
    return tangent


_LAYER_NORM_TANGENT = _tangent_op("layer_norm")
_RMS_NORM_TANGENT = _tangent_op("rms_norm")
