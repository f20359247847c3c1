"""A matmul call, whether the kernel supports it, and the configurations to try for it.

Nothing here imports Mosaic. The terms (panel, slab, run...) are explained in `__init__.py`.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.matmul.activation import Activation, why_unsupported_activation
from pallas_kernels.support import (
    MAX_INDEX,
    Gpu,
    Operand,
    Shaped,
    ceil_div,
    itemsize,
    power_of_two_above,
    why_no_kernel,
)

SWIZZLE_BYTES = 128  # The width of the shared-memory rows that `wgmma` reads fastest.

_ALLOWS_TF32 = (
    *(None, lax.Precision.DEFAULT, "default", "fastest", "bfloat16"),
    *(lax.Precision.HIGH, "high", "tensorfloat32"),
    *(lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.TF32_TF32_F32, "TF32_TF32_F32"),
)


class OperandKind(enum.Enum):
    """How an epilogue operand broadcasts against the `[rows, columns]` output."""

    SCALAR = enum.auto()
    PER_ROW = enum.auto()
    PER_COLUMN = enum.auto()
    FULL = enum.auto()

    @classmethod
    def of(cls, operand: Shaped) -> "OperandKind":
        has_columns = math.prod(operand.shape[-1:]) > 1
        if math.prod(operand.shape[:-1]) > 1:
            return cls.FULL if has_columns else cls.PER_ROW
        return cls.PER_COLUMN if has_columns else cls.SCALAR


def stored_dtype(operand: Shaped) -> np.dtype:
    """The dtype in which an epilogue operand reaches the kernel: Mosaic cannot load booleans."""
    return jnp.dtype(jnp.int32 if operand.dtype == jnp.bool_ else operand.dtype)


@dataclass(frozen=True)
class Norm:
    """How to normalise the rows of `x` on their way to the tensor cores."""

    scale: Operand | None
    offset: Operand | None
    subtract_mean: bool
    epsilon: float
    return_statistics: bool


@dataclass(frozen=True)
class Problem:
    """`activation(norm(x) @ weight + bias, *captured) + residual`, with `x` as `[m, k]`."""

    x: Operand
    weight: Operand
    bias: Operand | None
    residual: Operand | None
    captured: Sequence[Operand]
    activation: Activation | None
    transpose_weight: bool
    precision: lax.PrecisionLike
    requested_dtype: DTypeLike | None
    norm: Norm | None = None

    @property
    def m(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def k(self) -> int:
        return self.x.shape[-1]

    @property
    def n(self) -> int:
        return self.weight.shape[0 if self.transpose_weight else 1]

    @property
    def out_dtype(self) -> np.dtype:
        return jnp.dtype(self.x.dtype if self.requested_dtype is None else self.requested_dtype)

    @property
    def weight_is_k_major(self) -> bool:
        """Whether the kernel sees the weight as `[n, k]`: tf32 `wgmma` needs that layout."""
        return self.transpose_weight or self.x.dtype == jnp.float32

    @property
    def norm_operands(self) -> dict[str, Operand]:
        operands = {"scale": self.norm.scale, "offset": self.norm.offset} if self.norm else {}
        return {name: operand for name, operand in operands.items() if operand is not None}

    @property
    def epilogue_operands(self) -> dict[str, Operand]:
        captured = {f"captured_{index}": operand for index, operand in enumerate(self.captured)}
        operands = {"bias": self.bias, "residual": self.residual, **captured}
        return {name: operand for name, operand in operands.items() if operand is not None}

    def epilogue_names(self, kind: OperandKind) -> list[str]:
        return [
            name for name, each in self.epilogue_operands.items() if OperandKind.of(each) is kind
        ]

    @property
    def panel(self) -> int:
        """The number of elements along K in one panel."""
        return SWIZZLE_BYTES // itemsize(self.x)

    @property
    def widest_slab(self) -> int:
        """The most columns for which the output and each full-size operand fit a swizzled row."""
        tiles = [self.epilogue_operands[name] for name in self.epilogue_names(OperandKind.FULL)]
        return SWIZZLE_BYTES // max(
            [self.out_dtype.itemsize, *(stored_dtype(a).itemsize for a in tiles)]
        )


def _why_unsupported(problem: Problem, gpu: Gpu) -> str | None:
    x, weight = problem.x, problem.weight
    if reason := why_no_kernel(
        x=x, weight=weight, bias=problem.bias, residual=problem.residual, **problem.norm_operands
    ):
        return reason
    if gpu.compute_capability != (9, 0):
        return f"the matmul kernels are only for Hopper (9.0), and this GPU has {gpu}"
    if x.dtype != weight.dtype:
        return f"x is {x.dtype} and the weight is {weight.dtype}, and the kernel needs one dtype"
    if problem.out_dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"out_dtype is {problem.out_dtype}, not float32, bfloat16 or float16"
    if reason := _why_not_precise_enough(x.dtype, problem.precision):
        return reason
    for name, size in (("K", problem.k), ("N", problem.n)):
        if size % 8:
            return f"{name} is {size}, and TMA needs a multiple of 8 to keep rows 16-byte aligned"
    # TMA takes a coordinate for each axis, so the number of elements has no limit of its own.
    tiles = problem.m * problem.n // 64**2
    if max(problem.m, problem.k, problem.n, tiles) > MAX_INDEX // 2:
        return f"{problem.m} x {problem.k} x {problem.n} is past the kernel's 32-bit tile indices"
    if problem.activation is None:
        return None
    return why_unsupported_activation(problem.activation, [a.dtype for a in problem.captured])


def _why_not_precise_enough(dtype: DTypeLike, precision: lax.PrecisionLike) -> str | None:
    for wanted in precision if isinstance(precision, tuple | list) else (precision,):
        if wanted in _ALLOWS_TF32:
            continue
        if wanted not in (lax.Precision.HIGHEST, "highest", "float32"):
            return f"the kernel does not implement precision={wanted}"
        if dtype == jnp.float32:  # Products of half-precision values are exact already.
            return f"the tensor cores take float32 as tf32, which precision={wanted} rules out"
    return None


WGMMA_ROWS = 64  # Every `wgmma` has this many rows.
VECTOR_COPY_LENGTH = 64  # So that each copy of a vector starts on a 128-byte boundary.
MAX_STAGES = 8  # Enough in flight to cover the latency of global memory at any tile size.
MIN_STAGES = 2  # A stage is released one step late, so one would deadlock.
ENOUGH_STAGES = 4  # With fewer, shared memory is better spent on a stage than on a wide slab.
NARROW_SLAB = 32  # Columns. It saves shared memory and registers, but needs more stores.
SHARED_ALIGNMENT = 1024
L2_BYTES_FOR_X = 20 * 2**20  # Of an H100's 50 MB. The weight and the output need the rest.


@dataclass(frozen=True)
class MatmulConfig:
    """One autotuning candidate. Its `repr` is part of the autotuning cache's key."""

    rows: int  # Rows of a tile for each consumer.
    columns: int  # Columns of a tile.
    consumers: int  # Consumer warpgroups in a block, beside the one producer.
    panels: int = 1  # Panels in a stage.
    stages: int = MIN_STAGES  # The depth of the pipeline.
    slab: int = NARROW_SLAB  # Columns in a slab.
    run: int = 1  # Tiles in a run.
    band: int = 16  # Rows of tiles in a band.
    blocks: int = 1  # Persistent blocks in the grid.

    @property
    def tile_rows(self) -> int:
        return self.rows * self.consumers

    @property
    def is_skinny(self) -> bool:
        """Whether to compute the transposed product, which lets `x` have as few as 8 rows."""
        return self.rows < WGMMA_ROWS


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


