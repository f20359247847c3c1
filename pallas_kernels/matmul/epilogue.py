"""Bias, activation, residual and the store, one slab of columns at a time.

Slabs alternate between two buffers, so that one slab's operands arrive and another's result leaves
while a third is computed. TMA clips the ragged edges both ways.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.activation import apply_to_tile
from pallas_kernels.matmul.block import Block
from pallas_kernels.matmul.plan import Extent
from pallas_kernels.matmul.producer import fetch
from pallas_kernels.mosaic import Ref, columns_of, store


@dataclass(frozen=True)
class Epilogue:
    """That of one consumer's part of one tile, whose corner is at `row` and `column`."""

    block: Block
    consumer: jax.Array
    row: jax.Array
    column: jax.Array

    @property
    def slabs(self) -> int:
        return self.block.config.columns // self.block.config.slab

    def prefetch(self) -> None:
        """Start on the vectors and the first slabs, which then arrive during the product."""
        block = self.block
        for name in block.problem.epilogue_names(Extent.COLUMNS):
            source = block.arrays[name].at[pl.ds(self.column, block.config.columns)]
            loaded = block.barriers["vectors_loaded"].at[self.consumer]
            fetch(source, block.shared[name].at[self.consumer], loaded)
        for slab in range(min(self.slabs, 2)):
            self._fetch_operands(slab)

    def write(self, product: jax.Array) -> None:
        """Finish and store the float32 `[rows, columns]` product."""
        block, width = self.block, self.block.config.slab
        if "vectors_loaded" in block.barriers:
            plgpu.barrier_wait(block.barriers["vectors_loaded"].at[self.consumer])
        for slab in range(self.slabs):
            if "slab_loaded" in block.barriers:
                plgpu.barrier_wait(self._loaded(slab))
            y = self._finish(columns_of(product, slab * width, width), slab)

            # The buffer is free once its last store has read it. The other's may be under way.
            plgpu.wait_smem_to_gmem(min(self.slabs - 1, 1), wait_read_only=True)
            store(self._buffer("output", slab), y)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(self._buffer("output", slab), self._window("output", slab))
            if slab + 2 < self.slabs:
                self._fetch_operands(slab + 2)

    def _finish(self, y: jax.Array, slab: int) -> jax.Array:
        problem = self.block.problem
        operands = {name: self._load(name, slab) for name in problem.epilogue_operands}
        bias, residual = operands.pop("bias", None), operands.pop("residual", None)
        if bias is not None:
            y += bias.astype(jnp.float32)
        if problem.activation is not None:
            y = apply_to_tile(problem.activation, y, *operands.values())
            frame = self.block.frame(self.block.config.slab)
            y = plgpu.layout_cast(y, frame.layout)  # It may be constant.
        if residual is not None:
            y += residual.astype(jnp.float32)
        return y

    def _fetch_operands(self, slab: int) -> None:
        for name in self.block.problem.epilogue_names(Extent.BOTH):
            fetch(self._window(name, slab), self._buffer(name, slab), self._loaded(slab))

    def _load(self, name: str, slab: int) -> jax.Array:
        """An operand, broadcast over the slab."""
        operand, array = self.block.problem.epilogue_operands[name], self.block.arrays[name]
        frame = self.block.frame(self.block.config.slab)
        rows, columns = frame.shape
        match Extent.of(operand):
            case Extent.SCALAR:
                value = frame.full(array[0])
            case Extent.ROWS:
                value = frame.spread(frame.load_vector(array.at[pl.ds(self.row, rows)], 0), 0)
            case Extent.COLUMNS:
                own = self.block.shared[name].at[self.consumer, pl.ds(slab * columns, columns)]
                value = frame.spread(frame.load_vector(own, 1), 1)
            case Extent.BOTH:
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
