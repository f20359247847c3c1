"""Going through the pieces of a stream: one by one on a CPU, side by side on an accelerator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops.text.core.arrays import State, for_chunks, indices, lane_count, once, read_chunk, take
from jaxops.text.core.native import for_each_run
from jaxops.text.core.scans import next_marked, pack_bits, positions_of
from jaxops.text.core.stream import NO_TOKEN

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
