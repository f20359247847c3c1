"""`conv2d`, on XLA's convolution, which picks among the vendor's kernels itself."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks, dispatch
from jaxops.dispatch.call import shape_of
from jaxops.dispatch.sharding import mesh_axes_by_axis, mesh_of
from jaxops.ops import user_functions
from jaxops.ops.arrays import accumulator_dtype, axis_labels, cast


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
    geometry: "Geometry", x: jax.Array, kernel: jax.Array, bias: jax.Array | None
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


# The checked shapes and options of a convolution.

LAYOUTS, KERNEL_LAYOUTS = ("NHWC", "NCHW"), ("HWIO", "OIHW")
PADDING_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}  # As `jnp.pad` names them.
_PADDINGS = ("SAME", "SAME_LOWER", "VALID", *PADDING_MODES)

Pair = tuple[int, int]


@dataclass(frozen=True)
class Geometry:
    """Pairs are for height and width, and explicit padding is `(before, after)` for each."""

    stride: Pair
    padding: str | tuple[Pair, Pair]
    dilation: Pair
    groups: int
    layout: str
    kernel_layout: str

    @classmethod
    def of(
        cls, stride: Any, padding: Any, dilation: Any, groups: Any, layout: Any, kernel_layout: Any
    ) -> "Geometry":
        if not _is_integer(groups) or groups < 1:
            raise _error("groups", groups, "a positive integer")
        if not isinstance(layout, str) or layout not in LAYOUTS:
            raise _error("layout", layout, f"one of {LAYOUTS}")
        if not isinstance(kernel_layout, str) or kernel_layout not in KERNEL_LAYOUTS:
            raise _error("kernel_layout", kernel_layout, f"one of {KERNEL_LAYOUTS}")
        strides, dilations = _steps("stride", stride), _steps("dilation", dilation)
        return cls(strides, _padding(padding), dilations, int(groups), layout, kernel_layout)

    def check(self, x: jax.Array, kernel: jax.Array) -> None:
        if x.ndim < 3:
            raise ValueError(
                f"conv2d: `x` has shape {x.shape}, but must be "
                f"[..., {', '.join(self.layout[1:])}]. Give a grey image an axis of one channel."
            )
        channels = x.shape[self.layout.index("C") - 4]
        if channels % self.groups:
            raise ValueError(
                f"conv2d: `groups` is {self.groups}, but must divide the {channels} channels of "
                f"`x`, which is {self.layout} with shape {x.shape}."
            )
        inputs = channels // self.groups
        fitting = [
            each
            for each in KERNEL_LAYOUTS
            if kernel.ndim == 4 and kernel.shape[each.index("I")] == inputs
        ]
        if self.kernel_layout not in fitting:
            raise ValueError(
                f"conv2d: `kernel` has shape {kernel.shape}, but must be {self.kernel_layout} with "
                f"I = {inputs}, since `x` is {self.layout} with shape {x.shape} and `groups` is "
                f"{self.groups}." + "".join(f' Did you mean kernel_layout="{k}"?' for k in fitting)
            )
        sizes = dict(zip(self.kernel_layout, kernel.shape, strict=True))
        if sizes["O"] % self.groups:
            raise ValueError(
                f"conv2d: `groups` is {self.groups}, but must divide the {sizes['O']} outputs of "
                f"`kernel`, which is {self.kernel_layout} with shape {kernel.shape}."
            )
        if 0 in (sizes["H"], sizes["W"]):
            raise ValueError(
                f"conv2d: `kernel` has shape {kernel.shape}, but a window is at least 1 by 1."
            )


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _twice(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else (value, value)


def _pair(value: Any, least: int) -> Pair | None:
    both = _twice(value)
    if len(both) == 2 and all(_is_integer(each) and each >= least for each in both):
        return int(both[0]), int(both[1])
    return None


def _steps(name: str, value: Any) -> Pair:
    if pair := _pair(value, 1):
        return pair
    raise _error(name, value, "a positive integer, or a pair of them for height and width")


def _padding(value: Any) -> str | tuple[Pair, Pair]:
    if isinstance(value, str) and value.upper() in _PADDINGS:
        return value.upper()
    if len(both := _twice(value)) == 2:
        height, width = (_pair(each, 0) for each in both)
        if height and width:
            return height, width
    explicit = "a size that is not negative, (height, width) or ((top, bottom), (left, right))"
    raise _error("padding", value, f"one of {_PADDINGS}, {explicit}")


def _error(name: str, value: Any, expected: str) -> Exception:
    if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(value)):
        return TypeError(f"conv2d: `{name}` is traced, but must be {expected}. Make it static.")
    return ValueError(f"conv2d: `{name}` is {value!r}, but must be {expected}.")


# The convolution and its bias, in plain JAX.


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def affine(
    geometry: Geometry,
    precision: Any,
    dtype: Any,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
) -> jax.Array:
    """The convolution and the bias, in the accumulator's dtype."""
    wide = accumulator_dtype(dtype)
    # bfloat16 is summed in float32 anyway, and asking for that as the result's dtype would make
    # the operands float32 too, here and in the backward pass. float16 could overflow.
    result_dtype = dtype if x.dtype == dtype == jnp.bfloat16 else wide
    convolve = functools.partial(_convolve, geometry, precision, result_dtype)
    y = _partitioned(geometry, convolve, x.astype(dtype), kernel.astype(dtype))
    y = cast(y, wide)
    if bias is None:
        return y
    others = [axis for axis in range(-y.ndim, 0) if axis != geometry.layout.index("C") - 4]
    return y + jax.lax.expand_dims(bias.astype(dtype).astype(wide), others)


