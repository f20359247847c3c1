"""Byte-pair encoding: from single symbols, merge the pair of lowest rank until none is left."""

import functools

import jax
import jax.numpy as jnp

from jaxops.text.core.arrays import any_true, on_cpu, take
from jaxops.text.core.native import run_if
from jaxops.text.core.scans import last_marked
from jaxops.text.core.stream import NO_TOKEN, Stream
from jaxops.text.core.struct import static, struct
from jaxops.text.stages.models.bpe_alphabet import Alphabet, ByteAlphabet, Symbols
from jaxops.text.stages.models.bpe_merge import Merges, merge_side_by_side
from jaxops.text.stages.models.bpe_queue import FLAT_BYTES, Workspace, merge_piece
from jaxops.text.stages.models.distinct import SMALL_STREAM, each_distinct_once
from jaxops.text.stages.models.pieces import Bucket, Pieces
from jaxops.text.stages.models.whole_pieces import KEY_BYTES, WholePieces

# The longest piece in each of an accelerator's buckets, and the bytes of text that get one lane of
# it. A merge costs every lane the bucket's length. Past the last, each merge is a round of its own.
_BUCKETS = (4, 16), (16, 32), (256, 1024)


@struct
class Bpe:
    alphabet: Alphabet | ByteAlphabet
    merges: Merges
    words: WholePieces
    # If so, `words` is the whole vocabulary and is asked about the pieces as they come. If not, it
    # is the tokens that merging reproduces, and so it can be asked about cut pieces too.
    ignore_merges: bool = static()
    has_affixes: bool = static()  # Then equal bytes need not be equal symbols.

    def __call__(self, stream: Stream) -> Stream:
        symbols, tokens = self.alphabet.read(stream), stream.tokens
        pieces = Pieces(*stream.split_at(symbols.cuts).piece_edges())
        if self.ignore_merges:
            whole = Pieces(*stream.piece_edges())
            tokens = self.words.look_up(stream.data, whole, tokens)
            is_left = take(tokens, last_marked(whole.first)) == NO_TOKEN
            pieces = pieces._replace(first=pieces.first & is_left)
        else:
            tokens = self.words.look_up(stream.data, pieces, tokens)
        merge_all = self._one_by_one if on_cpu() else self._side_by_side
        return stream.replace(tokens=merge_all(stream, symbols, pieces.lacking(tokens), tokens))

    def _one_by_one(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, tokens: jax.Array
    ) -> jax.Array:
        longest = stream.width if stream.size <= SMALL_STREAM else min(stream.width, FLAT_BYTES)

        def merge_if_short(start: jax.Array, length: jax.Array, state: tuple) -> tuple:
            tokens, (space, any_long) = state
            is_long = length > longest
            length = jnp.where(is_long, 0, length)
            tokens, space = merge_piece(self.merges, symbols.at, start, length, (tokens, space))
            return tokens, (space, any_long | is_long)

        def merge_short(starts: jax.Array, lengths: jax.Array, state: tuple) -> tuple:
            merge = functools.partial(merge_side_by_side, self.merges, symbols.at, KEY_BYTES)
            return merge(starts, lengths, state[0]), state[1]

        state = tokens, (Workspace.for_pieces_of(longest), jnp.bool_(False))
        tokens, (_, any_long) = each_distinct_once(
            stream.data, pieces, state, merge_if_short, merge_short, not self.has_affixes
        )
        if longest == stream.width:
            return tokens
        merge_long = functools.partial(self._merge_long, stream, symbols, pieces, longest)
        return run_if(any_long, merge_long, tokens)

    def _side_by_side(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, tokens: jax.Array
    ) -> jax.Array:
        merge = functools.partial(merge_side_by_side, self.merges, symbols.at)
        buckets = [Bucket(size, share, functools.partial(merge, size)) for size, share in _BUCKETS]
        is_long = pieces.lengths() > _BUCKETS[-1][0]
        merge_long = functools.partial(
            self._merge_long, stream, symbols, pieces._replace(first=is_long), _BUCKETS[-1][0]
        )
        return run_if(any_true(is_long), merge_long, pieces.side_by_side(buckets, tokens))

    def _merge_long(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, done: int, tokens: jax.Array
    ) -> jax.Array:
        """Merge the pieces of more than `done` bytes."""

        def merge_if_long(start: jax.Array, length: jax.Array, state: tuple) -> tuple:
            length = jnp.where(length > done, length, 0)
            return merge_piece(self.merges, symbols.at, start, length, state)

        return pieces.one_by_one(merge_if_long, (tokens, Workspace.for_pieces_of(stream.width)))[0]
