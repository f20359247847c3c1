"""BPE on an accelerator: a piece to a lane, and one merge in every piece in each round.

A piece's symbols are a doubly linked list in int32[slots, lanes] arrays. The symbol at byte `i` is
in slot `i + 1`, and the slots at both ends are empty. A round is a few launches, and reads nothing
back to the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import materialize, put, take
from jaxops.text.stages.models.bpe_merges import NO_MERGE, Merges

_SLOT_BITS = 9
_SLOT_MASK = (1 << _SLOT_BITS) - 1
# Testing whether any piece can still merge is a wait for the host, so it is done only this often.
# Pieces that cannot need more rounds than this are never tested.
_ROUNDS_PER_TEST = 15


class _Lists(NamedTuple):
    ids: jax.Array  # `id << _SLOT_BITS | the previous slot`; negative where there is no symbol
    # `rank << _SLOT_BITS | the next slot`, with the rank of this symbol and that one. So the
    # minimum over the slots is the leftmost pair of the lowest rank.
    ranks: jax.Array


def merge_in_rounds(
    merges: Merges,
    symbol_at: Callable[[jax.Array], jax.Array],
    at_every_byte: bool,
    longest: int,
    starts: jax.Array,
    lengths: jax.Array,
    tokens: jax.Array,
) -> jax.Array:
    """Write to int32[size] `tokens` the tokens of pieces of up to `longest` bytes.

    `starts` and `lengths` are int32[lanes]. If a symbol starts `at_every_byte`, linking them
    needs no search.
    """
    slots = lax.broadcasted_iota(jnp.int32, (longest + 2, starts.size), 0)
    positions = starts[None] + slots - 1
    symbols = materialize(
        jnp.where((slots > 0) & (slots <= lengths[None]), symbol_at(positions), -1)
    )
    if at_every_byte:
        previous, following = jnp.maximum(slots - 1, 0), jnp.minimum(slots + 1, longest + 1)
        following_symbols = jnp.pad(symbols[1:], ((0, 1), (0, 0)), constant_values=-1)
    else:
        previous = lax.cummax(jnp.roll(jnp.where(symbols >= 0, slots, 0), 1, axis=0))
        later = jnp.roll(jnp.where(symbols >= 0, slots, longest + 1), -1, axis=0)
        following = lax.cummin(later, reverse=True)
        following_symbols = _read(symbols, following)
    ranks = merges.ranks.get(symbols, following_symbols)
    lists = _Lists(symbols << _SLOT_BITS | previous, ranks << _SLOT_BITS | following)

    def run_rounds(lists: _Lists) -> _Lists:
        return lax.fori_loop(
            0, _ROUNDS_PER_TEST, lambda _, lists: _merge_once(merges, lists), lists
        )

    if longest - 1 <= _ROUNDS_PER_TEST:
        lists = run_rounds(lists)
    else:
        lists = lax.while_loop(
            lambda lists: lists.ranks.min() >> _SLOT_BITS != NO_MERGE, run_rounds, lists
        )
    return put(tokens, positions, lists.ids >> _SLOT_BITS, where=lists.ids >= 0)


def _read(array: jax.Array, slots: jax.Array) -> jax.Array:
    """Of int32[slots, lanes] `array`, the entries at int32[..., lanes] `slots` in each lane."""
    lanes = lax.broadcasted_iota(jnp.int32, slots.shape, slots.ndim - 1)
    return take(array.reshape(-1), slots * array.shape[1] + lanes)


def _merge_once(merges: Merges, lists: _Lists) -> _Lists:
    best = lists.ranks.min(axis=0)
    rank, absorbed = best >> _SLOT_BITS, best & _SLOT_MASK
    second, right = _read(lists.ids, absorbed), _read(lists.ranks, absorbed) & _SLOT_MASK
    first = _read(lists.ids, at := second & _SLOT_MASK)
    left = first & _SLOT_MASK
    left_id, right_id = (_read(lists.ids, slot) >> _SLOT_BITS for slot in (left, right))
    merged = merges.result(
        jnp.where(rank == NO_MERGE, 0, rank), lambda: (first >> _SLOT_BITS, second >> _SLOT_BITS)
    )

    # Each change is a slot, its new id and its new rank, where None leaves it as it is.
    changes = materialize(
        [
            (left, None, merges.ranks.get(left_id, merged) << _SLOT_BITS | at),
            (
                at,
                merged << _SLOT_BITS | left,
                merges.ranks.get(merged, right_id) << _SLOT_BITS | right,
            ),
            (right, right_id << _SLOT_BITS | at, None),
            (absorbed, None, None),
        ]
    )
    slots = lax.broadcasted_iota(jnp.int32, lists.ids.shape, 0)
    slots = jnp.where(rank[None] == NO_MERGE, -1, slots)
    ids, ranks = lists
    for slot, new_id, new_rank in changes:
        ids = ids if new_id is None else jnp.where(slots == slot[None], new_id[None], ids)
        ranks = ranks if new_rank is None else jnp.where(slots == slot[None], new_rank[None], ranks)
    is_absorbed = slots == changes[-1][0][None]
    return _Lists(
        jnp.where(is_absorbed, -1 << _SLOT_BITS, ids),
        jnp.where(is_absorbed, NO_MERGE << _SLOT_BITS, ranks),
    )
