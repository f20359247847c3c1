"""The `Op`s of the linear family, and their derivative, which saves no normalised copy of `x`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxops.dispatch import Call, Kernel, Op, Operands, Results, Signature, bind
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.linear import few_rows, pallas, xla
from jaxops.ops.linear.xla import (
    LinearOptions,
    add_residual,
    captured_in,
    product,
    with_weights_cast,
)
from jaxops.ops.norm.op import tangent_of_normalize, tangents_of_statistics
from jaxops.ops.norm.xla import normalize, per_feature

_BEFORE_THE_ACTIVATION = ("x", "weight", "scale", "offset", "bias")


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


def _jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    options = call.options
    if options.weight_cast is not None:
        return jvp_after_weight_cast(call, operands, tangents)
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
        terms.append(jnp.zeros_like(y, dtype))  # The other terms need this to broadcast against.
    if "bias" in tangents:
        terms.append(per_feature(tangents["bias"], terms[0]))
    y_tangent = add_residual(
        functools.reduce(operator.add, terms), tangents.get("residual"), y.dtype
    )

    if not options.statistics:
        return (y,), (y_tangent,)
    of_statistics = tangents_of_statistics(operands["x"], statistics, tangents)
    return (y, *statistics), (y_tangent, *of_statistics)


def jvp_after_weight_cast(
    call: Call, operands: Operands, tangents: Operands
) -> tuple[Results, Results]:
    """Cast the weights outside the op, since the backward pass would need those copies anyway."""
    options = replace(call.options, weight_cast=None)

    def cast_first(varied: Operands) -> Results:
        every = with_weights_cast(operands | varied, call.options.weight_cast)
        return bind(call.op, options, call.implementation, **every)

    return jax.jvp(cast_first, ({name: operands[name] for name in tangents},), (tangents,))


def _tangent_of_product(
    call: Call, operands: Operands, statistics: Sequence[jax.Array], tangents: Operands
) -> jax.Array:
    """The tangent of `normalize(x) @ weight`, `[..., out]`, in float32 or wider."""
    options, x, weight = call.options, operands["x"], operands["weight"]
    x_tangent = tangents.get("x")
    if options.norm is not None:
        if tangents.keys() - {"weight"}:
            x_tangent = tangent_of_normalize(call.implementation, operands, statistics, tangents)
        x = normalize(x, statistics, operands.get("scale"), operands.get("offset"))

    # These stay in `weight`'s dtype, so that the backward matmuls can use the tensor cores too.
    terms = []
    if x_tangent is not None:
        terms.append(product(options, x_tangent, weight, weight.dtype))
    if "weight" in tangents:
        terms.append(product(options, x, tangents["weight"], weight.dtype))
    return cast(functools.reduce(operator.add, terms), accumulator_dtype(weight.dtype))


def _jvp_with_activation(
    call: Call, operands: Operands, tangents: Operands
) -> tuple[Results, Results]:
    """The derivative needs the activation's input, so run the activation outside the op."""
    options = call.options
    dtype = accumulator_dtype(operands["weight"].dtype)
    affine = replace(options, activation=None, out_dtype=dtype)

    def in_two_stages(varied: Operands) -> Results:
        every = operands | varied
        before = {name: every.get(name) for name in _BEFORE_THE_ACTIVATION}
        (y,) = bind(call.op, affine, call.implementation, **before)
        y = cast(options.activation.as_traced(y, *captured_in(every)), dtype)
        return (add_residual(y, every.get("residual"), options.out_dtype),)

    return jax.jvp(in_two_stages, ({name: operands[name] for name in tangents},), (tangents,))


def sample_operands(options: object, key: jax.Array, operands: Operands) -> Operands:
    """Scale the weights as an initialiser would, so that the activation sees values near one.

    Integers that the activation captured are small, as masks, counts and exponents are.
    """
    integers = {
        name: jax.random.randint(jax.random.fold_in(key, at), each.shape, 0, 4).astype(each.dtype)
        for at, (name, each) in enumerate(operands.items())
        if jnp.issubdtype(each.dtype, jnp.integer)
    }
    root = math.sqrt(operands["x"].shape[-1])
    weights = {name: each / root for name, each in operands.items() if name.endswith("weight")}
    return operands | integers | weights


def tf32_tolerance(options: object) -> float:
    """XLA and the kernel may each round float32 to tf32, and need not round the same values."""
    return 4 * 2.0**-10


def _op(name: str, kernel: Kernel) -> Op:
    return Op(
        name,
        _signature,
        xla.forward,
        _jvp,
        kernels=(kernel,),
        sample=sample_operands,
        tolerance=tf32_tolerance,
        lower_xla=functools.partial(few_rows.lower, xla.forward_with),
    )


LINEAR = _op("linear", pallas.LINEAR)
MATMUL = _op("matmul", pallas.LINEAR)
LAYER_NORM_LINEAR = _op("layer_norm_linear", pallas.NORM_LINEAR)
RMS_NORM_LINEAR = _op("rms_norm_linear", pallas.NORM_LINEAR)
