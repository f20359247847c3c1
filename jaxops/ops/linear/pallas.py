"""Adapters to the matmul kernels."""

from collections.abc import Callable

import jax

from jaxops.dispatch import Operands, Results
from jaxops.ops.linear.xla import LinearOptions, captured_in
from jaxops.ops.mosaic import mosaic_kernel
from pallas_kernels.matmul import linear, norm_linear


def _shared_arguments(options: LinearOptions, operands: Operands) -> dict[str, object]:
    return {
        "bias": operands.get("bias"),
        "residual": operands.get("residual"),
        "captured": tuple(captured_in(operands)),
        "activation": options.activation,
        "transpose_weight": options.transpose_weight,
        "precision": options.precision,
        "out_dtype": options.out_dtype,
    }


def _linear(
    launch: Callable[..., jax.Array], options: LinearOptions, **operands: jax.Array
) -> Results:
    return (launch(operands["x"], operands["weight"], **_shared_arguments(options, operands)),)


def _norm_linear(
    launch: Callable[..., object], options: LinearOptions, **operands: jax.Array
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
        **_shared_arguments(options, operands),
    )
    return tuple(jax.tree.leaves(results))  # This drops RMSNorm's mean, which is None.


LINEAR = mosaic_kernel(linear, _linear)
NORM_LINEAR = mosaic_kernel(norm_linear, _norm_linear)
