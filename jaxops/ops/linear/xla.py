"""`linear`, `layer_norm_linear` and `rms_norm_linear` in plain JAX.

All three are one computation, in which every stage but the product is optional:

    activation(normalize(x) @ weight + bias, *captured) + residual
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxops.dispatch import Operands, Results
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.epilogue import Activation
from jaxops.ops.norm.xla import Norm, normalize, per_feature


@dataclass(frozen=True)
class LinearOptions:
    """The static arguments. The product is taken in the dtype of `weight`, after any cast."""

    norm: Norm | None
    activation: Activation | None
    transpose_weight: bool
    precision: jax.lax.PrecisionLike
    out_dtype: np.dtype
    statistics: bool = False  # Whether to return the norm's row statistics too, for the derivative.
    weight_cast: np.dtype | None = None  # A cast that the op makes itself, with no copy.


Product = Callable[[LinearOptions, jax.Array, jax.Array, DTypeLike], jax.Array]


def captured_in(operands: Operands) -> list[jax.Array]:
    """The arrays that the activation closes over, in the order in which it takes them."""
    count = sum(name.startswith("captured") for name in operands)
    return [operands[f"captured{index}"] for index in range(count)]


def forward(options: LinearOptions, **operands: jax.Array) -> Results:
    return forward_with(product, options, **operands)


def forward_with(
    multiply: Product, options: LinearOptions, x: jax.Array, weight: jax.Array, **others: jax.Array
) -> Results:
    statistics: Results = ()
    if options.norm is not None:
        statistics = options.norm.statistics(x)
        x = normalize(x, statistics, others.get("scale"), others.get("offset"))
    y = multiply(options, x, weight, accumulator_dtype(cast_dtype(options.weight_cast, weight)))
    if "bias" in others:
        y += per_feature(others["bias"], y)
    if options.activation is not None:
        y = options.activation(y, *captured_in(others)).astype(y.dtype)
    y = add_residual(y, others.get("residual"), options.out_dtype)
    return (y, *statistics) if options.statistics else (y,)


def cast_dtype(weight_cast: np.dtype | None, weight: jax.Array) -> np.dtype:
    return weight.dtype if weight_cast is None else weight_cast


def with_weights_cast(operands: Operands, dtype: np.dtype | None) -> Operands:
    """The operands after the options' `weight_cast`."""
    weights = (name for name in operands if name.endswith("weight"))
    return operands | {
        name: cast(operands[name], cast_dtype(dtype, operands[name])) for name in weights
    }


def add_residual(y: jax.Array, residual: jax.Array | None, out_dtype: np.dtype) -> jax.Array:
    """`y + residual`, added in float32 or wider and then rounded to `out_dtype`."""
    if residual is not None:
        dtype = max(y.dtype, accumulator_dtype(residual.dtype), key=lambda each: each.itemsize)
        y = cast(y, dtype) + cast(residual, dtype)
    return cast(y, out_dtype)


def product(options: LinearOptions, x: jax.Array, weight: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x @ weight`, with `x` rounded to `weight`'s dtype and a result of `dtype`."""
    weight = cast(weight, cast_dtype(options.weight_cast, weight))
    k_axis, n_axis = (1, 0) if options.transpose_weight else (0, 1)
    x_sharding, weight_sharding = jax.typeof(x).sharding, jax.typeof(weight).sharding
    out_sharding = None
    # If the contracted axis is sharded, JAX must be told to all-reduce the partial sums.
    if x_sharding.spec[-1] is not None:
        rows = (x_sharding.spec[axis] for axis in range(x.ndim - 1))
        spec = PartitionSpec(*rows, weight_sharding.spec[n_axis])
        out_sharding = NamedSharding(x_sharding.mesh, spec)
    return jax.lax.dot_general(
        cast(x, weight.dtype),
        weight,
        (((x.ndim - 1,), (k_axis,)), ((), ())),
        precision=options.precision,
        preferred_element_type=dtype,
        out_sharding=out_sharding,
    )
