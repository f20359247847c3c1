"""Pieces that are one token, which a look-up settles."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core.arrays import (
    MARGIN,
    neighbours,
    on_cpu,
    once,
    put,
    read_chunk,
    take,
    with_margins,
)
from jaxops.text.core.stream import GAP, NO_TOKEN
from jaxops.text.core.struct import Array, struct
from jaxops.text.models.pieces import Bucket, Pieces
from jaxops.text.tables.hash_table import HashTable
from jaxops.text.tables.trie import Trie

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

    of_byte: Array  # int32[256]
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
            ~np.frombuffer(keys, "<u4").reshape(-1, KEY_BYTES // 4),
            np.fromiter(short.values(), np.int64, len(short)),
            missing=NO_TOKEN,
        )
        long = {key: id_ for key, id_ in ids.items() if exhaustive and len(key) > KEY_BYTES}
        of_byte = np.array([short.get(bytes([byte]), NO_TOKEN) for byte in range(256)], np.int32)
        return cls(of_byte, table, Trie.of_bytes(list(long), list(long.values())) if long else None)

    def look_up(self, data: jax.Array, pieces: Pieces, tokens: jax.Array) -> jax.Array:
        """`tokens` with those of the pieces that are here."""
        if on_cpu():
            key_of = key_reader(data)

            def look_up_one(start: jax.Array, length: jax.Array, tokens: jax.Array) -> jax.Array:
                return put(tokens, start, self.short.get(*key_of(start, length)))

            # In code and in Chinese, most pieces are a single byte.
            first, last = pieces
            tokens = jnp.where(first & last, take(self.of_byte, data.astype(jnp.int32)), tokens)
            tokens = Pieces(first & ~last, last).one_by_one(look_up_one, tokens, exact=False)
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
