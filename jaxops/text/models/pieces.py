"""What all models share: listing pieces, looking them up whole, and batching the rest by length."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core.arrays import (
    State,
    for_chunks,
    indices,
    lane_count,
    neighbours,
    once,
    put,
    read_chunk,
    take,
    write_chunk,
)
from jaxops.text.core.scans import group_by_key, positions_of
from jaxops.text.core.stream import GAP, NO_TOKEN
from jaxops.text.core.struct import struct
from jaxops.text.tables.hash_table import HashTable
from jaxops.text.tables.trie import Trie

KEY_BYTES = 16  # Nearly every word fits, and a longer key would slow the look-up of all of them.
_LENGTH_KEYS = 256


class Pieces(NamedTuple):
    """The first `total` entries are pieces. One that has its tokens is given a length of 0."""

    starts: jax.Array
    lengths: jax.Array
    total: jax.Array


def _lookup_lanes(size: int) -> int:
    return lane_count(4096, size, share=3)


def list_pieces(first: jax.Array, last: jax.Array) -> Pieces:
    """From masks of the first and the last byte of each piece."""
    spare = _lookup_lanes(first.size)
    starts, count = positions_of(first, spare)
    return Pieces(starts, positions_of(last, spare)[0] + 1 - starts, count)


def _length_key(lengths: Any) -> Any:
    """Exact up to 128, where a difference of one matters, and coarser above."""
    return jnp.where(
        lengths <= 128, lengths, jnp.minimum(113 + (lengths - 1) // 8, _LENGTH_KEYS - 1)
    )


class Bucket(NamedTuple):
    """How to take the pieces of up to `longest` bytes that no earlier bucket takes."""

    longest: int | None  # At most 128, or a multiple of 8 up to 1024.
    lanes: int
    body: Callable[[jax.Array, jax.Array, Any], Any]


def for_each_piece(pieces: Pieces, buckets: Sequence[Bucket], state: State) -> State:
    """Run `body(starts, lengths, state)` on chunks of the pieces that have no tokens yet.

    A chunk takes as many rounds as its longest piece needs, so pieces are sorted by length. Lanes
    past the last piece have a length of 0.
    """
    order, ends = group_by_key(_length_key(pieces.lengths), pieces.total, _LENGTH_KEYS)
    start = ends[0]
    for bucket in buckets:
        stop = ends[-1] if bucket.longest is None else take(ends, _length_key(bucket.longest))

        def run_chunk(
            first: jax.Array, state: State, bucket: Bucket = bucket, stop: jax.Array = stop
        ) -> State:
            ranks = first + indices(bucket.lanes)
            chosen = take(order, ranks)
            lengths = jnp.where(ranks < stop, take(pieces.lengths, chosen), 0)
            return bucket.body(*once((take(pieces.starts, chosen), lengths)), state)

        state = for_chunks(start, stop, bucket.lanes, run_chunk, state)
        start = stop
    return state


@struct
class WholePieces:
    """The tokens of pieces that are known to be one token. That settles most pieces of any text."""

    short: HashTable  # By their bytes, filled up with gaps to KEY_BYTES.
    long: Trie | None

    @classmethod
    def build(cls, ids: Mapping[bytes, int], exhaustive: bool = False) -> "WholePieces":
        """Long entries are kept only if `exhaustive`; otherwise the model must find them itself."""
        # A gap cannot be told from the filling, but no piece has one.
        short = {key: id_ for key, id_ in ids.items() if len(key) <= KEY_BYTES and GAP not in key}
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
        """Write the tokens of the pieces that are here, and mark those pieces as done."""
        lanes = _lookup_lanes(data.size)
        byte = neighbours(data, GAP)
        quads = once(sum((byte(k).astype(jnp.uint32) << 8 * k for k in range(4)), jnp.uint32(0)))

        def look_up_chunk(first: jax.Array, carry: tuple) -> tuple:
            all_lengths, tokens = carry
            starts = read_chunk(pieces.starts, first, lanes)
            is_real = first + indices(lanes) < pieces.total
            lengths = once(jnp.where(is_real, read_chunk(all_lengths, first, lanes), 0))
            words = [
                take(quads, starts + offset)
                | ~jnp.uint32(0) << (8 * jnp.clip(lengths - offset, 0, 4)).astype(jnp.uint32)
                for offset in range(0, KEY_BYTES, 4)
            ]
            found = jnp.where(lengths <= KEY_BYTES, self.short.get(*once(words)), NO_TOKEN)
            if self.long is not None:
                stops = jnp.where(lengths > KEY_BYTES, starts + lengths, 0)
                values, ends = self.long.longest_match(data, starts, stops)
                found = jnp.where(ends == starts + lengths, jnp.maximum(values, found), found)
            found = once(found)
            all_lengths = write_chunk(all_lengths, first, jnp.where(found == NO_TOKEN, lengths, 0))
            return all_lengths, put(tokens, starts, found, where=is_real)

        lengths, tokens = for_chunks(
            0, pieces.total, lanes, look_up_chunk, (pieces.lengths, tokens)
        )
        return pieces._replace(lengths=lengths), tokens
