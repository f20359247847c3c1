"""An attention call and its candidate configurations. Reads only shapes and dtypes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from pallas_kernels.support import MAX_INDEX, Gpu, ceil_div, itemsize, why_no_kernel

ROWS = 64  # Rows for each consumer warpgroup: the height of one `wgmma`.
PANEL = 64  # Half-precision elements in a swizzled row. Heads are cut into panels this wide.
_MAX_HEAD_SIZE = 256
_SHARED_ALIGNMENT = 1024  # Of each buffer, in bytes.
_LEAST_KEYS_PER_SPLIT = 256  # Fewer would not repay a block's start and its partial result.
_FULL_ENOUGH = 0.85  # The share of the multiprocessors at which more splits are not worth it.


@dataclass(frozen=True)
class Problem:
    """The operands and options of both attention kernels.

    Every operand after the first three may have size 1 along its batch axis.

    Attributes:
        query: `[batch, queries, heads, size]`.
        key: `[batch, keys, key heads, size]`.
        value: like `key`, with a size of its own. A weight of 0 times NaN is still NaN, so the
            backward kernel needs all three to be finite even where masked. For the forward kernel,
            see `used_keys`.
        bias: of rank 4; broadcasts to `[batch, heads, queries, keys]`, as does the boolean `mask`.
        query_offset: `int32[batch]`, as are `query_lengths` and `key_lengths`.
        query_segments: `int32[batch, queries]`, given together with `key_segments`.
        used_keys: `bool[batch, key heads or 1, keys]`, false where a key is masked for every query.
            The forward kernel ignores the values there. Without this, it ignores those that
            positions and lengths hide, and the others must be finite.
        sinks: `float32[batch, heads, 1]`, for the forward kernel. Each is a logit that joins the
            denominator of the output, but not the log-sum-exp.
        before: how many keys before its own position a query attends to: an integer or
            `int32[batch]`, not negative, or None for all.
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
    used_keys: Any = None
    sinks: Any = None
    scale: float = 1.0
    soft_cap: float | None = None
    before: Any = None
    after: Any = None

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.query.shape[2] // self.key.shape[2]

    def panels(self, name: str) -> int:
        """How many panels a head of this operand has. The cotangent's are like the values'."""
        return ceil_div((self.key if name in ("query", "key") else self.value).shape[3], PANEL)

    @property
    def most_panels(self) -> int:
        return max(self.panels("key"), self.panels("value"))

    @property
    def loads_per_tile(self) -> bool:
        """Whether each tile loads a bias, a mask or segment ids, which takes more registers."""
        return any(each is not None for each in (self.bias, self.mask, self.query_segments))

    @property
    def may_hide_keys(self) -> bool:
        """Whether the forward kernel may meet values that it has to ignore."""
        traced = (self.used_keys, self.query_offset, self.query_lengths, self.key_lengths)
        excess = self.key.shape[1] - self.query.shape[1]
        least_after = self.after if isinstance(self.after, int) else 0
        is_past_band = self.after is not None and excess > least_after
        return is_past_band or any(each is not None for each in traced)


@dataclass(frozen=True)
class FlashConfig:
    """One configuration of an attention kernel. `Sweep` explains "own" and "other".

    Attributes:
        consumers: the number of warpgroups that multiply, each on 64 rows of the own sequence.
        columns: how many positions of the other sequence each step takes.
        stages: how many steps' operands shared memory holds.
        take_turns: FlashAttention-3's ping-pong. Two consumers alternate on the tensor cores, so
            that the products of one run during the softmax of the other.
        overlaps: a consumer computes a step's softmax during the previous step's product with the
            values. That takes more registers, and gains nothing if memory is the limit.
        operand_stages: like `stages`, for a bias, a mask and the like.
        packs_heads: the query heads of a group share a block, and so one read of their key head.
        splits: how many blocks share the keys of one tile of queries.
    """

    consumers: int
    columns: int
    stages: int
    take_turns: bool = False
    overlaps: bool = True
    operand_stages: int = 2
    packs_heads: bool = False
    splits: int = 1

    @property
    def rows(self) -> int:
        return self.consumers * ROWS


def why_no_schedule(problem: Problem, gpu: Gpu) -> str | None:
    by_key = {"key": problem.key, "value": problem.value}
    for name, operand in by_key.items():
        if operand.dtype != problem.query.dtype:
            dtypes = f"{name} is {operand.dtype} and query is {problem.query.dtype}"
            return f"{dtypes}, and the attention kernels multiply them without converting either"
    if reason := why_no_kernel(query=problem.query, **by_key, bias=problem.bias):
        return reason
    if gpu.compute_capability != (9, 0):
        return f"the attention kernels need Hopper (compute capability 9.0), and this is {gpu}"
    if problem.query.dtype == jnp.float32:
        return "query is float32, and the attention kernels take bfloat16 and float16"
    sizes = {"head size": problem.key.shape[3], "value head size": problem.value.shape[3]}
    for name, size in sizes.items():
        if size % 8 or size > _MAX_HEAD_SIZE:
            return f"the {name} is {size}, and must be a multiple of 8 up to {_MAX_HEAD_SIZE}"
    operands = {name: getattr(problem, name) for name in ("query", *by_key, "bias", "mask")}
    shapes = {name: each.shape for name, each in operands.items() if each is not None}
    shapes["the output"] = (*problem.query.shape[:3], problem.value.shape[3])
    for name, shape in shapes.items():
        if math.prod(shape) > MAX_INDEX // 2:  # Half is left for padding to whole tiles.
            return f"{name} has the shape {shape}, which is too large to index in int32"
    return None


