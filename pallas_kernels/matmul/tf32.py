"""Round float32 factors to tf32 before `wgmma` reads them.

The tensor cores ignore the last 13 bits of a float32. That truncates both factors towards zero, and
would shrink every product by about 7e-4. Rounding to nearest leaves errors that cancel in a sum.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.block import Block
from pallas_kernels.mosaic import Frame, Ref, row_layout, store

_DROPPED_BITS = 13
_ROWS_AT_ONCE = 32  # Eight registers a thread, which the widest accumulator still leaves free.


def round_to_tf32(x: jax.Array) -> jax.Array:
    """The nearest float32 with 10 bits of mantissa. Ties go away from zero, as in `cvt.rna`."""
    bits = lax.bitcast_convert_type(x, jnp.int32) + (1 << (_DROPPED_BITS - 1))
    rounded = lax.bitcast_convert_type(bits & -(1 << _DROPPED_BITS), jnp.float32)
    # The carry would turn a GPU's own NaN, which has every mantissa bit set, into zero.
    return jnp.where(x == x, rounded, jnp.nan)


def round_stage(block: Block, consumer: jax.Array, slot: jax.Array) -> None:
    """Round, in shared memory, those factors of a stage that nothing else has rounded.

    The norm rounds `x` as it writes it, and an `[in, out]` weight is rounded as it is transposed.
    """
    problem, config = block.problem, block.config
    rows_per_consumer = {}
    if not problem.norm:
        rows_per_consumer["x"] = config.rows
    if problem.transpose_weight:
        rows_per_consumer["weight"] = config.columns // config.consumers
    if not rows_per_consumer:
        return
    for panel in range(config.panels):
        for name, rows in rows_per_consumer.items():
            index = (slot, panel) if name == "x" else (slot, panel, 0)
            _round_rows(block.shared[name].at[index], consumer * rows, rows)
    plgpu.commit_smem()  # Or `wgmma` might read the old values.
    if "weight_rounded" in block.barriers:  # Each consumer multiplies by the other's share too.
        plgpu.barrier_arrive(block.barriers["weight_rounded"])
        plgpu.barrier_wait(block.barriers["weight_rounded"])


def _round_rows(panel: Ref, first: jax.Array, count: int) -> None:
    """Round `count` rows of a `float32[rows, 32]`, with every thread at work."""
    rows = min(count, _ROWS_AT_ONCE)
    layout = row_layout(16, 8, 4) if rows >= 16 else row_layout(8, 16, 2)
    for start in range(0, count, rows):
        piece = panel.at[pl.ds(first + start, rows)]
        store(piece, round_to_tf32(Frame(piece.shape, layout).load(piece)))
