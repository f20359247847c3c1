"""The score matrix, one tile at a time: what the XLA implementation is built from.

A `Block` is a range of queries or keys, a `Strip` is a block of queries against all keys, and a
`Tile` is a block of queries against a block of keys. `Visibility` computes their masks.

Within a tile heads come first: queries are `[batch, k, g, t, d]`, keys and values
`[batch, k, s, d]`, and scores `[batch, k, g, t, s]`.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.dispatch import Operands
from jaxops.ops.arrays import accumulator_dtype
from jaxops.ops.attention.options import AttentionOptions, WindowSide, sequence_lengths, window

Carry = TypeVar("Carry")

# The side of a square tile. On a CPU, small tiles keep a dozen heads in the cache and let a causal
# mask skip more. On an accelerator each tile costs several kernel launches, so tiles are larger.
_TILE_SIZE_ON_CPU, _TILE_SIZE_ON_ACCELERATOR = 256, 1024
_ALIGNMENT = 16  # Block sizes are a multiple of the SIMD width.

# Operands whose values can mask anything, which is not known while tracing.
_TRACED_MASKS = ("bias", "mask", "query_offset", "query_lengths", "key_lengths", "query_segments")


@dataclass(frozen=True)
class Block:
    """`size` positions from `start`. A `start` of None means the whole sequence.

    Attributes:
        first_new: the first position that is not in the previous block, if blocks can overlap.
    """

    size: int
    start: jax.Array | None = None
    first_new: jax.Array | None = None

    def indices(self) -> jax.Array:
        indices = lax.iota(jnp.int32, self.size)
        return indices if self.start is None else indices + self.start

    def take(self, x: jax.Array, axis: int) -> jax.Array:
        """This block of `x`, unless `x` broadcasts along `axis`."""
        if self.start is None or x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(
            x, self.start, self.size, axis, allow_negative_indices=False
        )

    def put(self, x: jax.Array, part: jax.Array, axis: int) -> jax.Array:
        """The inverse of `take`: `x` with `part` in this block's place."""
        if self.start is None or x.shape[axis] == 1:
            return part
        return lax.dynamic_update_slice_in_dim(
            x, part, self.start, axis, allow_negative_indices=False
        )


