"""The score matrix, one tile at a time: what the forward and both derivatives are made from.

Within a tile heads come first: queries are `[batch, k, g, t, d]`, keys and values
`[batch, k, s, d]`, and scores `[batch, k, g, t, s]`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.dispatch import Operands
from jaxops.ops.arrays import accumulator_dtype
from jaxops.ops.attention.blocks import Block, Blocks, Carry, cut
from jaxops.ops.attention.options import AttentionOptions, FilledOptions, lengths_of
from jaxops.ops.attention.visibility import Visibility, seen_keys
from jaxops.ops.softmax.masked_fill import add_bias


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
