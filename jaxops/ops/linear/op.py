"""The linear ops as the dispatcher sees them: their axes, their kernels and their trials."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import Call, Op, Operands, Results, Signature, bind
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.linear import xla
from jaxops.ops.linear.xla import LinearOptions, captured_in, finish, product
from jaxops.ops.mosaic import mosaic_kernel
from jaxops.ops.norm import op as norm_derivative
from jaxops.ops.norm.xla import normalize, per_feature
from pallas_kernels.matmul import linear as linear_kernel
from pallas_kernels.matmul import norm_linear as norm_linear_kernel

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


def _signature(options: LinearOptions) -> Signature:
    operands = {
        "x": "... k",
        "weight": "n k" if options.transpose_weight else "k n",
        "scale": "k",
        "offset": "k",
        "bias": "n",
        "residual": "... n",
        "captured": "... n",
    }
    count = options.norm.statistics_count if options.norm and options.statistics else 0
    return Signature(operands, ("... n", *("...",) * count), ("k",), variadic=("captured",))


def _epilogue_arguments(options: LinearOptions, operands: Operands) -> dict[str, Any]:
    return {
        "bias": operands.get("bias"),
        "residual": operands.get("residual"),
        "captured": tuple(captured_in(operands)),
        "activation": options.activation,
        "transpose_weight": options.transpose_weight,
        "precision": options.precision,
        "out_dtype": options.out_dtype,
    }


def _adapt_linear(
    launch: Callable[..., Any], options: LinearOptions, **operands: jax.Array
) -> Results:
    return (launch(operands["x"], operands["weight"], **_epilogue_arguments(options, operands)),)


def _adapt_norm_linear(
    launch: Callable[..., Any], options: LinearOptions, **operands: jax.Array
) -> Results:
    assert options.norm is not None
    results = launch(
        operands["x"],
        operands.get("scale"),
        operands.get("offset"),
        operands["weight"],
        subtract_mean=options.norm.subtract_mean,
        epsilon=options.norm.epsilon,
        return_statistics=options.statistics,
        **_epilogue_arguments(options, operands),
    )
    return tuple(jax.tree.leaves(results))  # RMSNorm has None for a mean.


def _sample(options: LinearOptions, key: jax.Array, operands: Operands) -> Operands:
    """Weights as a layer starts with, so that the activation sees values near one.

    Integers that the activation captured are small, as masks, counts and exponents are.
    """
    integers = {
        name: jax.random.randint(jax.random.fold_in(key, at), each.shape, 0, 4).astype(each.dtype)
        for at, (name, each) in enumerate(operands.items())
        if jnp.issubdtype(each.dtype, jnp.integer)
    }
    weight = operands["weight"] / math.sqrt(operands["x"].shape[-1])
    return operands | integers | {"weight": weight}


def _tolerance(options: LinearOptions) -> float:
    """Both sides may round float32 to tf32, and need not round the same values."""
    return 4 * 2.0**-10


def _op(name: str, module: Any, adapt: Callable[..., Results]) -> Op:
    kernels = (mosaic_kernel(module, adapt),)
    return Op(
        name,
        _signature,
        xla.xla,
        jvp,
        kernels=kernels,
        sample=_sample,
        tolerance=_tolerance,
    )


LINEAR = _op("linear", linear_kernel, _adapt_linear)
MATMUL = _op("matmul", linear_kernel, _adapt_linear)
LAYER_NORM_LINEAR = _op("layer_norm_linear", norm_linear_kernel, _adapt_norm_linear)
RMS_NORM_LINEAR = _op("rms_norm_linear", norm_linear_kernel, _adapt_norm_linear)
