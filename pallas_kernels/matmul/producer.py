"""The producer warpgroup, which loads stages with TMA. It runs ahead into the next tile."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.block import Block, TileRun
from pallas_kernels.matmul.plan import VECTOR_COPY_LENGTH, weight_strip
from pallas_kernels.mosaic import Ref


def produce(block: Block) -> None:
    stages = block.config.stages

    def process_run(run: TileRun, position: jax.Array) -> jax.Array:
        def process_tile(tile: jax.Array, position: jax.Array) -> jax.Array:
            return _load_stages(block, position, run.row, tile * block.config.columns)

        if block.problem.norm:
            position = _load_stages(block, position, run.row, column=None)
        return lax.fori_loop(run.first, run.stop, process_tile, position)

    end = block.for_each_run(process_run)

    @pl.loop(jnp.maximum(end - stages, 0), end)
    def _(position: jax.Array) -> None:  # Mosaic requires a wait for every arrival.
        plgpu.barrier_wait(block.barriers["released"].at[block.slot(position)])


def fetch(source: Ref, destination: Ref, barrier: Ref) -> None:
    """Start a TMA copy, which reads zeros past the edges of `source`."""
    plgpu.copy_gmem_to_smem(source, destination, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)


def _load_stages(
    block: Block, position: jax.Array, row: jax.Array, column: jax.Array | None
) -> jax.Array:
    """Load one pass over K: `x` and the weight, or only `x` if `column` is None."""
    problem, config = block.problem, block.config

    @pl.loop(0, block.steps)
    def _(step: jax.Array) -> None:
        slot = block.slot(position + step)

        @pl.when(position + step >= config.stages)
        def _() -> None:
            plgpu.barrier_wait(block.barriers["released"].at[slot])

        for panel in range(config.panels):
            start = block.k_start(step, panel)
            x = block.arrays["x"].at[pl.ds(row, config.tile_rows), pl.ds(start, problem.panel)]
            fetch(x, block.shared["x"].at[slot, panel], block.barriers["x_loaded"].at[slot])
            if column is not None:
                _fetch_parameters(block, slot, panel, start, column)

    return position + block.steps


def _fetch_parameters(
    block: Block, slot: jax.Array, panel: int, start: jax.Array, column: jax.Array
) -> None:
    problem, loaded = block.problem, block.barriers["weight_loaded"].at[slot]
    width = weight_strip(problem, block.config)
    for strip in range(block.config.columns // width):
        window = (pl.ds(start, problem.panel), pl.ds(column + strip * width, width))
        source = block.arrays["weight"].at[window[::-1] if problem.weight_is_k_major else window]
        fetch(source, block.shared["weight"].at[slot, panel, strip], loaded)
    for name in problem.norm_operands:
        source = block.arrays[name].at[pl.ds(start, VECTOR_COPY_LENGTH)]
        fetch(source, block.shared[name].at[slot, panel], loaded)
