"""The convolution and its bias, in plain JAX."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxops.dispatch.call import shape_of
from jaxops.dispatch.sharding import mesh_axes_by_axis, mesh_of
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.conv.geometry import PADDING_MODES, Geometry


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
