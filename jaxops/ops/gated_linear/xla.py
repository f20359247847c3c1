"""`gated_linear` in plain JAX: `activation(x @ gate_weight, *captured) * (x @ up_weight)`."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxops.dispatch import Results
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.epilogue import Activation
from jaxops.ops.linear.xla import LinearOptions, Product, captured_in, cast_dtype, product


@dataclass(frozen=True)
class GatedOptions:
    """The static arguments. The products are taken in the weights' dtype, after any cast."""

    activation: Activation | None
    transpose_weight: bool
    precision: jax.lax.PrecisionLike
    out_dtype: np.dtype
    products: bool = False  # Whether to return both products too, for the derivative.
    weight_cast: np.dtype | None = None  # As in `LinearOptions`.

    def of_product(self, dtype: np.dtype) -> LinearOptions:
        """Those of a `linear` that takes one of the products, with a result of `dtype`."""
        return LinearOptions(
            None, None, self.transpose_weight, self.precision, dtype, weight_cast=self.weight_cast
        )


def forward(options: GatedOptions, **operands: jax.Array) -> Results:
    return forward_with(product, options, **operands)


def forward_with(
    multiply: Product,
    options: GatedOptions,
    x: jax.Array,
    gate_weight: jax.Array,
    up_weight: jax.Array,
    **captured: jax.Array,
) -> Results:
    compute_dtype = cast_dtype(options.weight_cast, gate_weight)
    dtype = accumulator_dtype(compute_dtype)
    gate = multiply(options.of_product(dtype), x, gate_weight, dtype)
    up = multiply(options.of_product(dtype), x, up_weight, dtype)
    activated = gate
    if options.activation is not None:
        activated = cast(options.activation(gate, *captured_in(captured)), dtype)
    y = cast(activated * up, options.out_dtype)
    if not options.products:
        return (y,)
    return y, cast(gate, compute_dtype), cast(up, compute_dtype)
