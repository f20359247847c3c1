"""The score matrix, one tile at a time: what the forward and both derivatives are made from.

Within a tile heads come first: queries are `[batch, k, g, t, d]`, keys and values
`[batch, k, s, d]`, and scores `[batch, k, g, t, s]`.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.dispatch import Operands
from jaxops.ops.arrays import accumulator_dtype
from jaxops.ops.attention.options import AttentionOptions, FilledOptions, lengths_of
from jaxops.ops.softmax.masked_fill import add_bias

# Cutting a sequence into blocks of one size, without padding it.
#
# The last block is moved back to end where the sequence does. What it then shares with the block
# before it counts as hidden.

Carry = TypeVar("Carry")

# The side of a square tile. On a CPU a dozen heads of it stay in the cache, and a small one lets a
# causal mask skip more. On an accelerator each tile costs several launches.
_SIDE_ON_CPU, _SIDE_ELSEWHERE = 256, 1024
_ALIGNMENT = 16  # Blocks are whole vectors long.


@dataclass(frozen=True)
class Block:
    """`size` positions from `start`. A `start` of None means the whole sequence.

    Attributes:
        first_new: where the block before this one ended, if blocks can overlap.
    """

    size: Any
    start: jax.Array | None = None
    first_new: jax.Array | None = None

    def indices(self) -> jax.Array:
        indices = lax.iota(jnp.int32, self.size)
        return indices if self.start is None else indices + self.start

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        """This block of `x`, unless `x` broadcasts along `axis`."""
        if self.start is None or x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(
            x, self.start, self.size, axis, allow_negative_indices=False
        )

    def put(self, x: jax.Array, part: jax.Array, axis: int) -> jax.Array:
        """The inverse of `of`: `x` with `part` in this block's place."""
        if self.start is None or x.shape[axis] == 1:
            return part
        return lax.dynamic_update_slice_in_dim(
            x, part, self.start, axis, allow_negative_indices=False
        )


@dataclass(frozen=True)
class Blocks:
    """A sequence of `length` as `count` blocks of `size`."""

    length: Any
    size: Any
    count: int

    @classmethod
    def of_at_most(cls, size: int, length: int) -> "Blocks":
        """As few blocks as `size` allows, and as small as that many can be."""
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
        """The first and the last new position of each block."""
        first = lax.iota(jnp.int32, self.count) * self.size
        return first, jnp.minimum(first + self.size, self.length) - 1

    def stacked(self, x: jax.Array, fill: int) -> jax.Array:
        """`[batch, length]` as `[batch, count, size]`."""
        padding = ((0, 0), (0, self.count * self.size - self.length))
        return jnp.pad(x, padding, constant_values=fill).reshape(-1, self.count, self.size)

    def fold(
        self,
        step: Callable[[Carry, Block, Any], Carry],
        carry: Carry,
        per_block: jax.Array | None,
    ) -> Carry:
        """Thread `carry` through `step(carry, block, per_block[index])`.

        The last block goes first, so that its neighbour overwrites what the two share.
        """
        if self.count == 1:
            return step(carry, Block(self.size), None if per_block is None else per_block[0])

        def body(carry: Carry, numbered: Any) -> tuple[Carry, None]:
            index, entry = numbered
            return step(carry, self[index], entry), None

        return lax.scan(body, carry, (lax.iota(jnp.int32, self.count), per_block), reverse=True)[0]


