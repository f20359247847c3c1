"""Two ways to apply BPE's merges to pieces.

`merge_in_parallel` takes many short pieces on a CPU, and makes one merge in each per iteration.
`merge_piece` takes one piece of any length through a priority queue, in O(n log n).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core.arrays import materialize, put, read_slice, reduce_by_halves, take
from jaxops.text.core.stream import ID_BITS, NO_TOKEN
from jaxops.text.core.struct import Array, struct
from jaxops.text.tables.hash_table import HashTable

NO_MERGE = (1 << ID_BITS) - 1  # The rank of a pair that does not merge.
_ID_MASK = (1 << ID_BITS) - 1


@struct
class Merges:
    ranks: HashTable  # Two ids to their rank.
    # The id that each merge makes: int32[ranks], or by its two ids if one rank makes several.
    results: Array | HashTable

    @classmethod
    def build(cls, merges: np.ndarray, ranks: np.ndarray) -> "Merges":
        """`merges` is [merges, 3]: the ids of a pair, which is listed once, and of its result."""
        table = HashTable.build(merges[:, :2], ranks, missing=NO_MERGE)
        results = np.zeros(ranks.max(initial=0) + 1, np.int32)
        results[ranks] = merges[:, 2]
        if (results[ranks] == merges[:, 2]).all():
            return cls(table, results)
        return cls(table, HashTable.build(merges[:, :2], merges[:, 2], missing=0))

    def result(
        self, rank: jax.Array, parts: Callable[[], tuple[jax.Array, jax.Array]]
    ) -> jax.Array:
        """The id that a merge makes. `parts` gives its two ids, which most tables do not need."""
        if isinstance(self.results, HashTable):
            return materialize(self.results.get(*materialize(parts())))
        return take(self.results, rank)


# Short pieces, in parallel. Arrays are [slots, lanes]: a lane is a piece and a slot is one of its
# bytes. A symbol stays in the slot of its first byte, as the *cell* `slot << ID_BITS | id`. So one
# minimum or maximum over slots finds both where a neighbour is and its id. Empty cells are -1.

_RANK_SHIFT = 8  # Leaves room for a slot below a rank.


def _min_over_slots(rows: jax.Array) -> jax.Array:
    """`rows.min(axis=0)`, compared elementwise, which saves a reduction kernel."""
    return materialize(reduce_by_halves(lax.min, rows))


def _best_merge(ranks: jax.Array) -> jax.Array:
    """int32[lanes]: `rank << _RANK_SHIFT | slot` of the leftmost pair with the lowest rank."""
    return _min_over_slots(ranks << _RANK_SHIFT | lax.broadcasted_iota(jnp.int32, ranks.shape, 0))


def _cells(slots: jax.Array, symbols: jax.Array) -> jax.Array:
    return jnp.where(symbols >= 0, slots << ID_BITS | symbols, -1)


def merge_in_parallel(
    merges: Merges,
    symbol_at: Callable[[jax.Array], jax.Array],
    longest: int,
    starts: jax.Array,
    lengths: jax.Array,
    tokens: jax.Array,
) -> jax.Array:
    """Write to int32[size] `tokens` the tokens of pieces of up to `longest` bytes.

    `starts` and `lengths` are int32[lanes].
    """

    def symbols_in(slots: jax.Array, starts: jax.Array, lengths: jax.Array) -> jax.Array:
        return materialize(jnp.where(slots < lengths, symbol_at(starts + slots), -1))

    slots = lax.broadcasted_iota(jnp.int32, (longest, starts.size), 0)
    # It loads and stores only as many slots as the longest piece has.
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
    cells = _merge_cells(merges, *lax.fori_loop(0, used, load_slot, carry)[:2])

    def store_slot(slot: jax.Array, tokens: jax.Array) -> jax.Array:
        cell = take(cells, slot)
        return put(tokens, starts + slot, cell & _ID_MASK, where=cell >= 0)

    return lax.fori_loop(0, used, store_slot, tokens)


def _merge_cells(merges: Merges, cells: jax.Array, ranks: jax.Array) -> jax.Array:
    """Merge until no pair is left. `ranks[slot]` is the rank of that symbol and the next one."""
    slots = lax.broadcasted_iota(jnp.int32, cells.shape, 0)

    def merge_once(carry: tuple) -> tuple:
        cells, ranks, best = carry

        def cell_after(slot: jax.Array) -> jax.Array:  # As unsigned, an empty cell is the largest.
            later = jnp.where(slots > slot[None], cells, -1).astype(jnp.uint32)
            return _min_over_slots(later).astype(jnp.int32)

        active = best >> _RANK_SHIFT != NO_MERGE
        at = jnp.where(active, best & (1 << _RANK_SHIFT) - 1, len(cells))
        left = ~_min_over_slots(
            jnp.where((slots < at[None]) & active[None], ~cells, 0)
        )  # A maximum.
        second = cell_after(at)
        absorbed = second >> ID_BITS
        right = cell_after(absorbed)
        merged = merges.result(
            best >> _RANK_SHIFT, lambda: (cell_after(at - 1) & _ID_MASK, second & _ID_MASK)
        )
        firsts = jnp.stack([left & _ID_MASK, merged])
        seconds = jnp.stack([merged, right & _ID_MASK])
        left_rank, right_rank = materialize(merges.ranks.get(*materialize((firsts, seconds))))

        is_merged, is_absorbed = slots == at[None], slots == absorbed[None]
        cells = jnp.where(
            is_merged, (at << ID_BITS | merged)[None], jnp.where(is_absorbed, -1, cells)
        )
        ranks = jnp.where(slots == (left >> ID_BITS)[None], left_rank[None], ranks)
        ranks = materialize(
            jnp.where(is_merged, right_rank[None], jnp.where(is_absorbed, NO_MERGE, ranks))
        )
        return cells, ranks, _best_merge(ranks)

    def can_merge(carry: tuple) -> jax.Array:
        return carry[2].min() >> _RANK_SHIFT != NO_MERGE

    return lax.while_loop(can_merge, merge_once, (cells, ranks, _best_merge(ranks)))[0]


# One piece, through a priority queue. The queue is a tournament tree: level 0 has the rank of each
# symbol with the next, and an entry of a higher level is the minimum of a window of the one below.

_WINDOW_BITS = 4
_WINDOW = 1 << _WINDOW_BITS  # Ranks that are compared at once.
_SLOT_BITS = 9
_TOP_SIZE = 1 << _SLOT_BITS  # Up to this size, scanning a level is faster than adding another.
MAX_ONE_LEVEL_BYTES = _TOP_SIZE - 2  # The longest piece whose queue has one level.

Queue = tuple[jax.Array, ...]  # The levels, from the bottom up.


class Workspace(NamedTuple):
    """A piece's symbols as a doubly linked list. The symbol at byte `i` is in slot `i + 1`.

    The slots at both ends are sentinels. Between pieces, every rank is `NO_MERGE`.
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
        queue = tuple(jnp.full(size, _queue_entry(NO_MERGE, 0), jnp.int32) for size in sizes)
        return cls(empty, empty, empty, queue)


