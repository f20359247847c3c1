"""Tile sizes and pipeline depths. Plain Python: nothing here imports Mosaic."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from pallas_kernels.matmul.problem import Extent, Problem, stored_dtype, why_no_matmul
from pallas_kernels.support import Gpu, ceil_div, itemsize, power_of_two_above

WGMMA_ROWS = 64  # Every `wgmma` has this many rows.
VECTOR_BOX = 64  # Copies of vectors are this long, so that each starts on a 128-byte boundary.
MAX_STAGES = 8  # Enough in flight to cover the latency of global memory at any tile size.
MIN_STAGES = 2  # A stage is released one step late, so one would deadlock.
ENOUGH_STAGES = 4  # Short of this, a stage is worth more than wide stores.
NARROW_SLAB = 32
SHARED_ALIGNMENT = 1024
L2_BYTES_FOR_X = 20 * 2**20  # Of an H100's 50 MB, which the weight and the output pass through.


@dataclass(frozen=True)
class MatmulConfig:
    """One schedule. A block is one warpgroup that copies, and `consumers` that multiply."""

    rows: int  # Of each consumer's part of a tile.
    columns: int
    consumers: int
    panels: int = 1  # Swizzled rows of K in a stage.
    stages: int = MIN_STAGES
    slab: int = NARROW_SLAB  # Columns that the epilogue takes at once.
    run: int = 1  # Tiles side by side that a block takes in turn, with one set of row statistics.
    band: int = 16  # Tiles down that are taken before moving across.
    blocks: int = 1

    @property
    def tile_rows(self) -> int:
        return self.rows * self.consumers

    @property
    def is_skinny(self) -> bool:
        """Compute the transposed product, in which `wgmma` takes as few as 8 rows of `x`."""
        return self.rows < WGMMA_ROWS


@dataclass(frozen=True)
class Buffer:
    shape: tuple[int, ...]
    dtype: Any
    is_slab: bool = False

    @property
    def bytes(self) -> int:
        size = math.prod(self.shape) * jnp.dtype(self.dtype).itemsize
        return ceil_div(size, SHARED_ALIGNMENT) * SHARED_ALIGNMENT


def weight_strip(problem: Problem, config: MatmulConfig) -> int:
    """The columns of the weight in one copy, and so in one `wgmma`.

    A wide `[k, n]` copy needs TMA to split N into swizzled rows, which it cannot do if N is ragged.
    """
    is_whole = problem.weight_is_k_major or problem.n % problem.panel == 0
    return config.columns if is_whole else problem.panel


def shared_buffers(problem: Problem, config: MatmulConfig) -> dict[str, Buffer]:
    """Everything that a block keeps in shared memory, but for its barriers."""
    stage = (config.stages, config.panels)
    strip = weight_strip(problem, config)
    box = (strip, problem.panel) if problem.weight_is_k_major else (problem.panel, strip)
    slab = (config.consumers, 2, config.rows, config.slab)  # Double-buffered.
    buffers = {
        "x": Buffer((*stage, config.tile_rows, problem.panel), problem.x.dtype),
        "weight": Buffer((*stage, config.columns // strip, *box), problem.x.dtype),
        "output": Buffer(slab, problem.out_dtype, is_slab=True),
    }
    for name, operand in problem.norm_operands.items():
        buffers[name] = Buffer((*stage, VECTOR_BOX), operand.dtype)
    for name, operand in problem.epilogue_operands.items():
        dtype = stored_dtype(operand)
        if Extent.of(operand) is Extent.BOTH:
            buffers[name] = Buffer(slab, dtype, is_slab=True)
        elif Extent.of(operand) is Extent.COLUMNS:
            buffers[name] = Buffer((config.consumers, config.columns), dtype)
    if config.is_skinny:
        buffers["transposed"] = Buffer((config.rows, config.columns), jnp.float32)
    return buffers


def why_no_schedule(problem: Problem, gpu: Gpu) -> str | None:
    if reason := why_no_matmul(problem, gpu):
        return reason
    if not schedules(problem, gpu):
        return "the arrays that the activation captures leave no shared memory for the pipeline"
    return None


def schedules(problem: Problem, gpu: Gpu) -> tuple[MatmulConfig, ...]:
    """The schedules worth timing, best guess first."""
    if problem.m <= WGMMA_ROWS // 2:
        # The weight is all the traffic: narrow tiles spread it over many multiprocessors, and deep
        # stages spend few barriers on it.
        rows = max(power_of_two_above(problem.m), 8)
        most = ceil_div(problem.k, problem.panel)
        tiles = [MatmulConfig(rows, 64, 1, panels=min(panels, most)) for panels in (4, 2)]
    else:
        tiles = [
            MatmulConfig(WGMMA_ROWS, columns, consumers)
            for consumers, columns in ((2, 256), (2, 128), (1, 128), (1, 64))
            if (consumers == 1 or problem.m > WGMMA_ROWS)
            and (columns == 64 or problem.n > columns // 2)
        ]
    fitted = [config for tile in dict.fromkeys(tiles) if (config := _fit(problem, tile, gpu))]
    return tuple(sorted(fitted, key=lambda config: _cost(problem, config, gpu))[:3])


def _fit(problem: Problem, tile: MatmulConfig, gpu: Gpu) -> MatmulConfig | None:
    """Give a tile the deepest pipeline that fits, and share its work out among the blocks."""
    room = gpu.shared_bytes - SHARED_ALIGNMENT  # For the barriers.
    # The widest accumulator leaves a long activation too few registers for a wide slab.
    is_crowded = problem.activation is not None and tile.columns > 128
    options = (
        replace(tile, stages=stages, slab=slab)
        for stages in range(MIN_STAGES, MAX_STAGES + 1)
        for slab in {NARROW_SLAB, NARROW_SLAB if is_crowded else problem.widest_slab}
    )
    fitting = [
        config
        for config in options
        if sum(buffer.bytes for buffer in shared_buffers(problem, config).values()) <= room
    ]
    if not fitting:
        return None
    config = max(fitting, key=lambda c: (min(c.stages, ENOUGH_STAGES), c.slab, c.stages))
    if problem.norm:
        runs = range(1, min(ceil_div(problem.n, config.columns), 64) + 1)
        config = min((replace(config, run=r) for r in runs), key=lambda c: _cost(problem, c, gpu))
    return replace(config, blocks=min(math.prod(run_grid(problem, config)), gpu.multiprocessors))


def run_grid(problem: Problem, config: MatmulConfig) -> tuple[int, int]:
    """How many runs of tiles cover the output, down and across."""
    return ceil_div(problem.m, config.tile_rows), ceil_div(problem.n, config.columns * config.run)


def _cost(problem: Problem, config: MatmulConfig, gpu: Gpu) -> int:
    """A guess at the busiest block's time. It orders the candidates; a trial picks among them."""
    down, across = run_grid(problem, config)
    # The unit is one product, and moving an element from L2 is taken to cost this many. A larger
    # figure favours big tiles over full waves.
    move = 64
    tile = config.tile_rows * config.columns + move * (config.tile_rows + config.columns)
    # Each tile of a run reads the same rows again, from L2 only if all blocks' rows fit there.
    tiles_down = min(down, max(config.band, ceil_div(gpu.multiprocessors, across)))
    if tiles_down * config.tile_rows * problem.k * itemsize(problem.x) > L2_BYTES_FOR_X:
        tile += move * config.tile_rows
    norm_pass = 2 * move * config.rows if problem.norm else 0  # Once a tile, and for statistics.
    waves = ceil_div(down * across, gpu.multiprocessors)
    return waves * (config.run * (tile + norm_pass) + norm_pass)
