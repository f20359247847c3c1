"""What a block's warpgroups share: buffers, barriers and the order in which tiles are visited."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.plan import (
    Buffer,
    MatmulConfig,
    has_tma_epilogue,
    product_columns,
    run_grid,
    shared_buffers,
    steps_over_k,
    steps_per_share,
    weight_strip,
)
from pallas_kernels.matmul.problem import SWIZZLE_BYTES, OperandKind, Problem
from pallas_kernels.mosaic import Frame, Layout, Ref, divide, row_layout, swizzled
from pallas_kernels.support import ceil_div, itemsize

Index = int | jax.Array
SHARE_AXIS = "share"

_RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in JAX 0.12.2.


class Tile(NamedTuple):
    """Where a tile starts in the output, and what its block has done before it."""

    row: jax.Array
    column: jax.Array
    position: jax.Array  # Of its first stage.
    number: jax.Array  # Of tiles before it.


class Steps(NamedTuple):
    """The steps of one pass over K."""

    first: Index
    length: Index


@dataclass(frozen=True)
class Block:
    """The references of one thread block, and the helpers that all its warpgroups use."""

    problem: Problem
    config: MatmulConfig
    arrays: dict[str, Ref]  # Operands and results, in global memory.
    shared: dict[str, Ref]  # `shared_buffers`, as copies and loads address them.
    tiled: dict[str, Ref]  # The same memory for `x` and the weights, as tensor cores address it.
    barriers: dict[str, Ref]
    share: Index  # Which share of K is this block's.
    interpret: bool

    @property
    def rounds_to_tf32(self) -> bool:
        return needs_rounding(self.problem, self.interpret)

    @property
    def product_columns(self) -> int:
        return product_columns(self.problem, self.config)

    @property
    def strips(self) -> list[tuple[str, int]]:
        """The weight and the index of each strip, in the order of the product's columns."""
        count = self.config.columns // weight_strip(self.problem, self.config)
        return [(name, strip) for name in self.problem.weights for strip in range(count)]

    @property
    def product_steps(self) -> Steps:
        total = steps_over_k(self.problem, self.config)
        each = steps_per_share(self.problem, self.config)
        first = self.share * each
        return Steps(first, jnp.minimum(each, total - first) if total % each else each)

    @property
    def statistics_steps(self) -> Steps:
        """Blocks that cannot exchange statistics each read all of K."""
        if self.config.in_cluster:
            return self.product_steps
        return Steps(0, steps_over_k(self.problem, self.config))

    def k_start(self, step: jax.Array, panel: int) -> jax.Array:
        return (step * self.config.panels + panel) * self.problem.panel

    def slot(self, position: jax.Array) -> jax.Array:
        """The index of the buffers and barriers that the stage at `position` uses."""
        return divide(position, self.config.stages)[1]

    def frame(self, columns: int) -> Frame:
        """The register layout in which a consumer normalises `[rows, columns]` of `x`."""
        layout: Layout = row_layout(8, 16, 2) if self.config.is_skinny else plgpu.Layout.WGMMA
        if self.config.instruction == "tcgen05":
            layout = plgpu.Layout.TCGEN05
        elif self.config.instruction == "mma" and not self.config.in_cluster:
            # Ampere has no `stmatrix`, so move 16 bytes at once. A remote store takes only 8.
            layout = row_layout(16, 8, 8)
        return Frame((self.config.rows, columns), layout)

    def product_frame(self, columns: int) -> Frame:
        """The register layout in which the main loop delivers `[rows, columns]` of the product."""
        if self.config.instruction != "mma":
            return self.frame(columns)
        return Frame((self.config.rows, columns), self.mma_layout(plgpu.Layout.MMA_ACC))

    def mma_layout(self, operand: Layout) -> Layout:
        """Warps stand 2 by 2, so that they load the fewest fragments, or in a row on a low tile."""
        return operand(self.problem.x.dtype, m_warps=1 if self.config.is_skinny else 2)

    def for_each_tile(
        self,
        process: Callable[[Tile, Any], None],
        read_rows: Callable[[Tile], Any] = lambda tile: None,
    ) -> tuple[jax.Array, jax.Array]:
        """Call `process(tile, statistics)` for each of this block's tiles.

        With a norm, each run starts with a pass over `x` alone: `statistics = read_rows(tile)`.

        Returns:
            How many stages and how many tiles that was.
        """
        config, block = self.config, lax.axis_index("block")
        down, across = run_grid(self.problem, config)
        column_tiles = ceil_div(self.problem.n, config.columns)
        Counts = tuple[jax.Array, jax.Array]

        def process_run(iteration: jax.Array, counts: Counts) -> Counts:
            row, run = banded_order(block + iteration * config.blocks, down, across, config.band)
            row, first, statistics = row * config.tile_rows, run * config.run, None
            if self.problem.norm:
                statistics = read_rows(Tile(row, first * config.columns, *counts))
                counts = counts[0] + self.statistics_steps.length, counts[1]

            def process_tile(index: jax.Array, counts: Counts) -> Counts:
                process(Tile(row, index * config.columns, *counts), statistics)
                return counts[0] + self.product_steps.length, counts[1] + 1

            # With no loop around it, no part of the epilogue is hoisted above the main loop.
            if config.run == 1:
                return process_tile(first, counts)
            stop = jnp.minimum(first + config.run, column_tiles)
            return lax.fori_loop(first, stop, process_tile, counts)

        zero = jnp.int32(0)
        if config.blocks == down * across:
            return process_run(zero, (zero, zero))
        runs, _ = divide(down * across + config.blocks - 1 - block, config.blocks)
        return lax.fori_loop(0, runs, process_run, (zero, zero))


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
    """Whether the tensor cores would truncate the factors to tf32. The interpreter's do not."""
    return problem.x.dtype == jnp.float32 and not interpret


