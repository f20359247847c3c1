"""The kernel that runs any `RowProgram` with any `RowConfig`."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import Frame, Ref, divide, launch, row_layout, store, swizzled
from pallas_kernels.rows.plan import (
    Columns,
    RowConfig,
    RowProgram,
    Statistics,
    merge_axes,
    shifted_pitch,
)
from pallas_kernels.rows.tile import Rows, Tile, chunk_tile, resident_tiles
from pallas_kernels.support import WARPGROUP, ceil_div

Values = dict[str, jax.Array]
Carry = TypeVar("Carry")


def map_rows(
    program: RowProgram, operands: Values, config: RowConfig, interpret: bool
) -> jax.Array:
    """Launch `program`. The result is like the first operand, to which the others broadcast."""
    if interpret and config.cluster > 1:  # Never the first candidate, which "interpret" takes.
        raise NotImplementedError(
            f"{config} stores to other blocks' shared memory, which the interpreter cannot do"
        )
    first = next(iter(operands.values()))
    shapes = merge_axes([operand.shape for operand in operands.values()])
    views = {name: operands[name].reshape(to) for name, to in zip(operands, shapes, strict=True)}
    output = jax.ShapeDtypeStruct(shapes[0], first.dtype)
    call = functools.partial(_launch, program, config, interpret, output)
    if first.shape[-1] % config.vector:
        for name, view in views.items():
            if view.shape != output.shape and view.shape[-1] > 1:
                views[name] = _shifted_copies(view, config.vector)
        # The kernel computes each row's alignment from the shape, which omits a mapped axis.
        call = jax.custom_batching.sequential_vmap(call)
    return call(views).reshape(first.shape)


def _shifted_copies(operand: jax.Array, vector: int) -> jax.Array:
    """Each row `vector` times over, at the distance that `shifted_pitch` explains."""
    *leading, length = operand.shape
    padding = [(0, 0)] * len(leading) + [(0, shifted_pitch(length, vector) - length)]
    return jnp.tile(jnp.pad(operand, padding), vector)


def _launch(
    program: RowProgram,
    config: RowConfig,
    interpret: bool,
    output: jax.ShapeDtypeStruct,
    operands: Values,
) -> jax.Array:
    *groups, rows, length = output.shape
    blocks = math.prod(groups) * (rows // config.rows_per_tile)
    chunks = Columns.of(length, config).chunks
    stash_shape = (ceil_div(chunks, config.cluster), config.rows_per_tile, config.chunk)
    elements = {name: jax.ShapeDtypeStruct((), operand.dtype) for name, operand in operands.items()}
    kept = tuple(jax.eval_shape(program.fold, **elements))
    stash = {
        name: plgpu.SMEM(stash_shape, operand.dtype)
        for name, operand in operands.items()
        # Broadcast operands stay cached.
        if config.stash and name in kept and operand.shape == output.shape
    }
    scratch, options = {"stash": stash}, {}
    if config.cluster > 1:
        options = {"cluster": (config.cluster,), "cluster_names": (_CLUSTER_AXIS,)}
        scratch |= _cluster_scratch(program, config.cluster)

    def body(operand_refs: dict[str, Ref], output_ref: Ref, **scratch: Ref) -> None:
        _Block(program, config, operand_refs, kept, output_ref, **scratch).run()

    return launch(
        body,
        operands,
        name=program.name,
        interpret=interpret,
        compiler_params={"approx_math": True},  # The hardware's exp2 and log2: about 22 bits.
        out_type=output,
        scratch_types=scratch,
        grid=(blocks,),  # One axis, because CUDA limits the others to 65,535.
        grid_names=("block",),
        **options,
    )


@dataclass(frozen=True)
class _Block:
    """The work of one thread block."""

    program: RowProgram
    config: RowConfig
    operands: dict[str, Ref]
    kept: tuple[str, ...]  # The operands that are left after `program.fold`.
    output: Ref  # `[*groups, rows, columns]`.
    stash: dict[str, Ref]  # Each is `[chunks, rows_per_tile, chunk]`.
    inbox: Ref = None
    inbox_barrier: Ref = None

    @property
    def chunks(self) -> int:
        return Columns.of(self.output.shape[-1], self.config).chunks

    @property
    def rank(self) -> int | jax.Array:
        """This block's index in its cluster."""
        return lax.axis_index(_CLUSTER_AXIS) if self.config.cluster > 1 else 0

    def run(self) -> None:
        shape, count = self.output.shape, self.config.rows_per_tile
        whole_tiles, ragged_rows = divmod(shape[-2], count)
        remaining, tile = divide(lax.axis_index("block"), whole_tiles)
        group: tuple[jax.Array, ...] = ()
        for size in reversed(shape[:-2]):
            remaining, index = divide(remaining, size)
            group = (index, *group)
        if not ragged_rows:
            return self._process(Rows(shape, group, tile * count, count))

        # The leftover rows form a tile that overlaps the previous one. One block processes both,
        # so that no two blocks write the same element.
        @pl.loop(0, jnp.where(tile == whole_tiles - 1, 2, 1))
        def _(turn: jax.Array) -> None:
            self._process(Rows(shape, group, tile * count + turn * ragged_rows, count))

    def _process(self, rows: Rows) -> None:
        program = self.program
        parts = [self._summarise_chunks(rows)] if self.chunks else []

        def with_resident_tiles() -> Statistics:
            resident = [
                (tile, program.fold(**self._load(tile, self.operands)))
                for tile in resident_tiles(rows, self.config)
            ]
            own = [*parts, *(program.summarize(tile, **values) for tile, values in resident)]
            statistics = self._merge_across_cluster(functools.reduce(program.merge, own))
            for tile, values in resident:
                tile.store(self.output, program.finish(tile, statistics, **values))
            return statistics

        if self.config.cluster == 1:
            statistics = with_resident_tiles()
        else:
            # One block handles the columns outside the chunks. It is block 0, because the start of
            # an unaligned row overlaps the first chunk.
            statistics = lax.cond(
                self.rank == 0, with_resident_tiles, lambda: self._merge_across_cluster(*parts)
            )

        if self.chunks:
            self._finish_chunks(rows, statistics)

    def _summarise_chunks(self, rows: Rows) -> Statistics:
        program = self.program

        def add_chunk(
            tile: Tile, slot: jax.Array, values: Values, so_far: Statistics
        ) -> Statistics:
            values = program.fold(**values)
            for name, ref in self.stash.items():
                store(ref.at[slot], values[name])
            return program.merge(so_far, program.summarize(tile, **values))

        empty = tuple(map(chunk_tile(rows, self.config, 0).frame.full_per_row, program.empty))
        return self._for_own_chunks(rows, list(self.operands), add_chunk, empty)

    def _finish_chunks(self, rows: Rows, statistics: Statistics) -> None:
        def finish_chunk(tile: Tile, slot: jax.Array, values: Values, _: None) -> None:
            stashed = {name: tile.frame.load(ref.at[slot]) for name, ref in self.stash.items()}
            values = values | stashed if stashed else self.program.fold(**values)
            tile.store(self.output, self.program.finish(tile, statistics, **values))

        names = [name for name in self.kept if name not in self.stash]
        self._for_own_chunks(rows, names if self.stash else list(self.operands), finish_chunk, None)

    def _merge_across_cluster(self, statistics: Statistics) -> Statistics:
        if self.config.cluster == 1:
            return statistics
        return _exchange_statistics(self.program, statistics, self.inbox, self.inbox_barrier)

    def _for_own_chunks(
        self,
        rows: Rows,
        names: list[str],
        step: Callable[[Tile, jax.Array, Values, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        """Thread `carry` through `step(tile, slot, the named operands, carry)`.

        A cluster deals chunks round-robin. Each chunk's loads start before the step of the one
        before it, since few blocks share a multiprocessor and little else hides their latency.
        """
        size = self.config.cluster
        count = (self.chunks + size - 1 - self.rank) // size
        with_columns = [name for name in names if self.operands[name].shape[-1] > 1]

        def tile_at(slot: int | jax.Array) -> Tile:
            return chunk_tile(rows, self.config, slot * size + self.rank)

        def take_next(slot: jax.Array, state: tuple[Values, Carry]) -> tuple[Values, Carry]:
            values, carry = state
            ahead = lax.cond(
                slot + 1 < count,
                lambda: self._load(tile_at(slot + 1), with_columns),
                lambda: values,
            )
            return ahead, step(tile_at(slot), slot, constants | values, carry)

        first = self._load(tile_at(0), with_columns)
        constants = self._load(tile_at(0), [name for name in names if name not in first])
        return lax.fori_loop(0, count, take_next, (first, carry))[1]

    def _load(self, tile: Tile, names: Iterable[str]) -> Values:
        return {name: tile.load(self.operands[name]) for name in names}


# Clusters. Each block writes its statistics to an inbox in every block's shared memory.

_CLUSTER_AXIS = "cluster"
_MESSAGE_SHAPE = (1, WARPGROUP)  # The smallest remote store is one word from each thread.


def _cluster_scratch(program: RowProgram, size: int) -> dict[str, Any]:
    # Mosaic stores remotely only to memory that is tiled and swizzled.
    shape, transforms = (size, len(program.empty), *_MESSAGE_SHAPE), swizzled(128, tile=(1, 32))
    return {
        "inbox": plgpu.SMEM(shape, jnp.float32, transforms=transforms),
        "inbox_barrier": plgpu.Barrier(num_arrivals=size * len(program.empty)),
    }


def _exchange_statistics(
    program: RowProgram, statistics: Statistics, inbox: Ref, inbox_barrier: Ref
) -> Statistics:
    """Every block's statistics, merged in one order so that all blocks agree to the bit."""
    size, count = inbox.shape[:2]
    frame = Frame(_MESSAGE_SHAPE, row_layout(1, WARPGROUP, 1))
    rank = lax.axis_index(_CLUSTER_AXIS)
    for index, statistic in enumerate(statistics):
        message, slot = frame.spread(statistic, axis=0), inbox.at[rank, index]
        for peer in range(size):
            plgpu.async_store_smem(
                message,
                slot,
                inbox_barrier,
                cluster_idx=jnp.int32(peer),
                cluster_dim=_CLUSTER_AXIS,
                optimized=False,
            )
    # This also keeps a block alive until the last store into its shared memory has landed.
    plgpu.barrier_wait(inbox_barrier)

    messages = [
        tuple(frame.load(inbox.at[peer, index]) for index in range(count)) for peer in range(size)
    ]
    # The columns are all equal; the maximum only turns them back into `[rows]`.
    return tuple(copies.max(axis=1) for copies in functools.reduce(program.merge, messages))
