"""Merging one piece at a time through a priority queue, in O(n log n) for any length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import fold, once, put, read_chunk, take
from jaxops.text.core.stream import NO_TOKEN
from jaxops.text.stages.models.bpe_merge import NO_MERGE, Merges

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


def _least(level: jax.Array, window: jax.Array | int) -> jax.Array:
    return fold(lax.min, read_chunk(level, window * _WINDOW, _WINDOW))


def _with_ranks(queue: Queue, *changes: tuple[jax.Array, Any]) -> Queue:
    """Give these slots these ranks, and mend the minima above them."""
    levels: list[jax.Array] = []
    for level in queue:
        if levels:
            windows = [slot >> _WINDOW_BITS for slot, _ in changes]
            changes = tuple((each, _least(levels[-1], each) >> _SLOT_BITS) for each in windows)
        for slot, rank in changes:
            level = put(level, slot, _entry(rank, slot))
        levels.append(level)
    return tuple(levels)


def _lowest(queue: Queue, length: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The lowest rank, and the leftmost slot that has it."""

    def search(window: jax.Array, best: jax.Array) -> jax.Array:
        return jnp.minimum(best, _least(queue[-1], window))

    windows = (length >> _WINDOW_BITS * len(queue)) + 1
    best = lax.fori_loop(0, windows, search, jnp.int32(_entry(NO_MERGE, 0)))
    slot = best & _TOP_SIZE - 1
    for level in reversed(queue[:-1]):
        slot = once(slot * _WINDOW + (_least(level, slot) & _WINDOW - 1))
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
