"""Which tiles of the score matrix each thread block visits, and what is masked in them."""

import functools
import operator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import score_operands
from pallas_kernels.attention.decoding import pack_like_scores
from pallas_kernels.attention.plan import FlashConfig, Problem
from pallas_kernels.mosaic import Frame, Ref, divide
from pallas_kernels.support import ceil_div

T = TypeVar("T")


@dataclass(frozen=True)
class Sweep:
    """One launch: each thread block owns some rows of one sequence and loops over the other.

    Blocks own queries in the forward pass and for the queries' gradient. They own keys for the
    gradients of keys and values. A tile of scores always has the own sequence along its rows, so
    the same masking code serves both.
    """

    problem: Problem
    config: FlashConfig
    owns_keys: bool = False

    def own_first(self, of_query: T, of_key: T) -> tuple[T, T]:
        """The two as `(own, other)`."""
        return (of_key, of_query) if self.owns_keys else (of_query, of_key)

    @property
    def lengths(self) -> tuple[int, int]:
        return self.own_first(self.problem.query.shape[1], self.problem.key.shape[1])

    @property
    def group(self) -> int:
        """How many heads of the own sequence share a key head."""
        return 1 if self.owns_keys or self.config.packs_heads else self.problem.group

    @property
    def heads(self) -> int:
        return self.problem.key.shape[2] * self.group

    @property
    def rows(self) -> int:
        """The rows of one head's score matrix."""
        return self.lengths[0] * (self.problem.group if self.config.packs_heads else 1)

    @property
    def tiles(self) -> int:
        """The number of blocks along those rows."""
        return ceil_div(self.rows, self.config.rows)

    @property
    def blocks(self) -> int:
        return self.problem.query.shape[0] * self.heads * self.tiles * self.config.splits

    def positions(self, row: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """The least and the greatest position in the own sequence, of `count` rows from `row`."""
        last = jnp.int32(self.lengths[0] - 1)
        if self.config.packs_heads:
            return jnp.int32(0), last
        return row, jnp.minimum(row + count - 1, last)

    def range_operands(self) -> dict[str, jax.Array]:
        """The optional operands from which a block finds the range that it visits."""
        problem = self.problem
        lengths = self.own_first(problem.query_lengths, problem.key_lengths)
        operands = dict(zip(("own_length", "other_length"), lengths, strict=True))
        operands["offset"] = problem.query_offset
        sides = {"before": problem.before, "after": problem.after}
        operands |= {name: side for name, side in sides.items() if not isinstance(side, int)}
        if problem.query_segments is not None and not self.config.packs_heads:
            operands["spans"] = segment_spans(*self.own_first(*self._ids()), self.config.rows)
        if problem.used_keys is not None:
            operands["used_range"] = _used_range(problem.used_keys)
            padding = (0, -problem.key.shape[1] % self.config.columns)
            flags = jnp.pad(problem.used_keys.astype(jnp.int8), ((0, 0), (0, 0), padding))
            operands["used_keys"] = flags[..., None]
        return {name: rule for name, rule in operands.items() if rule is not None}

    def score_operands(self, **more: jax.Array) -> dict[str, jax.Array]:
        """The bias, mask and segment ids, and `more` like them, in the kernel's layout."""
        problem, operands = self.problem, dict(more)
        if problem.bias is not None:
            operands["bias"] = problem.bias
        if problem.mask is not None:
            operands["mask"] = problem.mask.astype(jnp.int8)
        if problem.query_segments is not None:
            of_query, of_key = self._ids()
            operands["query_ids"] = of_query[:, None, :, None]
            operands["key_ids"] = of_key[:, None, None, :]
        return {name: self.lay_out(x) for name, x in operands.items()}

    def lay_out(self, x: jax.Array) -> jax.Array:
        """An array that broadcasts to `[batch, heads, queries, keys]`, in the kernel's layout."""
        x = pack_like_scores(self.problem, x) if self.config.packs_heads else x
        return score_operands.pad(x.swapaxes(2, 3) if self.owns_keys else x, self.config)

    def _ids(self) -> tuple[jax.Array, jax.Array]:
        """Negative ids become -1 and -2, so that a test for equality masks them too."""
        of_query, of_key = self.problem.query_segments, self.problem.key_segments
        return jnp.where(of_query < 0, -1, of_query), jnp.where(of_key < 0, -2, of_key)


def _used_range(used: jax.Array) -> jax.Array:
    """`int32[..., 3]`: the start, the stop and the count of the true entries on the last axis."""
    index = lax.broadcasted_iota(jnp.int32, used.shape, used.ndim - 1)
    start = jnp.where(used, index, used.shape[-1]).min(-1)
    stop = jnp.where(used, index + 1, 0).max(-1)
    return jnp.stack([start, stop, used.sum(-1, dtype=jnp.int32)], axis=-1)


def segment_spans(own_ids: jax.Array, other_ids: jax.Array, rows: int) -> jax.Array:
    """`int32[batch, tiles, 2]`: for each tile, the range of the other sequence that it may match.

    The ids are `[batch, length]`. Id 0 is tracked separately, because packing pads with zeros after
    the highest id, and the last tile's range of ids would then cover every segment.
    """
    padding = ((0, 0), (0, -own_ids.shape[1] % rows))
    tiled = jnp.pad(own_ids, padding, constant_values=-1).reshape(len(own_ids), -1, rows)
    lowest = jnp.where(tiled > 0, tiled, jnp.iinfo(jnp.int32).max).min(-1, keepdims=True)
    other = other_ids[:, None, :]
    matches = (lowest <= other) & (other <= tiled.max(-1, keepdims=True))
    matches |= (tiled == 0).any(-1, keepdims=True) & (other == 0)
    index = lax.broadcasted_iota(jnp.int32, matches.shape, 2)
    first = jnp.where(matches, index, matches.shape[2]).min(-1)
    return jnp.stack([first, jnp.where(matches, index + 1, 0).max(-1)], axis=-1)


class UsedKeys(NamedTuple):
    """The range of the keys that some query attends to, and whether it has others in it too."""

    start: jax.Array
    stop: jax.Array
    has_gaps: jax.Array | bool


@dataclass(frozen=True)
class BlockPosition:
    """One block's share of a sweep. Position `p` attends to the band `p + low` to `p + high`.

    Attributes:
        head: the head of the own sequence.
        row: the block's first row.
        split: which share of the unmasked steps it takes.
        used: None if no key can be hidden from every query.
        first: the block's first step.
        count: how many steps follow from there, for each head of the other sequence. It may be 0.
    """

    sweep: Sweep
    batch: jax.Array
    head: jax.Array
    row: jax.Array
    split: jax.Array
    own_length: jax.Array | None
    other_length: jax.Array
    low: jax.Array | None
    high: jax.Array | None
    used: UsedKeys | None
    first: jax.Array
    count: jax.Array

    @property
    def steps(self) -> jax.Array:
        return self.count * (self.sweep.problem.group if self.sweep.owns_keys else 1)

    @property
    def result_head(self) -> jax.Array:
        """Each split writes its results as a head of its own."""
        return self.head * self.sweep.config.splits + self.split

    def at(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The head of the other sequence and the first column, at one of `steps`."""
        columns = self.sweep.config.columns
        if not self.sweep.owns_keys:
            return divide(self.head, self.sweep.group)[0], (self.first + step) * columns
        member, step = divide(step, self.count)
        return self.head * self.sweep.problem.group + member, (self.first + step) * columns

    def in_band(
        self, top: jax.Array, bottom: jax.Array, left: jax.Array, right: jax.Array
    ) -> jax.Array:
        """Whether a rectangle, with inclusive bounds, is wholly inside the band and the lengths."""
        conditions = [right < self.other_length]
        if self.own_length is not None:
            conditions.append(bottom < self.own_length)
        if self.low is not None:
            conditions.append(left >= bottom + self.low)
        if self.high is not None:
            conditions.append(right <= top + self.high)
        return functools.reduce(operator.and_, conditions)

    def band_mask(self, frame: Frame, row: jax.Array, left: jax.Array) -> jax.Array:
        """`in_band` for each score of a tile. A row's limits merge first, to save comparisons."""
        own, column = frame.iota(0) + row, frame.iota(1)
        if self.sweep.config.packs_heads:
            own = lax.rem(own, jnp.int32(self.sweep.lengths[0]))
        stop = frame.full(self.other_length - left)
        if self.high is not None:
            stop = jnp.minimum(stop, own + (self.high + 1 - left))
        if self.own_length is not None:
            stop = jnp.where(own < self.own_length, stop, 0)
        if self.low is None:
            return column < stop
        start = jnp.maximum(own + (self.low - left), 0)
        width = jnp.maximum(stop, start) - start
        # Unsigned, a column before the start is far past the width.
        return (column - start).astype(jnp.uint32) < width.astype(jnp.uint32)


def locate_block(sweep: Sweep, operands: dict[str, Ref]) -> BlockPosition:
    """The position of the block that is running."""
    problem, config = sweep.problem, sweep.config
    # Neighbouring blocks share a key head, and so find its keys in L2. Under a causal mask the last
    # queries and the first keys have the most work, and start first.
    rest, member = divide(lax.axis_index("block"), sweep.group)
    rest, tile = divide(rest, sweep.tiles)
    rest, split = divide(rest, config.splits)
    batch, key_head = divide(rest, problem.key.shape[2])
    tile = tile if sweep.owns_keys else sweep.tiles - 1 - tile
    row = tile * config.rows

    def of_batch(name: str, *index: int | jax.Array) -> jax.Array:
        return operands[name][(batch if operands[name].shape[0] > 1 else 0, *index)]

    offset = of_batch("offset") if "offset" in operands else jnp.int32(0)
    before = of_batch("before") if "before" in operands else problem.before
    after = of_batch("after") if "after" in operands else problem.after
    low = None if before is None else offset - before
    high = None if after is None else offset + after
    if sweep.owns_keys:
        low, high = (None if bound is None else -bound for bound in (high, low))
    own_length = of_batch("own_length") if "own_length" in operands else None
    other_length = jnp.int32(sweep.lengths[1])
    if "other_length" in operands:
        other_length = jnp.minimum(other_length, of_batch("other_length"))

    def seen_from(top: jax.Array, bottom: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The range of the other sequence that the positions `top` to `bottom` attend to."""
        bottom = bottom if own_length is None else jnp.minimum(bottom, own_length - 1)
        start = jnp.int32(0) if low is None else jnp.maximum(top + low, 0)
        stop = other_length if high is None else jnp.minimum(other_length, bottom + high + 1)
        return start, jnp.where(top <= bottom, stop, 0)

    start, stop = seen_from(*sweep.positions(row, config.rows))
    if "spans" in operands:
        start = jnp.maximum(start, of_batch("spans", tile, 0))
        stop = jnp.minimum(stop, of_batch("spans", tile, 1))
    used = None
    if "used_range" in operands:
        index = score_operands.of_head(operands["used_range"], batch, key_head)
        least, most, total = (operands["used_range"][*index, field] for field in range(3))
        used = UsedKeys(least, most, total < most - least)
        start, stop = jnp.maximum(start, used.start), jnp.minimum(stop, used.stop)
    elif problem.may_hide_keys:
        used = UsedKeys(*seen_from(jnp.int32(0), jnp.int32(sweep.lengths[0] - 1)), has_gaps=False)

    first = divide(start, config.columns)[0]
    count = jnp.where(start < stop, divide(stop - 1, config.columns)[0] - first + 1, 0)
    if config.splits > 1:
        # The splits share the steps that are left, so a cache that is half full occupies them all.
        share, extra = divide(count, config.splits)
        first += split * share + jnp.minimum(split, extra)
        count = jnp.where(split < extra, share + 1, share)
    head = key_head * sweep.group + member
    return BlockPosition(
        sweep, batch, head, row, split, own_length, other_length, low, high, used, first, count
    )
