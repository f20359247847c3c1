"""Operands that broadcast to the scores: a bias, a mask, segment ids, and saved statistics.

Each is `[batch, heads, own sequence, other sequence]`, with size 1 where it broadcasts. If it
varies along the other sequence, the producer streams it through shared memory, so that no step
waits for global memory. Otherwise it has one value a row, which a consumer loads once.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.plan import ROWS, FlashConfig
from pallas_kernels.mosaic import Frame, Ref, swizzled
from pallas_kernels.support import Shaped, itemsize

_ROW_ALIGNMENT = 16  # Bytes. TMA needs this of each row in global memory,
_LINE = 128  # and this of a copy in shared memory. It is also the widest swizzled row.


def is_streamed(operand: Shaped) -> bool:
    return operand.shape[3] > 1


def pad(operand: jax.Array, config: FlashConfig) -> jax.Array:
    """Align the rows that TMA reads. Ordinary loads do not stop at an edge, and get whole tiles."""
    axis, step = (
        (3, _ROW_ALIGNMENT // itemsize(operand)) if is_streamed(operand) else (2, config.rows)
    )
    widths = [(0, 0)] * 4
    if operand.shape[axis] > 1:
        widths[axis] = (0, -operand.shape[axis] % step)
    return jnp.pad(operand, widths)


def of_head(array: Ref, batch: jax.Array, head: jax.Array) -> tuple[Any, Any]:
    """The indices of the first two axes, either of which may broadcast."""
    return batch if array.shape[0] > 1 else 0, head if array.shape[1] > 1 else 0


def ring_buffer(operand: Shaped, config: FlashConfig) -> Any:
    """`[stages, consumer, strip, ROWS, width]`, or `[stages, columns]` if the rows are alike."""
    line = _LINE // itemsize(operand)
    if operand.shape[2] == 1:
        return plgpu.SMEM((config.operand_stages, max(config.columns, line)), operand.dtype)
    width = min(config.columns, line)
    shape = (config.operand_stages, config.consumers, config.columns // width, ROWS, width)
    return plgpu.SMEM(shape, operand.dtype, transforms=swizzled(width * itemsize(operand)))


def copies_per_stage(buffer: Shaped) -> int:
    return 1 if len(buffer.shape) == 2 else buffer.shape[1] * buffer.shape[2]


def copies(
    array: Ref, head: tuple[Any, Any], row: jax.Array, column: jax.Array, stage: Ref
) -> list[tuple[Ref, Ref]]:
    """The sources and destinations that fill a stage with the block's tile at `row, column`."""
    if len(stage.shape) == 1:
        return [(array.at[*head, 0, pl.ds(column, stage.shape[0])], stage)]
    consumers, strips, _, width = stage.shape
    return [
        (
            array.at[
                *head, pl.ds(row + consumer * ROWS, ROWS), pl.ds(column + strip * width, width)
            ],
            stage.at[consumer, strip],
        )
        for consumer in range(consumers)
        for strip in range(strips)
    ]


def read_stage(buffer: Ref, slot: jax.Array, consumer: jax.Array, frame: Frame) -> jax.Array:
    """A consumer's tile of a streamed operand."""
    if len(buffer.shape) == 2:
        return frame.spread(frame.load_vector(buffer.at[slot, pl.ds(0, frame.shape[1])], 1), 1)
    strips = [frame.load(buffer.at[slot, consumer, strip]) for strip in range(buffer.shape[2])]
    return lax.concatenate(strips, dimension=1)


def read_rows(array: Ref, head: tuple[Any, Any], row: jax.Array, frame: Frame) -> jax.Array:
    """A consumer's tile of an operand that is not streamed. Its columns share their registers."""
    if array.shape[2] == 1:
        return frame.full(array[*head, 0, 0])
    return frame.spread(frame.load_vector(array.at[*head, pl.ds(row, ROWS), 0], 0), 0)