@dataclass(frozen=True)
class Blocks:
    """A sequence of `length` as `count` blocks of `size`, without padding.

    The last block is moved back to end where the sequence does. The positions that it then shares
    with the previous block are masked in it.
    """

    length: int
    size: int
    count: int

    @classmethod
    def of_at_most(cls, size: int, length: int) -> "Blocks":
        """The fewest blocks of at most `size`, with the least overlap."""
        if length <= size:
            return cls(length, length, 1)
        count = -(-length // size)
        even = -(-length // (count * _ALIGNMENT)) * _ALIGNMENT
        return cls(length, even, -(-length // even))

    def __getitem__(self, index: jax.Array) -> Block:
        start = index * self.size
        if self.length % self.size == 0:
            return Block(self.size, start)
        return Block(self.size, jnp.minimum(start, self.length - self.size), first_new=start)

    def ends(self) -> tuple[jax.Array, jax.Array]:
        """`int32[count]` twice: each block's first and last position, leaving out the overlap."""
        first = lax.iota(jnp.int32, self.count) * self.size
        return first, jnp.minimum(first + self.size, self.length) - 1

    def stacked(self, x: jax.Array, fill: int) -> jax.Array:
        """`[batch, length]` as `[batch, count, size]`, padded with `fill`."""
        padding = ((0, 0), (0, self.count * self.size - self.length))
        return jnp.pad(x, padding, constant_values=fill).reshape(-1, self.count, self.size)

    def fold(
        self,
        step: Callable[[Carry, Block, jax.Array | None], Carry],
        carry: Carry,
        per_block: jax.Array | None,
    ) -> Carry:
        """Thread `carry` through `step(carry, block, per_block[index])`.

        The last block goes first, so that its neighbour overwrites what the two share.
        """
        if self.count == 1:
            return step(carry, Block(self.size), None if per_block is None else per_block[0])

        def body(carry: Carry, numbered: tuple[jax.Array, jax.Array | None]) -> tuple[Carry, None]:
            index, entry = numbered
            return step(carry, self[index], entry), None

        return lax.scan(body, carry, (lax.iota(jnp.int32, self.count), per_block), reverse=True)[0]


def _choose_blocks(queries: int, keys: int) -> tuple[Blocks, Blocks]:
    """Blocks of queries and of keys. Short, empty or symbolic sequences make a single tile."""
    side = _TILE_SIZE_ON_CPU if jax.default_backend() == "cpu" else _TILE_SIZE_ON_ACCELERATOR
    if not (isinstance(queries, int) and isinstance(keys, int)) or queries * keys <= side * side:
        return Blocks(queries, queries, 1), Blocks(keys, keys, 1)
    # Where one sequence is shorter than a side, the other's blocks grow to keep the tile's area.
    return (
        Blocks.of_at_most(side * max(side // keys, 1), queries),
        Blocks.of_at_most(side * max(side // queries, 1), keys),
    )


@dataclass(frozen=True)
class Visibility:
    """Which keys are visible to which queries, under all the masking arguments of one call.

    The operands have one batch axis, of size 1 where they broadcast.
    """

    options: AttentionOptions
    operands: Operands

    @property
    def may_have_unused_keys(self) -> bool:
        """Whether a key can be masked for every query."""
        if self._masked_keys_have_weight:
            return False
        queries, keys = sequence_lengths(self.operands)
        return self._may_be_fully_masked(keys, queries, window(self.options, self.operands)[1])

    @property
    def may_have_empty_rows(self) -> bool:
        """Whether a query can have every key masked."""
        queries, keys = sequence_lengths(self.operands)
        return self._may_be_fully_masked(queries, keys, window(self.options, self.operands)[0])

    @property
    def _masked_keys_have_weight(self) -> bool:
        return self.options.fill not in (None, -jnp.inf)

    def _may_be_fully_masked(self, length: int, other_length: int, side: WindowSide) -> bool:
        """Whether a position in one sequence can be masked against all of the other.

        With no traced mask, that takes a position more than the window's `side` past the other's
        end. A traced side may be 0.
        """
        if any(name in self.operands for name in _TRACED_MASKS):
            return True
        excess = length - other_length  # Symbolic in some exports.
        least = side if isinstance(side, int) else 0
        return side is not None and not (isinstance(excess, int) and excess <= least)

    def _window(self, rank: int) -> list[WindowSide]:
        """The window's two sides, with a traced one as `[batch, 1, ...]` of this rank."""
        return [
            lax.expand_dims(side, range(1, rank)) if isinstance(side, jax.Array) else side
            for side in window(self.options, self.operands)
        ]

    def mask(self, queries: Block, keys: Block) -> jax.Array | None:
        """A tile's mask, which broadcasts to `[batch, k, g, t, s]`. None if nothing is masked."""
        options, operands = self.options, self.operands
        row = queries.indices().reshape(1, 1, 1, -1, 1)
        column = keys.indices().reshape(1, 1, 1, 1, -1)

        def per_batch(name: str) -> jax.Array:
            return lax.expand_dims(operands[name], (1, 2, 3, 4))

        position = row + per_batch("query_offset") if "query_offset" in operands else row
        before, after = self._window(rank=5)
        conditions = []
        if before is not None:
            conditions.append(column >= position - before)
        if after is not None:
            conditions.append(column <= position + after)
        if "query_lengths" in operands:
            conditions.append(row < per_batch("query_lengths"))
        if "key_lengths" in operands:
            conditions.append(column < per_batch("key_lengths"))
        if "query_segments" in operands:
            of_query = lax.expand_dims(queries.take(operands["query_segments"], 1), (1, 2, 4))
            of_key = lax.expand_dims(keys.take(operands["key_segments"], 1), (1, 2, 3))
            conditions.append((of_query == of_key) & (of_query >= 0))
        if "mask" in operands:
            conditions.append(keys.take(queries.take(operands["mask"], 3), 4))
        if "bias" in operands and options.fill is None:
            conditions.append(keys.take(queries.take(operands["bias"], 3), 4) != -jnp.inf)
        for block, index in ((queries, row), (keys, column)):
            if block.first_new is not None:
                conditions.append(index >= block.first_new)
        return functools.reduce(operator.and_, conditions) if conditions else None

    def needed_tiles(self, queries: Blocks, keys: Blocks) -> jax.Array | None:
        """`bool[query blocks, key blocks]`, false only for fully masked tiles, or None for all."""
        operands = self.operands
        first_row, last_row = (ends[None, :, None] for ends in queries.ends())
        first_column, last_column = (ends[None, None, :] for ends in keys.ends())

        def per_batch(name: str) -> jax.Array:
            return operands[name][:, None, None]

        offset = per_batch("query_offset") if "query_offset" in operands else 0
        before, after = self._window(rank=3)
        conditions = []
        if before is not None:
            conditions.append(last_column >= first_row + offset - before)
        if after is not None:
            conditions.append(first_column <= last_row + offset + after)
        if "query_lengths" in operands:
            conditions.append(first_row < per_batch("query_lengths"))
        if "key_lengths" in operands:
            conditions.append(first_column < per_batch("key_lengths"))
        if "query_segments" in operands:
            conditions.append(_segments_may_overlap(operands, queries, keys))
        if not conditions or self._masked_keys_have_weight:
            return None
        in_any_row = functools.reduce(operator.and_, conditions).any(axis=0)
        return _any_over_vmap(jnp.broadcast_to(in_any_row, (queries.count, keys.count)))


def used_keys(visible: jax.Array) -> jax.Array:
    """From a tile's mask, `bool[batch, k, s, 1]`: the keys that some query attends to."""
    return visible.any(axis=(2, 3))[..., None]


def _segments_may_overlap(operands: Operands, queries: Blocks, keys: Blocks) -> jax.Array:
    """`bool[batch, query blocks, key blocks]`: whether two blocks' ranges of segment ids overlap.

    Negative ids are in no range. Id 0 is tracked separately, because packing pads with zeros after
    the highest id, and the last block's range would then overlap every other.
    """

    def summary(ids: jax.Array, blocks: Blocks, new_axis: int) -> list[jax.Array]:
        ids = blocks.stacked(ids, fill=-1)
        lowest = jnp.where(ids > 0, ids, jnp.iinfo(ids.dtype).max).min(-1)
        return [jnp.expand_dims(x, new_axis) for x in (lowest, ids.max(-1), (ids == 0).any(-1))]

    query_low, query_high, query_zero = summary(operands["query_segments"], queries, 2)
    key_low, key_high, key_zero = summary(operands["key_segments"], keys, 1)
    return ((query_low <= key_high) & (key_low <= query_high)) | (query_zero & key_zero)


@jax.custom_batching.custom_vmap
def _any_over_vmap(table: jax.Array) -> jax.Array:
    """`table`, reduced with `any` over every `vmap`. A mapped `cond` would run both branches."""
    return table


@_any_over_vmap.def_vmap
def _any_over_vmap_rule(size: int, mapped: list[bool], table: jax.Array) -> tuple[jax.Array, bool]:
    return _any_over_vmap(table.any(axis=0) if mapped[0] else table), False


def for_each_strip(
    options: AttentionOptions,
    operands: Operands,
    step: Callable[[Carry, "Strip"], Carry],
    carry: Carry,
) -> Carry:
    """Thread `carry` through `step`, over each block of queries."""
    visibility = Visibility(options, operands)
    queries, keys = _choose_blocks(*sequence_lengths(operands))
    table = visibility.needed_tiles(queries, keys) if queries.count * keys.count > 1 else None

    def take(carry: Carry, block: Block, needed: jax.Array | None) -> Carry:
        return step(carry, Strip(options, operands, block, keys, needed))

    return queries.fold(take, carry, table)


@dataclass(frozen=True)
class Strip:
    """A block of queries against every key.

    Attributes:
        needed: for each block of keys, whether the tile has to be computed. None for all.
    """

    options: AttentionOptions
    operands: Operands
    queries: Block
    keys: Blocks
    needed: jax.Array | None

    def take(self, name: str) -> jax.Array:
        """This strip of a `[batch, t, k, g, d]` operand, as `[batch, k, g, t, d]`."""
        return self.queries.take(self.operands[name], 1).transpose(0, 2, 3, 1, 4)

    def put(self, whole: jax.Array, rows: jax.Array) -> jax.Array:
        """The inverse of `take`."""
        return self.queries.put(whole, rows.astype(whole.dtype).transpose(0, 3, 1, 2, 4), 1)

    def take_column(self, name: str) -> jax.Array:
        """This strip of a `[batch, k, g, t]` operand, as `[batch, k, g, t, 1]`."""
        return self.queries.take(self.operands[name], 3)[..., None]

    def put_column(self, whole: jax.Array, column: jax.Array) -> jax.Array:
        return self.queries.put(whole, column[..., 0], 3)

    def for_each_tile(
        self, query: jax.Array, step: Callable[[Carry, "Tile"], Carry], carry: Carry
    ) -> Carry:
        """Thread `carry` through `step`, over the tiles that are not fully masked."""

        def take(carry: Carry, keys: Block, needed: jax.Array | None) -> Carry:
            def visit(carry: Carry) -> Carry:
                return step(carry, Tile(self.options, self.operands, query, self.queries, keys))

            return visit(carry) if needed is None else lax.cond(needed, visit, _unchanged, carry)

        return self.keys.fold(take, carry, self.needed)


def _unchanged(carry: Carry) -> Carry:
    return carry


@dataclass(frozen=True)
class Tile:
    """A block of queries against a block of keys."""

    options: AttentionOptions
    operands: Operands
    query: jax.Array
    queries: Block
    keys: Block

    @cached_property
    def visible(self) -> jax.Array | None:
        return Visibility(self.options, self.operands).mask(self.queries, self.keys)

    def where_visible(self, scores: jax.Array, otherwise: float) -> jax.Array:
        return scores if self.visible is None else jnp.where(self.visible, scores, otherwise)

    def take(self, name: str) -> jax.Array:
        """This tile of a `[batch, s, k, d]` operand, as `[batch, k, s, d]` in the query's dtype.

        Keys that no query attends to are zeroed, because a weight of 0 times NaN is still NaN.
        """
        rows = self.keys.take(self.operands[name], 1).transpose(0, 2, 1, 3)
        rows = rows.astype(self.query.dtype)
        if self.visible is None or not Visibility(self.options, self.operands).may_have_unused_keys:
            return rows
        return jnp.where(used_keys(self.visible), rows, 0)

    def take_scores(self, whole: jax.Array) -> jax.Array:
        """This tile of an array that broadcasts to the scores."""
        if self.queries.start is None and self.keys.start is None:
            return whole
        starts, sizes = self._slice_bounds(whole)
        return lax.dynamic_slice(whole, starts, sizes, allow_negative_indices=False)

    def add_scores(self, whole: jax.Array, scores: jax.Array) -> jax.Array:
        """The transpose of `take_scores`, added to `whole`."""
        broadcast_axes = tuple(axis for axis, size in enumerate(whole.shape) if size == 1)
        part = self.take_scores(whole) + scores.sum(broadcast_axes, keepdims=True)
        starts, _ = self._slice_bounds(whole)
        return lax.dynamic_update_slice(whole, part, starts, allow_negative_indices=False)

    def _slice_bounds(self, whole: jax.Array) -> tuple[list[jax.Array], list[int]]:
        starts, sizes = [jnp.int32(0)] * whole.ndim, list(whole.shape)
        for axis, block in ((3, self.queries), (4, self.keys)):
            if block.start is not None and sizes[axis] != 1:
                starts[axis], sizes[axis] = block.start, block.size
        return starts, sizes

    @cached_property
    def capped_products(self) -> jax.Array:
        """The scaled products of queries and keys, after the soft cap."""
        key, cap = self.take("key"), self.options.soft_cap
        factor = self.options.scale / (cap or 1)
        # Scaling the keys saves a pass over the scores, but in half precision it would round them.
        can_scale_operands = key.dtype == accumulator_dtype(key.dtype)
        if can_scale_operands and self.keys.start is not None:
            products = self.dot(self.query, key * factor)
        elif cap is not None or abs(math.frexp(factor)[0]) == 0.5:  # A power of two is exact.
            products = self.dot(self.query, key) * factor
        # XLA fuses `product * factor - row_max` into one FMA, which skips the rounding that went
        # into `row_max`. For large logits that difference ruins the weights, so avoid the pair.
        elif can_scale_operands:
            products = self.dot(self.query * factor, key)
        else:
            products = self.dot(self.query, key) * factor
            products = jnp.where(jnp.isnan(products), jnp.nan, products)
        return products if cap is None else jnp.tanh(products) * cap

    def logits(self) -> jax.Array:
        """`[batch, k, g, t, s]`: the softmax's input. Masked entries are `-inf` or the fill."""
        logits = self.capped_products
        if "bias" in self.operands:
            bias = self.take_scores(self.operands["bias"]).astype(logits.dtype)
            logits = self.options.add_bias(logits, bias)
        if self.options.fill is None:
            return self.where_visible(logits, -jnp.inf)
        logits = self.where_visible(logits, self.options.fill)
        for block, shape in ((self.queries, (1, 1, 1, -1, 1)), (self.keys, (1, 1, 1, 1, -1))):
            if block.first_new is not None:  # With the fill, the overlap would count twice.
                is_new = block.indices().reshape(shape) >= block.first_new
                logits = jnp.where(is_new, logits, -jnp.inf)
        return logits

    def times_cap_slope(self, x: jax.Array) -> jax.Array:
        """`x` times the derivative of the soft cap."""
        cap = self.options.soft_cap
        return x if cap is None else x * (1 - jnp.square(self.capped_products / cap))

    def dot(self, by_query: jax.Array, by_key: jax.Array) -> jax.Array:
        """`[batch, k, g, t, s]`: the dot product of each query's vector with each key's."""
        return self._product("bkgtd,bksd->bkgts", by_query, by_key)

    def sum_over_keys(self, scores: jax.Array, by_key: jax.Array) -> jax.Array:
        """`scores @ by_key`, as `[batch, k, g, t, d]`."""
        return self._product("bkgts,bksd->bkgtd", scores.astype(by_key.dtype), by_key)

    def add_sum_over_queries(
        self, whole: jax.Array, scores: jax.Array, by_query: jax.Array
    ) -> jax.Array:
        """`whole`, which is `[batch, s, k, d]`, with `scores.T @ by_query` added at these keys."""
        # With the scores on the right, XLA transposes the small arrays and not the scores.
        part = self._product("bkgtd,bkgts->bkds", by_query, scores.astype(by_query.dtype))
        part = part.transpose(0, 3, 1, 2)
        if (
            self.visible is not None
            and Visibility(self.options, self.operands).may_have_unused_keys
        ):
            part = jnp.where(used_keys(self.visible).transpose(0, 2, 1, 3), part, 0)
        return self.keys.put(whole, self.keys.take(whole, 1) + part, 1)

    def _product(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        dtype, precision = accumulator_dtype(left.dtype), self.options.precision
        return jnp.einsum(
            subscripts, left, right, precision=precision, preferred_element_type=dtype
        )
