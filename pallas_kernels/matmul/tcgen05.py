"""A B200's main loop: `tcgen05` accumulates in tensor memory, and three warpgroups take turns.

One loads stages, one normalises them and issues the products, and one runs the epilogue. Tensor
memory holds two tiles, so a tile's epilogue runs during the next tile's product.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul import producer, ptx
from pallas_kernels.matmul.block import Block, Tile
from pallas_kernels.matmul.epilogue import await_stores, start_epilogue
from pallas_kernels.matmul.plan import MatmulConfig, product_columns, weight_strip
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.prologue import Statistics, prepare_stage, row_statistics
from pallas_kernels.mosaic import Ref

_ACCUMULATORS = 2


def warpgroups(config: MatmulConfig) -> int:
    return 3


def barriers(problem: Problem, config: MatmulConfig, interpret: bool) -> dict[str, plgpu.Barrier]:
    handover = plgpu.Barrier(num_barriers=_ACCUMULATORS, orders_tensor_core=True)
    return producer.pipeline_barriers(problem, config) | {
        "multiplied": handover,
        "drained": handover,
    }


def tensor_memory(problem: Problem, config: MatmulConfig) -> object:
    return plgpu.TMEM((config.rows, _ACCUMULATORS * product_columns(problem, config)), jnp.float32)


def run_warpgroup(block: Block, warpgroup: jax.Array) -> None:
    for index, role in enumerate((_multiply, _drain, producer.produce)):
        pl.when(warpgroup == index)(functools.partial(role, block))


def _turn(number: jax.Array) -> jax.Array:
    """Which accumulator the block's tile of this number has."""
    return lax.rem(number, jnp.int32(_ACCUMULATORS))


def _accumulator(block: Block, tile: Tile, start: int, width: int) -> Ref:
    first = _turn(tile.number) * block.product_columns
    return block.shared["accumulators"].at[:, pl.ds(first + start, width)]


def _multiply(block: Block) -> None:
    config, steps = block.config, block.product_steps
    width = weight_strip(block.problem, config)

    def wait_until_drained(number: jax.Array) -> None:
        plgpu.barrier_wait(block.barriers["drained"].at[_turn(number)])

    def process(tile: Tile, statistics: Statistics | None) -> None:
        pl.when(tile.number >= _ACCUMULATORS)(lambda: wait_until_drained(tile.number))

        @pl.loop(0, steps.length)
        def _(index: jax.Array) -> None:
            slot = block.slot(tile.position + index)
            producer.wait_for_stage(block, slot)
            prepare_stage(block, statistics, 0, slot, steps.first + index)
            for panel in range(config.panels):
                for place, (name, strip) in enumerate(block.strips):
                    weight = block.tiled[name].at[slot, panel, strip]
                    plgpu.tcgen05_mma(
                        _accumulator(block, tile, place * width, width),
                        block.tiled["x"].at[slot, panel],
                        weight.transpose((1, 0)) if block.problem.weight_is_k_major else weight,
                        accumulate=panel > 0 or index > 0,
                    )
            # One thread releases the stage. Were it refilled before another warp had seen it
            # arrive, that warp would miss a phase of the barrier and hang.
            if not block.interpret:
                ptx.synchronize_warpgroup()
            plgpu.tcgen05_commit_arrive(block.barriers["released"].at[slot])

        plgpu.tcgen05_commit_arrive(block.barriers["multiplied"].at[_turn(tile.number)])

    _, tiles = block.for_each_tile(
        process, functools.partial(row_statistics, block, 0, producer.scan_x)
    )
    # Mosaic requires a wait for every arrival.
    pl.loop(jnp.maximum(tiles - _ACCUMULATORS, 0), tiles)(wait_until_drained)


def _drain(block: Block) -> None:
    frame = block.product_frame(block.config.slab)

    def process(tile: Tile, _: None) -> None:
        def load(start: int, width: int) -> jax.Array:
            slab = _accumulator(block, tile, start, width)
            values = plgpu.async_load_tmem(slab, layout=frame.layout)
            plgpu.wait_load_tmem()
            if start + width == block.product_columns:
                plgpu.barrier_arrive(block.barriers["drained"].at[_turn(tile.number)])
            return values

        epilogue = start_epilogue(block, 0, tile)
        plgpu.barrier_wait(block.barriers["multiplied"].at[_turn(tile.number)])
        epilogue.write_slabs(load)

    block.for_each_tile(process)
    await_stores(block)
