"""`conv2d`, on XLA's convolution, which chooses among the vendor's kernels itself."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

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

Layout = Literal["NHWC", "NCHW"]
KernelLayout = Literal["HWIO", "OIHW"]
Padding = Literal["SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT"]
Pair = tuple[int, int]

_JNP_PAD_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}
_message = functools.partial(_checks.message, "conv2d")


@dataclass(frozen=True)
class ConvOptions:
    """The static arguments. Pairs are for height and width, or for padding before and after."""

    stride: Pair
    padding: str | tuple[Pair, Pair]
    dilation: Pair
    groups: int
    layout: Layout
    kernel_layout: KernelLayout
    precision: jax.lax.PrecisionLike

    @property
    def channel_axis(self) -> int:
        """Of `x` and of the result, counted from the end."""
        return self.layout.index("C") - 4


def conv2d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding | int | Sequence[int | Sequence[int]] = "SAME",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: Layout = "NHWC",
    kernel_layout: KernelLayout = "HWIO",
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
        dilation: the spacing of the kernel's elements: one for both axes, or `(height, width)`.
        groups: splits the input and output channels into groups. `groups=channels` is depthwise.
        layout: "NHWC" or "NCHW", of `x` and of the result.
        kernel_layout: "HWIO", or "OIHW" for PyTorch's `[out, channels / groups, height, width]`.
        activation: any elementwise function. It receives float32 (float64 for a float64 product).
        precision: a `jax.lax.Precision` or its name.
        compute_dtype: what `x` and the parameters are cast to; by default `x.dtype`.

    Returns:
        An array of `x`'s dtype and layout, with `out` channels.
    """
    options = ConvOptions(
        groups=_groups(groups),
        layout=_checks.choice("conv2d", "layout", layout, get_args(Layout)),
        kernel_layout=_checks.choice(
            "conv2d", "kernel_layout", kernel_layout, get_args(KernelLayout)
        ),
        stride=_positive_pair("stride", stride),
        dilation=_positive_pair("dilation", dilation),
        padding=_padding(padding),
        precision=_precision(precision),
    )
    x = _checks.float_array("conv2d", "x", x)
    kernel = _checks.float_array("conv2d", "kernel", kernel)
    _check_shapes(options, x, kernel)
    per = f"output of `kernel`, which is {kernel_layout} with shape {kernel.shape}"
    bias = _checks.optional_vector(
        "conv2d", "bias", bias, kernel.shape[kernel_layout.index("O")], per
    )
    if activation is not None:
        user_functions.check_activation("conv2d", activation)
    compute_dtype = _checks.float_dtype("conv2d", "compute_dtype", compute_dtype, x.dtype)

    y = _convolve_and_add_bias(options, compute_dtype, **_aligned(options, x, kernel, bias))
    if activation is not None:
        y = user_functions.activated("conv2d", activation, y)
    return cast(y, x.dtype)


# Checks


def _invalid(name: str, value: object, rule: str) -> Exception:
    if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(value)):
        return TypeError(_message(name, "is traced", rule, _checks.MAKE_STATIC))
    return ValueError(_message(name, f"is {value!r}", rule))


def _groups(value: int) -> int:
    if not _checks.is_integer(value) or value < 1:
        raise _invalid("groups", value, "be a positive integer")
    return int(value)


def _as_sequence(value: object) -> Sequence[Any]:
    """A single value stands for a pair of equal values."""
    return value if isinstance(value, tuple | list) else (value, value)


def _integer_pair(value: object, least: int) -> Pair | None:
    both = _as_sequence(value)
    if len(both) == 2 and all(_checks.is_integer(each) and each >= least for each in both):
        return int(both[0]), int(both[1])
    return None


def _positive_pair(name: str, value: object) -> Pair:
    if pair := _integer_pair(value, 1):
        return pair
    raise _invalid(name, value, "be a positive integer, or a pair of them for height and width")


def _padding(value: object) -> str | tuple[Pair, Pair]:
    if isinstance(value, str) and value.upper() in get_args(Padding):
        return value.upper()
    if len(both := _as_sequence(value)) == 2:
        height, width = (_integer_pair(each, 0) for each in both)
        if height and width:
            return height, width
    explicit = "a size that is not negative, (height, width) or ((top, bottom), (left, right))"
    raise _invalid("padding", value, f"be one of {get_args(Padding)}, {explicit}")


def _precision(value: object) -> jax.lax.PrecisionLike:
    try:
        if isinstance(value, tuple | list):
            left, right = map(jax.lax.Precision, value)
            return left, right
        return None if value is None else jax.lax.Precision(value)
    except (ValueError, TypeError):
        rule = 'be a jax.lax.Precision or its name, such as "highest"'
        fix = "Convolutions take no dot algorithm; pass a dtype as `compute_dtype`."
        raise ValueError(_message("precision", f"is {value!r}", rule, fix)) from None


