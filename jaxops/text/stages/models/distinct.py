"""Tokenizing on a CPU the pieces that the look-up missed. Repeats are copied, not redone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import State, for_range, indices, materialize, put, take
from jaxops.text.core.native import run_if
from jaxops.text.core.stream import NO_TOKEN
from jaxops.text.stages.models.pieces import KEY_BYTES, Body, Pieces, key_reader
from jaxops.text.tables.hash_table import hash_words

_LANES = 256  # Enough to overlap many cache misses, and few enough to stay in the cache.
MAX_SERIAL_BYTES = 1 << 12  # In smaller streams, finding repeats is not worth its compile time.
_BYTES_A_PLACE = 64  # Each length's queue holds one piece for this many bytes of the stream.


class _PiecesByLength(NamedTuple):
    """The start positions of short pieces, in one queue for each length."""

    starts: jax.Array  # int32[KEY_BYTES + 1, capacity + 1]; the last column takes rejected writes
    counts: jax.Array  # int32[KEY_BYTES + 1]

    def try_add(
        self, start: jax.Array, length: jax.Array, wanted: jax.Array
    ) -> tuple[jax.Array, "_PiecesByLength"]:
        """Add a piece if it is `wanted` and fits. Returns whether it was, and the new queues."""
        capacity = self.starts.shape[1] - 1
        count = materialize(take(self.counts, length))
        is_added = wanted & (count < capacity)
        at = length, jnp.where(is_added, count, capacity)
        starts = lax.dynamic_update_slice(self.starts, start[None, None], at)
        counts = put(self.counts, length, count + is_added.astype(jnp.int32))
        return is_added, _PiecesByLength(starts, counts)

    def in_parallel(self, lanes: int, body: Body[State], state: State) -> State:
        """Run `body` on batches in order of length, as each takes as long as its longest piece."""
        ends = jnp.cumsum(self.counts)

        def run_batch(first: jax.Array, state: State) -> State:
            # With the queues laid end to end, a piece's length is the number of ends before it.
            ranks = first + indices(lanes)
            lengths = (ranks[None] >= ends[:-1, None]).sum(axis=0, dtype=jnp.int32)
            slots = lengths * self.starts.shape[1] + ranks - take(ends - self.counts, lengths)
            batch = take(self.starts.ravel(), slots), jnp.where(ranks < ends[-1], lengths, 0)
            return body(*materialize(batch), state)

        return for_range(0, ends[-1], lanes, run_batch, state)


def tokenize_deduplicated(
    data: jax.Array,
    pieces: Pieces,
    state: tuple[jax.Array, State],
    tokenize_one: Body,
    tokenize_batch: Body,
    copy_repeats: bool = True,
) -> tuple[jax.Array, State]:
    """Tokenize `pieces`. `state` is the int32[size] tokens, and any scratch space of the model's.

    A piece of up to `KEY_BYTES` is compared with the last one that had the same hash. If they are
    equal, its tokens are copied at the end. If not, it is queued for `tokenize_batch`. Longer
    pieces, and those whose queue is full, go to `tokenize_one` at once.
    """
    if data.size <= MAX_SERIAL_BYTES:
        return pieces.serially(tokenize_one, state)
    key_of, bits = key_reader(data), min(data.size.bit_length() - 4, 20)

    def classify(start: jax.Array, length: jax.Array, carry: tuple) -> tuple:
        last_seen, queued, (tokens, scratch) = carry
        key, is_short = key_of(start, length), length <= KEY_BYTES
        slot = materialize(hash_words(key, 0)[0] >> 32 - bits)
        source, source_length = materialize(take(last_seen, slot))
        repeats = is_short & (source_length == length) & copy_repeats
        for word, source_word in zip(key, key_of(source, length), strict=True):
            repeats &= word == source_word
        last_seen = put(last_seen, slot, jnp.stack([jnp.where(repeats, source, start), length]))
        # Until it is copied, a repeat stores its source's position as a value below NO_TOKEN.
        tokens = put(tokens, start, jnp.where(repeats, NO_TOKEN - 1 - source, NO_TOKEN))
        is_queued, queued = queued.try_add(start, length, is_short & ~repeats)
        state = run_if(
            ~(repeats | is_queued), lambda s: tokenize_one(start, length, s), (tokens, scratch)
        )
        return last_seen, queued, state

    def copy_repeat(start: jax.Array, length: jax.Array, tokens: jax.Array) -> jax.Array:
        source = materialize(NO_TOKEN - 1 - take(tokens, start))

        def copy(offset: jax.Array, tokens: jax.Array) -> jax.Array:
            return put(tokens, start + offset, materialize(take(tokens, source + offset)))

        return lax.fori_loop(0, jnp.where(source >= 0, length, 0), copy, tokens)

    capacity = data.size // _BYTES_A_PLACE + 8
    queued = _PiecesByLength(
        jnp.zeros((KEY_BYTES + 1, capacity + 1), jnp.int32), jnp.zeros(KEY_BYTES + 1, jnp.int32)
    )
    last_seen = jnp.zeros((1 << bits, 2), jnp.int32)
    _, queued, state = pieces.serially(classify, (last_seen, queued, state))
    tokens, scratch = queued.in_parallel(min(_LANES, capacity // 16 * 8 + 8), tokenize_batch, state)
    return pieces.serially(copy_repeat, tokens, exact=False), scratch