def forward_schedules(problem: Problem, gpu: Gpu) -> tuple[FlashConfig, ...]:
    """More columns a step amortise the rescaling of the output, but need more registers."""
    is_wide = problem.panels("value") > 2  # Only the output's panels take registers.
    widths = (64,) if is_wide or problem.loads_per_tile else (128, 64)
    if problem.query.shape[1] <= ROWS:
        return _decoding_schedules(problem, gpu, widths)
    if is_wide:
        # Two consumers read the keys half as often, and overlap with each other. Only a lone one
        # has the registers to overlap with itself, and only with no values to zero.
        overlaps = not problem.may_hide_keys
        configs = [FlashConfig(2, 64, stages, overlaps=False) for stages in (2, 3)]
        configs += [FlashConfig(1, 64, stages, overlaps=overlaps) for stages in (2, 3)]
    else:
        configs = [
            FlashConfig(2, columns, stages, take_turns)
            for columns in widths
            for stages, take_turns in ((2, True), (3, False))
        ]
    return tuple(config for config in configs if _fits(problem, config, gpu))


def _decoding_schedules(
    problem: Problem, gpu: Gpu, widths: tuple[int, ...]
) -> tuple[FlashConfig, ...]:
    """For few queries, where the time goes to reading the keys and values."""
    batch, queries, heads, _ = problem.query.shape
    packs_heads = _should_pack_heads(problem)
    rows = queries * problem.group if packs_heads else queries
    consumers = 2 if rows > ROWS and problem.panels("value") <= 2 else 1
    blocks = batch * (problem.key.shape[2] if packs_heads else heads)
    blocks *= ceil_div(rows, consumers * ROWS)
    # At 16 keys a row, the float32 partial results are an eighth of the size of the values.
    keys_per_split = max(_LEAST_KEYS_PER_SPLIT, 16 * queries * problem.group)
    most = max(problem.key.shape[1] // keys_per_split, 1)
    best = _splits_to_fill(blocks, gpu.multiprocessors, most)

    configs = []
    # Twice the splits even out rows of unequal length, and a single one saves the merge.
    choices = [(columns, best) for columns in widths]
    for columns, splits in [*choices, (widths[0], min(2 * best, most)), (widths[0], 1)]:
        config = FlashConfig(
            consumers, columns, 2, overlaps=False, packs_heads=packs_heads, splits=splits
        )
        deepest_first = (replace(config, stages=stages) for stages in (4, 3, 2))
        configs += [each for each in deepest_first if _fits(problem, each, gpu)][:1]
    return tuple(dict.fromkeys(configs))


def _should_pack_heads(problem: Problem) -> bool:
    """Packing repeats a bias or mask that only heads or only queries share, which must be small."""
    queries = problem.query.shape[1]
    if problem.group == 1 or 2 * queries > ROWS:
        return False
    for operand in (problem.bias, problem.mask):
        if operand is None or operand.shape[1:3] == (1, 1):
            continue
        batch, heads, _, keys = operand.shape
        packed = batch * max(heads, problem.group) * queries * keys
        is_repeated = packed > math.prod(operand.shape)
        if is_repeated and packed * itemsize(operand) > math.prod(problem.value.shape) // 2:
            return False  # Over a quarter of the bytes of the values.
    return True


def _splits_to_fill(blocks: int, multiprocessors: int, most: int) -> int:
    """The fewest splits that keep the multiprocessors busy. Each runs one block at a time."""

    def busy_share(splits: int) -> float:
        waves = ceil_div(blocks * splits, multiprocessors)
        return min(blocks * splits / (waves * multiprocessors), _FULL_ENOUGH)

    return max(range(1, min(most, multiprocessors) + 1), key=busy_share)


def backward_schedules(problem: Problem, gpu: Gpu) -> tuple[FlashConfig, ...]:
    """The widest heads get one consumer, which has more registers and shared memory."""
    consumers = 1 if problem.most_panels > 2 else 2
    configs = [FlashConfig(consumers, 64, stages) for stages in (2, 3)]
    fitting = tuple(config for config in configs if _fits(problem, config, gpu, is_backward=True))
    return fitting or (replace(configs[0], operand_stages=1),)


def _fits(problem: Problem, config: FlashConfig, gpu: Gpu, is_backward: bool = False) -> bool:
    """Whether shared memory holds the resident rows, every ring buffer and the barriers."""
    both = problem.panels("key") + problem.panels("value")
    resident = both if is_backward else problem.most_panels  # The output replaces the queries.
    needed = (config.rows * resident + config.stages * config.columns * both) * PANEL * 2
    if config.splits > 1:
        needed += config.rows * PANEL * 4  # Stages the partial result.
    # The barriers, the segment ids, and the backward pass's three numbers for each query.
    small_buffers = 1 + (problem.query_segments is not None) + 3 * is_backward
    for operand in (problem.bias, problem.mask):
        if operand is None:
            continue
        _, heads, queries, keys = operand.shape
        if keys > 1 and (queries > 1 or (config.packs_heads and heads > 1)):
            size = 1 if operand is problem.mask else itemsize(operand)
            needed += config.operand_stages * config.rows * config.columns * size
        else:
            small_buffers += 1
    return needed + small_buffers * _SHARED_ALIGNMENT <= gpu.shared_bytes
