"""`conv2d`, on XLA's convolution, which picks among the vendor's kernels itself."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks, dispatch
from jaxops.ops import user_functions
from jaxops.ops.arrays import axis_labels, cast
from jaxops.ops.conv.geometry import Geometry
from jaxops.ops.conv.xla import affine


def conv2d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | Sequence[int]] = "SAME",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "NHWC",
    kernel_layout: str = "HWIO",
    activation: Callable[[jax.Array], jax.Array] | None = None,
    precision: jax.lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`activation(cross_correlation(x, kernel) + bias)`, accumulated in float32.

    >>> conv2d(jnp.ones((8, 32, 32, 3)), jnp.ones((5, 5, 3, 16)), stride=2).shape
    (8, 16, 16, 16)

    Args:
        x: `[..., height, width, channels]`, or `[..., channels, height, width]` for "NCHW".
        kernel: `[height, width, channels / groups, out]`, whatever `layout` is.
        bias: `[out]`.
        stride: one for both axes, or `(height, width)`.
        padding: "SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", one size for all sides,
            `(height, width)`, or `((top, bottom), (left, right))`.
        dilation: the spacing of the kernel's taps: one for both axes, or `(height, width)`.
        groups: splits the channels and the outputs alike. As many as the channels is depthwise.
        layout: "NHWC" or "NCHW", of `x` and of the result.
        kernel_layout: "HWIO", or "OIHW" for PyTorch's `[out, channels / groups, height, width]`.
        activation: any elementwise function. It receives float32 (float64 for a float64 product).
        precision: a `jax.lax.Precision` or its name.
        compute_dtype: what `x` and the parameters are cast to; by default `x.dtype`.

    Returns:
        An array of `x`'s dtype and layout, with `out` channels.
    """
    geometry = Geometry.of(stride, padding, dilation, groups, layout, kernel_layout)
    x = _checks.float_array("conv2d", "x", x)
    kernel = _checks.float_array("conv2d", "kernel", kernel)
    geometry.check(x, kernel)
    per = f"output of `kernel`, which is {kernel_layout} with shape {kernel.shape}"
    bias = _checks.vector("conv2d", "bias", bias, kernel.shape[kernel_layout.index("O")], per)
    if activation is not None:
        user_functions.check_activation("conv2d", activation)
    compute_dtype = _checks.float_dtype("conv2d", "compute_dtype", compute_dtype, x.dtype)

    operands = _aligned(geometry, x, kernel, bias)
    y = affine(geometry, _precision(precision), compute_dtype, **operands)
    if activation is not None:
        y = user_functions.activated("conv2d", activation, y)
    return cast(y, x.dtype)


def _precision(value: Any) -> Any:
    try:
        if isinstance(value, tuple | list):
            left, right = map(jax.lax.Precision, value)
            return left, right
        return None if value is None else jax.lax.Precision(value)
    except (ValueError, TypeError):
        raise ValueError(
            f"conv2d: `precision` is {value!r}, but must be a jax.lax.Precision or its name, such "
            'as "highest". Convolutions take no dot algorithm; pass a dtype as `compute_dtype`.'
        ) from None


def _aligned(
    geometry: Geometry, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> dispatch.Operands:
    """The parameters stay split only by their outputs, and over mesh axes that `x` leaves free."""
    operands = {"x": x, "kernel": kernel}
    labels = [
        axis_labels(x),
        tuple("O" if axis == "O" else None for axis in geometry.kernel_layout),
    ]
    if bias is not None:
        operands["bias"] = bias
        labels.append(("O",))
    return dispatch.align_labelled(operands, labels)
