"""The warp-specialised pipeline that all the attention kernels share.

Each consumer warpgroup keeps its rows of the `resident` arrays (the queries, in the forward pass)
in shared memory. One producer warpgroup copies in the two `streamed` arrays (the keys and values)
with TMA, each through its own ring buffer of stages.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.plan import PANEL, ROWS
from pallas_kernels.attention.sweep import BlockPosition, Sweep, locate_block
from pallas_kernels.matmul.block import wgmma_operand
from pallas_kernels.matmul.plan import Buffer
from pallas_kernels.matmul.producer import fetch
from pallas_kernels.mosaic import Ref, divide, launch, store

# Three warpgroups start with 168 registers a thread, and the producer hands over all that it can:
# with fewer than 240, ptxas serializes the products of the widest heads.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240


@dataclass(frozen=True)
class Block:
    """A thread block's position and memory."""

    position: BlockPosition
    arrays: dict[str, Ref]  # Operands and results, in global memory.
    shared: dict[str, Ref]  # `[consumer or stage, panel, rows, PANEL]`, as copies address it.
    tiled: dict[str, Ref]  # The same memory, as `wgmma` addresses it.
    barriers: dict[str, Ref]
    interpret: bool

    @property
    def panels(self) -> range:
        return range(self.position.sweep.problem.panels)

    def slot(self, step: jax.Array) -> jax.Array:
        """The stage of the ring buffers that holds this step."""
        return divide(step, self.position.sweep.config.stages)[1]

    def window(self, name: str, head: jax.Array, start: jax.Array, rows: int, panel: int) -> Ref:
        """`[rows, PANEL]` of an array in global memory. Past its edge TMA reads zeros."""
        # `start * 0` makes the index traced: Pallas refuses a static slice that is out of bounds.
        features = pl.ds(start * 0 + panel * PANEL, PANEL)
        return self.arrays[name].at[self.position.batch, pl.ds(start, rows), head, features]


@dataclass(frozen=True)
class Consumer:
    """A warpgroup that multiplies. It holds `[ROWS, head size]` values as lists of panels."""

    block: Block
    index: jax.Array

    @property
    def row(self) -> jax.Array:
        return self.block.position.row + self.index * ROWS

    def wait_for(self, streamed: str, step: jax.Array) -> None:
        plgpu.barrier_wait(self.block.barriers[f"{streamed}_loaded"].at[self.block.slot(step)])

    def release(self, streamed: str, step: jax.Array) -> None:
        """Hand a stage back to the producer. No product that reads it may still be in flight."""
        plgpu.barrier_arrive(self.block.barriers[f"{streamed}_released"].at[self.block.slot(step)])

    def start_scores(self, scores: Ref, resident: str, streamed: str, step: jax.Array) -> None:
        """Start `scores += resident @ streamed.T`, as one `wgmma` for each panel."""
        tiled, slot = self.block.tiled, self.block.slot(step)
        for panel in self.block.panels:
            columns = tiled[streamed].at[slot, panel].transpose((1, 0))
            plgpu.wgmma(scores, tiled[resident].at[self.index, panel], columns)

    def start_weighted_sum(
        self, sums: list[Ref], weights: jax.Array, streamed: str, step: jax.Array
    ) -> None:
        """Start `sums += weights @ streamed`, as one `wgmma` for each panel."""
        for panel, accumulator in enumerate(sums):
            rows = self.block.tiled[streamed].at[self.block.slot(step), panel]
            plgpu.wgmma(accumulator, weights, rows)

    def accumulate(self, sums: Any, body: Callable[..., Any], *more_types: Any) -> tuple[Any, Any]:
        """Run `body` on accumulators that hold `sums`, and on fresh ones of `more_types`.

        Returns:
            The new sums, once every product has finished, and what `body` returned.
        """
        panels, structure = jax.tree.flatten(sums)

        def scoped(accumulators: list[Ref], *more: Ref) -> tuple[Any, Any]:
            # The interpreter cannot store to an accumulator, so there the sums are added last.
            if not self.block.interpret:
                for accumulator, panel in zip(accumulators, panels, strict=True):
                    accumulator[...] = panel
            result = body(jax.tree.unflatten(structure, accumulators), *more)
            totals = [accumulator[...] for accumulator in accumulators]
            if self.block.interpret:
                totals = list(map(jnp.add, totals, panels))
            return jax.tree.unflatten(structure, totals), result

        types = [plgpu.ACC(panel.shape, jnp.float32) for panel in panels]
        return pl.run_scoped(scoped, types, *more_types)

    def zeros(self) -> list[jax.Array]:
        zeros = jnp.zeros((ROWS, PANEL), jnp.float32)
        return [plgpu.layout_cast(zeros, plgpu.Layout.WGMMA) for _ in self.block.panels]

    def write(self, name: str, panels: list[jax.Array], through: str) -> None:
        """Store these rows of a result, reusing the resident buffer `through` to stage them."""
        block = self.block
        for panel, values in enumerate(panels):
            buffer = block.tiled[through].at[self.index, panel]
            buffer[...] = values.astype(buffer.dtype)
        plgpu.commit_smem()
        for panel in block.panels:
            window = block.window(name, block.position.head, self.row, ROWS, panel)
            plgpu.copy_smem_to_gmem(block.shared[through].at[self.index, panel], window)

    def write_per_query(self, name: str, values: jax.Array) -> None:
        """Store one number a row, to a result of the type that `per_query_type` gives."""
        position = self.block.position
        store(
            self.block.arrays[name].at[position.batch, position.head, pl.ds(self.row, ROWS)], values
        )


