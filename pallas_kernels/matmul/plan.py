"""The configurations to try for a matmul call, and the shared memory that each needs.

Nothing here imports Mosaic. The terms (panel, slab, run...) are explained in `__init__.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.matmul.problem import (
    ALIGNMENT,
    Instruction,
    OperandKind,
    Problem,
    native_instruction,
    stored_dtype,
    why_unsupported_problem,
)
from pallas_kernels.support import Gpu, ceil_div, itemsize, power_of_two_above

SKINNY_ROWS = 32  # With no more rows than this, loading the weight takes all the time.
VECTOR_COPY_LENGTH = 64  # So that each copy of a vector starts on a 128-byte boundary.
MAX_STAGES = 8  # Enough in flight to cover the latency of global memory at any tile size.
MIN_STAGES = 2  # A stage is released one step late, so one would deadlock.
ENOUGH_STAGES = 4  # With fewer, shared memory is better spent on a stage than on a wide slab.
NARROW_SLAB = 32  # Columns. It saves shared memory and registers, but needs more stores.
STAGING_PADDING = 8  # Columns. They put the rows that a warp stores at once in different banks.
MAX_SPLIT = 8  # The largest cluster that every GPU with clusters can launch.
MESSAGE_COLUMNS = 32  # A remote store covers whole swizzled rows, which hold 32 of float32.
SHARED_ALIGNMENT = 1024
L2_BYTES_FOR_X = 20 * 2**20  # Of an H100's 50 MB. The weight and the output need the rest.

# `(consumers, rows, columns)` of the products for more than `SKINNY_ROWS` rows.
_TILES: dict[Instruction, tuple[tuple[int, int, int], ...]] = {
    "mma": ((2, 64, 256), (2, 64, 128), (1, 64, 128), (1, 64, 64)),
    "wgmma": ((2, 64, 256), (2, 64, 128), (1, 64, 128), (1, 64, 64)),
    "tcgen05": ((1, 128, 256), (1, 128, 128), (1, 128, 64)),
}


@dataclass(frozen=True)
class MatmulConfig:
    """One autotuning candidate. Its `repr` is part of the autotuning cache's key."""

    rows: int  # Rows of a tile for each consumer.
    columns: int  # Columns of a tile.
    consumers: int  # Warpgroups that share a tile's rows.
    panels: int = 1  # Panels in a stage.
    stages: int = MIN_STAGES  # The depth of the pipeline.
    slab: int = NARROW_SLAB  # Columns in a slab.
    run: int = 1  # Tiles in a run.
    band: int = 16  # Rows of tiles in a band.
    blocks: int = 1  # Blocks in the grid, for each share of K. They take the runs in turn.
    split: int = 1  # Shares of K. With more than one, a block has one consumer and one tile.
    in_cluster: bool = False  # Whether a cluster adds up the shares, or else a second launch.
    instruction: Instruction = "wgmma"

    @property
    def tile_rows(self) -> int:
        return self.rows * self.consumers

    @property
    def is_skinny(self) -> bool:
        return self.rows <= SKINNY_ROWS

    @property
    def is_transposed(self) -> bool:
        """Whether to compute the transposed product: `wgmma` has 64 rows, but any 8 columns."""
        return self.is_skinny and self.instruction == "wgmma"

    @property
    def writes_partial_sums(self) -> bool:
        return self.split > 1 and not self.in_cluster


@dataclass(frozen=True)
class Buffer:
    """An allocation in shared memory."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    is_slab: bool = False

    @property
    def bytes(self) -> int:
        size = math.prod(self.shape) * jnp.dtype(self.dtype).itemsize
        return ceil_div(size, SHARED_ALIGNMENT) * SHARED_ALIGNMENT


def kernel_problem(problem: Problem, config: MatmulConfig) -> Problem:
    """The part of `problem` that the kernel computes: partial sums get no epilogue."""
    if not config.writes_partial_sums:
        return problem
    return replace(problem, bias=None, residual=None, captured=(), activation=None, is_partial=True)


def product_columns(problem: Problem, config: MatmulConfig) -> int:
    return config.columns * len(problem.weights)


def output_buffers(problem: Problem) -> int:
    """How many slabs of each output fit in shared memory. Several outputs take turns anyway."""
    return 2 if len(problem.outputs) == 1 else 1


def has_tma_epilogue(problem: Problem, config: MatmulConfig) -> bool:
    """Whether TMA moves the output and the epilogue's operands. If not, the threads do."""
    return config.instruction != "mma" and problem.n % ALIGNMENT == 0


def steps_over_k(problem: Problem, config: MatmulConfig) -> int:
    return ceil_div(problem.k, problem.panel * config.panels)


def steps_per_share(problem: Problem, config: MatmulConfig) -> int:
    """The last share of K may have fewer, but it has at least one."""
    return ceil_div(steps_over_k(problem, config), config.split)


