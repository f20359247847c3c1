"""`linear`, `layer_norm_linear` and `rms_norm_linear`: the public functions and their checks."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks, dispatch
from jaxops.ops import eager, user_functions
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.epilogue import Activation, NotElementwise, trace
from jaxops.ops.linear import few_rows
from jaxops.ops.linear.op import LAYER_NORM_LINEAR, LINEAR, RMS_NORM_LINEAR
from jaxops.ops.linear.xla import LinearOptions, add_residual, cast_dtype
from jaxops.ops.mosaic import XlaOrPallas
from jaxops.ops.norm.xla import Norm

# An eager call must trace a user's activation every time. For a result of up to this many
# elements, running it unfused after the op is faster than that.
_MAX_UNFUSED_ELEMENTS = 1 << 18
_LAYOUTS = {False: "[in, out]", True: "[out, in]"}  # By `transpose_weight`.


def linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Callable[[jax.Array], jax.Array] | None = None,
    residual: ArrayLike | None = None,
    transpose_weight: bool = False,
    precision: jax.lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: XlaOrPallas | None = None,
) -> jax.Array:
    """`activation(x @ weight + bias) + residual`, accumulated in float32 and rounded once.

    >>> linear(jnp.array([1.0, 2.0]), jnp.array([[1.0, -1.0], [1.0, -1.0]]), activation=jax.nn.relu)
    Array([3., 0.], dtype=float32)

    Args:
        x: `[..., in]`.
        weight: `[in, out]`.
        bias: `[out]`.
        activation: any elementwise function, such as `jax.nn.gelu`. It receives float32 (float64
            for a float64 product). Arrays that it closes over get gradients.
        residual: broadcasts to `[..., out]`.
        transpose_weight: take `weight` as `[out, in]`, which is PyTorch's layout.
        precision: as in `jax.lax.dot_general`.
        compute_dtype: what `x` and the parameters are cast to; by default `x.dtype`.
        out_dtype: by default `x.dtype`.
        implementation: "xla", "pallas", "interpret", or None for the fastest.

    Returns:
        `[..., out]`.
    """
    return _apply(
        LINEAR,
        None,
        {"x": x, "weight": weight, "bias": bias, "residual": residual},
        activation,
        transpose_weight,
        precision,
        compute_dtype,
        out_dtype,
        implementation,
    )


def layer_norm_linear(
    x: ArrayLike,
    scale: ArrayLike | None,
    offset: ArrayLike | None,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    activation: Callable[[jax.Array], jax.Array] | None = None,
    residual: ArrayLike | None = None,
    transpose_weight: bool = False,
    precision: jax.lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: XlaOrPallas | None = None,
) -> jax.Array:
    """`linear(layer_norm(x, scale, offset), weight, bias, ...)` as one op.

    The normalised `x` is not saved for the backward pass, and the kernel never writes it to memory.
    `x` is cast to `compute_dtype` after it is normalised. See `layer_norm` and `linear` for the
    arguments.
    """
    return _apply(
        LAYER_NORM_LINEAR,
        Norm(True, _checks.number("layer_norm_linear", "epsilon", epsilon, least=0)),
        {
            "x": x,
            "scale": scale,
            "offset": offset,
            "weight": weight,
            "bias": bias,
            "residual": residual,
        },
        activation,
        transpose_weight,
        precision,
        compute_dtype,
        out_dtype,
        implementation,
    )


def rms_norm_linear(
    x: ArrayLike,
    scale: ArrayLike | None,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    activation: Callable[[jax.Array], jax.Array] | None = None,
    residual: ArrayLike | None = None,
    transpose_weight: bool = False,
    precision: jax.lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: XlaOrPallas | None = None,
) -> jax.Array:
    """`linear(rms_norm(x, scale), weight, bias, ...)` as one op. See `layer_norm_linear`."""
    return _apply(
        RMS_NORM_LINEAR,
        Norm(False, _checks.number("rms_norm_linear", "epsilon", epsilon, least=0)),
        {"x": x, "scale": scale, "weight": weight, "bias": bias, "residual": residual},
        activation,
        transpose_weight,
        precision,
        compute_dtype,
        out_dtype,
        implementation,
    )


def _apply(
    op: dispatch.Op,
    norm: Norm | None,
    given: dict[str, ArrayLike | None],
    activation: Callable[[jax.Array], jax.Array] | None,
    transpose_weight: bool,
    precision: jax.lax.PrecisionLike,
    compute_dtype: DTypeLike | None,
    out_dtype: DTypeLike | None,
    implementation: str | None,
) -> jax.Array:
    implementation = dispatch.requested(op, implementation)
    transpose_weight = _checks.flag(op.name, "transpose_weight", transpose_weight)
    operands = _checked(op.name, given, transpose_weight)

    x_dtype = operands["x"].dtype
    compute_dtype = _checks.float_dtype(op.name, "compute_dtype", compute_dtype, x_dtype)
    out_dtype = _checks.float_dtype(op.name, "out_dtype", out_dtype, x_dtype)
    options = LinearOptions(
        norm, None, transpose_weight, _checks.precision(op.name, precision), out_dtype
    )
    if activation is not None:
        user_functions.check_activation(op.name, activation)
    may_be_cached = activation is None or user_functions.is_part_of_jax(activation)
    compute = _compute_cached if may_be_cached else _compute
    return compute(op, options, implementation, compute_dtype, activation, operands)


def _compute(
    op: dispatch.Op,
    options: LinearOptions,
    implementation: str | None,
    compute_dtype: np.dtype,
    function: Callable[[jax.Array], jax.Array] | None,
    operands: dispatch.Operands,
) -> jax.Array:
    # A norm must see `x` in its own precision, and the residual is added after the product.
    uncast = ("residual",) if options.norm is None else ("residual", "x")
    operands, weight_cast = cast_operands(operands, compute_dtype, uncast)
    options = replace(options, weight_cast=weight_cast)
    operands = dispatch.align(op, options, **operands)
    if function is None:
        return dispatch.bind(op, options, implementation, **operands)[0]
    return _with_activation(op, options, implementation, function, operands)


_compute_cached = eager.as_one_program(_compute)


def cast_operands(
    operands: dispatch.Operands, compute_dtype: np.dtype, uncast: tuple[str, ...] = ()
) -> tuple[dispatch.Operands, np.dtype | None]:
    """The operands in `compute_dtype`, except for `uncast`, and the op's `weight_cast`.

    With few rows the op widens the weights itself, since a copy would cost more than the product.
    """
    weights = tuple(name for name in operands if name.endswith("weight"))
    are_narrower = all(operands[name].dtype.itemsize < compute_dtype.itemsize for name in weights)
    op_casts = are_narrower and few_rows.has_few(operands["x"].shape)
    uncast += weights if op_casts else ()
    results = {
        n: each if n in uncast else cast(each, compute_dtype) for n, each in operands.items()
    }
    return results, compute_dtype if op_casts else None


def _with_activation(
    op: dispatch.Op,
    options: LinearOptions,
    implementation: str | None,
    function: Callable[[jax.Array], jax.Array],
    operands: dispatch.Operands,
) -> jax.Array:
    """Trace `function` into the op as its epilogue, or else apply it to the op's result."""
    dtype = cast_dtype(options.weight_cast, operands["weight"])
    affine = replace(options, out_dtype=accumulator_dtype(dtype))
    before = {name: operand for name, operand in operands.items() if name != "residual"}
    outputs = operands["weight"].shape[0 if options.transpose_weight else 1]
    if traced := traced_epilogue(op, affine, implementation, function, before, outputs):
        activation, captured = traced
        options = replace(options, activation=activation)
        return dispatch.bind(op, options, implementation, **operands, **captured)[0]

    y = _compute_cached(op, affine, implementation, dtype, None, before)
    y = user_functions.activated(op.name, function, y)
    return add_residual(y, operands.get("residual"), options.out_dtype)


