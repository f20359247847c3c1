"""The merging itself: short pieces side by side, and long ones through a priority queue."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import once, put, read_chunk, take
from jaxops.text.core.stream import ID_BITS, NO_TOKEN
from jaxops.text.core.struct import Array, struct
from jaxops.text.models.pieces import SortedPieces
from jaxops.text.tables.hash_table import HashTable

NO_MERGE = (1 << ID_BITS) - 1  # The rank of a pair that does not merge.
_ID_MASK = (1 << ID_BITS) - 1
_SLOT_BITS = 8
_FAN_OUT = 32  # Of the queue's tree. A level costs a few ops; XLA splits a wider minimum in two.


@struct
class Merges:
    ranks: HashTable  # Two ids to their rank.
    results: Array  # int32[ranks]: the id that each merge makes


def _best(ranks: jax.Array) -> jax.Array:
    """The lowest rank along the first axis, above its leftmost slot."""
    slots = lax.broadcasted_iota(jnp.int32, ranks.shape, 0)
    return (ranks << _SLOT_BITS | slots).min(axis=0)


def _slot(best: jax.Array) -> jax.Array:
    return best & (1 << _SLOT_BITS) - 1


def merge_short_pieces(
    merges: Merges,
    symbols: jax.Array,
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
        symbol = once(jnp.where(slot < lengths, take(symbols, starts + slot), -1))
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
            return later.min(axis=0).astype(jnp.int32)

        active = best >> _SLOT_BITS != NO_MERGE
        at = jnp.where(active, _slot(best), longest)
        left = jnp.where((slots < at[None]) & active[None], cells, -1).max(axis=0)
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


# The queue is a tree of minima over the stream, leaves first. The last level is one window wide.
Queue = tuple[jax.Array, ...]


def _empty_queue(size: int) -> Queue:
    windows = -(-size // _FAN_OUT)
    level = jnp.full(windows * _FAN_OUT, NO_MERGE, jnp.int32)
    return (level,) if windows == 1 else (level, *_empty_queue(windows))


def _set_ranks(queue: Queue, positions: jax.Array, ranks: jax.Array) -> Queue:
    """Change a few leaves, and the minima above them. Negative positions are skipped."""
    levels = []
    for level in queue:
        levels.append(put(level, positions, ranks))
        positions = positions // _FAN_OUT
        ranks = once(take(levels[-1].reshape(-1, _FAN_OUT), positions).min(axis=1))
    return tuple(levels)


def _lowest(queue: Queue) -> tuple[jax.Array, jax.Array]:
    """The lowest rank, and the leftmost position that has it."""
    position = jnp.int32(0)
    for level in reversed(queue):
        best = once(_best(read_chunk(level, position * _FAN_OUT, _FAN_OUT)))
        position = position * _FAN_OUT + _slot(best)
    return best >> _SLOT_BITS, position


def merge_long_pieces(
    merges: Merges, symbols: jax.Array, pieces: SortedPieces, first: jax.Array, tokens: jax.Array
) -> jax.Array:
    """Merge the pieces from `first` on, in O(n log n) for any length, one merge at a time.

    Symbols form a linked list, and pieces are independent, so one queue serves them all.
    """
    total = pieces.count_up_to(None)

    def link_piece(
        start: jax.Array, length: jax.Array, state: tuple[jax.Array, jax.Array, jax.Array, Queue]
    ) -> tuple[jax.Array, jax.Array, jax.Array, Queue]:
        def link_symbol(count: jax.Array, carry: tuple) -> tuple:
            following, (tokens, before, after, queue) = carry
            at = start + length - 1 - count
            symbol = take(symbols, at)
            rank = merges.ranks.get(symbol, jnp.where(following < 0, -1, take(symbols, following)))
            return jnp.where(symbol < 0, following, at), (
                put(tokens, at, jnp.maximum(symbol, NO_TOKEN)),
                put(before, following, at, where=symbol >= 0),
                put(after, at, following),
                _set_ranks(queue, at[None], rank[None]),
            )

        return lax.fori_loop(0, length, link_symbol, (jnp.int32(-1), state))[1]

    def next_merge(state: tuple) -> tuple:
        """All that a merge reads. Were it read between the writes, XLA would copy the arrays."""
        tokens, before, after, queue = state
        rank, at = _lowest(queue)
        absorbed = take(after, at)
        outer = jnp.stack([take(before, at), take(after, absorbed)])
        return rank, at, absorbed, outer, jnp.where(outer < 0, -1, take(tokens, outer)), state

    def merge_once(carry: tuple) -> tuple:
        rank, at, absorbed, (left, right), (left_id, right_id), state = carry
        tokens, before, after, queue = state
        merged = take(merges.results, rank)
        ranks = merges.ranks.get(jnp.stack([left_id, merged]), jnp.stack([merged, right_id]))
        queue = _set_ranks(queue, jnp.stack([left, at, absorbed]), jnp.append(ranks, NO_MERGE))
        tokens = put(tokens, jnp.stack([at, absorbed]), jnp.stack([merged, NO_TOKEN]))
        return next_merge((tokens, put(before, right[None], at), put(after, at, right), queue))

    def merge_all() -> jax.Array:
        def link(rank: jax.Array, state: tuple) -> tuple:
            return link_piece(*pieces.at(rank), state)

        unlinked = jnp.full(tokens.size, -1, jnp.int32)
        state = lax.fori_loop(
            first, total, link, (tokens, unlinked, unlinked, _empty_queue(tokens.size))
        )
        return lax.while_loop(lambda c: c[0] != NO_MERGE, merge_once, next_merge(state))[-1][0]

    return lax.cond(first < total, merge_all, lambda: tokens)