def _check_shapes(options: ConvOptions, x: jax.Array, kernel: jax.Array) -> None:
    groups, layout, kernel_layout = options.groups, options.layout, options.kernel_layout
    if x.ndim < 3:
        rule = f"be [..., {', '.join(layout[1:])}]"
        fix = "Give a greyscale image an axis of one channel."
        raise ValueError(_message("x", f"has shape {x.shape}", rule, fix))
    channels = x.shape[options.channel_axis]
    if channels % groups:
        rule = f"divide the {channels} channels of `x`, which is {layout} with shape {x.shape}"
        raise ValueError(_message("groups", f"is {groups}", rule))

    inputs = channels // groups
    fitting = [
        each
        for each in get_args(KernelLayout)
        if kernel.ndim == 4 and kernel.shape[each.index("I")] == inputs
    ]
    if kernel_layout not in fitting:
        rule = (
            f"be {kernel_layout} with I = {inputs}, since `x` is {layout} with shape {x.shape} "
            f"and `groups` is {groups}"
        )
        fix = f'Did you mean kernel_layout="{fitting[0]}"?' if fitting else ""
        raise ValueError(_message("kernel", f"has shape {kernel.shape}", rule, fix))
    sizes = dict(zip(kernel_layout, kernel.shape, strict=True))
    if sizes["O"] % groups:
        rule = (
            f"divide the {sizes['O']} outputs of `kernel`, which is {kernel_layout} with shape "
            f"{kernel.shape}"
        )
        raise ValueError(_message("groups", f"is {groups}", rule))
    if 0 in (sizes["H"], sizes["W"]):
        raise ValueError(_message("kernel", f"has shape {kernel.shape}", "be at least 1 by 1"))


# The computation


def _aligned(
    options: ConvOptions, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> dispatch.Operands:
    """Reshard the parameters to be split only by output channel, on mesh axes unused by `x`."""
    operands = {"x": x, "kernel": kernel}
    labels = [
        axis_labels(x),
        tuple("O" if axis == "O" else None for axis in options.kernel_layout),
    ]
    if bias is not None:
        operands["bias"] = bias
        labels.append(("O",))
    return dispatch.align_labelled(operands, labels)


# Not `eager.as_one_program`: without a `jit` here, tracing and an eager `grad` are slower.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _convolve_and_add_bias(
    options: ConvOptions,
    dtype: np.dtype,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Computed on operands of `dtype`, and returned in the accumulator's dtype."""
    wide = accumulator_dtype(dtype)
    # XLA accumulates bfloat16 in float32 anyway, and asking for a float32 result would widen the
    # operands too, here and in the backward pass. float16 does need one, or it could overflow.
    result_dtype = dtype if x.dtype == dtype == jnp.bfloat16 else wide
    convolve = functools.partial(_convolve, options, result_dtype)
    y = _with_auto_axes(options, convolve, x.astype(dtype), kernel.astype(dtype))
    y = cast(y, wide)
    if bias is None:
        return y
    others = [axis for axis in range(-y.ndim, 0) if axis != options.channel_axis]
    return y + jax.lax.expand_dims(bias.astype(dtype).astype(wide), others)


def _convolve(options: ConvOptions, dtype: np.dtype, x: jax.Array, kernel: jax.Array) -> jax.Array:
    convolve = functools.partial(_convolve, options, dtype, kernel=kernel)
    if x.ndim != 4:
        return convolve(x[None])[0] if x.ndim == 3 else jax.vmap(convolve)(x)

    padding, layout = options.padding, options.layout
    if isinstance(padding, str) and padding in _JNP_PAD_MODES:
        widths = [(0, 0)] * 4
        for axis, dilation in zip("HW", options.dilation, strict=True):
            total = (kernel.shape[options.kernel_layout.index(axis)] - 1) * dilation
            widths[layout.index(axis)] = (total // 2, total - total // 2)
        x, padding = jnp.pad(x, widths, _JNP_PAD_MODES[padding]), "VALID"
    y = jax.lax.conv_general_dilated(
        _unshard_spatial_axes(x, layout),
        _unshard_spatial_axes(kernel, options.kernel_layout),
        options.stride,
        padding,
        rhs_dilation=options.dilation,
        dimension_numbers=(layout, options.kernel_layout, layout),
        feature_group_count=options.groups,
        precision=options.precision,
        preferred_element_type=dtype,
    )
    return _unshard_spatial_axes(y, layout)


def _unshard_spatial_axes(x: jax.Array, layout: str) -> jax.Array:
    """Keep height and width unsharded on automatic mesh axes, before JAX 0.12.1.

    There XLA gives wrong sums if it shards them together with the channels or the kernel.
    """
    mesh = mesh_of([jax.typeof(x)])
    if jax.__version_info__ >= (0, 12, 1) or not mesh.auto_axes:
        return x
    spec = PartitionSpec(
        *(None if axis in "HW" else PartitionSpec.UNCONSTRAINED for axis in layout)
    )
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def _with_auto_axes(
    options: ConvOptions, convolve: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array
) -> jax.Array:
    """Run `convolve` with explicit mesh axes made automatic.

    JAX's explicit sharding rules refuse a sharded image, for which XLA can exchange halos. The
    result is sharded like `x` wherever its sizes allow, and by channel like the kernel.
    """
    mesh = mesh_of([jax.typeof(x), jax.typeof(kernel)])
    if not mesh.explicit_axes:
        return convolve(x, kernel)
    mesh_axes = mesh_axes_by_axis(jax.typeof(x).sharding.spec)
    of_kernel = mesh_axes_by_axis(jax.typeof(kernel).sharding.spec)
    mesh_axes[options.channel_axis] = of_kernel[options.kernel_layout.index("O")]
    shape = jax.eval_shape(convolve, *map(shape_of, (x, kernel))).shape
    spec = [
        axes if axes and size % math.prod(map(mesh.shape.get, axes)) == 0 else None
        for axes, size in zip(mesh_axes, shape, strict=True)
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            convolve, axes=mesh.explicit_axes, out_sharding=PartitionSpec(*spec)
        )(x, kernel)