def cut(queries: Any, keys: Any) -> tuple[Blocks, Blocks]:
    """Blocks of queries and of keys. Short, empty or symbolic sequences make a single tile."""
    side = _SIDE_ON_CPU if jax.default_backend() == "cpu" else _SIDE_ELSEWHERE
    if not (isinstance(queries, int) and isinstance(keys, int)) or queries * keys <= side * side:
        return Blocks(queries, queries, 1), Blocks(keys, keys, 1)
    # Where one sequence is shorter than a side, the other's blocks grow to keep the tile's area.
    return (
        Blocks.of_at_most(side * max(side // keys, 1), queries),
        Blocks.of_at_most(side * max(side // queries, 1), keys),
    )


# Which keys each query sees: exactly within a tile, and roughly from tile to tile.

_DYNAMIC = (
    "bias",
    "mask",
    "query_offset",
    "query_lengths",
    "key_lengths",
    "query_segments",
)


@dataclass(frozen=True)
class Visibility:
    """The rules of one call. Its operands have one batch axis, of size 1 where they broadcast."""

    options: AttentionOptions
    operands: Operands

    @property
    def may_hide_keys(self) -> bool:
        """Whether there can be a key that no query sees."""
        if self._weighs_hidden_keys:
            return False
        queries, keys = lengths_of(self.operands)
        return self._may_strand(keys, queries, self.options.after)

    @property
    def may_blind_queries(self) -> bool:
        """Whether there can be a query that sees no key."""
        queries, keys = lengths_of(self.operands)
        return self._may_strand(queries, keys, self.options.before)

    @property
    def _weighs_hidden_keys(self) -> bool:
        return self.options.fill not in (None, -jnp.inf)

    def _may_strand(self, length: Any, other_length: Any, reach: int | None) -> bool:
        if any(name in self.operands for name in _DYNAMIC):
            return True
        excess = length - other_length  # Symbolic in some exports.
        return reach is not None and not (isinstance(excess, int) and excess <= reach)

    def within(self, queries: Block, keys: Block) -> jax.Array | None:
        """A mask that broadcasts to `[batch, k, g, queries, keys]`, or None if all are seen."""
        options, operands = self.options, self.operands
        row = queries.indices().reshape(1, 1, 1, -1, 1)
        column = keys.indices().reshape(1, 1, 1, 1, -1)

        def per_batch(name: str) -> jax.Array:
            return lax.expand_dims(operands[name], (1, 2, 3, 4))

        position = row + per_batch("query_offset") if "query_offset" in operands else row
        rules = []
        if options.before is not None:
            rules.append(column >= position - options.before)
        if options.after is not None:
            rules.append(column <= position + options.after)
        if "query_lengths" in operands:
            rules.append(row < per_batch("query_lengths"))
        if "key_lengths" in operands:
            rules.append(column < per_batch("key_lengths"))
        if "query_segments" in operands:
            of_query = lax.expand_dims(queries.of(operands["query_segments"], 1), (1, 2, 4))
            of_key = lax.expand_dims(keys.of(operands["key_segments"], 1), (1, 2, 3))
            rules.append((of_query == of_key) & (of_query >= 0))
        if "mask" in operands:
            rules.append(keys.of(queries.of(operands["mask"], 3), 4))
        if "bias" in operands and options.fill is None:
            rules.append(keys.of(queries.of(operands["bias"], 3), 4) != -jnp.inf)
        for block, index in ((queries, row), (keys, column)):
            if block.first_new is not None:
                rules.append(index >= block.first_new)
        return functools.reduce(operator.and_, rules) if rules else None

    def between(self, queries: Blocks, keys: Blocks) -> jax.Array | None:
        """`bool[query blocks, key blocks]`: false only where all is hidden. None if nowhere."""
        options, operands = self.options, self.operands
        first_row, last_row = (ends[None, :, None] for ends in queries.ends())
        first_column, last_column = (ends[None, None, :] for ends in keys.ends())

        def per_batch(name: str) -> jax.Array:
            return operands[name][:, None, None]

        offset = per_batch("query_offset") if "query_offset" in operands else 0
        rules = []
        if options.before is not None:
            rules.append(last_column >= first_row + offset - options.before)
        if options.after is not None:
            rules.append(first_column <= last_row + offset + options.after)
        if "query_lengths" in operands:
            rules.append(first_row < per_batch("query_lengths"))
        if "key_lengths" in operands:
            rules.append(first_column < per_batch("key_lengths"))
        if "query_segments" in operands:
            rules.append(_ids_may_meet(operands, queries, keys))
        if not rules or self._weighs_hidden_keys:
            return None
        in_any_row = functools.reduce(operator.and_, rules).any(axis=0)
        return _in_any_mapped_row(jnp.broadcast_to(in_any_row, (queries.count, keys.count)))


def seen_keys(visible: jax.Array) -> jax.Array:
    """From a result of `within`, a mask for `[batch, k, keys, d]`."""
    return visible.any(axis=(2, 3))[..., None]


def _ids_may_meet(operands: Operands, queries: Blocks, keys: Blocks) -> jax.Array:
    """Whether two blocks' ranges of ids overlap. A block of negative ids has an empty range.

    Packing pads with a run of zeros after the highest id, so zero is tracked apart: within the
    range, it would make the last block of a row meet every other.
    """

    def summary(ids: jax.Array, blocks: Blocks, new_axis: int) -> list[jax.Array]:
        ids = blocks.stacked(ids, fill=-1)
        lowest = jnp.where(ids > 0, ids, jnp.iinfo(ids.dtype).max).min(-1)
        return [jnp.expand_dims(x, new_axis) for x in (lowest, ids.max(-1), (ids == 0).any(-1))]

    query_low, query_high, query_zero = summary(operands["query_segments"], queries, 2)
    key_low, key_high, key_zero = summary(operands["key_segments"], keys, 1)
    return ((query_low <= key_high) & (key_low <= query_high)) | (query_zero & key_zero)


@jax.custom_batching.custom_vmap
def _in_any_mapped_row(table: jax.Array) -> jax.Array:
    """The table, merged over every `vmap`: on a mapped condition, `cond` runs both branches."""
    return table


@_in_any_mapped_row.def_vmap
def _merge_rows(size: int, mapped: list[bool], table: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_mapped_row(table.any(axis=0) if mapped[0] else table), False


def for_each_strip(
    options: AttentionOptions,
    operands: Operands,
    step: Callable[[Carry, "Strip"], Carry],
    carry: Carry,
) -> Carry:
    """Thread `carry` through `step`, over each block of queries."""
    visibility = Visibility(options, operands)
    queries, keys = cut(*lengths_of(operands))
    table = visibility.between(queries, keys) if queries.count * keys.count > 1 else None

    def take(carry: Carry, block: Block, needed: jax.Array | None) -> Carry:
        return step(carry, Strip(options, operands, block, keys, needed))

    return queries.fold(take, carry, table)


@dataclass(frozen=True)
class Strip:
    """A block of queries against every key.

    Attributes:
        needed: for each block of keys, whether these queries may see any of it. None for all.
    """

    options: AttentionOptions
    operands: Operands
    queries: Block
    keys: Blocks
    needed: jax.Array | None

    def take(self, name: str) -> jax.Array:
        """These rows of an operand that is shaped like the query."""
        return self.queries.of(self.operands[name], 1).transpose(0, 2, 3, 1, 4)

    def put(self, whole: jax.Array, rows: jax.Array) -> jax.Array:
        """The inverse of `take`."""
        return self.queries.put(whole, rows.astype(whole.dtype).transpose(0, 3, 1, 2, 4), 1)

    def take_column(self, name: str) -> jax.Array:
        """These rows of an operand that has one number for each query, as a column."""
        return self.queries.of(self.operands[name], 3)[..., None]

    def put_column(self, whole: jax.Array, column: jax.Array) -> jax.Array:
        return self.queries.put(whole, column[..., 0], 3)

    def for_each_tile(
        self, query: jax.Array, step: Callable[[Carry, "Tile"], Carry], carry: Carry
    ) -> Carry:
        """Thread `carry` through `step`, over the tiles that are not wholly hidden."""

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
        return Visibility(self.options, self.operands).within(self.queries, self.keys)

    def where_visible(self, scores: jax.Array, otherwise: float) -> jax.Array:
        return scores if self.visible is None else jnp.where(self.visible, scores, otherwise)

    def take(self, name: str) -> jax.Array:
        """These rows of an operand that is shaped like the key, with zeros for those unseen.

        A weight of zero alone would not keep a NaN out of a product.
        """
        rows = self.keys.of(self.operands[name], 1).transpose(0, 2, 1, 3)
        if self.visible is None or not Visibility(self.options, self.operands).may_hide_keys:
            return rows
        return jnp.where(seen_keys(self.visible), rows, 0)

    def take_scores(self, whole: jax.Array) -> jax.Array:
        """This tile of an array that broadcasts to the scores."""
        if self.queries.start is None and self.keys.start is None:
            return whole
        starts, sizes = self._window(whole)
        return lax.dynamic_slice(whole, starts, sizes, allow_negative_indices=False)

    def add_scores(self, whole: jax.Array, scores: jax.Array) -> jax.Array:
        """The transpose of `take_scores`, added to `whole`."""
        broadcast_axes = tuple(axis for axis, size in enumerate(whole.shape) if size == 1)
        part = self.take_scores(whole) + scores.sum(broadcast_axes, keepdims=True)
        starts, _ = self._window(whole)
        return lax.dynamic_update_slice(whole, part, starts, allow_negative_indices=False)

    def _window(self, whole: jax.Array) -> tuple[list[Any], list[Any]]:
        starts, sizes = [jnp.int32(0)] * whole.ndim, list(whole.shape)
        for axis, block in ((3, self.queries), (4, self.keys)):
            if block.start is not None and sizes[axis] != 1:
                starts[axis], sizes[axis] = block.start, block.size
        return starts, sizes

    @cached_property
    def capped(self) -> jax.Array:
        """The scaled products of queries and keys, after the soft cap."""
        key, cap = self.take("key"), self.options.soft_cap
        factor = self.options.scale / (cap or 1)
        # Scaling the keys saves a pass over the scores, but in half precision it would round them.
        if key.dtype == accumulator_dtype(key.dtype) and self.keys.start is not None:
            products = self.match(self.query, key * factor)
        else:
            products = self.match(self.query, key) * factor
        return products if cap is None else jnp.tanh(products) * cap

    def logits(self) -> jax.Array:
        """What the softmax is taken of: `-inf`, or the call's fill, where hidden."""
        logits = self.capped
        if "bias" in self.operands:
            bias = self.take_scores(self.operands["bias"]).astype(logits.dtype)
            dtype = self.options.bias_sum_dtype if isinstance(self.options, FilledOptions) else None
            logits = add_bias(logits, bias, dtype)
        if self.options.fill is None:
            return self.where_visible(logits, -jnp.inf)
        logits = self.where_visible(logits, self.options.fill)
        for block, shape in ((self.queries, (1, 1, 1, -1, 1)), (self.keys, (1, 1, 1, 1, -1))):
            if block.first_new is not None:  # What two blocks share must count once.
                is_new = block.indices().reshape(shape) >= block.first_new
                logits = jnp.where(is_new, logits, -jnp.inf)
        return logits

    def through_cap(self, change: jax.Array) -> jax.Array:
        """`change` times the slope of the soft cap."""
        cap = self.options.soft_cap
        return change if cap is None else change * (1 - jnp.square(self.capped / cap))

    def match(self, by_query: jax.Array, by_key: jax.Array) -> jax.Array:
        """The dot product of each query's vector with each key's."""
        return self._product("bkgtd,bksd->bkgts", by_query, by_key)

    def sum_over_keys(self, scores: jax.Array, by_key: jax.Array) -> jax.Array:
        return self._product("bkgts,bksd->bkgtd", scores.astype(by_key.dtype), by_key)

    def add_sum_over_queries(
        self, whole: jax.Array, scores: jax.Array, by_query: jax.Array
    ) -> jax.Array:
        """`whole`, which is shaped like the key, plus this tile's share."""
        # With the scores on the right, it is the small arrays that get transposed.
        part = self._product("bkgtd,bkgts->bkds", by_query, scores.astype(by_query.dtype))
        part = part.transpose(0, 3, 1, 2)
        if self.visible is not None and Visibility(self.options, self.operands).may_hide_keys:
            part = jnp.where(seen_keys(self.visible).transpose(0, 2, 1, 3), part, 0)
        return self.keys.put(whole, self.keys.of(whole, 1) + part, 1)

    def _product(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        dtype, precision = accumulator_dtype(left.dtype), self.options.precision
        return jnp.einsum(
            subscripts, left, right, precision=precision, preferred_element_type=dtype
        )
