"""Bias, activation, residual and the store, one slab of columns at a time.

Slabs alternate between two buffers, so that one slab's operands arrive and another's result leaves
while a third is computed. TMA handles partial tiles, for loads and for stores.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.activation import apply_to_tile
from pallas_kernels.matmul.block import Block
from pallas_kernels.matmul.plan import OperandKind
from pallas_kernels.matmul.producer import fetch
from pallas_kernels.mosaic import Ref, columns_of, store


@dataclass(frozen=True)
class Epilogue:
    """The epilogue of one consumer's part of a tile, which starts at `row` and `column`."""

    block: Block
    consumer: jax.Array
    row: jax.Array
    column: jax.Array

    @property
    def slabs(self) -> int:
        return self.block.config.columns // self.block.config.slab

    def prefetch(self) -> None:
        """Start loading the vectors and the first slabs, so that they arrive during the matmul."""
        block = self.block
        for name in block.problem.epilogue_names(OperandKind.PER_COLUMN):
            source = block.arrays[name].at[pl.ds(self.column, block.config.columns)]
            loaded = block.barriers["vectors_loaded"].at[self.consumer]
            fetch(source, block.shared[name].at[self.consumer], loaded)
        for slab in range(min(self.slabs, 2)):
            self._fetch_operands(slab)

    def write(self, product: jax.Array) -> None:
        """Apply the epilogue to, and store, the float32 `[rows, columns]` product."""
        block, width = self.block, self.block.config.slab
        if "vectors_loaded" in block.barriers:
            plgpu.barrier_wait(block.barriers["vectors_loaded"].at[self.consumer])
        for slab in range(self.slabs):
            if "slab_loaded" in block.barriers:
                plgpu.barrier_wait(self._loaded(slab))
            y = self._apply(columns_of(product, slab * width, width), slab)

            # Wait until the last store from this buffer has read it. The other buffer's may go on.
            plgpu.wait_smem_to_gmem(min(self.slabs - 1, 1), wait_read_only=True)
            store(self._buffer("output", slab), y)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(self._buffer("output", slab), self._window("output", slab))
            if slab + 2 < self.slabs:
                self._fetch_operands(slab + 2)

    def _apply(self, y: jax.Array, slab: int) -> jax.Array:
        problem = self.block.problem
        operands = {name: self._load(name, slab) for name in problem.epilogue_operands}
        bias, residual = operands.pop("bias", None), operands.pop("residual", None)
        if bias is not None:
            y += bias.astype(jnp.float32)
        if problem.activation is not None:
            y = apply_to_tile(problem.activation, y, *operands.values())
            frame = self.block.frame(self.block.config.slab)
            y = plgpu.layout_cast(y, frame.layout)  # A constant result has no layout yet.
        if residual is not None:
            y += residual.astype(jnp.float32)
        return y

    def _fetch_operands(self, slab: int) -> None:
        for name in self.block.problem.epilogue_names(OperandKind.FULL):
            fetch(self._window(name, slab), self._buffer(name, slab), self._loaded(slab))

    def _load(self, name: str, slab: int) -> jax.Array:
        """An operand, broadcast to the slab's `[rows, columns]`."""
        operand, array = self.block.problem.epilogue_operands[name], self.block.arrays[name]
        frame = self.block.frame(self.block.config.slab)
        rows, columns = frame.shape
        match OperandKind.of(operand):
            case OperandKind.SCALAR:
                value = frame.full(array[0])
            case OperandKind.PER_ROW:
                value = frame.spread(frame.load_vector(array.at[pl.ds(self.row, rows)], 0), 0)
            case OperandKind.PER_COLUMN:
                own = self.block.shared[name].at[self.consumer, pl.ds(slab * columns, columns)]
                value = frame.spread(frame.load_vector(own, 1), 1)
            case OperandKind.FULL:
                value = frame.load(self._buffer(name, slab))
        return value != 0 if operand.dtype == jnp.bool_ else value

    def _window(self, name: str, slab: int) -> Ref:
        rows = pl.ds(self.row, self.block.config.rows)
        columns = pl.ds(self.column + slab * self.block.config.slab, self.block.config.slab)
        return self.block.arrays[name].at[rows, columns]

    def _buffer(self, name: str, slab: int) -> Ref:
        return self.block.shared[name].at[self.consumer, slab % 2]

    def _loaded(self, slab: int) -> Ref:
        return self.block.barriers["slab_loaded"].at[2 * self.consumer + slab % 2]
