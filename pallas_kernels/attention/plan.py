"""An attention call and its candidate configurations. Reads only shapes and dtypes."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from pallas_kernels.support import MAX_INDEX, Gpu, ceil_div, why_no_kernel

ROWS = 64  # Rows for each consumer warpgroup: the height of one `wgmma`.
PANEL = 64  # Half-precision elements in a swizzled row. Heads are cut into panels this wide.
_MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class Problem:
    """The operands and options of both attention kernels.

    Every operand after the first three may have size 1 along its batch axis.

    Attributes:
        query: `[batch, queries, heads, size]`.
        key: `[batch, keys, key heads, size]`.
        value: like `key`. It must be finite even where masked, as must `key` and `query` for the
            backward kernel: a weight of 0 times NaN is still NaN.
        bias: of rank 4; broadcasts to `[batch, heads, queries, keys]`, as does the boolean `mask`.
        query_offset: `int32[batch]`, as are `query_lengths` and `key_lengths`.
        query_segments: `int32[batch, queries]`, given together with `key_segments`.
        before: how many keys before its own position a query attends to; None for all.
        after: how many keys after it. Causal attention has 0.
    """

    # Arrays for `run`, but only their shapes and dtypes for `candidates` and `why_unsupported`.
    query: Any
    key: Any
    value: Any
    bias: Any = None
    mask: Any = None
    query_offset: Any = None
    query_lengths: Any = None
    key_lengths: Any = None
    query_segments: Any = None
    key_segments: Any = None
    scale: float = 1.0
    soft_cap: float | None = None
    before: int | None = None
    after: int | None = None

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.query.shape[2] // self.key.shape[2]

    @property
    def panels(self) -> int:
        return ceil_div(self.query.shape[3], PANEL)

    @property
    def loads_per_tile(self) -> bool:
        """Whether each tile loads a bias, a mask or segment ids, which takes more registers."""
        return any(each is not None for each in (self.bias, self.mask, self.query_segments))


@dataclass(frozen=True)
class FlashConfig:
    """One configuration of an attention kernel. `Sweep` explains "own" and "other".

    Attributes:
        consumers: the number of warpgroups that multiply, each on 64 rows of the own sequence.
        columns: how many positions of the other sequence each step takes.
        stages: how many steps' operands shared memory holds.
        take_turns: FlashAttention-3's ping-pong. Two consumers alternate on the tensor cores, so
            that the products of one run during the softmax of the other.
    """

    consumers: int
    columns: int
    stages: int
    take_turns: bool = False

    @property
    def rows(self) -> int:
        return self.consumers * ROWS


def why_no_schedule(problem: Problem, gpu: Gpu) -> str | None:
    if reason := why_no_kernel(query=problem.query, key=problem.key, bias=problem.bias):
        return reason
    if gpu.compute_capability != (9, 0):
        return f"the attention kernels need Hopper (compute capability 9.0), and this is {gpu}"
    if problem.query.dtype == jnp.float32:
        return "query is float32, and the attention kernels take bfloat16 and float16"
    size = problem.query.shape[3]
    if size % 8 or size > _MAX_HEAD_SIZE:
        return f"the head size is {size}, and must be a multiple of 8 up to {_MAX_HEAD_SIZE}"
    for name in ("query", "key", "bias", "mask"):
        operand = getattr(problem, name)
        # Half of the range is left for padding to whole tiles.
        if operand is not None and math.prod(operand.shape) > MAX_INDEX // 2:
            return f"{name} has the shape {operand.shape}, which is too large to index in int32"
    return None


def forward_schedules(problem: Problem, gpu: Gpu) -> tuple[FlashConfig, ...]:
    """More columns a step amortise the rescaling of the output, but need more registers."""
    is_wide = problem.panels > 2
    widths = (64,) if is_wide or problem.loads_per_tile else (128, 64)
    alone = [FlashConfig(1, columns, stages) for columns in widths for stages in (2, 3)]
    paired = [
        FlashConfig(2, columns, stages, take_turns)
        for columns in widths
        for stages, take_turns in ((2, True), (3, False))
    ]
    # On wide heads two consumers spill a little, but read the keys half as often.
    configs = alone + paired if is_wide else paired
    if problem.query.shape[1] <= ROWS:
        configs = alone
    return tuple(config for config in configs if _fits(problem, config, gpu, resident=1))


def backward_schedules(problem: Problem, gpu: Gpu) -> tuple[FlashConfig, ...]:
    """The widest heads get one consumer, which has more registers and shared memory."""
    consumers = 1 if problem.panels > 2 else 2
    configs = [FlashConfig(consumers, 64, stages) for stages in (2, 3)]
    return tuple(config for config in configs if _fits(problem, config, gpu, resident=2))


def _fits(problem: Problem, config: FlashConfig, gpu: Gpu, resident: int) -> bool:
    """Whether shared memory holds `resident` arrays' rows, and the stages of two streamed ones."""
    rows = resident * config.rows + 2 * config.stages * config.columns
    barriers = 1024
    return rows * problem.panels * PANEL * 2 + barriers <= gpu.shared_bytes
