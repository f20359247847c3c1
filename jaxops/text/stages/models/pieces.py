"""What the models share: looping over pieces, and looking up those that are a single token.

A CPU visits pieces serially. An accelerator takes them in parallel, one piece to a lane.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core.arrays import (
    MARGIN,
    State,
    for_range,
    indices,
    lane_count,
    materialize,
    neighbours,
    on_cpu,
    put,
    read_slice,
    take,
    with_margins,
)
from jaxops.text.core.keys import KEY_BYTES, keys_everywhere, read_key
from jaxops.text.core.native import WORD, for_each_run, lowest_bit, run_if
from jaxops.text.core.scans import next_marked, pack_bits, positions_of
from jaxops.text.core.stream import GAP, NO_TOKEN
from jaxops.text.core.struct import Array, struct
from jaxops.text.tables.hash_table import HashTable, hash_words
from jaxops.text.tables.trie import Trie

# `body(starts, lengths, state)` returns the next state. In a serial loop `starts` and `lengths` are
# scalars. In a parallel one they are int32[lanes], with a length of 0 in unused lanes.
Body = Callable[[jax.Array, jax.Array, State], State]


class Bucket(NamedTuple):
    """The pieces of up to `longest` bytes that no earlier bucket takes, and what to run on them."""

    longest: int | None
    bytes_per_lane: int  # See `lane_count`.
    body: Body


class Pieces(NamedTuple):
    """Two bool[size] masks. A piece runs from a true byte of `first` to the next of `last`."""

    first: jax.Array
    last: jax.Array

    def without_tokens(self, tokens: jax.Array) -> "Pieces":
        """The pieces that have no token at their first byte yet."""
        return self._replace(first=self.first & (tokens == NO_TOKEN))

    def lengths(self) -> jax.Array:
        """int32[size]: each piece's length at its first byte, and 0 elsewhere."""
        return jnp.where(self.first, next_marked(self.last) + 1 - indices(self.last.size), 0)

    def short_lengths(self) -> jax.Array:
        """`lengths` as uint8, and 33 for all longer pieces. It needs no scan."""
        word, bits = neighbours(pack_bits(self.last), 0), lax.iota(jnp.uint32, WORD)[None]
        ahead = word(0)[:, None] >> bits | word(1)[:, None] << 1 << WORD - 1 - bits
        return jnp.where(self.first, lowest_bit(ahead).reshape(-1) + 1, 0).astype(jnp.uint8)

    def serially(self, body: Body[State], state: State, exact: bool = True) -> State:
        """Run `body` on each piece in order. Unless `exact`, lengths are capped at 33."""
        return for_each_run(pack_bits(self.first), pack_bits(self.last), body, state, exact)

    def in_parallel(self, buckets: Sequence[Bucket], state: State) -> State:
        """Run each bucket's body on its pieces. Pieces too long for every bucket are skipped."""
        lengths, shortest = materialize(self.lengths()), 1
        for bucket in buckets:
            longest = lengths.size if bucket.longest is None else bucket.longest
            in_bucket = (lengths >= shortest) & (lengths <= longest)
            state, shortest = _run_bucket(in_bucket, lengths, bucket, state), longest + 1
        return state


def _run_bucket(is_start: jax.Array, lengths: jax.Array, bucket: Bucket, state: State) -> State:
    lanes = lane_count(is_start.size, bytes_per_lane=bucket.bytes_per_lane)
    positions, count = positions_of(is_start, spare=lanes)

    def run_batch(first: jax.Array, state: State) -> State:
        starts = read_slice(positions, first, lanes)
        batch_lengths = jnp.where(first + indices(lanes) < count, take(lengths, starts), 0)
        return bucket.body(*materialize((starts, batch_lengths)), state)

    return for_range(0, count, lanes, run_batch, state)


def key_reader(data: jax.Array) -> Callable[[jax.Array, jax.Array], list[jax.Array]]:
    """A function from the start and the length of one piece to its key."""
    text = with_margins(data, GAP)
    return lambda start, length: list(
        materialize(read_key(text, start + MARGIN, length, KEY_BYTES))
    )