def _queue_entry(rank: jax.Array | int, slot: jax.Array | int) -> jax.Array | int:
    """Pack a rank and a slot, so that the minimum is the lowest rank and then the leftmost."""
    return rank << _SLOT_BITS | slot & _TOP_SIZE - 1


def _window_min(level: jax.Array, window: jax.Array | int) -> jax.Array:
    return reduce_by_halves(lax.min, read_slice(level, window * _WINDOW, _WINDOW))


def _with_ranks(queue: Queue, *changes: tuple[jax.Array, jax.Array | int]) -> Queue:
    """Apply `(slot, rank)` changes to level 0, and update the minima above them."""
    levels: list[jax.Array] = []
    for level in queue:
        if levels:
            windows = [slot >> _WINDOW_BITS for slot, _ in changes]
            changes = tuple((each, _window_min(levels[-1], each) >> _SLOT_BITS) for each in windows)
        for slot, rank in changes:
            level = put(level, slot, _queue_entry(rank, slot))
        levels.append(level)
    return tuple(levels)


def _lowest_rank(queue: Queue, length: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The lowest rank, and the leftmost slot that has it."""

    def search(window: jax.Array, best: jax.Array) -> jax.Array:
        return jnp.minimum(best, _window_min(queue[-1], window))

    windows = (length >> _WINDOW_BITS * len(queue)) + 1
    best = lax.fori_loop(0, windows, search, jnp.int32(_queue_entry(NO_MERGE, 0)))
    slot = best & _TOP_SIZE - 1
    for level in reversed(queue[:-1]):
        slot = materialize(slot * _WINDOW + (_window_min(level, slot) & _WINDOW - 1))
    return best >> _SLOT_BITS, slot


def merge_piece(
    merges: Merges,
    symbol_at: Callable[[jax.Array], jax.Array],
    start: jax.Array,
    length: jax.Array,
    state: tuple[jax.Array, Workspace],
) -> tuple[jax.Array, Workspace]:
    """Merge one piece, which must fit the workspace. `state` is the tokens and the workspace."""
    tokens, workspace = state

    def link(count: jax.Array, carry: tuple) -> tuple:
        """Add one byte to the list, going from the end of the piece to its start."""
        following, following_id, (ids, before, after, queue) = carry
        slot = length - count
        symbol = symbol_at(start + slot - 1)
        workspace = Workspace(
            put(ids, slot, jnp.maximum(symbol, NO_TOKEN)),
            put(before, following, slot),  # If no symbol starts here, this is overwritten.
            put(after, slot, following),
            _with_ranks(queue, (slot, merges.ranks.get(symbol, following_id))),
        )
        is_symbol = symbol >= 0
        return (
            jnp.where(is_symbol, slot, following),
            jnp.where(is_symbol, symbol, following_id),
            workspace,
        )

    workspace = workspace._replace(ids=put(workspace.ids, length + 1, NO_TOKEN))
    head, _, workspace = lax.fori_loop(
        0, length, link, (length + 1, jnp.int32(NO_TOKEN), workspace)
    )
    workspace = workspace._replace(before=put(workspace.before, head, 0))

    def merge(carry: tuple) -> tuple:
        """Make one merge, then read what the next needs. A read between writes causes a copy."""
        _, merged, (at, absorbed, left, right), (left_id, right_id), workspace = carry
        queue = _with_ranks(
            workspace.queue,
            (absorbed, NO_MERGE),
            (left, merges.ranks.get(left_id, merged)),
            (at, merges.ranks.get(merged, right_id)),
        )
        ids = put(put(workspace.ids, absorbed, NO_TOKEN), at, merged)
        before, after = put(workspace.before, right, at), put(workspace.after, at, right)

        rank, at = _lowest_rank(queue, length)
        absorbed = take(after, at)
        left, right = take(before, at), take(after, absorbed)
        return (
            rank != NO_MERGE,
            merges.result(rank, lambda: (take(ids, at), take(ids, absorbed))),
            (at, absorbed, left, right),
            (take(ids, left), take(ids, right)),
            Workspace(ids, before, after, queue),
        )

    # The first iteration is a dummy merge in slot 0. It finds the first real one, so that the
    # search is compiled only once.
    zero, none = jnp.int32(0), jnp.int32(NO_TOKEN)
    workspace = lax.while_loop(
        lambda c: c[0], merge, (True, none, (zero,) * 4, (none,) * 2, workspace)
    )[-1]

    def store(offset: jax.Array, tokens: jax.Array) -> jax.Array:
        return put(tokens, start + offset, take(workspace.ids, offset + 1))

    return lax.fori_loop(0, length, store, tokens), workspace
