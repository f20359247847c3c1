"""The consumer warpgroups, which run the main loop of both matmul kernels."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.block import Block, TileRun
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.plan import weight_strip
from pallas_kernels.matmul.prologue import Statistics, normalize_stage, round_stage, row_statistics
from pallas_kernels.mosaic import Ref, store


def consume(block: Block, consumer: jax.Array) -> None:
    """Compute and store the rows of the block's tiles that belong to consumer 0 or 1."""
    config, norm = block.config, block.problem.norm

    def process_run(run: TileRun, position: jax.Array) -> jax.Array:
        row = run.row + consumer * config.rows
        statistics = {}
        if norm:
            statistics = row_statistics(block, norm, consumer, position)
            position += block.steps
        if norm and norm.return_statistics:

            @pl.when(run.first == 0)  # All runs in these rows have the same statistics.
            def _() -> None:
                for name, values in statistics.items():
                    store(block.arrays[name].at[pl.ds(row, config.rows)], values)

        def process_tile(tile: jax.Array, position: jax.Array) -> jax.Array:
            epilogue = Epilogue(block, consumer, row, tile * config.columns)
            epilogue.prefetch()
            epilogue.write(_product(block, statistics, consumer, position))
            return position + block.steps

        return lax.fori_loop(run.first, run.stop, process_tile, position)

    block.for_each_run(process_run)
    plgpu.wait_smem_to_gmem(0)


def _product(
    block: Block, statistics: Statistics, consumer: jax.Array, position: jax.Array
) -> jax.Array:
    """Consume one pass over K, and return this consumer's float32 `[rows, columns]`."""
    config = block.config
    width = weight_strip(block.problem, config)
    strips = config.columns // width

    def release(step: int | jax.Array) -> None:
        plgpu.barrier_arrive(block.barriers["released"].at[block.slot(position + step)])

    def accumulate(*accumulators: Ref) -> list[jax.Array]:
        @pl.loop(0, block.steps)
        def _(step: jax.Array) -> None:
            slot = block.slot(position + step)
            plgpu.barrier_wait(block.barriers["x_loaded"].at[slot])
            plgpu.barrier_wait(block.barriers["weight_loaded"].at[slot])
            if statistics:  # The tensor cores are meanwhile busy with the step before.
                normalize_stage(block, statistics, consumer, slot, step)
            if block.rounds_to_tf32:
                round_stage(block, consumer, slot)
            for panel in range(config.panels):
                for strip, accumulator in enumerate(accumulators):
                    plgpu.wgmma(accumulator, *_wgmma_inputs(block, consumer, slot, panel, strip))
            # Once only this step's `wgmma`s are in flight, the previous stage can be released.
            plgpu.wgmma_wait(config.panels * strips)
            pl.when(step > 0)(lambda: release(step - 1))

        plgpu.wgmma_wait(0)
        release(block.steps - 1)
        return [accumulator[...] for accumulator in accumulators]

    shape = (width, config.rows) if config.is_skinny else (config.rows, width)
    parts = pl.run_scoped(accumulate, *[plgpu.ACC(shape, jnp.float32)] * strips)
    if not config.is_skinny:
        return lax.concatenate(parts, dimension=1)
    # Registers cannot be transposed in place, so transpose through shared memory.
    buffer = block.shared["transposed"]
    store(buffer.transpose((1, 0)), plgpu.layout_cast(parts[0], plgpu.Layout.WGMMA_TRANSPOSED))
    return block.frame(config.columns).load(buffer)


def _wgmma_inputs(
    block: Block, consumer: jax.Array, slot: jax.Array, panel: int, strip: int
) -> tuple[Ref, Ref]:
    """The operands of `wgmma`: `(x, weight)`, or for a skinny tile `(weight.T, x.T)`."""
    rows, is_skinny = block.config.rows, block.config.is_skinny
    x = block.tiled["x"].at[slot, panel, pl.ds(consumer * rows, rows)]
    weight = block.tiled["weight"].at[slot, panel, strip]
    if block.problem.weight_is_k_major != is_skinny:
        weight = weight.transpose((1, 0))
    return (weight, x.transpose((1, 0))) if is_skinny else (x, weight)
