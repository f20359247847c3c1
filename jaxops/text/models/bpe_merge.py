"""The table of merges, and merging short pieces side by side."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import fold, on_cpu, once, put, take
from jaxops.text.core.stream import ID_BITS
from jaxops.text.core.struct import Array, struct
from jaxops.text.tables.hash_table import HashTable

NO_MERGE = (1 << ID_BITS) - 1  # The rank of a pair that does not merge.
_ID_MASK = (1 << ID_BITS) - 1
_SLOT_BITS = 8


@struct
class Merges:
    ranks: HashTable  # Two ids to their rank.
    results: Array  # int32[ranks]: the id that each merge makes


def _over_slots(combine: Callable[[Any, Any], Any], rows: jax.Array) -> jax.Array:
    if on_cpu():
        return once(fold(combine, rows))
    return rows.min(axis=0) if combine is lax.min else rows.max(axis=0)


def _best(ranks: jax.Array) -> jax.Array:
    """The lowest rank along the first axis, above its leftmost slot."""
    slots = lax.broadcasted_iota(jnp.int32, ranks.shape, 0)
    return _over_slots(lax.min, ranks << _SLOT_BITS | slots)


def _slot(best: jax.Array) -> jax.Array:
    return best & (1 << _SLOT_BITS) - 1


def merge_side_by_side(
    merges: Merges,
    symbol_at: Callable[[jax.Array], jax.Array],
    longest: int,
    starts: jax.Array,
    lengths: jax.Array,
    tokens: jax.Array,
) -> jax.Array:
    """Merge pieces of up to `longest` bytes, laid out [slot, lane], one merge a lane a round.

    A symbol stays in the slot of its first byte. Its cell holds the slot above the id, so one
    `min` or `max` finds a neighbour and what it is. Empty cells are -1.
    """
    shape = longest, starts.size
    slots = lax.broadcasted_iota(jnp.int32, shape, 0)
    used = lengths.max()

    def load_slot(count: jax.Array, carry: tuple) -> tuple:
        cells, ranks, following = carry
        slot = used - 1 - count
        symbol = once(jnp.where(slot < lengths, symbol_at(starts + slot), -1))
        cells = put(cells, slot, jnp.where(symbol >= 0, slot << ID_BITS | symbol, -1))
        ranks = put(ranks, slot, merges.ranks.get(symbol, following))
        return cells, ranks, jnp.where(symbol >= 0, symbol, following)

    empty = jnp.full(shape, -1, jnp.int32)
    carry = empty, jnp.full(shape, NO_MERGE, jnp.int32), empty[0]
    cells, ranks, _ = lax.fori_loop(0, used, load_slot, carry)

    def merge_once(carry: tuple) -> tuple:
        cells, ranks, best = carry

        def cell_after(slot: jax.Array) -> jax.Array:  # Unsigned, an empty cell is the greatest.
            later = jnp.where(slots > slot[None], cells, -1).astype(jnp.uint32)
            return _over_slots(lax.min, later).astype(jnp.int32)

        active = best >> _SLOT_BITS != NO_MERGE
        at = jnp.where(active, _slot(best), longest)
        left = _over_slots(lax.max, jnp.where((slots < at[None]) & active[None], cells, -1))
        absorbed = cell_after(at) >> ID_BITS
        right = cell_after(absorbed)
        merged = take(merges.results, best >> _SLOT_BITS)
        firsts, seconds = (
            jnp.stack([left & _ID_MASK, merged]),
            jnp.stack([merged, right & _ID_MASK]),
        )
        left_rank, right_rank = once(merges.ranks.get(*once((firsts, seconds))))

        is_merged, is_absorbed = slots == at[None], slots == absorbed[None]
        cells = jnp.where(
            is_merged, (at << ID_BITS | merged)[None], jnp.where(is_absorbed, -1, cells)
        )
        ranks = jnp.where(slots == (left >> ID_BITS)[None], left_rank[None], ranks)
        ranks = once(
            jnp.where(is_merged, right_rank[None], jnp.where(is_absorbed, NO_MERGE, ranks))
        )
        return cells, ranks, _best(ranks)

    def can_merge(carry: tuple) -> jax.Array:
        return carry[2].min() >> _SLOT_BITS != NO_MERGE

    cells = lax.while_loop(can_merge, merge_once, (cells, ranks, _best(ranks)))[0]

    def store_slot(slot: jax.Array, tokens: jax.Array) -> jax.Array:
        cell = take(cells, slot)
        return put(tokens, starts + slot, cell & _ID_MASK, where=cell >= 0)

    return lax.fori_loop(0, used, store_slot, tokens)
