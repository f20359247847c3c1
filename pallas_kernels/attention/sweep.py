"""Which tiles of the score matrix each thread block visits, and what is masked in them."""

import functools
import operator
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.plan import FlashConfig, Problem
from pallas_kernels.mosaic import Ref, divide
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
    def tiles(self) -> int:
        """The number of blocks along the own sequence."""
        return ceil_div(self.lengths[0], self.config.rows)

    @property
    def blocks(self) -> int:
        batch, _, heads, _ = self.own_first(self.problem.query, self.problem.key)[0].shape
        return batch * heads * self.tiles

    def mask_operands(self) -> dict[str, jax.Array]:
        """The optional operands (lengths, offset, bias, mask, segments) in the kernel's layout."""
        problem = self.problem
        lengths = self.own_first(problem.query_lengths, problem.key_lengths)
        operands = dict(zip(("own_length", "other_length"), lengths, strict=True))
        operands["offset"] = problem.query_offset
        if problem.bias is not None:
            operands["bias"] = self.pad_like_scores(problem.bias)
        if problem.mask is not None:
            operands["mask"] = self.pad_like_scores(problem.mask.astype(jnp.int8))
        if problem.query_segments is not None:
            # Negative ids become -1 and -2, so that a test for equality masks them too.
            of_query = jnp.where(problem.query_segments < 0, -1, problem.query_segments)
            of_key = jnp.where(problem.key_segments < 0, -2, problem.key_segments)
            operands["query_ids"] = self.pad_like_scores(of_query[:, None, :, None])
            operands["key_ids"] = self.pad_like_scores(of_key[:, None, None, :])
            operands["spans"] = segment_spans(*self.own_first(of_query, of_key), self.config.rows)
        return {name: rule for name, rule in operands.items() if rule is not None}

    def pad_like_scores(self, x: jax.Array) -> jax.Array:
        """`[batch, heads, queries, keys]` with the own sequence first, padded to whole tiles.

        These are read by ordinary loads, which unlike TMA do not stop at an edge.
        """
        x = x.swapaxes(2, 3) if self.owns_keys else x
        steps = (1, 1, self.config.rows, self.config.columns)
        sizes = zip(x.shape, steps, strict=True)
        return jnp.pad(x, [(0, 0 if size == 1 else -size % step) for size, step in sizes])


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


@dataclass(frozen=True)
class BlockPosition:
    """One block's share of a sweep. Row `r` attends to the band from `r + low` to `r + high`.

    Attributes:
        head: the head of the own sequence.
        row: the block's first row.
        first: the first step that is not fully masked.
        count: how many steps follow from there, for each head of the other sequence. At least 1.
    """

    sweep: Sweep
    batch: jax.Array
    head: jax.Array
    row: jax.Array
    own_length: jax.Array | None
    other_length: jax.Array
    low: jax.Array | None
    high: jax.Array | None
    first: jax.Array
    count: jax.Array

    @property
    def steps(self) -> jax.Array:
        return self.count * (self.sweep.problem.group if self.sweep.owns_keys else 1)

    def at(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The head of the other sequence and the first column, at one of `steps`."""
        group, columns = self.sweep.problem.group, self.sweep.config.columns
        if not self.sweep.owns_keys:
            return divide(self.head, group)[0], (self.first + step) * columns
        member, step = divide(step, self.count)
        return self.head * group + member, (self.first + step) * columns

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


def locate_block(sweep: Sweep, operands: dict[str, Ref]) -> BlockPosition:
    """The position of the block that is running."""
    problem, config = sweep.problem, sweep.config
    # Neighbouring blocks share a key head, and so find its keys in L2. Under a causal mask the last
    # queries and the first keys have the most work, and start first.
    group = 1 if sweep.owns_keys else problem.group
    rest, member = divide(lax.axis_index("block"), group)
    rest, tile = divide(rest, sweep.tiles)
    batch, key_head = divide(rest, problem.key.shape[2])
    tile = tile if sweep.owns_keys else sweep.tiles - 1 - tile
    row = tile * config.rows

    def of_batch(name: str, *index: int | jax.Array) -> jax.Array:
        return operands[name][(batch if operands[name].shape[0] > 1 else 0, *index)]

    offset = of_batch("offset") if "offset" in operands else jnp.int32(0)
    low = None if problem.before is None else offset - problem.before
    high = None if problem.after is None else offset + problem.after
    if sweep.owns_keys:
        low, high = (None if bound is None else -bound for bound in (high, low))
    own_length = of_batch("own_length") if "own_length" in operands else None
    other_length = jnp.int32(sweep.lengths[1])
    if "other_length" in operands:
        other_length = jnp.minimum(other_length, of_batch("other_length"))

    start, stop = jnp.int32(0), other_length
    if low is not None:
        start = jnp.maximum(start, row + low)
    if high is not None:
        stop = jnp.minimum(stop, jnp.minimum(row + config.rows, sweep.lengths[0]) + high)
    if own_length is not None:
        stop = jnp.where(row < own_length, stop, 0)
    if "spans" in operands:
        start = jnp.maximum(start, of_batch("spans", tile, 0))
        stop = jnp.minimum(stop, of_batch("spans", tile, 1))
    # A fully masked block still takes one step, so that no loop is ever empty.
    first = jnp.where(start < stop, divide(start, config.columns)[0], 0)
    last = jnp.where(start < stop, divide(stop - 1, config.columns)[0], 0)
    head = key_head * group + member
    count = last - first + 1
    return BlockPosition(sweep, batch, head, row, own_length, other_length, low, high, first, count)
