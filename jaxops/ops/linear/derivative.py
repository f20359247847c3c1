"""The derivative of the linear ops, which saves no normalised copy of `x`."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxops.dispatch import Call, Operands, Results, bind
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.linear.xla import captured_in, finish, product
from jaxops.ops.norm import op as norm_derivative
from jaxops.ops.norm.xla import normalize, per_feature

_BEFORE_THE_ACTIVATION = ("x", "weight", "scale", "offset", "bias")


def jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    options = call.options
    if options.activation is not None:
        return _jvp_with_activation(call, operands, tangents)

    with_statistics = replace(options, statistics=options.norm is not None)
    y, *statistics = bind(call.op, with_statistics, call.implementation, **operands)

    dtype = accumulator_dtype(operands["weight"].dtype)
    terms = []
    if tangents.keys() - {"bias", "residual"}:
        tangent_of: Callable[..., jax.Array] = functools.partial(_tangent_of_product, call)
        if options.norm is not None:  # Normalise again in the backward pass, and save no copy.
            tangent_of = jax.checkpoint(tangent_of)
        factors = {name: operands[name] for name in operands.keys() - {"bias", "residual"}}
        of_factors = {name: tangents[name] for name in tangents.keys() & factors.keys()}
        terms.append(tangent_of(factors, statistics, of_factors))
    else:
        terms.append(jnp.zeros_like(y, dtype))  # What is left must broadcast to the result.
    if "bias" in tangents:
        terms.append(per_feature(tangents["bias"], terms[0]))
    y_tangent = finish(functools.reduce(operator.add, terms), tangents.get("residual"), y.dtype)

    if not options.statistics:
        return (y,), (y_tangent,)
    of_statistics = norm_derivative.tangents_of_statistics(operands["x"], statistics, tangents)
    return (y, *statistics), (y_tangent, *of_statistics)


def _tangent_of_product(
    call: Call, operands: Operands, statistics: Sequence[jax.Array], tangents: Operands
) -> jax.Array:
    options, x, weight = call.options, operands["x"], operands["weight"]
    x_tangent = tangents.get("x")
    if options.norm is not None:
        if tangents.keys() - {"weight"}:
            x_tangent = norm_derivative.tangent_of(
                call.implementation, operands, statistics, tangents
            )
        x = normalize(x, statistics, operands.get("scale"), operands.get("offset"))

    # Products of `weight`'s dtype transpose into products of that dtype, which tensor cores take.
    terms = []
    if x_tangent is not None:
        terms.append(product(options, x_tangent, weight, weight.dtype))
    if "weight" in tangents:
        terms.append(product(options, x, tangents["weight"], weight.dtype))
    return cast(functools.reduce(operator.add, terms), accumulator_dtype(weight.dtype))


def _jvp_with_activation(
    call: Call, operands: Operands, tangents: Operands
) -> tuple[Results, Results]:
    """The derivative needs the activation's input, so here the op stops short of it."""
    options = call.options
    dtype = accumulator_dtype(operands["weight"].dtype)
    affine = replace(options, activation=None, out_dtype=dtype)

    def in_two_stages(varied: Operands) -> Results:
        every = operands | varied
        before = {name: every.get(name) for name in _BEFORE_THE_ACTIVATION}
        (y,) = bind(call.op, affine, call.implementation, **before)
        y = cast(options.activation.as_traced(y, *captured_in(every)), dtype)
        return (finish(y, every.get("residual"), options.out_dtype),)

    return jax.jvp(in_two_stages, ({name: operands[name] for name in tangents},), (tangents,))
