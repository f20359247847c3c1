"""Byte-pair encoding: from single symbols, merge the pair of lowest rank until none is left.

Two shortcuts avoid most merging. Pieces are *cut* between symbols that no merge can ever join, and
pieces that are known to merge into one token are looked up. `bpe_merges.py` and, on an
accelerator, `bpe_rounds.py` do the rest. `bpe_loading.py` builds the tables.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core import utf8
from jaxops.text.core.arrays import (
    any_true,
    lane_count,
    materialize,
    neighbours,
    on_cpu,
    put,
    take,
)
from jaxops.text.core.keys import KEY_BYTES
from jaxops.text.core.native import run_if
from jaxops.text.core.scans import last_marked, running_counts
from jaxops.text.core.stream import GAP, NO_TOKEN, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.stages.models.bpe_merges import (
    MAX_ONE_LEVEL_BYTES,
    Merges,
    Workspace,
    merge_in_parallel,
    merge_piece,
)
from jaxops.text.stages.models.bpe_rounds import merge_in_rounds
from jaxops.text.stages.models.pieces import (
    MAX_SERIAL_BYTES,
    Bucket,
    PieceLookup,
    Pieces,
    tokenize_deduplicated,
)
from jaxops.text.tables.character_table import CharacterTable

# Values for a byte at which no symbol starts.
DROPPED = -1  # Its character is not in the vocabulary and there is no unknown token.
_INSIDE = -2  # It continues a symbol.

PAIR_BITS = 18  # Bits in an index of the hashed `may_join` table. A collision only loses a cut.


def pair_hash(left: Array, right: Array) -> Array:
    mixed = (left.astype(np.uint32) << 16 ^ right.astype(np.uint32)) * np.uint32(0x9E3779B1)
    return (mixed >> 32 - PAIR_BITS).astype(np.int32)


class Symbols(NamedTuple):
    """The symbols that merging starts from."""

    at: Callable[[jax.Array], jax.Array]  # The id of the symbol that starts at each position.
    cuts: jax.Array  # bool[size]: where a piece can be split without changing its tokens
    at_every_byte: bool = False


@struct
class Alphabet:
    """Maps text to symbols in the general case: with affixes, unknown tokens or byte fallback."""

    # Ids by character, or by byte. With affixes there are four tables, indexed by
    # `is_first + 2 * is_last` for the position in the piece.
    ids: tuple[CharacterTable, ...]
    fallback: Array | None  # int32[256]: byte tokens, for characters that have no token
    may_join: Array  # bool, by `pair_hash`: whether some merge can join two adjacent symbols
    reads_bytes: bool = static()
    unknown: int | None = static()
    fuse_unknown: bool = static()

    def read(self, stream: Stream) -> Symbols:
        symbols = self._symbols(stream)
        return Symbols(functools.partial(take, symbols), self._cuts(symbols))

    def _symbols(self, stream: Stream) -> jax.Array:
        """int32[size]: the id of the symbol that starts at each byte, `_INSIDE` or `DROPPED`."""
        first, last = stream.piece_edges()
        if self.reads_bytes:
            units, continues = stream.data.astype(jnp.int32), jnp.zeros_like(first)
        else:
            units, continues = utf8.code_points(stream.data), utf8.is_continuation(stream.data)
        own = self.ids[0].get(units)
        if len(self.ids) > 1:
            lead = last_marked(~continues)
            size = 1 if self.reads_bytes else utf8.character_size(take(stream.data, lead))
            end = lead + size - 1
            position = take(first, lead).astype(jnp.int32) + 2 * take(last, end).astype(jnp.int32)
            own = jax.lax.select_n(position, *(table.get(units) for table in self.ids))

        missing = own == DROPPED
        if self.fallback is not None:
            substitute = take(self.fallback, stream.data.astype(jnp.int32))
        elif self.unknown is not None:
            fused = neighbours(missing, False)(-1) & ~first & self.fuse_unknown
            substitute = jnp.where(continues | fused, _INSIDE, self.unknown)
        else:
            substitute = own
        return materialize(jnp.where(missing, substitute, jnp.where(continues, _INSIDE, own)))

    def _cuts(self, symbols: jax.Array) -> jax.Array:
        """bool[size]: true at each symbol that no merge can join to the one before it."""
        reach = 1 if self.reads_bytes else 4
        symbol = neighbours(symbols, DROPPED)
        previous = symbol(-reach)
        for k in range(reach - 1, 0, -1):
            previous = jnp.where(symbol(-k) == _INSIDE, previous, symbol(-k))
        may_join = take(self.may_join, pair_hash(previous, symbols))
        return materialize((symbols >= 0) & (previous >= 0) & ~may_join)


@struct
class ByteAlphabet:
    """The usual case for byte-level BPE, where a symbol depends only on its byte."""

    ids: Array  # int32[256]
    cuts: Array  # int32[256 * 256]: 1 to cut between two bytes. A CPU gathers bools slowly.
    has_every_byte: bool = static(default=False)

    @classmethod
    def build(cls, ids: np.ndarray, may_join: np.ndarray) -> "ByteAlphabet":
        left, right = ids[:, None], ids[None]
        cuts = (left >= 0) & (right >= 0) & ~may_join[pair_hash(left, right)]
        return cls(ids, cuts.astype(np.int32).ravel(), bool(ids.min() >= 0))

    def read(self, stream: Stream) -> Symbols:
        def symbol_at(positions: jax.Array) -> jax.Array:
            return take(self.ids, take(stream.data, positions).astype(jnp.int32))

        byte = neighbours(stream.data, GAP)
        cuts = take(self.cuts, byte(-1).astype(jnp.int32) << 8 | byte(0).astype(jnp.int32))
        return Symbols(
            symbol_at, materialize(cuts != 0) if on_cpu() else cuts != 0, self.has_every_byte
        )


# An accelerator's first batch has a lane for every this many bytes. Prose and code need fewer.
_BYTES_PER_LANE = 24
# `longest` and `bytes_per_lane` of the buckets for the pieces that it leaves. Each merge costs
# every lane time in proportion to `longest`. Even longer pieces are merged serially.
_BUCKETS = (KEY_BYTES, 48), (256, 1024)


@struct
class Bpe:
    alphabet: Alphabet | ByteAlphabet
    merges: Merges
    lookup: PieceLookup
    # If true, `lookup` has the whole vocabulary and applies to uncut pieces. If false, it has only
    # the tokens that merging would produce anyway, so it also applies to cut pieces.
    ignore_merges: bool = static()
    has_affixes: bool = static()  # If true, pieces with equal bytes can have different tokens.

    def __call__(self, stream: Stream) -> Stream:
        symbols, tokens = self.alphabet.read(stream), stream.tokens
        pieces = Pieces(*stream.split_at(symbols.cuts).piece_edges())
        if self.ignore_merges:
            uncut = Pieces(*stream.piece_edges())
            tokens = self.lookup.apply(stream.data, uncut, tokens)
            is_unresolved = take(tokens, last_marked(uncut.first)) == NO_TOKEN
            pieces = pieces._replace(first=pieces.first & is_unresolved)
        else:
            tokens = self.lookup.apply(stream.data, pieces, tokens)
        merge_all = self._merge_on_cpu if on_cpu() else self._merge_on_accelerator
        tokens = merge_all(stream, symbols, pieces.without_tokens(tokens), tokens)
        return stream.replace(tokens=tokens)

    def _merge_on_cpu(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, tokens: jax.Array
    ) -> jax.Array:
        """Merge ordinary pieces with a small queue, and very long ones in a pass of their own."""
        is_small = stream.size <= MAX_SERIAL_BYTES
        longest = stream.width if is_small else min(stream.width, MAX_ONE_LEVEL_BYTES)

        def merge_if_short(start: jax.Array, length: jax.Array, state: tuple) -> tuple:
            tokens, (workspace, any_long) = state
            is_long = length > longest
            length = jnp.where(is_long, 0, length)
            tokens, workspace = merge_piece(
                self.merges, symbols.at, start, length, (tokens, workspace)
            )
            return tokens, (workspace, any_long | is_long)

        def merge_short(starts: jax.Array, lengths: jax.Array, state: tuple) -> tuple:
            merge = functools.partial(merge_in_parallel, self.merges, symbols.at, KEY_BYTES)
            return merge(starts, lengths, state[0]), state[1]

        state = tokens, (Workspace.for_pieces_of(longest), jnp.bool_(False))
        tokens, (_, any_long) = tokenize_deduplicated(
            stream.data, pieces, state, merge_if_short, merge_short, not self.has_affixes
        )
        if longest == stream.width:
            return tokens
        merge_long = functools.partial(self._merge_long, stream, symbols, pieces, longest)
        return run_if(any_long, merge_long, tokens)

    def _merge_on_accelerator(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, tokens: jax.Array
    ) -> jax.Array:
        """One batch merges the short pieces of ordinary text, with no wait for the host."""
        merge = functools.partial(merge_in_rounds, self.merges, symbols.at, symbols.at_every_byte)
        lengths = pieces.short_lengths()
        is_short = (lengths > 0) & (lengths <= KEY_BYTES)
        numbers, long_numbers = running_counts(is_short, lengths > KEY_BYTES)
        lanes = lane_count(stream.size, bytes_per_lane=_BYTES_PER_LANE)
        unused = jnp.full(lanes, stream.size - 1, jnp.int32)  # That is a gap, whose length is 0.
        starts = put(unused, numbers - 1, stream.positions(), where=is_short)
        tokens = merge(KEY_BYTES, starts, take(lengths, starts).astype(jnp.int32), tokens)

        def merge_the_rest(tokens: jax.Array) -> jax.Array:
            rest = pieces.without_tokens(tokens)
            buckets = [
                Bucket(size, per_lane, functools.partial(merge, size))
                for size, per_lane in _BUCKETS
            ]
            longest = _BUCKETS[-1][0]
            long = pieces._replace(first=rest.lengths() > longest)
            merge_long = functools.partial(self._merge_long, stream, symbols, long, longest)
            return run_if(any_true(long.first), merge_long, rest.in_parallel(buckets, tokens))

        return run_if((numbers[-1] > lanes) | (long_numbers[-1] > 0), merge_the_rest, tokens)

    def _merge_long(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, longest_done: int, tokens: jax.Array
    ) -> jax.Array:
        """Merge the pieces of more than `longest_done` bytes."""

        def merge_if_long(start: jax.Array, length: jax.Array, state: tuple) -> tuple:
            length = jnp.where(length > longest_done, length, 0)
            return merge_piece(self.merges, symbols.at, start, length, state)

        return pieces.serially(merge_if_long, (tokens, Workspace.for_pieces_of(stream.width)))[0]
