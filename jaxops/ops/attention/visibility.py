"""Which keys each query sees: exactly within a tile, and roughly from tile to tile."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.dispatch import Operands
from jaxops.ops.attention.blocks import Block, Blocks
from jaxops.ops.attention.options import AttentionOptions, lengths_of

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