def per_query_type(sweep: Sweep) -> jax.ShapeDtypeStruct:
    """`float32[batch, heads, queries]`, padded to whole tiles since it is not written by TMA."""
    batch, _, heads, _ = sweep.problem.query.shape
    return jax.ShapeDtypeStruct((batch, heads, sweep.tiles * sweep.config.rows), jnp.float32)


def run_sweep(
    sweep: Sweep,
    consume: Callable[[Consumer], None],
    *,
    name: str,
    resident: dict[str, jax.Array],
    streamed: dict[str, jax.Array],
    others: dict[str, jax.Array],
    results: dict[str, jax.ShapeDtypeStruct],
    interpret: bool,
) -> dict[str, jax.Array]:
    """Launch the pipeline. Each consumer runs `consume` once its resident rows have arrived.

    Args:
        others: operands that `consume` reads straight from global memory.
    """
    config = sweep.config

    def body(operands: dict[str, Ref], outputs: dict[str, Ref], **scratch: Any) -> None:
        views = {name: list(both) for name, both in scratch["shared"].items()}
        untiled, tiled = ({name: both[end] for name, both in views.items()} for end in (0, -1))
        position = locate_block(sweep, operands)
        block = Block(position, operands | outputs, untiled, tiled, scratch["barriers"], interpret)
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == config.consumers)
        def _() -> None:
            if config.consumers > 1:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            _produce(block, list(streamed))

        @pl.when(warpgroup < config.consumers)
        def _() -> None:
            if config.consumers > 1:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            consumer = Consumer(block, warpgroup)
            _load_resident(consumer, list(resident))
            consume(consumer)
            plgpu.wait_smem_to_gmem(0)

    return launch(
        body,
        resident | streamed | others | sweep.mask_operands(),
        name=name,
        interpret=interpret,
        # Each row lies within one warp, so reductions need no shared memory.
        compiler_params={"approx_math": True, "reduction_scratch_bytes": 0},
        out_type=results,
        scratch_types=_scratch_types(sweep, list(resident), list(streamed), interpret),
        grid=(sweep.blocks,),
        grid_names=("block",),
        num_threads=config.consumers + 1,
        thread_name="warpgroup",
    )


def _scratch_types(
    sweep: Sweep, resident: list[str], streamed: list[str], interpret: bool
) -> dict[str, Any]:
    config, panels = sweep.config, sweep.problem.panels

    def buffer(copies: int, rows: int) -> Any:
        shape = (copies, panels, rows, PANEL)
        return wgmma_operand(Buffer(shape, sweep.problem.query.dtype), interpret)

    def barrier(arrivals: int, count: int) -> plgpu.Barrier:
        return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)

    shared = {name: buffer(config.consumers, ROWS) for name in resident}
    barriers = {"resident_loaded": barrier(len(resident) * panels, config.consumers)}
    for name in streamed:
        shared[name] = buffer(config.stages, config.columns)
        barriers[f"{name}_loaded"] = barrier(panels, config.stages)
        barriers[f"{name}_released"] = barrier(config.consumers, config.stages)
    if config.take_turns:
        barriers["turn"] = barrier(1, config.consumers)
    return {"shared": shared, "barriers": barriers}


def _load_resident(consumer: Consumer, names: list[str]) -> None:
    block = consumer.block
    loaded = block.barriers["resident_loaded"].at[consumer.index]
    for name in names:
        for panel in block.panels:
            source = block.window(name, block.position.head, consumer.row, ROWS, panel)
            fetch(source, block.shared[name].at[consumer.index, panel], loaded)
    plgpu.barrier_wait(loaded)


def _produce(block: Block, names: list[str]) -> None:
    position, config = block.position, block.position.sweep.config

    def wait_until_released(name: str, step: jax.Array) -> None:
        plgpu.barrier_wait(block.barriers[f"{name}_released"].at[block.slot(step)])

    @pl.loop(0, position.steps)
    def _(step: jax.Array) -> None:
        (head, column), slot = position.at(step), block.slot(step)
        for name in names:
            pl.when(step >= config.stages)(functools.partial(wait_until_released, name, step))
            loaded = block.barriers[f"{name}_loaded"].at[slot]
            for panel in block.panels:
                source = block.window(name, head, column, config.columns, panel)
                fetch(source, block.shared[name].at[slot, panel], loaded)

    @pl.loop(jnp.maximum(position.steps - config.stages, 0), position.steps)
    def _(step: jax.Array) -> None:  # Mosaic requires a wait for every barrier arrival.
        for name in names:
            wait_until_released(name, step)