@struct
class PieceLookup:
    """Finds the pieces that are known to be a single token, which most pieces are."""

    by_two_bytes: Array  # int32[256 * 256]: ids of pieces of two bytes, or of one and then `GAP`
    short: HashTable  # Pieces of up to `KEY_BYTES`.
    long: Trie | None  # Longer ones.

    @classmethod
    def build(cls, ids: Mapping[bytes, int], include_long: bool = False) -> "PieceLookup":
        """Entries longer than `KEY_BYTES` are left to the model, unless `include_long`."""
        # Keys are padded with `GAP`, so skip entries that contain it. No piece does.
        short = {
            key: id_ for key, id_ in ids.items() if 0 < len(key) <= KEY_BYTES and GAP not in key
        }
        filled = b"".join([key.ljust(KEY_BYTES, bytes([GAP])) for key in short])
        keys = np.frombuffer(filled, np.uint8).reshape(-1, KEY_BYTES)
        values = np.fromiter(short.values(), np.int64, len(short))
        table = HashTable.build(~keys.view("<u4"), values, missing=NO_TOKEN)
        long = {key: id_ for key, id_ in ids.items() if include_long and len(key) > KEY_BYTES}
        by_two_bytes = np.full((256, 256), NO_TOKEN, np.int32)
        is_tiny = keys[:, 2] == GAP
        by_two_bytes[keys[is_tiny, 0], keys[is_tiny, 1]] = values[is_tiny]
        return cls(
            by_two_bytes.ravel(),
            table,
            Trie.of_bytes(list(long), list(long.values())) if long else None,
        )

    def apply(self, data: jax.Array, pieces: Pieces, tokens: jax.Array) -> jax.Array:
        """int32[size] `tokens`, with the id of each piece that is found at its first byte."""
        if on_cpu():
            key_of = key_reader(data)

            def look_up_one(start: jax.Array, length: jax.Array, tokens: jax.Array) -> jax.Array:
                return put(tokens, start, self.short.get(*key_of(start, length)))

            # In code and in Chinese most pieces are one or two bytes, and skip the loop.
            byte, last = neighbours(data, GAP), neighbours(pieces.last, False)
            is_tiny = pieces.first & (last(0) | last(1))
            one, two = jnp.where(is_tiny, byte(0), GAP), jnp.where(last(0), GAP, byte(1))
            pair = materialize(one.astype(jnp.uint16) << 8 | two.astype(jnp.uint16))
            tokens = jnp.maximum(tokens, take(self.by_two_bytes, pair.astype(jnp.int32)))
            longer = pieces._replace(first=pieces.first & ~is_tiny)
            tokens = longer.serially(look_up_one, tokens, exact=False)
        else:  # A look-up at every byte takes fewer launches than listing the pieces first.
            found = self.short.get(*keys_everywhere(data, pieces.short_lengths()))
            tokens = jnp.where(pieces.first, found, tokens)
        if (long := self.long) is None:
            return tokens

        def walk(starts: jax.Array, lengths: jax.Array, tokens: jax.Array) -> jax.Array:
            stops, is_long = starts + lengths, lengths > KEY_BYTES
            values, ends = long.longest_match(data, starts, jnp.where(is_long, stops, 0))
            return put(tokens, starts, values, where=is_long & (ends == stops))

        rest = pieces.without_tokens(tokens)
        if on_cpu():
            return rest.serially(walk, tokens)
        return rest.in_parallel([Bucket(None, 16, walk)], tokens)


# On a CPU, a piece that the look-up missed is tokenized once, and its repeats are copied.

_LANES = 256  # Enough to overlap many cache misses, and few enough to stay in the cache.
MAX_SERIAL_BYTES = 1 << 12  # In smaller streams, finding repeats is not worth its compile time.
_BYTES_PER_QUEUE_SLOT = 64  # Each length's queue holds one piece per this many bytes.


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

    capacity = data.size // _BYTES_PER_QUEUE_SLOT + 8
    queued = _PiecesByLength(
        jnp.zeros((KEY_BYTES + 1, capacity + 1), jnp.int32), jnp.zeros(KEY_BYTES + 1, jnp.int32)
    )
    last_seen = jnp.zeros((1 << bits, 2), jnp.int32)
    _, queued, state = pieces.serially(classify, (last_seen, queued, state))
    tokens, scratch = queued.in_parallel(min(_LANES, capacity // 16 * 8 + 8), tokenize_batch, state)
    return pieces.serially(copy_repeat, tokens, exact=False), scratch
