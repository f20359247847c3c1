"""An attention call, and the schedules that suit it. Reads shapes and dtypes only."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from pallas_kernels.support import MAX_INDEX, Gpu, ceil_div, why_no_kernel

ROWS = 64  # Of each consumer: the height of one `wgmma`.
PANEL = 64  # Half-precision elements in a swizzled row. Heads are cut into panels this wide.
_WIDEST_HEAD = 256


@dataclass(frozen=True)
class Problem:
    """The operands and options of both attention kernels.

    Every operand after the first three may have size 1 along its batch axis.

    Attributes:
        query: `[batch, queries, heads, size]`.
        key: `[batch, keys, key heads, size]`.
        value: like `key`. It must be finite even where hidden, as must `key` and `query` for the
            backward kernel: a weight of zero does not keep a NaN out of a product.
        bias: of rank 4; broadcasts to `[batch, heads, queries, keys]`, as does the boolean `mask`.
        query_offset: `int32[batch]`, as are `query_lengths` and `key_lengths`.
        query_segments: `int32[batch, queries]`, given together with `key_segments`.
        before: how many keys a query sees before its own position; None for all.
        after: the same after it. Causal attention has 0.
    """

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
        """The query heads that share a key head."""
        return self.query.shape[2] // self.key.shape[2]

    @property
    def panels(self) -> int:
        return ceil_div(self.query.shape[3], PANEL)

    @property
    def reads_rules(self) -> bool:
        """Whether every tile loads something beside its keys, which takes registers."""
        return any(each is not None for each in (self.bias, self.mask, self.query_segments))


@dataclass(frozen=True)
class FlashConfig:
    """One schedule.

    Attributes:
        consumers: the warpgroups that multiply, each on 64 rows of the block's own sequence.
        columns: the rows of the other sequence in one step.
        stages: the steps that shared memory holds.
        take_turns: whether two consumers alternate on the tensor cores, so that the products of one
            run during the softmax of the other.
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
    if size % 8 or size > _WIDEST_HEAD:
        return f"the head size is {size}, and must be a multiple of 8 up to {_WIDEST_HEAD}"
    for name in ("query", "key", "bias", "mask"):
        operand = getattr(problem, name)
        # Half of the range is left for padding to whole tiles.
        if operand is not None and math.prod(operand.shape) > MAX_INDEX // 2:
            return f"{name} has the shape {operand.shape}, which is too large to index in int32"
    return None


def forward_schedules(problem: Problem, gpu: Gpu) -> tuple[FlashConfig, ...]:
    """Wide steps spread the cost of rescaling the output, as far as registers allow."""
    is_wide = problem.panels > 2
    widths = (64,) if is_wide or problem.reads_rules else (128, 64)
    alone = [FlashConfig(1, columns, stages) for columns in widths for stages in (2, 3)]
    paired = [
        FlashConfig(2, columns, stages, take_turns)
        for columns in widths
        for stages, take_turns in ((2, True), (3, False))
    ]
    # On wide heads a pair spills a little, but it reads the keys half as often.
    configs = alone + paired if is_wide else paired
    if problem.query.shape[1] <= ROWS:
        configs = alone
    return tuple(config for config in configs if _fits(problem, config, gpu, resident=1))


def backward_schedules(problem: Problem, gpu: Gpu) -> tuple[FlashConfig, ...]:
    """A lone consumer has more registers, and room in shared memory for the widest heads."""
    consumers = 1 if problem.panels > 2 else 2
    configs = [FlashConfig(consumers, 64, stages) for stages in (2, 3)]
    return tuple(config for config in configs if _fits(problem, config, gpu, resident=2))


def _fits(problem: Problem, config: FlashConfig, gpu: Gpu, resident: int) -> bool:
    rows = resident * config.rows + 2 * config.stages * config.columns
    barriers = 1024
    return rows * problem.panels * PANEL * 2 + barriers <= gpu.shared_bytes
