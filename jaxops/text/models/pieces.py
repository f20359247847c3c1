"""Lists of pieces, and taking them in chunks of about equal length."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops.text.core.arrays import State, for_chunks, indices, lane_count, once, read_chunk, take
from jaxops.text.core.scans import WORD, group_by_key, positions_of

_LENGTH_KEYS = 256


class Pieces(NamedTuple):
    """The first `total` entries are pieces, each `data[start:stop]`. Empty ones are passed over."""

    starts: jax.Array
    stops: jax.Array
    total: jax.Array

    def chunk(self, first: jax.Array, lanes: int) -> tuple[jax.Array, jax.Array]:
        """The starts and lengths of up to `list_lanes` pieces. Past the last, lengths are 0."""
        starts, stops = (read_chunk(array, first, lanes) for array in (self.starts, self.stops))
        return once((starts, jnp.where(first + indices(lanes) < self.total, stops - starts, 0)))


def list_lanes(size: int) -> int:
    """The largest chunk that may be read from the list of a stream of `size` bytes."""
    return -(-lane_count(4096, size, share=3) // WORD) * WORD


def list_pieces(first: jax.Array, last: jax.Array) -> Pieces:
    """From masks of the first and the last byte of each piece."""
    spare = list_lanes(first.size)
    starts, total = positions_of(first, spare)
    return Pieces(starts, positions_of(last, spare, offset=1)[0], total)


def _length_key(lengths: Any) -> Any:
    """Exact up to 128, where a difference of one matters, and coarser above."""
    coarse = jnp.minimum(113 + (lengths - 1 >> 3), _LENGTH_KEYS - 1)
    return jnp.where(lengths <= 128, lengths, coarse)


class Bucket(NamedTuple):
    """How to take the pieces of up to `longest` bytes that no earlier bucket takes."""

    longest: int | None  # At most 128, or a multiple of 8 up to 1024.
    lanes: int
    body: Callable[[jax.Array, jax.Array, Any], Any]  # From starts, lengths and a state.


class SortedPieces(NamedTuple):
    """A chunk takes as many rounds as its longest piece needs, so pieces go by length."""

    pieces: Pieces
    order: jax.Array
    ends: jax.Array  # By length key.

    @classmethod
    def of(cls, pieces: Pieces) -> "SortedPieces":
        def key(index: jax.Array) -> jax.Array:
            return _length_key(take(pieces.stops, index) - take(pieces.starts, index))

        return cls(pieces, *group_by_key(key, pieces.total, pieces.starts.size, _LENGTH_KEYS))

    def count_up_to(self, length: int | None) -> jax.Array:
        return self.ends[-1] if length is None else take(self.ends, _length_key(length))

    def at(self, ranks: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The starts and the lengths of the pieces at these places in the order."""
        chosen = take(self.order, ranks)
        starts = take(self.pieces.starts, chosen)
        return starts, take(self.pieces.stops, chosen) - starts

    def for_each(self, buckets: Sequence[Bucket], state: State) -> State:
        """Run each bucket's body on chunks of its pieces. Spare lanes have a length of 0."""
        start = self.count_up_to(0)
        for bucket in buckets:
            stop = self.count_up_to(bucket.longest)
            state, start = self._for_range(start, stop, bucket, state), stop
        return state

    def _for_range(self, start: jax.Array, stop: jax.Array, bucket: Bucket, state: State) -> State:
        def run_chunk(first: jax.Array, state: State) -> State:
            ranks = first + indices(bucket.lanes)
            starts, lengths = self.at(ranks)
            return bucket.body(*once((starts, jnp.where(ranks < stop, lengths, 0))), state)

        return for_chunks(start, stop, bucket.lanes, run_chunk, state)
