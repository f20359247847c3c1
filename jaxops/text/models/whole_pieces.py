"""Two ways to spare a model work: pieces that are one token, and pieces that came before."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core.arrays import (
    for_chunks,
    indices,
    lane_count,
    neighbours,
    on_cpu,
    once,
    put,
    read_chunk,
    take,
    write_chunk,
)
from jaxops.text.core.scans import positions_of
from jaxops.text.core.stream import GAP, NO_TOKEN
from jaxops.text.core.struct import struct
from jaxops.text.models.pieces import Pieces, SortedPieces, list_lanes
from jaxops.text.tables.hash_table import HashTable, hash_words
from jaxops.text.tables.trie import Trie

KEY_BYTES = 16  # Nearly every word fits, and a longer key would slow the look-up of all of them.


def _keys(data: jax.Array) -> Callable[[jax.Array, jax.Array], list[jax.Array]]:
    """A function from starts and lengths to pieces' first bytes, filled up with gaps, as words."""
    byte = neighbours(data, GAP)
    quads = once(sum((byte(k).astype(jnp.uint32) << 8 * k for k in range(4)), jnp.uint32(0)))

    def keys(starts: jax.Array, lengths: jax.Array) -> list[jax.Array]:
        words = []
        for offset in range(0, KEY_BYTES, 4):
            gaps = ~jnp.uint32(0) << (8 * jnp.clip(lengths - offset, 0, 4)).astype(jnp.uint32)
            words.append(take(quads, starts + offset) | gaps)
        return once(words)

    return keys


@struct
class WholePieces:
    """The tokens of pieces that are known to be one token. That settles most pieces of any text."""

    short: HashTable
    long: Trie | None

    @classmethod
    def build(cls, ids: Mapping[bytes, int], exhaustive: bool = False) -> "WholePieces":
        """Long entries are kept only if `exhaustive`; otherwise the model must find them itself."""
        # A gap cannot be told from the filling, but no piece has one.
        short = {
            key: id_ for key, id_ in ids.items() if 0 < len(key) <= KEY_BYTES and GAP not in key
        }
        keys = b"".join([key.ljust(KEY_BYTES, bytes([GAP])) for key in short])
        table = HashTable.build(
            np.frombuffer(keys, "<u4").reshape(-1, KEY_BYTES // 4),
            np.fromiter(short.values(), np.int64, len(short)),
            missing=NO_TOKEN,
        )
        long = {key: id_ for key, id_ in ids.items() if exhaustive and len(key) > KEY_BYTES}
        return cls(table, Trie.of_bytes(list(long), list(long.values())) if long else None)

    def look_up(
        self, data: jax.Array, pieces: Pieces, tokens: jax.Array
    ) -> tuple[Pieces, jax.Array]:
        """The pieces that are not here, and `tokens` with those that are."""
        lanes, keys = list_lanes(data.size), _keys(data)

        def look_up_chunk(first: jax.Array, carry: tuple) -> tuple:
            rest, kept, tokens = carry
            starts, lengths = rest.chunk(first, lanes)
            found = jnp.where(
                lengths <= KEY_BYTES, self.short.get(*keys(starts, lengths)), NO_TOKEN
            )
            stops = starts + lengths
            if self.long is not None:
                limits = jnp.where(lengths > KEY_BYTES, stops, 0)
                values, ends = self.long.longest_match(data, starts, limits)
                found = jnp.where(ends == stops, jnp.maximum(values, found), found)
            found = once(found)
            # The pieces that were not found move up, over those that have been read.
            missed, count = positions_of((found == NO_TOKEN) & (lengths > 0))
            rest = rest._replace(
                starts=write_chunk(rest.starts, kept, take(starts, missed[:lanes])),
                stops=write_chunk(rest.stops, kept, take(stops, missed[:lanes])),
            )
            return rest, kept + count, put(tokens, starts, found, where=lengths > 0)

        carry = pieces, jnp.int32(0), tokens
        rest, kept, tokens = for_chunks(0, pieces.total, lanes, look_up_chunk, carry)
        return rest._replace(total=kept), tokens


def each_distinct_once(
    data: jax.Array,
    pieces: Pieces,
    tokens: jax.Array,
    tokenize: Callable[[SortedPieces, jax.Array], jax.Array],
) -> jax.Array:
    """`tokenize(pieces, tokens)`, except that most short repeats copy an earlier piece's tokens.

    A piece claims the slot that it hashes to, or else is compared with the piece that has it.
    """
    if not on_cpu():  # There the repeats would only have filled idle lanes.
        return tokenize(SortedPieces.of(pieces), tokens)
    lanes, keys = lane_count(512, data.size, share=16), _keys(data)
    bits = min(data.size.bit_length() - 3, 20)

    def match_chunk(first: jax.Array, carry: tuple) -> tuple:
        claims, stops, sources = carry
        starts, lengths = pieces.chunk(first, lanes)
        words, is_short = keys(starts, lengths), (lengths > 0) & (lengths <= KEY_BYTES)
        slots = once((hash_words(words, 0)[0] >> 32 - bits).astype(jnp.int32))
        own = first + indices(lanes)
        claims = put(claims, slots, own, where=is_short & (take(claims, slots) < 0))
        owner = once(take(claims, slots))
        source = take(pieces.starts, owner)
        repeats = is_short & (owner != own) & (take(pieces.stops, owner) - source == lengths)
        for word, owners_word in zip(words, keys(source, lengths), strict=True):
            repeats &= word == owners_word
        stops = write_chunk(stops, first, jnp.where(repeats, starts, starts + lengths))
        return claims, stops, write_chunk(sources, first, jnp.where(repeats, source, -1))

    carry = (
        jnp.full(1 << bits, -1, jnp.int32),
        jnp.zeros_like(pieces.stops),
        jnp.zeros_like(pieces.stops),
    )
    _, stops, sources = for_chunks(0, pieces.total, lanes, match_chunk, carry)
    tokens = tokenize(SortedPieces.of(pieces._replace(stops=stops)), tokens)

    def copy_chunk(first: jax.Array, tokens: jax.Array) -> jax.Array:
        starts, lengths = (column[:, None] for column in pieces.chunk(first, lanes))
        source, offsets = read_chunk(sources, first, lanes)[:, None], indices(KEY_BYTES)[None]
        copied = once(take(tokens, source + offsets))
        return put(tokens, starts + offsets, copied, where=(source >= 0) & (offsets < lengths))

    return for_chunks(0, pieces.total, lanes, copy_chunk, tokens)
