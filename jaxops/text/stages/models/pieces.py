"""Going through the pieces of a stream: one by one on a CPU, side by side on an accelerator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core.arrays import (
    MARGIN,
    State,
    for_chunks,
    indices,
    lane_count,
    neighbours,
    on_cpu,
    once,
    put,
    read_chunk,
    take,
    with_margins,
)
from jaxops.text.core.native import for_each_run
from jaxops.text.core.scans import next_marked, pack_bits, positions_of
from jaxops.text.core.stream import GAP, NO_TOKEN
from jaxops.text.core.struct import Array, struct
from jaxops.text.tables.hash_table import HashTable
from jaxops.text.tables.trie import Trie

# From the starts and the lengths of pieces and a state to the next state. On a CPU the first two
# are scalars. Elsewhere they have a piece in each lane, and a length of 0 in spare lanes.
Body = Callable[[jax.Array, jax.Array, Any], Any]


class Bucket(NamedTuple):
    """How an accelerator takes the pieces of up to `longest` bytes that no earlier bucket takes."""

    longest: int | None
    share: int  # A round has a lane for so many bytes of the stream; ordinary text needs one round.
    body: Body


class Pieces(NamedTuple):
    """Each piece runs from a true byte of `first` to the next true byte of `last`."""

    first: jax.Array
    last: jax.Array

    def lacking(self, tokens: jax.Array) -> "Pieces":
        """The pieces that do not begin with a token yet."""
        return self._replace(first=self.first & (tokens == NO_TOKEN))

    def lengths(self) -> jax.Array:
        """int32[size]: each piece's length at its first byte, and 0 elsewhere."""
        return jnp.where(self.first, next_marked(self.last) + 1 - indices(self.last.size), 0)

    def one_by_one(self, body: Body, state: State, exact: bool = True) -> State:
        """Run `body` on each piece in order. Unless `exact`, no length is given as more than 33."""
        return for_each_run(pack_bits(self.first), pack_bits(self.last), body, state, exact)

    def side_by_side(self, buckets: Sequence[Bucket], state: State) -> State:
        """Run each bucket's body on its pieces, leaving out those that no bucket takes."""
        lengths, shortest = once(self.lengths()), 1
        for bucket in buckets:
            longest = lengths.size if bucket.longest is None else bucket.longest
            is_own = (lengths >= shortest) & (lengths <= longest)
            state, shortest = _in_rounds(is_own, lengths, bucket, state), longest + 1
        return state


def _in_rounds(is_start: jax.Array, lengths: jax.Array, bucket: Bucket, state: State) -> State:
    lanes = lane_count(is_start.size, share=bucket.share)
    positions, count = positions_of(is_start, spare=lanes)

    def run_round(first: jax.Array, state: State) -> State:
        starts = read_chunk(positions, first, lanes)
        own = jnp.where(first + indices(lanes) < count, take(lengths, starts), 0)
        return bucket.body(*once((starts, own)), state)

    return for_chunks(0, count, lanes, run_round, state)


KEY_BYTES = 16  # Nearly every word fits, and a longer key would slow the look-up of all of them.

# By length, which bytes are the piece's. A longer piece keeps none, like no key.
_KEPT = np.tril(np.full((KEY_BYTES + 2, KEY_BYTES), 0xFF, np.uint8), -1)
_KEPT[-1] = 0


def _as_keys(text: jax.Array, lengths: jax.Array) -> list[jax.Array]:
    """uint8[..., KEY_BYTES] as words: filled up with gaps past `lengths`, then inverted."""
    words = lax.bitcast_convert_type(text.reshape(*lengths.shape, -1, 4), jnp.uint32)
    kept = take(_KEPT.view("<u4"), jnp.minimum(lengths, KEY_BYTES + 1))
    return list(jnp.unstack(~words & kept, axis=-1))


def key_reader(data: jax.Array) -> Callable[[jax.Array, jax.Array], list[jax.Array]]:
    """A function from the start and the length of one piece to its key."""
    padded = with_margins(data, GAP)
    return lambda start, length: once(
        _as_keys(read_chunk(padded, start + MARGIN, KEY_BYTES), length)
    )


@struct
class WholePieces:
    """The tokens of pieces that are known to be one token. That settles most pieces of any text."""

    tiny: Array  # int32[256 * 256]: by two bytes, or by one and a gap
    short: HashTable
    long: Trie | None

    @classmethod
    def build(cls, ids: Mapping[bytes, int], exhaustive: bool = False) -> "WholePieces":
        """Long entries are kept only if `exhaustive`; otherwise the model must find them itself."""
        # A gap cannot be told from the filling, but no piece has one.
        short = {
            key: id_ for key, id_ in ids.items() if 0 < len(key) <= KEY_BYTES and GAP not in key
        }
        filled = b"".join([key.ljust(KEY_BYTES, bytes([GAP])) for key in short])
        keys = np.frombuffer(filled, np.uint8).reshape(-1, KEY_BYTES)
        values = np.fromiter(short.values(), np.int64, len(short))
        table = HashTable.build(~keys.view("<u4"), values, missing=NO_TOKEN)
        long = {key: id_ for key, id_ in ids.items() if exhaustive and len(key) > KEY_BYTES}
        tiny = np.full((256, 256), NO_TOKEN, np.int32)
        is_tiny = keys[:, 2] == GAP
        tiny[keys[is_tiny, 0], keys[is_tiny, 1]] = values[is_tiny]
        return cls(
            tiny.ravel(), table, Trie.of_bytes(list(long), list(long.values())) if long else None
        )

    def look_up(self, data: jax.Array, pieces: Pieces, tokens: jax.Array) -> jax.Array:
        """`tokens` with those of the pieces that are here."""
        if on_cpu():
            key_of = key_reader(data)

            def look_up_one(start: jax.Array, length: jax.Array, tokens: jax.Array) -> jax.Array:
                return put(tokens, start, self.short.get(*key_of(start, length)))

            # In code and in Chinese, most pieces are a byte or two.
            byte, last = neighbours(data, GAP), neighbours(pieces.last, False)
            is_tiny = pieces.first & (last(0) | last(1))
            one, two = jnp.where(is_tiny, byte(0), GAP), jnp.where(last(0), GAP, byte(1))
            pair = once(one.astype(jnp.uint16) << 8 | two.astype(jnp.uint16))
            tokens = jnp.maximum(tokens, take(self.tiny, pair.astype(jnp.int32)))
            longer = pieces._replace(first=pieces.first & ~is_tiny)
            tokens = longer.one_by_one(look_up_one, tokens, exact=False)
        else:  # Asking at every byte takes fewer launches than listing the pieces would.
            text = jnp.stack(list(map(neighbours(data, GAP), range(KEY_BYTES))), axis=-1)
            found = self.short.get(*_as_keys(text, pieces.lengths()))
            tokens = jnp.where(pieces.first, found, tokens)
        if (long := self.long) is None:
            return tokens

        def walk(starts: jax.Array, lengths: jax.Array, tokens: jax.Array) -> jax.Array:
            stops, is_long = starts + lengths, lengths > KEY_BYTES
            values, ends = long.longest_match(data, starts, jnp.where(is_long, stops, 0))
            return put(tokens, starts, values, where=is_long & (ends == stops))

        rest = pieces.lacking(tokens)
        if on_cpu():
            return rest.one_by_one(walk, tokens)
        return rest.side_by_side([Bucket(None, 16, walk)], tokens)
