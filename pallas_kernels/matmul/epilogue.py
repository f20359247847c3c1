"""Bias, activation, gating, residual and the store, one slab of columns at a time.

TMA moves the slabs if the GPU has it and the output's rows are aligned. Otherwise the threads do.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul import cluster, ptx
from pallas_kernels.matmul.activation import SpecialFunctions, apply_to_tile
from pallas_kernels.matmul.block import Block, Index, Tile
from pallas_kernels.matmul.plan import has_tma_epilogue, output_buffers
from pallas_kernels.matmul.problem import OperandKind, Problem
from pallas_kernels.matmul.producer import fetch
from pallas_kernels.mosaic import Frame, Ref, columns_of, row_layout, store
from pallas_kernels.support import WARP, WARPGROUP

SlabLoader = Callable[[int, int], jax.Array]  # `(first column, width) -> float32[rows, width]`


def apply_epilogue(
    problem: Problem,
    products: Sequence[jax.Array],
    operands: dict[str, jax.Array],
    activate: Callable[..., jax.Array] = apply_to_tile,
) -> dict[str, jax.Array]:
    """The `outputs` in float32, from products and `epilogue_operands` of one shape."""
    y = products[0]
    captured = [each for name, each in operands.items() if name not in ("bias", "residual")]
    if "bias" in operands:
        y += operands["bias"].astype(jnp.float32)
    if problem.activation is not None:
        y = activate(problem.activation, y, *captured)
    if problem.up_weight is not None and not problem.is_partial:
        y *= products[1]
    if "residual" in operands:
        y += operands["residual"].astype(jnp.float32)
    values = dict(zip(problem.product_names, products, strict=True)) | {"output": y}
    return {name: values[name] for name in problem.outputs}


def start_epilogue(block: Block, consumer: Index, tile: Tile) -> "Epilogue":
    """Call this before the product, so that the epilogue's operands arrive meanwhile."""
    row = tile.row + consumer * block.config.rows
    if not has_tma_epilogue(block.problem, block.config):
        return _ThreadEpilogue(block, consumer, row, tile.column)
    epilogue = _TmaEpilogue(block, consumer, row, tile.column)
    # In a cluster, only the first block has an epilogue.
    pl.when(not block.config.in_cluster or block.share == 0)(epilogue.prefetch)
    return epilogue


def await_stores(block: Block) -> None:
    if has_tma_epilogue(block.problem, block.config):
        plgpu.wait_smem_to_gmem(0)


@dataclass(frozen=True)
class Epilogue(abc.ABC):
    """The epilogue of one consumer's part of a tile, which starts at `row` and `column`."""

    block: Block
    consumer: Index
    row: jax.Array
    column: jax.Array

    def write(self, product: jax.Array) -> None:
        """Apply the epilogue to, and store, this block's float32 product."""

        def write_whole(product: jax.Array) -> None:
            self.write_slabs(functools.partial(columns_of, product))

        if self.block.config.in_cluster:
            cluster.add_up(self.block, product, write_whole)
        else:
            write_whole(product)

    @abc.abstractmethod
    def write_slabs(self, load: SlabLoader) -> None:
        """The same for a whole product that is loaded one slab at a time."""

    @property
    @abc.abstractmethod
    def frame(self) -> Frame:
        """The register layout in which a slab is computed."""

    @abc.abstractmethod
    def _load_vector(self, name: str, slab: int) -> jax.Array: ...

    @abc.abstractmethod
    def _load_slab(self, name: str, slab: int) -> jax.Array: ...

    @property
    def slabs(self) -> int:
        return self.block.config.columns // self.block.config.slab

    def _starts(self, slab: int) -> range:
        """Where a slab starts in the product, for each weight."""
        config = self.block.config
        return range(slab * config.slab, self.block.product_columns, config.columns)

    def _apply(
        self, products: Sequence[jax.Array], operands: dict[str, jax.Array]
    ) -> dict[str, jax.Array]:
        layout, special = self.frame.layout, SpecialFunctions()
        if not self.block.interpret:
            special = SpecialFunctions(
                reciprocal=functools.partial(ptx.approximate, "rcp", layout),
                exp2=functools.partial(ptx.approximate, "ex2", layout),
            )

        def activate(*arguments: jax.Array) -> jax.Array:
            y = apply_to_tile(*arguments, special=special)  # type: ignore[arg-type]
            return plgpu.layout_cast(y, layout)  # A constant result has no layout yet.

        return apply_epilogue(self.block.problem, products, operands, activate)

    def _operands(self, slab: int) -> dict[str, jax.Array]:
        return {name: self._operand(name, slab) for name in self.block.problem.epilogue_operands}

    def _operand(self, name: str, slab: int) -> jax.Array:
        """An operand, broadcast to the slab's `[rows, columns]`."""
        operand, array = self.block.problem.epilogue_operands[name], self.block.arrays[name]
        frame, rows = self.frame, pl.ds(self.row, self.block.config.rows)
        match OperandKind.of(operand):
            case OperandKind.SCALAR:
                value = frame.full(array[0])
            case OperandKind.PER_ROW:
                value = frame.spread(frame.load_vector(array.at[rows], 0), 0)
            case OperandKind.PER_COLUMN:
                value = frame.spread(self._load_vector(name, slab), 1)
            case OperandKind.FULL:
                value = self._load_slab(name, slab)
        return value != 0 if operand.dtype == jnp.bool_ else value

    def _first_column(self, slab: int) -> jax.Array:
        return self.column + slab * self.block.config.slab

    def _window(self, name: str, slab: int) -> Ref:
        rows, columns = self.frame.shape
        window = pl.ds(self.row, rows), pl.ds(self._first_column(slab), columns)
        return self.block.arrays[name].at[window]


