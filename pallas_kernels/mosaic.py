"""Mosaic GPU helpers that all kernels share: the launch, and register layouts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from pallas_kernels.support import WARP, WARPGROUP

Ref = Any  # Pallas has no one public type for a reference and its slices.
Layout = Any  # Nor for the result of `plgpu.Layout.TILED`.


def launch(
    body: Callable[..., None],
    *operands: object,
    name: str,
    interpret: bool,
    compiler_params: dict[str, Any],
    **options: Any,
) -> Any:
    """Run `body` as one kernel. `options` are those of `plgpu.kernel`."""
    # Lane semantics takes each layout as written. The default infers them, which for these
    # kernels takes minutes.
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, **compiler_params
    )
    kernel = plgpu.kernel(
        body,
        kernel_name=name,
        compiler_params=params,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **options,
    )
    with jax.enable_x64(False):  # Otherwise Python scalars in the kernel would be 64 bits wide.
        return kernel(*operands)


def divide(index: jax.Array, divisor: int | jax.Array) -> tuple[jax.Array, jax.Array]:
    """`divmod` for an index, without the instructions that `//` spends on negative numbers."""
    divisor = jnp.int32(divisor)
    return lax.div(index, divisor), lax.rem(index, divisor)


def swizzled(row_bytes: int, tile: tuple[int, int] | None = None) -> tuple[Any, ...]:
    """Transforms for shared memory whose rows, or whose tiles' rows, are `row_bytes` wide."""
    tiling = [plgpu.TilingTransform(tile)] if tile else []  # type: ignore[abstract]
    return (*tiling, plgpu.SwizzleTransform(row_bytes))  # type: ignore[abstract]


@functools.cache
def row_layout(rows: int, threads_per_row: int, vector: int) -> Layout:
    """A register layout for one warpgroup, in which adjacent threads hold adjacent vectors.

    All three arguments are powers of two, and `vector` counts elements. Threads for which there is
    no row repeat other threads' work, because Mosaic cannot leave a thread idle.
    """
    lanes_across = min(threads_per_row, WARP)
    warps_across = threads_per_row // lanes_across
    lanes_down = min(rows, WARP // lanes_across)
    warps_down = min(rows // lanes_down, WARPGROUP // WARP // warps_across)
    block_tile = (warps_down * lanes_down, threads_per_row * vector)
    warp_tile = (lanes_down, lanes_across * vector)
    tiling = plgpu.Tiling((block_tile, warp_tile, (vector,))).canonicalize()

    # Mosaic names an axis by its place in the tiled shape, from which it drops some of size 1.
    tiled_shape = tiling.tile_shape(block_tile)
    axes = (axis for axis in range(-len(tiled_shape), 0) if tiled_shape[axis] > 1)

    def thread_axes(threads: int, down: int, across: int) -> tuple[Any, ...]:
        spare = threads // (down * across)
        copies = (plgpu.Replicated(spare),) if spare > 1 else ()
        return (*copies, *(next(axes) for size in (down, across) if size > 1))

    warp_axes = thread_axes(WARPGROUP // WARP, warps_down, warps_across)
    lane_axes = thread_axes(WARP, lanes_down, lanes_across)
    return plgpu.Layout.TILED(tiling, warp_axes, lane_axes, -1)


@dataclass(frozen=True)
class Frame:
    """A `[rows, columns]` shape with its register layout, and constructors for such arrays."""

    shape: tuple[int, int]
    layout: Layout

    def load(self, ref: Ref) -> jax.Array:
        return plgpu.load(ref, layout=self.layout, optimized=False)

    def load_vector(self, ref: Ref, axis: int) -> jax.Array:
        """Load a vector that runs along `axis` of the frame, ready for `spread`."""
        return plgpu.load(ref, layout=self.layout.reduce(1 - axis), optimized=False)

    def spread(self, vector: jax.Array, axis: int) -> jax.Array:
        """Broadcast a vector that runs along `axis`: 0 for `[rows]`, 1 for `[columns]`."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, (axis,)), self.layout)

    def full(self, scalar: ArrayLike) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast(scalar, self.shape), self.layout)

    def full_per_row(self, value: float) -> jax.Array:
        """A float32 `[rows]` in the layout that a sum over the columns has."""
        values = jnp.full(self.shape[:1], value, jnp.float32)
        return plgpu.layout_cast(values, self.layout.reduce(1))

    def iota(self, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, self.shape, axis), self.layout)


def columns_of(value: jax.Array, start: int, width: int) -> jax.Array:
    """`value[:, start : start + width]`, without the unit strides that Mosaic refuses."""
    return lax.slice(value, (0, start), (value.shape[0], start + width))


def store(ref: Ref, value: jax.Array) -> None:
    """Store to an untiled reference, whatever the alignment of its rows."""
    value = value.astype(ref.dtype)
    if value.shape == (1, 1):  # Mosaic takes one element only as a scalar.
        ref[0, 0] = value.max(axis=1).max()
    elif hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:  # JAX 0.11.2, whose plain store makes no demands.
        ref[...] = value
