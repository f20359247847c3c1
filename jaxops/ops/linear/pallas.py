"""Adapters to the matmul kernels."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops.dispatch import Operands, Results
from jaxops.ops.epilogue import Activation, trace
from jaxops.ops.linear.xla import LinearOptions, captured_in, with_weights_cast
from jaxops.ops.mosaic import mosaic_kernel
from pallas_kernels.matmul import linear, norm_linear
from pallas_kernels.matmul.activation import Gelu


@functools.lru_cache(maxsize=64)
def recognized(activation: Activation) -> Activation | Gelu:
    """The kernels' own GELU if `activation` has exactly the steps of `jax.nn.gelu`."""
    y_type = jax.core.ShapedArray((8, 8), jnp.float32)
    for gelu in Gelu:
        function = functools.partial(jax.nn.gelu, approximate=gelu is Gelu.TANH)
        if activation == trace("linear", function, y_type)[0]:
            return gelu
    return activation


def _shared_arguments(options: LinearOptions, operands: Operands) -> dict[str, object]:
    return {
        "bias": operands.get("bias"),
        "residual": operands.get("residual"),
        "captured": tuple(captured_in(operands)),
        "activation": options.activation and recognized(options.activation),
        "transpose_weight": options.transpose_weight,
        "precision": options.precision,
        "out_dtype": options.out_dtype,
    }


def _linear(
    launch: Callable[..., jax.Array], options: LinearOptions, **operands: jax.Array
) -> Results:
    operands = with_weights_cast(operands, options.weight_cast)
    return (launch(operands["x"], operands["weight"], **_shared_arguments(options, operands)),)


def _norm_linear(
    launch: Callable[..., object], options: LinearOptions, **operands: jax.Array
) -> Results:
    assert options.norm is not None
    operands = with_weights_cast(operands, options.weight_cast)
    results = launch(
        operands["x"],
        operands.get("scale"),
        operands.get("offset"),
        operands["weight"],
        subtract_mean=options.norm.subtract_mean,
        epsilon=options.norm.epsilon,
        return_statistics=options.statistics,
        **_shared_arguments(options, operands),
    )
    return tuple(jax.tree.leaves(results))  # This drops RMSNorm's mean, which is None.


LINEAR = mosaic_kernel(linear, _linear)
NORM_LINEAR = mosaic_kernel(norm_linear, _norm_linear)
