"""The table of merges, and merging short pieces side by side.

Pieces are laid out [slot, lane]. A symbol stays in the slot of its first byte. Its cell holds the
slot above the id, so one minimum finds a neighbour and what it is. Empty cells are -1.
"""

from collections.abc import Callable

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
_FEW_SLOTS = 16


@struct
class Merges:
    ranks: HashTable  # Two ids to their rank.
    results: Array  # int32[ranks]: the id that each merge makes


def _least(rows: jax.Array) -> jax.Array:
    """Over the slots. A few are compared one with another, which needs no reduction kernel."""
    return once(fold(lax.min, rows)) if len(rows) <= _FEW_SLOTS else rows.min(axis=0)


def _best(ranks: jax.Array) -> jax.Array:
    """The lowest rank of each lane, above its leftmost slot."""
    return _least(ranks << _SLOT_BITS | lax.broadcasted_iota(jnp.int32, ranks.shape, 0))


def _cells(slots: jax.Array, symbols: jax.Array) -> jax.Array:
    return jnp.where(symbols >= 0, slots << ID_BITS | symbols, -1)


def merge_side_by_side(
    merges: Merges,
    symbol_at: Callable[[jax.Array], jax.Array],
    longest: int,
    starts: jax.Array,
    lengths: jax.Array,
    tokens: jax.Array,
) -> jax.Array:
    """Write the tokens of pieces of up to `longest` bytes, making one merge a lane a round."""

    def symbols_in(slots: jax.Array, starts: jax.Array, lengths: jax.Array) -> jax.Array:
        return once(jnp.where(slots < lengths, symbol_at(starts + slots), -1))

    slots = lax.broadcasted_iota(jnp.int32, (longest, starts.size), 0)
    if not on_cpu():
        symbols = symbols_in(slots, starts[None], lengths[None])
        cells = _cells(slots, symbols)
        later = jnp.concatenate([cells[1:], jnp.full_like(cells[:1], -1)]).astype(jnp.uint32)
        following = lax.cummin(later, reverse=True).astype(jnp.int32) & _ID_MASK
        cells = _merge(merges, cells, merges.ranks.get(symbols, following))
        return put(tokens, starts[None] + slots, cells & _ID_MASK, where=cells >= 0)

    # A CPU goes through only the slots that are in use.
    used = lengths.max()

    def load_slot(count: jax.Array, carry: tuple) -> tuple:
        cells, ranks, following = carry
        slot = used - 1 - count
        symbol = symbols_in(slot, starts, lengths)
        ranks = put(ranks, slot, merges.ranks.get(symbol, following))
        return (
            put(cells, slot, _cells(slot, symbol)),
            ranks,
            jnp.where(symbol >= 0, symbol, following),
        )

    empty = jnp.full_like(slots, -1)
    carry = empty, jnp.full_like(slots, NO_MERGE), empty[0]
    cells = _merge(merges, *lax.fori_loop(0, used, load_slot, carry)[:2])

    def store_slot(slot: jax.Array, tokens: jax.Array) -> jax.Array:
        cell = take(cells, slot)
        return put(tokens, starts + slot, cell & _ID_MASK, where=cell >= 0)

    return lax.fori_loop(0, used, store_slot, tokens)


def _merge(merges: Merges, cells: jax.Array, ranks: jax.Array) -> jax.Array:
    """The cells once no merge is left. `ranks` has that of each symbol with the next."""
    slots = lax.broadcasted_iota(jnp.int32, cells.shape, 0)

    def merge_once(carry: tuple) -> tuple:
        cells, ranks, best = carry

        def cell_after(slot: jax.Array) -> jax.Array:  # Unsigned, an empty cell is the greatest.
            later = jnp.where(slots > slot[None], cells, -1).astype(jnp.uint32)
            return _least(later).astype(jnp.int32)

        active = best >> _SLOT_BITS != NO_MERGE
        at = jnp.where(active, best & (1 << _SLOT_BITS) - 1, len(cells))
        left = ~_least(jnp.where((slots < at[None]) & active[None], ~cells, 0))  # The greatest.
        absorbed = cell_after(at) >> ID_BITS
        right = cell_after(absorbed)
        merged = take(merges.results, best >> _SLOT_BITS)
        firsts = jnp.stack([left & _ID_MASK, merged])
        seconds = jnp.stack([merged, right & _ID_MASK])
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

    return lax.while_loop(can_merge, merge_once, (cells, ranks, _best(ranks)))[0]
