"""The table of merges, and merging short pieces side by side.

Pieces are laid out [slot, lane]. A symbol stays in the slot of its first byte. Its cell holds the
slot above the id, so one minimum finds a neighbour and what it is. Empty cells are -1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import fold, on_cpu, once, put, read_chunk, take
from jaxops.text.core.stream import ID_BITS, NO_TOKEN
from jaxops.text.core.struct import Array, struct
from jaxops.text.tables.hash_table import HashTable

NO_MERGE = (1 << ID_BITS) - 1  # The rank of a pair that does not merge.
_ID_MASK = (1 << ID_BITS) - 1
_RANK_SHIFT = 8
_FEW_SLOTS = 16


@struct
class Merges:
    ranks: HashTable  # Two ids to their rank.
    results: Array  # int32[ranks]: the id that each merge makes


def _min_over_slots(rows: jax.Array) -> jax.Array:
    """Over the slots. A few are compared one with another, which needs no reduction kernel."""
    return once(fold(lax.min, rows)) if len(rows) <= _FEW_SLOTS else rows.min(axis=0)


def _best(ranks: jax.Array) -> jax.Array:
    """The lowest rank of each lane, above its leftmost slot."""
    return _min_over_slots(ranks << _RANK_SHIFT | lax.broadcasted_iota(jnp.int32, ranks.shape, 0))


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
            return _min_over_slots(later).astype(jnp.int32)

        active = best >> _RANK_SHIFT != NO_MERGE
        at = jnp.where(active, best & (1 << _RANK_SHIFT) - 1, len(cells))
        left = ~_min_over_slots(
            jnp.where((slots < at[None]) & active[None], ~cells, 0)
        )  # The greatest.
        absorbed = cell_after(at) >> ID_BITS
        right = cell_after(absorbed)
        merged = take(merges.results, best >> _RANK_SHIFT)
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
        return carry[2].min() >> _RANK_SHIFT != NO_MERGE

    return lax.while_loop(can_merge, merge_once, (cells, ranks, _best(ranks)))[0]


_WINDOW_BITS = 4
_WINDOW = 1 << _WINDOW_BITS  # So many ranks are compared at once.
_SLOT_BITS = 9
_TOP_SIZE = 1 << _SLOT_BITS  # Up to this size, searching a level beats keeping another above it.
FLAT_BYTES = _TOP_SIZE - 2  # The longest piece whose queue has one level.

Queue = tuple[jax.Array, ...]  # The rank of each symbol with the next, then minima of windows.


class Workspace(NamedTuple):
    """A piece's symbols as a linked list, each in the slot after that of its first byte.

    The slots at both ends hold no symbol. Between pieces, every rank is `NO_MERGE`.
    """

    ids: jax.Array
    before: jax.Array
    after: jax.Array
    queue: Queue

    @classmethod
    def for_pieces_of(cls, longest: int) -> "Workspace":
        sizes = [-(-(longest + 2) // _WINDOW) * _WINDOW]
        while sizes[-1] > _TOP_SIZE:
            sizes.append(-(-sizes[-1] // _WINDOW**2) * _WINDOW)
        empty = jnp.full(sizes[0], NO_TOKEN, jnp.int32)
        queue = tuple(jnp.full(size, _entry(NO_MERGE, 0), jnp.int32) for size in sizes)
        return cls(empty, empty, empty, queue)


def _entry(rank: jax.Array | int, slot: jax.Array | int) -> Any:
    """Of two entries, the lesser has the lower rank, or else is further left."""
    return rank << _SLOT_BITS | slot & _TOP_SIZE - 1


def _window_min(level: jax.Array, window: jax.Array | int) -> jax.Array:
    return fold(lax.min, read_chunk(level, window * _WINDOW, _WINDOW))


def _with_ranks(queue: Queue, *changes: tuple[jax.Array, Any]) -> Queue:
    """Give these slots these ranks, and mend the minima above them."""
    levels: list[jax.Array] = []
    for level in queue:
        if levels:
            windows = [slot >> _WINDOW_BITS for slot, _ in changes]
            changes = tuple((each, _window_min(levels[-1], each) >> _SLOT_BITS) for each in windows)
        for slot, rank in changes:
            level = put(level, slot, _entry(rank, slot))
        levels.append(level)
    return tuple(levels)


def _lowest(queue: Queue, length: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The lowest rank, and the leftmost slot that has it."""

    def search(window: jax.Array, best: jax.Array) -> jax.Array:
        return jnp.minimum(best, _window_min(queue[-1], window))

    windows = (length >> _WINDOW_BITS * len(queue)) + 1
    best = lax.fori_loop(0, windows, search, jnp.int32(_entry(NO_MERGE, 0)))
    slot = best & _TOP_SIZE - 1
    for level in reversed(queue[:-1]):
        slot = once(slot * _WINDOW + (_window_min(level, slot) & _WINDOW - 1))
    return best >> _SLOT_BITS, slot


def merge_piece(
    merges: Merges,
    symbol_at: Callable[[jax.Array], jax.Array],
    start: jax.Array,
    length: jax.Array,
    state: tuple[jax.Array, Workspace],
) -> tuple[jax.Array, Workspace]:
    """Write the tokens of one piece, which must fit the workspace, in the stream's `tokens`."""
    tokens, space = state

    def link(count: jax.Array, carry: tuple) -> tuple:
        following, following_id, (ids, before, after, queue) = carry
        slot = length - count
        symbol = symbol_at(start + slot - 1)
        space = Workspace(
            put(ids, slot, jnp.maximum(symbol, NO_TOKEN)),
            put(before, following, slot),  # If this is no symbol, the next one puts it right.
            put(after, slot, following),
            _with_ranks(queue, (slot, merges.ranks.get(symbol, following_id))),
        )
        is_symbol = symbol >= 0
        return (
            jnp.where(is_symbol, slot, following),
            jnp.where(is_symbol, symbol, following_id),
            space,
        )

    space = space._replace(ids=put(space.ids, length + 1, NO_TOKEN))
    head, _, space = lax.fori_loop(0, length, link, (length + 1, jnp.int32(NO_TOKEN), space))
    space = space._replace(before=put(space.before, head, 0))

    def merge(carry: tuple) -> tuple:
        """Make one merge, then read all that the next needs: reads between writes cost copies."""
        _, merged, (at, absorbed, left, right), (left_id, right_id), space = carry
        queue = _with_ranks(
            space.queue,
            (absorbed, NO_MERGE),
            (left, merges.ranks.get(left_id, merged)),
            (at, merges.ranks.get(merged, right_id)),
        )
        ids = put(put(space.ids, absorbed, NO_TOKEN), at, merged)
        before, after = put(space.before, right, at), put(space.after, at, right)

        rank, at = _lowest(queue, length)
        absorbed = take(after, at)
        left, right = take(before, at), take(after, absorbed)
        return (
            rank != NO_MERGE,
            take(merges.results, rank),
            (at, absorbed, left, right),
            (take(ids, left), take(ids, right)),
            Workspace(ids, before, after, queue),
        )

    # The first round merges nothing in the first slot, so that the loop is compiled only once.
    zero, none = jnp.int32(0), jnp.int32(NO_TOKEN)
    space = lax.while_loop(lambda c: c[0], merge, (True, none, (zero,) * 4, (none,) * 2, space))[-1]

    def store(offset: jax.Array, tokens: jax.Array) -> jax.Array:
        return put(tokens, start + offset, take(space.ids, offset + 1))

    return lax.fori_loop(0, length, store, tokens), space
