"""The adapter to the kernel."""

from collections.abc import Callable

import jax

from jaxops.dispatch import Results
from jaxops.ops.gated_linear.xla import GatedOptions
from jaxops.ops.linear.pallas import recognized
from jaxops.ops.linear.xla import captured_in, with_weights_cast
from jaxops.ops.mosaic import mosaic_kernel
from pallas_kernels.matmul import gated_linear


def _adapt(launch: Callable[..., Results], options: GatedOptions, **operands: jax.Array) -> Results:
    operands = with_weights_cast(operands, options.weight_cast)
    return launch(
        operands["x"],
        operands["gate_weight"],
        operands["up_weight"],
        tuple(captured_in(operands)),
        activation=options.activation and recognized(options.activation),
        transpose_weight=options.transpose_weight,
        precision=options.precision,
        out_dtype=options.out_dtype,
        return_products=options.products,
    )


FORWARD = mosaic_kernel(gated_linear, _adapt)
