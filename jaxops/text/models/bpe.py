"""Byte-pair encoding: from single symbols, merge the pair of lowest rank until none is left."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core import utf8
from jaxops.text.core.arrays import lane_count, neighbours, on_cpu, once, take
from jaxops.text.core.scans import last_marked
from jaxops.text.core.stream import NO_TOKEN, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.models.bpe_merge import Merges, merge_long_pieces, merge_short_pieces
from jaxops.text.models.pieces import Bucket, SortedPieces, list_pieces
from jaxops.text.models.whole_pieces import WholePieces, each_distinct_once
from jaxops.text.tables.character_table import CharacterTable

# What a byte has in place of a symbol.
DROPPED = -1  # Its character is not in the vocabulary and has no stand-in.
INSIDE = -2  # It continues a symbol.

PAIR_BITS = 18  # The table of pairs that a merge may span is hashed; a collision only loses a cut.


def pair_hash(left: Any, right: Any) -> Any:
    mixed = (left.astype(np.uint32) << 16 ^ right.astype(np.uint32)) * np.uint32(0x9E3779B1)
    return (mixed >> 32 - PAIR_BITS).astype(np.int32)


@struct
class Alphabet:
    """The symbols that merging starts from."""

    # Ids by character, or by byte. With affixes: in the middle, first, last, and alone in a piece.
    ids: tuple[CharacterTable, ...]
    fallback: Array | None  # int32[256]: the tokens that spell a character that has none
    reads_bytes: bool = static()
    unknown: int | None = static()
    fuse_unknown: bool = static()

    def symbols(self, stream: Stream, first: jax.Array, last: jax.Array) -> jax.Array:
        """int32[size]: the symbol that begins at each byte of text."""
        if self.reads_bytes:
            units, continues = stream.data.astype(jnp.int32), jnp.zeros_like(first)
        else:
            units, continues = utf8.code_points(stream.data), utf8.is_continuation(stream.data)
        own = self.ids[0].get(units)
        if len(self.ids) > 1:
            lead = last_marked(~continues)
            end = (
                lead
                if self.reads_bytes
                else lead + utf8.character_size(take(stream.data, lead)) - 1
            )
            place = take(first, lead).astype(jnp.int32) + 2 * take(last, end).astype(jnp.int32)
            own = jax.lax.select_n(place, *(table.get(units) for table in self.ids))

        missing = own == DROPPED
        if self.fallback is not None:
            stand_in = take(self.fallback, stream.data.astype(jnp.int32))
        elif self.unknown is not None:
            fused = neighbours(missing, False)(-1) & ~first & self.fuse_unknown
            stand_in = jnp.where(continues | fused, INSIDE, self.unknown)
        else:
            stand_in = own
        return once(jnp.where(missing, stand_in, jnp.where(continues, INSIDE, own)))


@struct
class Bpe:
    alphabet: Alphabet
    merges: Merges
    may_join: Array  # bool, by `pair_hash`: whether some merge can span two symbols
    words: WholePieces
    # If so, `words` is the whole vocabulary and is asked about the pieces as they come. If not, it
    # is the tokens that merging reproduces, and so it can be asked about cut pieces too.
    ignore_merges: bool = static()

    def __call__(self, stream: Stream) -> Stream:
        first, last = stream.piece_edges()
        symbols = self.alphabet.symbols(stream, first, last)
        cut_first, cut_last = stream.split_at(self._cuts(symbols)).piece_edges()
        if self.ignore_merges:
            _, tokens = self.words.look_up(stream.data, list_pieces(first, last), stream.tokens)
            left_over = take(tokens, last_marked(first)) == NO_TOKEN
            pieces = list_pieces(cut_first & left_over, cut_last & left_over)
        else:
            pieces = list_pieces(cut_first, cut_last)
            pieces, tokens = self.words.look_up(stream.data, pieces, stream.tokens)

        def bucket(longest: int, cpu_lanes: int, share: int) -> Bucket:
            merge = functools.partial(merge_short_pieces, self.merges, symbols, longest)
            return Bucket(longest, lane_count(cpu_lanes, stream.size, share=share), merge)

        # A round costs each lane its bucket's length. Past the last bucket a merge is a round of
        # its own, which an accelerator can afford far less than a CPU.
        buckets = [bucket(16, 256, 16), bucket(64, 16, 256) if on_cpu() else bucket(256, 0, 256)]

        def merge_all(pieces: SortedPieces, tokens: jax.Array) -> jax.Array:
            tokens = pieces.for_each(buckets, tokens)
            done = pieces.count_up_to(buckets[-1].longest)
            return merge_long_pieces(self.merges, symbols, pieces, done, tokens)

        if len(self.alphabet.ids) > 1:  # With affixes, equal bytes need not be equal symbols.
            return stream.replace(tokens=merge_all(SortedPieces.of(pieces), tokens))
        return stream.replace(tokens=each_distinct_once(stream.data, pieces, tokens, merge_all))

    def _cuts(self, symbols: jax.Array) -> jax.Array:
        """Where no merge can span two symbols, cutting changes nothing but the work."""
        reach = 1 if self.alphabet.reads_bytes else 4
        symbol = neighbours(symbols, DROPPED)
        previous = symbol(-reach)
        for k in range(reach - 1, 0, -1):
            previous = jnp.where(symbol(-k) == INSIDE, previous, symbol(-k))
        may_join = take(self.may_join, pair_hash(previous, symbols))
        return once((symbols >= 0) & (previous >= 0) & ~may_join)
