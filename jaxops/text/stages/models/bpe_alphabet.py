"""The symbols that merging starts from, and the places that no merge can span."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core import utf8
from jaxops.text.core.arrays import neighbours, once, take
from jaxops.text.core.scans import last_marked
from jaxops.text.core.stream import GAP, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.tables.character_table import CharacterTable

# What a byte has in place of a symbol.
DROPPED = -1  # Its character is not in the vocabulary and has no stand-in.
INSIDE = -2  # It continues a symbol.

PAIR_BITS = 18  # The table of pairs that a merge may span is hashed; a collision only loses a cut.


def pair_hash(left: Any, right: Any) -> Any:
    mixed = (left.astype(np.uint32) << 16 ^ right.astype(np.uint32)) * np.uint32(0x9E3779B1)
    return (mixed >> 32 - PAIR_BITS).astype(np.int32)


class Symbols(NamedTuple):
    at: Callable[[jax.Array], jax.Array]  # From positions of text to the symbols that begin there.
    cuts: jax.Array  # bool[size]: where cutting a piece changes nothing but the work


@struct
class Alphabet:
    # Ids by character, or by byte. With affixes: in the middle, first, last, and alone in a piece.
    ids: tuple[CharacterTable, ...]
    fallback: Array | None  # int32[256]: the tokens that spell a character that has none
    may_join: Array  # bool, by `pair_hash`: whether some merge can span two symbols
    reads_bytes: bool = static()
    unknown: int | None = static()
    fuse_unknown: bool = static()

    def read(self, stream: Stream) -> Symbols:
        symbols = self._symbols(stream)
        return Symbols(functools.partial(take, symbols), self._cuts(symbols))

    def _symbols(self, stream: Stream) -> jax.Array:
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

    def _cuts(self, symbols: jax.Array) -> jax.Array:
        reach = 1 if self.reads_bytes else 4
        symbol = neighbours(symbols, DROPPED)
        previous = symbol(-reach)
        for k in range(reach - 1, 0, -1):
            previous = jnp.where(symbol(-k) == INSIDE, previous, symbol(-k))
        may_join = take(self.may_join, pair_hash(previous, symbols))
        return once((symbols >= 0) & (previous >= 0) & ~may_join)


@struct
class ByteAlphabet:
    """The usual case, which needs no array of symbols: a byte alone says what its symbol is."""

    ids: Array  # int32[256]
    cuts: Array  # int32[256 * 256], by two bytes: 1 or 0. A CPU gathers no booleans in parallel.

    @classmethod
    def build(cls, ids: np.ndarray, may_join: np.ndarray) -> "ByteAlphabet":
        left, right = ids[:, None], ids[None]
        cuts = (left >= 0) & (right >= 0) & ~may_join[pair_hash(left, right)]
        return cls(ids, cuts.astype(np.int32).ravel())

    def read(self, stream: Stream) -> Symbols:
        def symbol_at(positions: jax.Array) -> jax.Array:
            return take(self.ids, take(stream.data, positions).astype(jnp.int32))

        byte = neighbours(stream.data, GAP)
        cuts = take(self.cuts, byte(-1).astype(jnp.int32) << 8 | byte(0).astype(jnp.int32))
        return Symbols(symbol_at, once(cuts.astype(bool)))