def _convolve(
    geometry: Geometry, precision: Any, dtype: Any, x: jax.Array, kernel: jax.Array
) -> jax.Array:
    convolve = functools.partial(_convolve, geometry, precision, dtype, kernel=kernel)
    if x.ndim != 4:
        return convolve(x[None])[0] if x.ndim == 3 else jax.vmap(convolve)(x)

    padding, layout = geometry.padding, geometry.layout
    if isinstance(padding, str) and padding in PADDING_MODES:
        widths = [(0, 0)] * 4
        for axis, dilation in zip("HW", geometry.dilation, strict=True):
            reach = (kernel.shape[geometry.kernel_layout.index(axis)] - 1) * dilation
            widths[layout.index(axis)] = (reach // 2, reach - reach // 2)
        x, padding = jnp.pad(x, widths, PADDING_MODES[padding]), "VALID"
    y = jax.lax.conv_general_dilated(
        _whole_images(x, layout),
        _whole_images(kernel, geometry.kernel_layout),
        geometry.stride,
        padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=(layout, geometry.kernel_layout, layout),
        feature_group_count=geometry.groups,
        precision=precision,
        preferred_element_type=dtype,
    )
    return _whole_images(y, layout)


def _whole_images(x: jax.Array, layout: str) -> jax.Array:
    """Before JAX 0.12.1, XLA sums wrongly if it splits both an image and its channels or kernel."""
    mesh = mesh_of([jax.typeof(x)])
    if jax.__version_info__ >= (0, 12, 1) or not mesh.auto_axes:
        return x
    spec = PartitionSpec(
        *(None if axis in "HW" else PartitionSpec.UNCONSTRAINED for axis in layout)
    )
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def _partitioned(geometry: Geometry, convolve: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Leave explicit mesh axes to the compiler, which exchanges halos where JAX's rules refuse.

    The result is split like `x` wherever its sizes allow, and by channel like the kernel.
    """
    mesh = mesh_of([jax.typeof(x), jax.typeof(kernel)])
    if not mesh.explicit_axes:
        return convolve(x, kernel)
    splits = mesh_axes_by_axis(jax.typeof(x).sharding.spec)
    of_kernel = mesh_axes_by_axis(jax.typeof(kernel).sharding.spec)
    splits[geometry.layout.index("C") - 4] = of_kernel[geometry.kernel_layout.index("O")]
    shape = jax.eval_shape(convolve, *map(shape_of, (x, kernel))).shape
    spec = [
        axes if axes and size % math.prod(map(mesh.shape.get, axes)) == 0 else None
        for axes, size in zip(splits, shape, strict=True)
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            convolve, axes=mesh.explicit_axes, out_sharding=PartitionSpec(*spec)
        )(x, kernel)
