"""Hopper's main loop: a producer warpgroup, and one or two consumers that run `wgmma`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul import producer
from pallas_kernels.matmul.block import Block, Tile, needs_rounding
from pallas_kernels.matmul.epilogue import await_stores, start_epilogue
from pallas_kernels.matmul.plan import MatmulConfig, weight_strip
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.prologue import Statistics, prepare_stage, row_statistics
from pallas_kernels.mosaic import Ref, store


def warpgroups(config: MatmulConfig) -> int:
    return config.consumers + 1


def barriers(problem: Problem, config: MatmulConfig, interpret: bool) -> dict[str, plgpu.Barrier]:
    own = producer.pipeline_barriers(problem, config)
    if needs_rounding(problem, interpret) and problem.transpose_weight and config.consumers > 1:
        own["weight_rounded"] = plgpu.Barrier(num_arrivals=config.consumers)
    return own


def run_warpgroup(block: Block, warpgroup: jax.Array) -> None:
    config = block.config
    # Three warpgroups start with 168 registers each. The producer gives up only as many as the
    # accumulator needs, because it needs many itself once a short loop over K has been unrolled.
    is_wide = block.product_columns > 128
    producer_registers, consumer_registers = (72, 216) if is_wide else (120, 192)

    @pl.when(warpgroup == config.consumers)
    def _() -> None:
        if config.consumers > 1:
            plgpu.set_max_registers(producer_registers, action="decrease")
        producer.produce(block)

    @pl.when(warpgroup < config.consumers)
    def _() -> None:
        if config.consumers > 1:
            plgpu.set_max_registers(consumer_registers, action="increase")
        _consume(block, warpgroup)


def _consume(block: Block, consumer: jax.Array) -> None:
    """Compute and store the rows of the block's tiles that belong to consumer 0 or 1."""

    def process(tile: Tile, statistics: Statistics | None) -> None:
        epilogue = start_epilogue(block, consumer, tile)
        epilogue.write(_product(block, consumer, tile, statistics))

    block.for_each_tile(
        process, functools.partial(row_statistics, block, consumer, producer.scan_x)
    )
    await_stores(block)


def _product(
    block: Block, consumer: jax.Array, tile: Tile, statistics: Statistics | None
) -> jax.Array:
    """Consume one pass over K, and return this consumer's float32 `[rows, product columns]`."""
    config, steps = block.config, block.product_steps
    width = weight_strip(block.problem, config)
    strips = len(block.strips)

    def release(index: int | jax.Array) -> None:
        plgpu.barrier_arrive(block.barriers["released"].at[block.slot(tile.position + index)])

    def accumulate(*accumulators: Ref) -> list[jax.Array]:
        @pl.loop(0, steps.length)
        def _(index: jax.Array) -> None:
            slot = block.slot(tile.position + index)
            producer.wait_for_stage(block, slot)
            # The tensor cores are meanwhile busy with the step before.
            prepare_stage(block, statistics, consumer, slot, steps.first + index)
            for panel in range(config.panels):
                for strip, accumulator in zip(block.strips, accumulators, strict=True):
                    plgpu.wgmma(accumulator, *_wgmma_inputs(block, consumer, slot, panel, strip))
            # Once only this step's `wgmma`s are in flight, the previous stage can be released.
            plgpu.wgmma_wait(config.panels * strips)
            pl.when(index > 0)(lambda: release(index - 1))

        plgpu.wgmma_wait(0)
        release(steps.length - 1)
        return [accumulator[...] for accumulator in accumulators]

    shape = (width, config.rows) if config.is_transposed else (config.rows, width)
    parts = pl.run_scoped(accumulate, *[plgpu.ACC(shape, jnp.float32)] * strips)
    if config.is_transposed:
        parts = [_transposed(block, part) for part in parts]
    return lax.concatenate(parts, dimension=1)


def _transposed(block: Block, part: jax.Array) -> jax.Array:
    """Registers cannot be transposed in place, so this goes through shared memory."""
    buffer = block.shared["transposed"]
    store(buffer.transpose((1, 0)), plgpu.layout_cast(part, plgpu.Layout.WGMMA_TRANSPOSED))
    return block.product_frame(block.config.columns).load(buffer)


def _wgmma_inputs(
    block: Block, consumer: jax.Array, slot: jax.Array, panel: int, strip: tuple[str, int]
) -> tuple[Ref, Ref]:
    """The operands of `wgmma`: `(x, weight)`, or for the transposed product `(weight.T, x.T)`."""
    rows, is_transposed = block.config.rows, block.config.is_transposed
    x = block.tiled["x"].at[slot, panel, pl.ds(consumer * rows, rows)]
    name, index = strip
    weight = block.tiled[name].at[slot, panel, index]
    if block.problem.weight_is_k_major != is_transposed:
        weight = weight.transpose((1, 0))
    return (weight, x.transpose((1, 0))) if is_transposed else (x, weight)
