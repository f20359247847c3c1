"""The warp-specialised pipeline that all the attention kernels share.

Each consumer warpgroup keeps its rows of the `resident` arrays (the queries, in the forward pass)
in shared memory. One producer warpgroup copies in the two `streamed` arrays (the keys and values)
with TMA, each through its own ring buffer of stages. The score operands share a third ring.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import score_operands
from pallas_kernels.attention.plan import PANEL, ROWS
from pallas_kernels.attention.sweep import BlockPosition, Sweep, locate_block
from pallas_kernels.matmul.block import wgmma_operand
from pallas_kernels.matmul.plan import Buffer
from pallas_kernels.matmul.producer import fetch
from pallas_kernels.mosaic import Frame, Ref, columns_of, divide, launch, store, swizzled

# Three warpgroups start with 168 registers a thread, and the producer hands over all that it can:
# with fewer than 240, ptxas serializes the products of the widest heads.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240
_OPERANDS = "operands"  # The name of the score operands' ring.

PANEL_FRAME = Frame((ROWS, PANEL), plgpu.Layout.WGMMA)


def _traced_slice(start: int, size: int, like: jax.Array) -> pl.Slice:
    """Pallas refuses a static slice that is out of bounds, which for TMA is no fault."""
    return pl.ds(like * 0 + start, size)


@dataclass(frozen=True)
class Block:
    """A thread block's position and memory."""

    position: BlockPosition
    arrays: dict[str, Ref]  # Operands and results, in global memory.
    shared: dict[str, Ref]  # `[consumer or stage, panel, rows, PANEL]`, as copies address it.
    tiled: dict[str, Ref]  # The same memory, as `wgmma` addresses it.
    operand_buffers: dict[str, Ref]  # Of the streamed score operands.
    staging: Ref  # `float32[consumer, half of a panel, ROWS, PANEL / 2]`, if the keys are split.
    barriers: dict[str, Ref]
    interpret: bool

    def panels(self, name: str) -> range:
        return range(self.position.sweep.problem.panels(name))

    def stages(self, ring: str) -> int:
        config = self.position.sweep.config
        return config.operand_stages if ring == _OPERANDS else config.stages

    def slot(self, ring: str, step: jax.Array) -> jax.Array:
        """The stage of a ring buffer that holds this step."""
        return divide(step, self.stages(ring))[1]

    def window(self, name: str, head: jax.Array, start: jax.Array, rows: int, panel: int) -> Ref:
        """`[rows, PANEL]` of an array in global memory. Past its edge TMA reads zeros."""
        features = _traced_slice(panel * PANEL, PANEL, like=start)
        if self.position.sweep.config.packs_heads and name in ("query", "output"):
            return self.arrays[name].at[self.position.batch, head, pl.ds(start, rows), features]
        return self.arrays[name].at[self.position.batch, pl.ds(start, rows), head, features]

    def head_of(self, operand: str, step: jax.Array) -> tuple[Any, Any]:
        """The batch row and the query head at which a step reads a score operand."""
        position = self.position
        head = position.at(step)[0] if position.sweep.owns_keys else position.head
        return score_operands.of_head(self.arrays[operand], position.batch, head)


