"""`gated_linear` in plain JAX: `activation(x @ gate_weight, *captured) * (x @ up_weight)`."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxops.dispatch import Results
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.epilogue import Activation
from jaxops.ops.linear.xla import LinearOptions, captured_in, product


@dataclass(frozen=True)
class GatedOptions:
    """The static arguments. The products are taken in the dtype of the weights."""

    activation: Activation | None
    transpose_weight: bool
    precision: jax.lax.PrecisionLike
    out_dtype: np.dtype
    products: bool = False  # Whether to return both products too, for the derivative.

    def of_product(self, dtype: np.dtype) -> LinearOptions:
        """Those of a `linear` that takes one of the products, with a result of `dtype`."""
        return LinearOptions(None, None, self.transpose_weight, self.precision, dtype)


def forward(
    options: GatedOptions,
    x: jax.Array,
    gate_weight: jax.Array,
    up_weight: jax.Array,
    **captured: jax.Array,
) -> Results:
    dtype = accumulator_dtype(gate_weight.dtype)
    gate = product(options.of_product(dtype), x, gate_weight, dtype)
    up = product(options.of_product(dtype), x, up_weight, dtype)
    activated = gate
    if options.activation is not None:
        activated = cast(options.activation(gate, *captured_in(captured)), dtype)
    y = cast(activated * up, options.out_dtype)
    if not options.products:
        return (y,)
    return y, cast(gate, gate_weight.dtype), cast(up, gate_weight.dtype)
