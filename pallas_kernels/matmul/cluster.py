"""Split K within a cluster, whose blocks store to inboxes in each other's shared memory.

Everything is combined in the order of the shares, so the result is the same to the bit every time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.block import SHARE_AXIS, Block, Index
from pallas_kernels.matmul.plan import MESSAGE_COLUMNS


def add_up(block: Block, product: jax.Array, finish: Callable[[jax.Array], None]) -> None:
    """Call `finish` in the first block, with the sum of all blocks' `[rows, columns]` products."""
    pl.when(block.share > 0)(lambda: _send(block, product, "sums_inbox", block.share - 1, to=0))

    @pl.when(block.share == 0)
    def _() -> None:
        plgpu.barrier_wait(block.barriers["sums_inbox"])
        frame, inbox = block.product_frame(block.product_columns), block.shared["sums_inbox"]
        finish(sum((frame.load(inbox.at[i]) for i in range(block.config.split - 1)), product))


def gather_moments(
    block: Block, mean: jax.Array, squares: jax.Array
) -> list[tuple[jax.Array, jax.Array]]:
    """Every block's pair of `[rows]`, in every block."""
    frame, shares = block.frame(MESSAGE_COLUMNS), range(block.config.split)
    column = frame.iota(axis=1)
    message = jnp.where(column == 0, frame.spread(mean, axis=0), frame.spread(squares, axis=0))
    for share in shares:
        _send(block, message, "moments_inbox", block.share, to=share)
    plgpu.barrier_wait(block.barriers["moments_inbox"])

    def pick(message: jax.Array, index: int) -> jax.Array:
        return jnp.where(column == index, message, 0.0).sum(axis=1)

    messages = (frame.load(block.shared["moments_inbox"].at[share]) for share in shares)
    return [(pick(message, 0), pick(message, 1)) for message in messages]


def _send(block: Block, values: jax.Array, inbox: str, place: Index, *, to: int) -> None:
    """The receiver waits for this, so it is still running when the store lands."""
    plgpu.async_store_smem(
        values,
        block.shared[inbox].at[place],
        block.barriers[inbox],
        cluster_idx=jnp.int32(to),
        cluster_dim=SHARE_AXIS,
        optimized=False,
    )