def weight_strip(problem: Problem, config: MatmulConfig) -> int:
    """The columns of the weight in one copy, and so in one `wgmma`.

    To copy a wide `[k, n]` window, TMA splits N into swizzled rows, so N must be a multiple of one.
    """
    is_whole = problem.weight_is_k_major or problem.n % problem.panel == 0
    return config.columns if is_whole else problem.panel


def shared_buffers(problem: Problem, config: MatmulConfig) -> dict[str, Buffer]:
    """Everything that a block keeps in shared memory, except its barriers."""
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
        buffers[name] = Buffer((*stage, VECTOR_COPY_LENGTH), operand.dtype)
    for name, operand in problem.epilogue_operands.items():
        dtype = stored_dtype(operand)
        if OperandKind.of(operand) is OperandKind.FULL:
            buffers[name] = Buffer(slab, dtype, is_slab=True)
        elif OperandKind.of(operand) is OperandKind.PER_COLUMN:
            buffers[name] = Buffer((config.consumers, config.columns), dtype)
    if config.is_skinny:
        buffers["transposed"] = Buffer((config.rows, config.columns), jnp.float32)
    return buffers


def why_no_config(problem: Problem, gpu: Gpu) -> str | None:
    if reason := _why_unsupported(problem, gpu):
        return reason
    if not candidate_configs(problem, gpu):
        return "the arrays that the activation captures leave no shared memory for the pipeline"
    return None


def candidate_configs(problem: Problem, gpu: Gpu) -> tuple[MatmulConfig, ...]:
    """The configurations worth timing, best guess first."""
    if problem.m <= WGMMA_ROWS // 2:
        # Loading the weight takes all the time. Narrow tiles spread that over many multiprocessors,
        # and large stages need few barriers.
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
    fitted = [
        config for tile in dict.fromkeys(tiles) if (config := _fit_pipeline(problem, tile, gpu))
    ]
    return tuple(sorted(fitted, key=lambda config: _cost(problem, config, gpu))[:3])


def _fit_pipeline(problem: Problem, tile: MatmulConfig, gpu: Gpu) -> MatmulConfig | None:
    """Give a tile the deepest pipeline that fits, and choose its run and the number of blocks."""
    room = gpu.shared_bytes - SHARED_ALIGNMENT  # For the barriers.
    # The widest accumulator leaves a long activation too few registers for a wide slab.
    needs_narrow_slab = problem.activation is not None and tile.columns > 128
    options = (
        replace(tile, stages=stages, slab=slab)
        for stages in range(MIN_STAGES, MAX_STAGES + 1)
        for slab in {NARROW_SLAB, NARROW_SLAB if needs_narrow_slab else problem.widest_slab}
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
    """An estimate of the busiest block's time. It only orders the candidates for autotuning."""
    down, across = run_grid(problem, config)
    # The unit is one multiply-add, and loading an element from L2 costs this many. A larger
    # figure favours big tiles over full waves.
    load = 64
    tile = config.tile_rows * config.columns + load * (config.tile_rows + config.columns)
    # Each tile of a run reads the same rows again, from L2 only if all blocks' rows fit there.
    tiles_down = min(down, max(config.band, ceil_div(gpu.multiprocessors, across)))
    if tiles_down * config.tile_rows * problem.k * itemsize(problem.x) > L2_BYTES_FOR_X:
        tile += load * config.tile_rows
    # A norm reads its rows once for each tile, and once more for the statistics.
    norm_pass = 2 * load * config.rows if problem.norm else 0
    waves = ceil_div(down * across, gpu.multiprocessors)
    return waves * (config.run * (tile + norm_pass) + norm_pass)
