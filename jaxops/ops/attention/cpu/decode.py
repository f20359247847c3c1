"""A few queries against a KV cache, in time that follows how much of it each row can see.

Only one block of the cache is ever sliced, converted or transposed. Anything done to the whole of
it, even a reshape, makes XLA copy the cache in a loop that also updates it.
"""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.dispatch import Operands, Results
from jaxops.ops.arrays import widened
from jaxops.ops.attention import xla
from jaxops.ops.attention.cpu.rows import map_rows, span_of
from jaxops.ops.attention.options import AttentionOptions, sequence_lengths
from jaxops.ops.attention.tiles import Block, Blocks, Strip, Tile, Visibility, used_keys

_MAX_QUERIES = 64
_BLOCK_SIZE = 256  # Larger blocks leave the L2 cache, and read more slots that are not filled.


def suits(options: AttentionOptions, types: Operands) -> bool:
    queries, keys = sequence_lengths(types)
    return queries <= _MAX_QUERIES and keys > _BLOCK_SIZE


def forward(options: AttentionOptions, operands: Operands) -> Results:
    queries, keys = sequence_lengths(operands)
    blocks = Blocks.of_at_most(_BLOCK_SIZE, keys)

    def of_row(own: Operands, row: jax.Array) -> Results:
        strip = Strip(options, own, Block(queries), blocks, None)
        query = widened(strip.take("query"))

        def accumulate(index: jax.Array, softmax: Results) -> Results:
            tile = _CacheTile(options, own, query, strip.queries, blocks[index], row)
            return xla.accumulate_tile(softmax, tile)

        first, end = _visible_blocks(Visibility(options, own), blocks)
        softmax = lax.fori_loop(first, end, accumulate, xla.no_keys_yet(query, own))
        return xla.put_results(xla.zero_results(own), strip, softmax, may_have_empty_rows=True)

    return map_rows(of_row, operands, whole=("key", "value"))


def _visible_blocks(visibility: Visibility, blocks: Blocks) -> tuple[jax.Array, jax.Array]:
    """The first block of keys that one row needs, and the end of the last."""
    queries, _ = sequence_lengths(visibility.operands)
    table = visibility.needed_tiles(Blocks(queries, queries, 1), blocks)
    needed = jnp.ones(blocks.count, bool) if table is None else table[0]
    if (mask := visibility.operands.get("mask")) is not None and mask.shape[-1] > 1:
        needed &= blocks.stacked(mask.any((1, 2, 3)), fill=False)[0].any(1)
    return span_of(needed, blocks)


@dataclass(frozen=True)
class _CacheTile(Tile):
    """A tile of one `row`. Among its operands, keys and values still have the whole batch."""

    row: jax.Array

    def take(self, name: str) -> jax.Array:
        assert self.keys.start is not None
        cache, zero = self.operands[name], jnp.int32(0)
        corner, shape = (
            (self.row, self.keys.start, zero, zero),
            (1, self.keys.size, *cache.shape[2:]),
        )
        block = lax.dynamic_slice(cache, corner, shape, allow_negative_indices=False)
        block = block.transpose(0, 2, 1, 3).astype(self.query.dtype)
        if name == "value" and self.visible is not None:  # A hidden key's logit is replaced anyway.
            block = jnp.where(used_keys(self.visible), block, 0)
        return lax.optimization_barrier(block)

    @cached_property
    def capped_products(self) -> jax.Array:
        """XLA:CPU repacks the right operand of each product, so the keys go on the left."""
        cap, (_, key_heads, group, queries, size) = self.options.soft_cap, self.query.shape
        query = self.query.reshape(key_heads, -1, size).mT * (self.options.scale / (cap or 1))
        # The barriers keep XLA from swapping the operands back.
        products = self._product(
            "ksd,kdq->ksq", self.take("key")[0], lax.optimization_barrier(query)
        )
        products = lax.optimization_barrier(products).mT.reshape(1, key_heads, group, queries, -1)
        return products if cap is None else jnp.tanh(products) * cap
