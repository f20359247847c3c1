"""The pipeline of `wgmma` and `tcgen05`: a producer warpgroup loads stages with TMA.

It runs ahead into the next tile, as far as the consumers have released the slots.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.block import Block, Steps, Tile
from pallas_kernels.matmul.plan import (
    VECTOR_COPY_LENGTH,
    MatmulConfig,
    product_columns,
    weight_strip,
)
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.mosaic import Ref

T = TypeVar("T")


def pipeline_barriers(problem: Problem, config: MatmulConfig) -> dict[str, plgpu.Barrier]:
    # Each copy is one arrival. `x` has its own barrier, since the statistics pass loads only `x`.
    strips = product_columns(problem, config) // weight_strip(problem, config)
    arrivals = {
        "x_loaded": config.panels,
        "weight_loaded": config.panels * (strips + len(problem.norm_operands)),
        "released": config.consumers,
    }
    return {
        name: plgpu.Barrier(
            num_arrivals=count,
            num_barriers=config.stages,
            orders_tensor_core=name == "released" and config.instruction == "tcgen05",
        )
        for name, count in arrivals.items()
    }


def produce(block: Block) -> None:
    end, _tiles = block.for_each_tile(
        lambda tile, _: _load_stages(block, tile, block.product_steps, with_weight=True),
        lambda tile: _load_stages(block, tile, block.statistics_steps, with_weight=False),
    )

    @pl.loop(jnp.maximum(end - block.config.stages, 0), end)
    def _(position: jax.Array) -> None:  # Mosaic requires a wait for every arrival.
        plgpu.barrier_wait(block.barriers["released"].at[block.slot(position)])


def wait_for_stage(block: Block, slot: jax.Array) -> None:
    plgpu.barrier_wait(block.barriers["x_loaded"].at[slot])
    plgpu.barrier_wait(block.barriers["weight_loaded"].at[slot])


def scan_x(block: Block, tile: Tile, read: Callable[[jax.Array, jax.Array, T], T], carry: T) -> T:
    """A consumer's side of the statistics pass: `carry = read(step, slot, carry)`."""
    steps = block.statistics_steps

    def read_stage(index: jax.Array, carry: T) -> T:
        slot = block.slot(tile.position + index)
        plgpu.barrier_wait(block.barriers["x_loaded"].at[slot])
        carry = read(steps.first + index, slot, carry)
        plgpu.commit_smem()  # The loads must finish before TMA may write here again.
        plgpu.barrier_arrive(block.barriers["released"].at[slot])
        return carry

    return lax.fori_loop(0, steps.length, read_stage, carry)


def fetch(source: Ref, destination: Ref, barrier: Ref) -> None:
    """Start a TMA copy, which reads zeros past the edges of `source`."""
    plgpu.copy_gmem_to_smem(source, destination, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)


def _load_stages(block: Block, tile: Tile, steps: Steps, *, with_weight: bool) -> None:
    problem, config = block.problem, block.config

    @pl.loop(0, steps.length)
    def _(index: jax.Array) -> None:
        slot = block.slot(tile.position + index)

        @pl.when(tile.position + index >= config.stages)
        def _() -> None:
            plgpu.barrier_wait(block.barriers["released"].at[slot])

        for panel in range(config.panels):
            start = block.k_start(steps.first + index, panel)
            x = block.arrays["x"].at[pl.ds(tile.row, config.tile_rows), pl.ds(start, problem.panel)]
            fetch(x, block.shared["x"].at[slot, panel], block.barriers["x_loaded"].at[slot])
            if with_weight:
                _fetch_parameters(block, slot, panel, start, tile.column)


def _fetch_parameters(
    block: Block, slot: jax.Array, panel: int, start: jax.Array, column: jax.Array
) -> None:
    problem, loaded = block.problem, block.barriers["weight_loaded"].at[slot]
    width = weight_strip(problem, block.config)
    for name, strip in block.strips:
        window = (pl.ds(start, problem.panel), pl.ds(column + strip * width, width))
        source = block.arrays[name].at[window[::-1] if problem.weight_is_k_major else window]
        fetch(source, block.shared[name].at[slot, panel, strip], loaded)
    for name in problem.norm_operands:
        source = block.arrays[name].at[pl.ds(start, VECTOR_COPY_LENGTH)]
        fetch(source, block.shared[name].at[slot, panel], loaded)
