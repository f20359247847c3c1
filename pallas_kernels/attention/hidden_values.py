"""Zero, in shared memory, the values of the keys that are masked for every query.

The unfilled part of a KV cache may hold anything, and a weight of 0 times NaN is still NaN. The
keys need no such care, since their scores are replaced.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pipeline import PANEL_FRAME, Consumer
from pallas_kernels.attention.plan import ROWS
from pallas_kernels.attention.score_operands import of_head, read_rows


def zero_hidden_values(consumer: Consumer, step: jax.Array) -> None:
    """Every consumer calls this after the step's values arrive, and before it multiplies them."""
    block, position = consumer.block, consumer.block.position
    problem, config, used = position.sweep.problem, position.sweep.config, position.used
    if used is None:
        return
    key_head, left = position.at(step)

    def is_used(first: jax.Array) -> jax.Array:
        if "used_keys" in block.arrays:
            flags = block.arrays["used_keys"]
            return (
                read_rows(flags, of_head(flags, position.batch, key_head), first, PANEL_FRAME) != 0
            )
        key = PANEL_FRAME.iota(0) + first
        return (key >= used.start) & (key < used.stop)

    right = jnp.minimum(left + config.columns, problem.key.shape[1])  # Past that, TMA wrote zeros.

    @pl.when((left < used.start) | (right > used.stop) | used.has_gaps)
    def _() -> None:
        for offset in range(0, config.columns, ROWS):
            keep = is_used(left + offset)

            @pl.loop(consumer.index, problem.panels("value"), step=config.consumers)
            def _(panel: jax.Array, offset: int = offset, keep: jax.Array = keep) -> None:
                values = block.tiled["value"].at[
                    block.slot("value", step), panel, pl.ds(offset, ROWS)
                ]
                values[...] = jnp.where(keep, PANEL_FRAME.load(values), 0)

        plgpu.commit_smem()
        if config.consumers > 1:
            plgpu.barrier_arrive(block.barriers["values_zeroed"])
            plgpu.barrier_wait(block.barriers["values_zeroed"])
