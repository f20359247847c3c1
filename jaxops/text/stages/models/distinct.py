"""The CPU's way through the pieces that a look-up left: most short repeats are only copied."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import for_chunks, indices, once, put, take
from jaxops.text.core.native import run_if
from jaxops.text.core.stream import NO_TOKEN
from jaxops.text.stages.models.pieces import KEY_BYTES, Body, Pieces, key_reader
from jaxops.text.tables.hash_table import hash_words

_LANES = 256  # Enough to have many cache misses in flight, and few enough to stay in the cache.
SMALL_STREAM = 1 << 12  # Up to here, sorting pieces out saves less than compiling it costs.
_BYTES_A_PLACE = 64  # The queue for each length has a place for so many bytes of the stream.


class _Queues(NamedTuple):
    """The starts of short pieces, by length."""

    starts: jax.Array  # int32[KEY_BYTES + 1, capacity + 1]; the last column takes what is refused
    counts: jax.Array  # int32[KEY_BYTES + 1]

    def offer(self, start: jax.Array, length: jax.Array, wanted: jax.Array) -> tuple[Any, ...]:
        """Whether the piece was `wanted` and found a place, and the queues after that."""
        room = self.starts.shape[1] - 1
        count = once(take(self.counts, length))
        placed = wanted & (count < room)
        at = length, jnp.where(placed, count, room)
        starts = lax.dynamic_update_slice(self.starts, start[None, None], at)
        return placed, _Queues(starts, put(self.counts, length, count + placed.astype(jnp.int32)))

    def side_by_side(self, lanes: int, body: Body, state: Any) -> Any:
        """A round takes as long as its longest piece, so pieces go in order of length."""
        ends = jnp.cumsum(self.counts)

        def run_round(first: jax.Array, state: Any) -> Any:
            ranks = first + indices(lanes)
            lengths = (ranks[None] >= ends[:-1, None]).sum(axis=0, dtype=jnp.int32)
            places = lengths * self.starts.shape[1] + ranks - take(ends - self.counts, lengths)
            own = take(self.starts.ravel(), places), jnp.where(ranks < ends[-1], lengths, 0)
            return body(*once(own), state)

        return for_chunks(0, ends[-1], lanes, run_round, state)


def each_distinct_once(
    data: jax.Array,
    pieces: Pieces,
    state: tuple[jax.Array, Any],
    alone: Body,
    together: Body,
    copy_repeats: bool = True,
) -> tuple[jax.Array, Any]:
    """Tokenize `pieces`, where `state` is the stream's tokens and whatever else a model needs.

    A piece of up to `KEY_BYTES` is compared with the last that had the same hash. If it is new it
    waits to go `together` with others, one a lane. Any other piece goes `alone`.
    """
    if data.size <= SMALL_STREAM:
        return pieces.one_by_one(alone, state)
    key_of, bits = key_reader(data), min(data.size.bit_length() - 4, 20)

    def sort_out(start: jax.Array, length: jax.Array, carry: tuple) -> tuple:
        latest, queues, (tokens, scratch) = carry
        key, is_short = key_of(start, length), length <= KEY_BYTES
        slot = once(hash_words(key, 0)[0] >> 32 - bits)
        source, source_length = once(take(latest, slot))
        repeats = is_short & (source_length == length) & copy_repeats
        for word, source_word in zip(key, key_of(source, length), strict=True):
            repeats &= word == source_word
        latest = put(latest, slot, jnp.stack([jnp.where(repeats, source, start), length]))
        # Until it has its tokens, a repeat holds the position of its source, below NO_TOKEN.
        tokens = put(tokens, start, jnp.where(repeats, NO_TOKEN - 1 - source, NO_TOKEN))
        waits, queues = queues.offer(start, length, is_short & ~repeats)
        state = run_if(~(repeats | waits), lambda s: alone(start, length, s), (tokens, scratch))
        return latest, queues, state

    def copy_repeat(start: jax.Array, length: jax.Array, tokens: jax.Array) -> jax.Array:
        source = once(NO_TOKEN - 1 - take(tokens, start))

        def copy(offset: jax.Array, tokens: jax.Array) -> jax.Array:
            return put(tokens, start + offset, once(take(tokens, source + offset)))

        return lax.fori_loop(0, jnp.where(source >= 0, length, 0), copy, tokens)

    capacity = data.size // _BYTES_A_PLACE + 8
    queues = _Queues(
        jnp.zeros((KEY_BYTES + 1, capacity + 1), jnp.int32), jnp.zeros(KEY_BYTES + 1, jnp.int32)
    )
    latest = jnp.zeros((1 << bits, 2), jnp.int32)
    _, queues, state = pieces.one_by_one(sort_out, (latest, queues, state))
    tokens, scratch = queues.side_by_side(min(_LANES, capacity // 16 * 8 + 8), together, state)
    return pieces.one_by_one(copy_repeat, tokens, exact=False), scratch
