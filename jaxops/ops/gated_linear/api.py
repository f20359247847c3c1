"""`gated_linear`: the public function and its argument checks."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks, dispatch
from jaxops.ops import eager, user_functions
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.gated_linear.op import GATED_LINEAR
from jaxops.ops.gated_linear.xla import GatedOptions
from jaxops.ops.linear.api import cast_operands, checked_weight, linear, traced_epilogue
from jaxops.ops.mosaic import XlaOrPallas

_NAME = GATED_LINEAR.name


def gated_linear(
    x: ArrayLike,
    gate_weight: ArrayLike,
    up_weight: ArrayLike,
    *,
    activation: Callable[[jax.Array], jax.Array] | None = jax.nn.silu,
    transpose_weight: bool = False,
    precision: jax.lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: XlaOrPallas | None = None,
) -> jax.Array:
    """`activation(x @ gate_weight) * (x @ up_weight)`: SwiGLU, GeGLU and the other gated MLPs.

    Both products are accumulated in float32, and the result is rounded once. Beside its arguments,
    the backward pass saves only the two products, in `compute_dtype`.

    >>> gate, up = jnp.array([[1.0, -1.0], [1.0, -1.0]]), jnp.ones((2, 2))
    >>> gated_linear(jnp.array([1.0, 2.0]), gate, up, activation=jax.nn.relu)
    Array([9., 0.], dtype=float32)

    Args:
        x: `[..., in]`.
        gate_weight: `[in, out]`.
        up_weight: `[in, out]`.
        activation: any elementwise function, as in `linear`, or None for a bilinear layer.
        transpose_weight: take both weights as `[out, in]`, which is PyTorch's layout.
        precision: as in `jax.lax.dot_general`.
        compute_dtype: what `x` and the weights are cast to; by default `x.dtype`.
        out_dtype: by default `x.dtype`.
        implementation: "xla", "pallas", "interpret", or None for the fastest.

    Returns:
        `[..., out]`.
    """
    requested = dispatch.requested(GATED_LINEAR, implementation)
    transpose_weight = _checks.flag(_NAME, "transpose_weight", transpose_weight)
    x = _checks.rows(_NAME, x)
    gate_weight = checked_weight(_NAME, "gate_weight", gate_weight, x, transpose_weight)
    up_weight = _checks.float_array(_NAME, "up_weight", up_weight)
    if up_weight.shape != gate_weight.shape:
        found = f"has shape {up_weight.shape}"
        rule = f"have the shape of `gate_weight`, {gate_weight.shape}"
        raise ValueError(_checks.message(_NAME, "up_weight", found, rule))

    compute_dtype = _checks.float_dtype(_NAME, "compute_dtype", compute_dtype, x.dtype)
    out_dtype = _checks.float_dtype(_NAME, "out_dtype", out_dtype, x.dtype)
    options = GatedOptions(None, transpose_weight, _checks.precision(_NAME, precision), out_dtype)
    if activation is not None:
        user_functions.check_activation(_NAME, activation)
    may_be_cached = activation is None or user_functions.is_part_of_jax(activation)
    compute = _compute_cached if may_be_cached else _compute
    operands = {"x": x, "gate_weight": gate_weight, "up_weight": up_weight}
    return compute(options, requested, compute_dtype, activation, operands)


def _compute(
    options: GatedOptions,
    implementation: str | None,
    compute_dtype: np.dtype,
    function: Callable[[jax.Array], jax.Array] | None,
    operands: dispatch.Operands,
) -> jax.Array:
    operands, weight_cast = cast_operands(operands, compute_dtype)
    options = replace(options, weight_cast=weight_cast)
    operands = dispatch.align(GATED_LINEAR, options, **operands)
    if function is None:
        return dispatch.bind(GATED_LINEAR, options, implementation, **operands)[0]

    wide = replace(options, out_dtype=accumulator_dtype(compute_dtype))
    outputs = operands["gate_weight"].shape[0 if options.transpose_weight else 1]
    if traced := traced_epilogue(GATED_LINEAR, wide, implementation, function, operands, outputs):
        activation, captured = traced
        options = replace(options, activation=activation)
        return dispatch.bind(GATED_LINEAR, options, implementation, **operands, **captured)[0]

    gate, up = (
        linear(
            operands["x"],
            operands[name],
            transpose_weight=options.transpose_weight,
            precision=options.precision,
            out_dtype=wide.out_dtype,
            implementation="xla" if implementation == "xla" else None,
        )
        for name in ("gate_weight", "up_weight")
    )
    return cast(user_functions.activated(_NAME, function, gate) * up, options.out_dtype)


_compute_cached = eager.as_one_program(_compute)
