"""The linear ops as the dispatcher sees them: their axes, their kernels and their trials."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import Op, Operands, Results, Signature
from jaxops.ops.linear import derivative, xla
from jaxops.ops.linear.xla import LinearOptions, captured_in
from jaxops.ops.mosaic import mosaic_kernel
from pallas_kernels.matmul import linear as linear_kernel
from pallas_kernels.matmul import norm_linear as norm_linear_kernel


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
        derivative.jvp,
        kernels=kernels,
        sample=_sample,
        tolerance=_tolerance,
    )


LINEAR = _op("linear", linear_kernel, _adapt_linear)
MATMUL = _op("matmul", linear_kernel, _adapt_linear)
LAYER_NORM_LINEAR = _op("layer_norm_linear", norm_linear_kernel, _adapt_norm_linear)
RMS_NORM_LINEAR = _op("rms_norm_linear", norm_linear_kernel, _adapt_norm_linear)