def run_grid(problem: Problem, config: MatmulConfig) -> tuple[int, int]:
    """How many runs of tiles cover the output, down and across."""
    return ceil_div(problem.m, config.tile_rows), ceil_div(problem.n, config.columns * config.run)


def weight_strip(problem: Problem, config: MatmulConfig) -> int:
    """The columns of a weight in one copy, and so in one tensor-core instruction.

    To copy a wide `[k, n]` window, TMA splits N into swizzled rows, so N must be a multiple of one.
    """
    is_whole = problem.weight_is_k_major or problem.n % problem.panel == 0
    return config.columns if is_whole and config.instruction != "mma" else problem.panel


def shared_buffers(problem: Problem, config: MatmulConfig) -> dict[str, Buffer]:
    """Everything that a block keeps in shared memory, except its barriers."""
    stage = (config.stages, config.panels)
    strip = weight_strip(problem, config)
    box = (strip, problem.panel) if problem.weight_is_k_major else (problem.panel, strip)
    buffers = {"x": Buffer((*stage, config.tile_rows, problem.panel), problem.x.dtype)}
    for name in problem.weights:
        buffers[name] = Buffer((*stage, config.columns // strip, *box), problem.x.dtype)
    for name, operand in problem.norm_operands.items():
        buffers[name] = Buffer((*stage, VECTOR_COPY_LENGTH), operand.dtype)
    if config.is_transposed:
        buffers["transposed"] = Buffer((config.rows, config.columns), jnp.float32)
    if config.in_cluster:
        product = config.rows, product_columns(problem, config)
        buffers["sums_inbox"] = Buffer((config.split - 1, *product), jnp.float32)
    if config.in_cluster and problem.norm:
        buffers["moments_inbox"] = Buffer((config.split, config.rows, MESSAGE_COLUMNS), jnp.float32)
    if not has_tma_epilogue(problem, config):
        shape = (config.consumers, config.rows, config.slab + STAGING_PADDING)
        return buffers | {"staging": Buffer(shape, jnp.float32)}

    def slabs(count: int, dtype: DTypeLike) -> Buffer:
        return Buffer((config.consumers, count, config.rows, config.slab), dtype, is_slab=True)

    for name, dtype in problem.outputs.items():
        buffers[name] = slabs(output_buffers(problem), dtype)
    for name, operand in problem.epilogue_operands.items():
        dtype = stored_dtype(operand)
        if OperandKind.of(operand) is OperandKind.FULL:
            buffers[name] = slabs(2, dtype)
        elif OperandKind.of(operand) is OperandKind.PER_COLUMN:
            buffers[name] = Buffer((config.consumers, config.columns), dtype)
    return buffers


def shared_bytes(problem: Problem, config: MatmulConfig) -> int:
    """All the shared memory of a block."""
    buffers = shared_buffers(kernel_problem(problem, config), config)
    sizes = {name: buffer.bytes for name, buffer in buffers.items()}
    if config.instruction == "mma":  # Its pipeline is empty during the epilogue, which reuses it.
        pipeline = sum(sizes.pop(name) for name in ("x", *problem.weights))
        sizes["staging"] = max(sizes["staging"], pipeline)
    return sum(sizes.values()) + SHARED_ALIGNMENT  # For the barriers.


def why_no_config(problem: Problem, gpu: Gpu) -> str | None:
    if reason := why_unsupported_problem(problem, gpu):
        return reason
    if not candidate_configs(problem, gpu):
        return "the arrays that the activation captures leave no shared memory for the pipeline"
    return None


def candidate_configs(problem: Problem, gpu: Gpu) -> tuple[MatmulConfig, ...]:
    """The configurations worth timing, best guess first."""
    fitted = []
    for tile in dict.fromkeys(_tiles(problem, gpu)):
        splits = (_fit_pipeline(problem, each, gpu) for each in _splits(problem, tile, gpu))
        fitted += [_fit_pipeline(problem, tile, gpu), next(filter(None, splits), None)]
    return tuple(sorted(filter(None, fitted), key=lambda config: _cost(problem, config, gpu))[:3])


def _tiles(problem: Problem, gpu: Gpu) -> list[MatmulConfig]:
    """A second weight halves a tile's columns, or a skinny one's panels, to fit beside it."""
    instruction, weights = native_instruction(gpu), len(problem.weights)
    if problem.m > SKINNY_ROWS:
        shapes = [(*others, max(width // weights, 64)) for *others, width in _TILES[instruction]]
        return [
            MatmulConfig(rows, columns, consumers, instruction=instruction)
            for consumers, rows, columns in shapes
            if (consumers == 1 or problem.m > rows) and (columns == 64 or problem.n > columns // 2)
        ]
    # Narrow tiles spread the weight over many multiprocessors, and large stages need few barriers.
    # `tcgen05` has no tile this small, so a B200 takes `mma` here.
    rows, most = power_of_two_above(problem.m), ceil_div(problem.k, problem.panel)
    wanted = (4, 2) if instruction == "wgmma" else (2, 1)
    depths = [min(ceil_div(panels, weights), most) for panels in wanted]
    if instruction == "wgmma":
        return [MatmulConfig(max(rows, 8), 64, 1, panels) for panels in depths]
    return [MatmulConfig(max(rows, 16), 64, 1, panels, instruction="mma") for panels in depths]


def _splits(problem: Problem, tile: MatmulConfig, gpu: Gpu) -> Iterator[MatmulConfig]:
    """The ways to share K among the multiprocessors that the smallest tiles leave idle."""
    if tile.columns > 64 or tile.consumers > 1 or tile.instruction == "tcgen05":
        return
    steps = steps_over_k(problem, tile)
    most = min(gpu.multiprocessors // math.prod(run_grid(problem, tile)), MAX_SPLIT, steps)
    for split in range(most, 1, -1):
        if (split - 1) * ceil_div(steps, split) < steps:  # No share is empty.
            yield replace(tile, split=split, in_cluster=gpu.has_clusters)


def _fit_pipeline(problem: Problem, tile: MatmulConfig, gpu: Gpu) -> MatmulConfig | None:
    """Give a tile the deepest pipeline that fits, and choose its run and the number of blocks."""
    is_mma, slabs, most_stages = tile.instruction == "mma", {NARROW_SLAB}, MAX_STAGES
    # The largest accumulator leaves a long activation too few registers for a wide slab.
    sums = tile.rows * product_columns(problem, tile)
    is_crowded = problem.activation is not None and sums > 64 * 128
    if tile.split > 1:  # The block has one tile, so further stages would stay empty.
        passes = 2 if problem.norm else 1
        most_stages = min(max(passes * steps_per_share(problem, tile), MIN_STAGES), MAX_STAGES)
    elif has_tma_epilogue(problem, tile) and not is_crowded:
        slabs.add(problem.widest_slab)
    options = (
        replace(tile, stages=stages, slab=slab)
        for stages in range(MIN_STAGES, most_stages + 1)
        for slab in slabs
    )
    fitting = [each for each in options if shared_bytes(problem, each) <= gpu.shared_bytes]
    if not fitting:
        return None

    def merit(config: MatmulConfig) -> tuple[int, ...]:
        fits_twice = 2 * shared_bytes(problem, config) + SHARED_ALIGNMENT <= gpu.shared_bytes
        return (
            # A cluster must fit in one part of the chip, so some would otherwise wait for others.
            fits_twice and config.in_cluster,
            min(config.stages, ENOUGH_STAGES - 1),
            # Two small blocks on a multiprocessor hide each other's barriers and epilogues.
            fits_twice and is_mma and config.consumers == 1,
            min(config.stages, ENOUGH_STAGES),
            config.slab,
            config.stages,
        )

    config = max(fitting, key=merit)
    if problem.norm and config.split == 1:
        runs = range(1, min(ceil_div(problem.n, config.columns), 64) + 1)
        config = min((replace(config, run=r) for r in runs), key=lambda c: _cost(problem, c, gpu))
    # Only a block with a producer gains from being persistent: it loads during its epilogue.
    blocks = math.prod(run_grid(problem, config))
    return replace(config, blocks=blocks if is_mma else min(blocks, gpu.multiprocessors))


def _cost(problem: Problem, config: MatmulConfig, gpu: Gpu) -> int:
    """An estimate of the busiest block's time. It only orders the candidates for autotuning."""
    down, across = run_grid(problem, config)
    # The unit is one multiply-add, and loading an element from L2 costs this many. A larger
    # figure favours big tiles over full waves.
    load, columns = 64, product_columns(problem, config)
    tile = config.tile_rows * columns + load * (config.tile_rows + columns)
    # Each tile of a run reads the same rows again, from L2 only if all blocks' rows fit there.
    tiles_down = min(down, max(config.band, ceil_div(gpu.multiprocessors, across)))
    if tiles_down * config.tile_rows * problem.k * itemsize(problem.x) > L2_BYTES_FOR_X:
        tile += load * config.tile_rows
    # A norm reads its rows once for each tile, and once more for the statistics.
    norm_pass = 2 * load * config.rows if problem.norm else 0
    share = problem.k
    adding_up = 0
    if config.split > 1:
        share = steps_per_share(problem, config) * config.panels * problem.panel
        # As much as a skinny tile spends on about 100 values of K, or with a launch on 800.
        adding_up = 2**19 if config.in_cluster else 2**22
    statistics = norm_pass * (share if config.in_cluster else problem.k)
    waves = ceil_div(down * across, gpu.multiprocessors)
    return waves * (config.run * (tile + norm_pass) * share + statistics) + adding_up