def traced_epilogue(
    op: dispatch.Op,
    options: Hashable,
    implementation: str | None,
    function: Callable[[jax.Array], jax.Array],
    operands: dispatch.Operands,
    outputs: int,
) -> tuple[Activation, dispatch.Operands] | None:
    """`function` as an epilogue, and the operands that it captures. None if it must run unfused.

    With these `options` and `operands`, `op` gives the type of the function's argument, which is
    `[..., outputs]`.
    """
    kernel_is_required = op.kernel_for(implementation) is not None
    if not kernel_is_required and _is_faster_unfused(math.prod(operands["x"].shape[:-1]) * outputs):
        return None
    (y_type,) = dispatch.result_types(op, options, **operands)
    try:
        activation, captured = trace(op.name, function, y_type)
    except NotElementwise as culprit:
        if kernel_is_required:
            rule = f'be made of elementwise primitives for implementation "{implementation}"'
            fix = '"xla" supports every call.'
            text = _checks.message(op.name, "activation", f"uses {culprit}", rule, fix)
            raise NotImplementedError(text) from None
        return None
    return activation, {f"captured{index}": value for index, value in enumerate(captured)}


def _is_faster_unfused(elements: int) -> bool:
    # Unfused, `debug_nans` would report an intermediate NaN that the activation later discards.
    if not eager.is_eager() or jax.debug_nans.value or jax.debug_infs.value:
        return False
    return elements <= _MAX_UNFUSED_ELEMENTS


