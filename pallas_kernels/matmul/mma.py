"""The main loop of Ampere, Ada and RTX 50: a multi-stage `cp.async` pipeline that feeds `mma`.

These GPUs cannot move registers between warpgroups, so none is set aside to copy. All threads start
the copies of a later stage while they multiply the current one. Each step takes one block barrier.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul import ptx
from pallas_kernels.matmul.block import Block, Steps, Tile, tiled_transforms
from pallas_kernels.matmul.epilogue import start_epilogue
from pallas_kernels.matmul.plan import MatmulConfig, weight_strip
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.prologue import Statistics, prepare_stage, row_statistics
from pallas_kernels.mosaic import Ref
from pallas_kernels.support import WARPGROUP

T = TypeVar("T")
Refill = Callable[[], None]  # Starts the copies of a later stage.
StageFunction = Callable[[jax.Array, jax.Array, Refill, T], T]  # `(step, slot, refill, carry)`


def warpgroups(config: MatmulConfig) -> int:
    return config.consumers


def barriers(problem: Problem, config: MatmulConfig, interpret: bool) -> dict[str, plgpu.Barrier]:
    return {}


def run_warpgroup(block: Block, consumer: jax.Array) -> None:
    def process(tile: Tile, statistics: Statistics | None) -> None:
        product = _product(block, consumer, tile, statistics)
        ptx.synchronize_block()  # The epilogue overwrites the stages.
        start_epilogue(block, consumer, tile).write(product)

    block.for_each_tile(process, functools.partial(row_statistics, block, consumer, _scan_x))


def _product(
    block: Block, consumer: jax.Array, tile: Tile, statistics: Statistics | None
) -> jax.Array:
    """This consumer's float32 `[rows, product columns]`."""
    config, width = block.config, weight_strip(block.problem, block.config)
    rows = pl.ds(consumer * config.rows, config.rows)
    left, right = map(block.mma_layout, (plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS))
    load = functools.partial(ptx.load_fragments, transforms=tiled_transforms(block.problem.x))
    starts = range(0, block.problem.panel, ptx.MMA_DEPTH)
    weight_k_axis = int(block.problem.weight_is_k_major)

    def multiply(
        step: jax.Array, slot: jax.Array, refill: Refill, sums: list[jax.Array]
    ) -> list[jax.Array]:
        if config.is_skinny:  # It waits for memory, so its copies cannot start too early.
            refill()
        prepare_stage(block, statistics, consumer, slot, step)
        for panel, k in itertools.product(range(config.panels), starts):
            x = load(block.tiled["x"].at[slot, panel, rows], k, left, k_axes=(1, 1))
            strips = (block.tiled[name].at[slot, panel, strip] for name, strip in block.strips)
            sums = [
                plgpu.mma(so_far, x, load(weight, k, right, k_axes=(weight_k_axis, 0)))
                for so_far, weight in zip(sums, strips, strict=True)
            ]
            if (panel, k) == (0, 0) and not config.is_skinny:  # The tensor cores now have work.
                refill()
        return sums

    zeros = [block.product_frame(width).full(jnp.float32(0))] * len(block.strips)
    sums = _pipeline(block, tile, block.product_steps, multiply, zeros, with_weight=True)
    return lax.concatenate(sums, dimension=1)


def _scan_x(block: Block, tile: Tile, read: Callable[[jax.Array, jax.Array, T], T], carry: T) -> T:
    def use(step: jax.Array, slot: jax.Array, refill: Refill, carry: T) -> T:
        refill()
        return read(step, slot, carry)

    return _pipeline(block, tile, block.statistics_steps, use, carry, with_weight=False)


def _pipeline(
    block: Block, tile: Tile, steps: Steps, use: StageFunction[T], carry: T, *, with_weight: bool
) -> T:
    """One pass over K, with the copies `stages - 1` steps ahead. `use` calls `refill` once."""
    ahead = block.config.stages - 1

    def start(index: jax.Array) -> None:
        step, slot = steps.first + index, block.slot(index)
        _start_copies(block, tile, step, slot, with_weight, only_if=index < steps.length)
        ptx.commit_copies()  # Even with none, since waits count the groups.

    def take_step(index: jax.Array, carry: T) -> T:
        ptx.wait_for_copies(ahead - 1)
        # Now every thread's part of this stage has landed, and the stage before it is free.
        ptx.synchronize_block()
        return use(steps.first + index, block.slot(index), lambda: start(index + ahead), carry)

    ptx.synchronize_block()  # The previous pass, or its epilogue, may still be reading.
    pl.loop(0, ahead)(start)
    return lax.fori_loop(0, steps.length, take_step, carry)


def _start_copies(
    block: Block,
    tile: Tile,
    step: jax.Array,
    slot: jax.Array,
    with_weight: bool,
    only_if: jax.Array,
) -> None:
    problem, config = block.problem, block.config

    def copy(name: str, buffer: Ref, *axes: tuple[jax.Array, int]) -> None:
        """Each axis is where the window starts, and the size of the tiles that cover the array."""
        array = block.arrays[name]
        ptx.start_copy(
            array,
            [start for start, _ in axes],
            buffer,
            transforms=tiled_transforms(buffer) if len(axes) == 2 else (),
            ragged=[size % tile > 0 for size, (_, tile) in zip(array.shape, axes, strict=True)],
            threads=config.consumers * WARPGROUP,
            only_if=only_if,
            stacked_along=int(name in problem.weights and not problem.weight_is_k_major),
        )

    for panel in range(config.panels):
        k = block.k_start(step, panel), config.panels * problem.panel
        copy("x", block.shared["x"].at[slot, panel], (tile.row, config.tile_rows), k)
        if not with_weight:
            continue
        n = tile.column, config.columns
        axes = (n, k) if problem.weight_is_k_major else (k, n)
        for name in problem.weights:
            copy(name, block.shared[name].at[slot, panel], *axes)
        for name in problem.norm_operands:
            copy(name, block.shared[name].at[slot, panel], k)