@dataclass(frozen=True)
class Consumer:
    """A warpgroup that multiplies. It holds `[ROWS, head size]` values as lists of panels."""

    block: Block
    index: jax.Array
    held: dict[str, jax.Array] = field(default_factory=dict)  # Score operands that no step changes.

    @property
    def row(self) -> jax.Array:
        return self.block.position.row + self.index * ROWS

    @property
    def frame(self) -> Frame:
        """Of a tile of scores."""
        return Frame((ROWS, self.block.position.sweep.config.columns), plgpu.Layout.WGMMA)

    def wait_for(self, ring: str, step: jax.Array) -> None:
        plgpu.barrier_wait(self.block.barriers[f"{ring}_loaded"].at[self.block.slot(ring, step)])

    def release(self, ring: str, step: jax.Array) -> None:
        """Hand a stage back to the producer. No product that reads it may still be in flight."""
        plgpu.barrier_arrive(
            self.block.barriers[f"{ring}_released"].at[self.block.slot(ring, step)]
        )

    def wait_for_operands(self, step: jax.Array) -> None:
        if self.block.operand_buffers:
            self.wait_for(_OPERANDS, step)

    def release_operands(self, step: jax.Array) -> None:
        if self.block.operand_buffers:
            plgpu.commit_smem()  # Orders these ordinary reads before TMA's next write.
            self.release(_OPERANDS, step)

    def operand(self, name: str, step: jax.Array) -> jax.Array:
        """A step's tile of a score operand, between `wait_for_operands` and `release_operands`."""
        block = self.block
        if name in self.held:
            return self.held[name]
        if name in block.operand_buffers:
            buffer, slot = block.operand_buffers[name], block.slot(_OPERANDS, step)
            return score_operands.read_stage(buffer, slot, self.index, self.frame)
        head = block.head_of(name, step)
        return score_operands.read_rows(block.arrays[name], head, self.row, self.frame)

    def start_scores(self, scores: Ref, resident: str, streamed: str, step: jax.Array) -> None:
        """Start `scores += resident @ streamed.T`, as one `wgmma` for each panel."""
        tiled, slot = self.block.tiled, self.block.slot(streamed, step)
        for panel in self.block.panels(streamed):
            columns = tiled[streamed].at[slot, panel].transpose((1, 0))
            plgpu.wgmma(scores, tiled[resident].at[self.index, panel], columns)

    def start_weighted_sum(
        self, sums: list[Ref], weights: jax.Array, streamed: str, step: jax.Array
    ) -> None:
        """Start `sums += weights @ streamed`, as one `wgmma` for each panel."""
        for panel, accumulator in enumerate(sums):
            rows = self.block.tiled[streamed].at[self.block.slot(streamed, step), panel]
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

    def zeros(self, like: str) -> list[jax.Array]:
        """Panels for these rows of a result that has the head size of the operand `like`."""
        zeros = jnp.zeros((ROWS, PANEL), jnp.float32)
        return [plgpu.layout_cast(zeros, plgpu.Layout.WGMMA) for _ in self.block.panels(like)]

    def write(self, name: str, panels: list[jax.Array], through: str) -> None:
        """Store these rows of a result, reusing the resident buffer `through` to stage them."""
        block = self.block
        for panel, values in enumerate(panels):
            buffer = block.tiled[through].at[self.index, panel]
            buffer[...] = values.astype(buffer.dtype)
        plgpu.commit_smem()
        for panel in range(len(panels)):
            window = block.window(name, block.position.head, self.row, ROWS, panel)
            plgpu.copy_smem_to_gmem(block.shared[through].at[self.index, panel], window)

    def write_sums(self, panels: list[jax.Array]) -> None:
        """Store these rows of a split's float32 result. TMA leaves out those that are padding."""
        block, position, width = self.block, self.block.position, PANEL // 2
        rows = pl.ds(self.row, ROWS)
        for panel, values in enumerate(panels):
            if panel:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for half in range(2):
                store(block.staging.at[self.index, half], columns_of(values, half * width, width))
            plgpu.commit_smem()
            for half in range(2):
                features = _traced_slice(panel * PANEL + half * width, width, like=self.row)
                window = block.arrays["sums"].at[
                    position.batch, position.result_head, rows, features
                ]
                plgpu.copy_smem_to_gmem(block.staging.at[self.index, half], window)

    def read_per_query(self, name: str) -> jax.Array:
        """Load one number a row, from an operand that `run_sweep` was given as `per_query`."""
        array, position = self.block.arrays[name], self.block.position
        head = score_operands.of_head(array, position.batch, position.head)
        if array.shape[2] == 1:
            return PANEL_FRAME.full_per_row(0) + array[*head, 0]
        return PANEL_FRAME.load_vector(array.at[*head, pl.ds(self.row, ROWS)], 0)

    def write_per_query(self, name: str, values: jax.Array) -> None:
        """Store one number a row, to a result of the type that `per_query_type` gives."""
        position, rows = self.block.position, pl.ds(self.row, ROWS)
        store(self.block.arrays[name].at[position.batch, position.result_head, rows], values)


def per_query_type(sweep: Sweep) -> jax.ShapeDtypeStruct:
    """`float32[batch, heads * splits, rows]`, in whole tiles since it is not written by TMA."""
    batch, config = sweep.problem.query.shape[0], sweep.config
    shape = (batch, sweep.heads * config.splits, sweep.tiles * config.rows)
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def run_sweep(
    sweep: Sweep,
    consume: Callable[[Consumer], None],
    *,
    name: str,
    resident: dict[str, jax.Array],
    streamed: dict[str, jax.Array],
    statistics: dict[str, jax.Array],
    per_query: dict[str, jax.Array] | None = None,
    results: dict[str, jax.ShapeDtypeStruct],
    interpret: bool,
) -> dict[str, jax.Array]:
    """Launch the pipeline. Each consumer runs `consume` once its resident rows have arrived.

    Args:
        statistics: `[batch, heads, queries]`. `consume` reads them as score operands.
        per_query: `[batch, heads, 1]`. `consume` reads them once, so they hold no register in its
            loop.
    """
    config = sweep.config
    by_row = {name: sweep.lay_out(x[..., None])[..., 0] for name, x in (per_query or {}).items()}
    by_score = sweep.score_operands(**{name: x[..., None] for name, x in statistics.items()})

    def body(operands: dict[str, Ref], outputs: dict[str, Ref], **scratch: Any) -> None:
        views = {name: list(both) for name, both in scratch["shared"].items()}
        untiled, tiled = ({name: both[end] for name, both in views.items()} for end in (0, -1))
        block = Block(
            locate_block(sweep, operands),
            operands | outputs,
            untiled,
            tiled,
            scratch["rings"],
            scratch.get("staging"),
            scratch["barriers"],
            interpret,
        )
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
            pl.when(block.position.steps > 0)(lambda: _load_resident(consumer, list(resident)))
            consume(_hold_operands(consumer, list(by_score)))
            plgpu.wait_smem_to_gmem(0)

    return launch(
        body,
        resident | streamed | by_score | by_row | sweep.range_operands(),
        name=name,
        interpret=interpret,
        # Each row lies within one warp, so reductions need no shared memory.
        compiler_params={"approx_math": True, "reduction_scratch_bytes": 0},
        out_type=results,
        scratch_types=_scratch_types(sweep, list(resident), list(streamed), by_score, interpret),
        grid=(sweep.blocks,),
        grid_names=("block",),
        num_threads=config.consumers + 1,
        thread_name="warpgroup",
    )