def checked_weight(
    function: str, name: str, value: ArrayLike | None, x: jax.Array, transpose_weight: bool
) -> jax.Array:
    """A matrix that `x` can be multiplied by."""
    weight = _checks.float_array(function, name, value)
    layout = _LAYOUTS[transpose_weight]
    if weight.ndim != 2:
        found, rule = f"has shape {weight.shape}", f"be a matrix, {layout}"
        fix = "Reshape a weight with several output axes, and use jax.vmap for a stack of weights."
        raise ValueError(_checks.message(function, name, found, rule, fix))
    inputs, outputs = weight.shape[::-1] if transpose_weight else weight.shape
    if inputs != x.shape[-1]:
        found = f"has shape {weight.shape}"
        rule = f"be {layout} with in = {x.shape[-1]}, since `x` has shape {x.shape}"
        fits_transposed = outputs == x.shape[-1]
        fix = f"Did you mean transpose_weight={not transpose_weight}?" if fits_transposed else ""
        raise ValueError(_checks.message(function, name, found, rule, fix))
    return weight


def _checked(
    function: str, given: dict[str, ArrayLike | None], transpose_weight: bool
) -> dispatch.Operands:
    """The operands that are present, as arrays whose shapes agree."""
    x = _checks.rows(function, given["x"])
    weight = checked_weight(function, "weight", given["weight"], x, transpose_weight)
    inputs, outputs = weight.shape[::-1] if transpose_weight else weight.shape
    layout = _LAYOUTS[transpose_weight]
    per_input = f"feature of `x`, whose shape is {x.shape}"
    per_output = f"output of `weight`, which is {layout} with shape {weight.shape}"
    operands = {
        "x": x,
        "weight": weight,
        "scale": _checks.optional_vector(function, "scale", given.get("scale"), inputs, per_input),
        "offset": _checks.optional_vector(
            function, "offset", given.get("offset"), inputs, per_input
        ),
        "bias": _checks.optional_vector(function, "bias", given["bias"], outputs, per_output),
    }
    if given["residual"] is not None:
        residual = _checks.float_array(function, "residual", given["residual"])
        operands["residual"] = _checks.broadcastable(
            function, "residual", residual, (*x.shape[:-1], outputs), "the shape of the result"
        )
    return {name: operand for name, operand in operands.items() if operand is not None}