def tiled_transforms(operand: Buffer | Ref) -> tuple[Any, ...]:
    """Tiles of 8 swizzled rows, as the tensor cores read them."""
    return swizzled(SWIZZLE_BYTES, (8, SWIZZLE_BYTES // itemsize(operand)))


def shared_memory(problem: Problem, config: MatmulConfig, interpret: bool) -> dict[str, object]:
    """The buffers to allocate for each block."""
    factors = "x", *problem.weights

    def allocate(name: str, buffer: Buffer) -> object:
        is_factor = name in factors
        if is_factor and config.instruction != "mma":
            return wgmma_operand(buffer, interpret)
        transforms = swizzled(config.slab * itemsize(buffer)) if buffer.is_slab else ()
        if is_factor or name.endswith("inbox"):  # Mosaic stores remotely only to tiled memory.
            transforms = tiled_transforms(buffer)
        return plgpu.SMEM(buffer.shape, buffer.dtype, transforms=transforms)

    shared = {name: allocate(name, each) for name, each in shared_buffers(problem, config).items()}
    if config.instruction == "mma":
        shared["reused"] = _RefUnion([shared.pop(name) for name in factors], shared.pop("staging"))
    return shared


def common_barriers(problem: Problem, config: MatmulConfig) -> dict[str, plgpu.Barrier]:
    """Those of the epilogue and of split K. A main loop adds its own."""
    barriers = {}
    for name, kind, count in (
        ("slab", OperandKind.FULL, 2),
        ("vectors", OperandKind.PER_COLUMN, 1),
    ):
        if has_tma_epilogue(problem, config) and (fetched := problem.epilogue_names(kind)):
            barriers[f"{name}_loaded"] = plgpu.Barrier(
                num_arrivals=len(fetched), num_barriers=count * config.consumers
            )
    for name, buffer in shared_buffers(problem, config).items():
        if name.endswith("inbox"):
            barriers[name] = plgpu.Barrier(num_arrivals=buffer.shape[0])
    return barriers


def wgmma_operand(buffer: Buffer, interpret: bool) -> Any:
    """Shared memory that TMA fills and `wgmma` or `tcgen05` reads.

    They need tiles of 8 swizzled rows, but a tiled copy needs the whole array to divide into
    them. A buffer that is one swizzled row wide has the same bytes tiled or not, so it gets both
    views. TMA writes through the untiled one, which fills a partial tile with zeros.
    """
    tiled = plgpu.SMEM(buffer.shape, buffer.dtype, transforms=tiled_transforms(buffer))
    # The interpreter ignores tiling, and would give each view a memory of its own.
    if buffer.shape[-1] * itemsize(buffer) > SWIZZLE_BYTES or interpret:
        return [tiled]
    untiled = plgpu.SMEM(buffer.shape, buffer.dtype, transforms=swizzled(SWIZZLE_BYTES))
    return _RefUnion(untiled, tiled)


def assemble(
    problem: Problem,
    config: MatmulConfig,
    interpret: bool,
    arrays: dict[str, Ref],
    shared: dict[str, Ref],
    barriers: dict[str, Ref],
) -> Block:
    """A `Block` from the references that `shared_memory` asked for."""
    factors = "x", *problem.weights
    if config.instruction == "mma":
        buffers, staging = shared["reused"]
        only_views = {name: [buffer] for name, buffer in zip(factors, buffers, strict=True)}
        shared = shared | only_views | {"staging": staging}
    views = {name: list(shared[name]) for name in factors}
    untiled = {name: both[0] for name, both in views.items()}
    tiled = {name: both[-1] for name, both in views.items()}
    share = lax.axis_index(SHARE_AXIS) if config.split > 1 else 0
    if config.writes_partial_sums:
        arrays = arrays | {name: arrays[name].at[share] for name in problem.outputs}
    return Block(problem, config, arrays, shared | untiled, tiled, barriers, share, interpret)