def _scratch_types(
    sweep: Sweep,
    resident: list[str],
    streamed: list[str],
    by_score: dict[str, jax.Array],
    interpret: bool,
) -> dict[str, Any]:
    config, problem = sweep.config, sweep.problem

    def buffer(copies: int, panels: int, rows: int) -> Any:
        shape = (copies, panels, rows, PANEL)
        return wgmma_operand(Buffer(shape, problem.query.dtype), interpret)

    def barrier(arrivals: int, count: int) -> plgpu.Barrier:
        return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)

    panels = {name: problem.panels(name) for name in resident}
    barriers = {"resident_loaded": barrier(sum(panels.values()), config.consumers)}
    if resident == ["query"]:  # In the forward pass, this buffer stages the output too.
        panels["query"] = problem.most_panels
    shared = {name: buffer(config.consumers, panels[name], ROWS) for name in resident}
    for name in streamed:
        shared[name] = buffer(config.stages, problem.panels(name), config.columns)
        barriers[f"{name}_loaded"] = barrier(problem.panels(name), config.stages)
        barriers[f"{name}_released"] = barrier(config.consumers, config.stages)
    if config.take_turns:
        barriers["turn"] = barrier(1, config.consumers)
    if config.consumers > 1 and problem.may_hide_keys:
        barriers["values_zeroed"] = barrier(config.consumers, 1)
    operands = {
        name: score_operands.ring_buffer(operand, config)
        for name, operand in by_score.items()
        if score_operands.is_streamed(operand)
    }
    if operands:
        copies = sum(map(score_operands.copies_per_stage, operands.values()))
        barriers[f"{_OPERANDS}_loaded"] = barrier(copies, config.operand_stages)
        barriers[f"{_OPERANDS}_released"] = barrier(config.consumers, config.operand_stages)
    types: dict[str, Any] = {"shared": shared, "rings": operands, "barriers": barriers}
    if config.splits > 1:
        # Half a panel of float32 is one swizzled row.
        shape = (config.consumers, 2, ROWS, PANEL // 2)
        types["staging"] = plgpu.SMEM(shape, jnp.float32, transforms=swizzled(128))
    return types


def _hold_operands(consumer: Consumer, names: list[str]) -> Consumer:
    """Load the score operands that are the same at every step."""
    block, sweep = consumer.block, consumer.block.position.sweep
    visits_heads = sweep.owns_keys and sweep.problem.group > 1
    head = block.position.head
    held = {}
    for name in names:
        array = block.arrays[name]
        if name not in block.operand_buffers and not (visits_heads and array.shape[1] > 1):
            index = score_operands.of_head(array, block.position.batch, head)
            held[name] = score_operands.read_rows(array, index, consumer.row, consumer.frame)
    return replace(consumer, held=held)


def _load_resident(consumer: Consumer, names: list[str]) -> None:
    block = consumer.block
    loaded = block.barriers["resident_loaded"].at[consumer.index]
    for name in names:
        for panel in block.panels(name):
            source = block.window(name, block.position.head, consumer.row, ROWS, panel)
            fetch(source, block.shared[name].at[consumer.index, panel], loaded)
    plgpu.barrier_wait(loaded)


def _produce(block: Block, names: list[str]) -> None:
    position, config = block.position, block.position.sweep.config
    rings = [names[0], _OPERANDS, names[1]] if block.operand_buffers else names  # In order of use.

    def wait_until_released(ring: str, step: jax.Array) -> None:
        plgpu.barrier_wait(block.barriers[f"{ring}_released"].at[block.slot(ring, step)])

    def copies(ring: str, step: jax.Array) -> Iterator[tuple[Ref, Ref]]:
        (head, column), slot = position.at(step), block.slot(ring, step)
        if ring == _OPERANDS:
            for name, buffer in block.operand_buffers.items():
                corner = block.head_of(name, step), position.row, column
                yield from score_operands.copies(block.arrays[name], *corner, buffer.at[slot])
        else:
            for panel in block.panels(ring):
                source = block.window(ring, head, column, config.columns, panel)
                yield source, block.shared[ring].at[slot, panel]

    @pl.loop(0, position.steps)
    def _(step: jax.Array) -> None:
        for ring in rings:
            pl.when(step >= block.stages(ring))(functools.partial(wait_until_released, ring, step))
            loaded = block.barriers[f"{ring}_loaded"].at[block.slot(ring, step)]
            for source, destination in copies(ring, step):
                fetch(source, destination, loaded)

    for ring in rings:  # Mosaic requires a wait for every barrier arrival.
        for slot in map(jnp.int32, range(block.stages(ring))):
            pl.when(slot < position.steps)(functools.partial(wait_until_released, ring, slot))