class _TmaEpilogue(Epilogue):
    """TMA handles partial tiles, for loads and for stores.

    Slabs alternate between two buffers, so that one slab's operands arrive and another's result
    leaves while a third is computed. Several outputs have one buffer each, and take turns.
    """

    @property
    def frame(self) -> Frame:
        return self.block.product_frame(self.block.config.slab)

    def prefetch(self) -> None:
        block = self.block
        for name in block.problem.epilogue_names(OperandKind.PER_COLUMN):
            source = block.arrays[name].at[pl.ds(self.column, block.config.columns)]
            loaded = block.barriers["vectors_loaded"].at[self.consumer]
            fetch(source, block.shared[name].at[self.consumer], loaded)
        for slab in range(min(self.slabs, 2)):
            self._fetch_operands(slab)

    def write_slabs(self, load: SlabLoader) -> None:
        block, width = self.block, self.block.config.slab
        if "vectors_loaded" in block.barriers:
            plgpu.barrier_wait(block.barriers["vectors_loaded"].at[self.consumer])
        for slab in range(self.slabs):
            if "slab_loaded" in block.barriers:
                plgpu.barrier_wait(self._loaded(slab))
            products = [load(start, width) for start in self._starts(slab)]
            for name, values in self._apply(products, self._operands(slab)).items():
                self._store(name, slab, values)
            if slab + 2 < self.slabs:
                self._fetch_operands(slab + 2)

    def _store(self, name: str, slab: int, values: jax.Array) -> None:
        problem = self.block.problem
        each = min(output_buffers(problem), self.slabs)
        buffer = self.block.shared[name].at[self.consumer, slab % each]
        # Wait until the last store from this buffer has read it. The other buffers' may go on.
        plgpu.wait_smem_to_gmem(each * len(problem.outputs) - 1, wait_read_only=True)
        store(buffer, values)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, self._window(name, slab))

    def _load_vector(self, name: str, slab: int) -> jax.Array:
        width = self.block.config.slab
        own = self.block.shared[name].at[self.consumer, pl.ds(slab * width, width)]
        return self.frame.load_vector(own, 1)

    def _load_slab(self, name: str, slab: int) -> jax.Array:
        return self.frame.load(self._buffer(name, slab))

    def _fetch_operands(self, slab: int) -> None:
        for name in self.block.problem.epilogue_names(OperandKind.FULL):
            fetch(self._window(name, slab), self._buffer(name, slab), self._loaded(slab))

    def _buffer(self, name: str, slab: int) -> Ref:
        return self.block.shared[name].at[self.consumer, slab % 2]

    def _loaded(self, slab: int) -> Ref:
        return self.block.barriers["slab_loaded"].at[2 * self.consumer + slab % 2]


class _ThreadEpilogue(Epilogue):
    """Threads load and store global memory themselves, and skip what is past its edges.

    A slab first passes through shared memory, so that adjacent threads hold adjacent columns. The
    interpreter cannot skip anything, and has arrays that are padded to whole tiles.
    """

    @property
    def frame(self) -> Frame:
        config = self.block.config
        vector = math.gcd(self.block.problem.n, 4)  # So that it is aligned in every row.
        across = min(config.slab // vector, WARP)
        while config.rows * across < WARPGROUP:  # Too few rows: some threads would repeat others.
            vector, across = vector // 2, across * 2
        return Frame((config.rows, config.slab), row_layout(WARPGROUP // across, across, vector))

    def write_slabs(self, load: SlabLoader) -> None:
        block, width = self.block, self.block.config.slab
        staging = block.shared["staging"].at[self.consumer, :, :width]
        for slab in range(self.slabs):
            operands = self._operands(slab)  # First, so that they arrive during the staging.
            products = []
            for start in self._starts(slab):
                store(staging, load(start, width))
                products.append(self.frame.load(staging))
            for name, values in self._apply(products, operands).items():
                self._store(name, slab, values.astype(block.problem.outputs[name]))

    def _store(self, name: str, slab: int, values: jax.Array) -> None:
        if self.block.interpret:
            store(self._window(name, slab), values)
        else:
            corner = self.row, self._first_column(slab)
            ptx.store_clipped(self.block.arrays[name], corner, values, self.frame.layout)

    def _load_vector(self, name: str, slab: int) -> jax.Array:
        array, start, width = self.block.arrays[name], self._first_column(slab), self.frame.shape[1]
        if self.block.interpret:
            return self.frame.load_vector(array.at[pl.ds(start, width)], 1)
        return ptx.load_clipped(array, (start,), (width,), self.frame.layout.reduce(0))

    def _load_slab(self, name: str, slab: int) -> jax.Array:
        if self.block.interpret:
            return self.frame.load(self._window(name, slab))
        corner, frame = (self.row, self._first_column(slab)), self.frame
        return ptx.load_clipped(self.block.arrays[name], corner, frame.shape, frame.layout)
