"""What a block's warpgroups share: buffers, barriers and the order in which tiles are visited."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.plan import (
    SWIZZLE_BYTES,
    Buffer,
    MatmulConfig,
    OperandKind,
    Problem,
    run_grid,
    shared_buffers,
)
from pallas_kernels.mosaic import Frame, Ref, divide, row_layout, swizzled
from pallas_kernels.support import ceil_div, itemsize


@dataclass(frozen=True)
class TileRun:
    """The tiles that start at output row `row`, with column indices in `range(first, stop)`."""

    row: jax.Array
    first: jax.Array
    stop: jax.Array


@dataclass(frozen=True)
class Block:
    """The references of one thread block, and the helpers that all its warpgroups use."""

    problem: Problem
    config: MatmulConfig
    arrays: dict[str, Ref]  # Operands and results, in global memory.
    shared: dict[str, Ref]  # `shared_buffers`, as copies and loads address them.
    tiled: dict[str, Ref]  # The same memory for `x` and the weight, as `wgmma` addresses it.
    barriers: dict[str, Ref]
    rounds_to_tf32: bool

    @property
    def steps(self) -> int:
        """The number of stages in one pass over K."""
        return ceil_div(self.problem.k, self.problem.panel * self.config.panels)

    def k_start(self, step: jax.Array, panel: int) -> jax.Array:
        return (step * self.config.panels + panel) * self.problem.panel

    def slot(self, position: jax.Array) -> jax.Array:
        """The index of the buffers and barriers that the stage at `position` uses."""
        return divide(position, self.config.stages)[1]

    def frame(self, columns: int) -> Frame:
        """The register layout of a consumer's `[rows, columns]` values."""
        layout = row_layout(8, 16, 2) if self.config.is_skinny else plgpu.Layout.WGMMA
        return Frame((self.config.rows, columns), layout)

    def for_each_run(self, process: Callable[[TileRun, jax.Array], jax.Array]) -> jax.Array:
        """Call `position = process(run, position)` for each of this block's runs."""
        config, block = self.config, lax.axis_index("block")
        down, across = run_grid(self.problem, config)
        column_tiles = ceil_div(self.problem.n, config.columns)

        def process_next(iteration: jax.Array, position: jax.Array) -> jax.Array:
            row, column = banded_order(block + iteration * config.blocks, down, across, config.band)
            first = column * config.run
            stop = jnp.minimum(first + config.run, column_tiles)
            return process(TileRun(row * config.tile_rows, first, stop), position)

        count, _ = divide(down * across + config.blocks - 1 - block, config.blocks)
        return lax.fori_loop(0, count, process_next, jnp.int32(0))


def banded_order(index: jax.Array, down: int, across: int, band: int) -> tuple[jax.Array, ...]:
    """The row and column of cell `index`, in column-major order within each band of rows.

    The blocks that run together then share a few rows of `x` and a few columns of the weight, and
    find both in L2.
    """
    band_index, within = divide(index, band * across)
    top = band_index * band
    column, row = divide(within, jnp.minimum(band, down - top))
    return top + row, column


def needs_rounding(problem: Problem, interpret: bool) -> bool:
    """Whether `wgmma` would truncate the factors to tf32. The interpreter's does not."""
    return problem.x.dtype == jnp.float32 and not interpret


def scratch_types(problem: Problem, config: MatmulConfig, interpret: bool) -> dict[str, object]:
    """The shared memory and the barriers to allocate for each block."""
    buffers = shared_buffers(problem, config)

    def allocate(name: str, buffer: Buffer) -> object:
        if name in ("x", "weight"):
            return wgmma_operand(buffer, interpret)
        transforms = swizzled(config.slab * itemsize(buffer)) if buffer.is_slab else ()
        return plgpu.SMEM(buffer.shape, buffer.dtype, transforms=transforms)

    # Each copy is one arrival. `x` has its own barrier, since the statistics pass loads only `x`.
    strips = buffers["weight"].shape[2]
    arrivals = {
        "x_loaded": config.panels,
        "weight_loaded": config.panels * (strips + len(problem.norm_operands)),
        "released": config.consumers,
    }
    barriers = {
        name: plgpu.Barrier(num_arrivals=count, num_barriers=config.stages)
        for name, count in arrivals.items()
    }
    for name, kind, count in (
        ("slab", OperandKind.FULL, 2),
        ("vectors", OperandKind.PER_COLUMN, 1),
    ):
        if fetched := problem.epilogue_names(kind):
            barriers[f"{name}_loaded"] = plgpu.Barrier(
                num_arrivals=len(fetched), num_barriers=count * config.consumers
            )
    if needs_rounding(problem, interpret) and problem.transpose_weight and config.consumers > 1:
        barriers["weight_rounded"] = plgpu.Barrier(num_arrivals=config.consumers)
    return {
        "shared": {n: allocate(n, buffer) for n, buffer in buffers.items()},
        "barriers": barriers,
    }


def wgmma_operand(buffer: Buffer, interpret: bool) -> Any:
    """Shared memory that TMA fills and `wgmma` reads.

    `wgmma` needs tiles of 8 swizzled rows, but a tiled copy needs the whole array to divide into
    them. A buffer that is one swizzled row wide has the same bytes tiled or not, so it gets both
    views. TMA writes through the untiled one, which fills a partial tile with zeros.
    """
    panel = SWIZZLE_BYTES // itemsize(buffer)
    tiled = plgpu.SMEM(buffer.shape, buffer.dtype, transforms=swizzled(SWIZZLE_BYTES, (8, panel)))
    # The interpreter ignores tiling, and would give each view a memory of its own.
    if buffer.shape[-1] > panel or interpret:
        return [tiled]
    untiled = plgpu.SMEM(buffer.shape, buffer.dtype, transforms=swizzled(SWIZZLE_BYTES))
    union = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in JAX 0.12.2.
    return union(untiled, tiled)


def assemble(
    problem: Problem,
    config: MatmulConfig,
    rounds_to_tf32: bool,
    arrays: dict[str, Ref],
    shared: dict[str, Ref],
    barriers: dict[str, Ref],
) -> Block:
    """A `Block` from the references that `scratch_types` asked for."""
    views = {name: list(shared[name]) for name in ("x", "weight")}
    untiled = {name: both[0] for name, both in views.items()}
    tiled = {name: both[-1] for name, both in views.items()}
    return Block(problem, config, arrays, shared | untiled, tiled, barriers, rounds_to_tf32)
