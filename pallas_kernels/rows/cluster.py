"""Merge a row's statistics among the blocks of a cluster.

Each block posts its statistics to a mailbox in every block's shared memory.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import Frame, Ref, row_layout, swizzled
from pallas_kernels.rows.program import RowProgram, Statistics
from pallas_kernels.support import WARPGROUP

AXIS = "cluster"
LETTER = (1, WARPGROUP)  # The smallest remote store is one word from each thread.


def scratch(program: RowProgram, size: int) -> dict[str, Any]:
    # Mosaic stores remotely only to memory that is tiled and swizzled.
    shape, transforms = (size, len(program.empty), *LETTER), swizzled(128, tile=(1, 32))
    return {
        "mailbox": plgpu.SMEM(shape, jnp.float32, transforms=transforms),
        "posted": plgpu.Barrier(num_arrivals=size * len(program.empty)),
    }


def merge_across(
    program: RowProgram, statistics: Statistics, mailbox: Ref, posted: Ref
) -> Statistics:
    """Every block's statistics, merged in one order so that all blocks agree to the bit."""
    size, count = mailbox.shape[:2]
    frame = Frame(LETTER, row_layout(1, WARPGROUP, 1))
    rank = lax.axis_index(AXIS)
    for index, statistic in enumerate(statistics):
        letter, slot = frame.spread(statistic, axis=0), mailbox.at[rank, index]
        for peer in range(size):
            plgpu.async_store_smem(
                letter, slot, posted, cluster_idx=jnp.int32(peer), cluster_dim=AXIS, optimized=False
            )
    # This also keeps a block alive until the last store into its shared memory has landed.
    plgpu.barrier_wait(posted)

    letters = [
        tuple(frame.load(mailbox.at[peer, index]) for index in range(count)) for peer in range(size)
    ]
    # The columns are all equal; the maximum only turns them back into `[rows]`.
    return tuple(copies.max(axis=1) for copies in functools.reduce(program.merge, letters))
