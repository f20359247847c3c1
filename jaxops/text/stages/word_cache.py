"""A word cache for the CPU: each distinct word of a call is tokenized once, and then copied.

A *word* is a piece of the stream that the first stages of a pipeline leave. No later stage looks
past a piece, so equal words have equal tokens. A chunk takes three steps:

1. `WordTable.number_words` finds each word's number, and stores the words that are new.
2. `_tokenize_new_words` runs the later stages on those alone, a block at a time.
3. `_copy_tokens` writes out the tokens of every word.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core.arrays import (
    for_range,
    indices,
    materialize,
    put,
    read_slice,
    take,
    write_slice,
)
from jaxops.text.core.keys import BATCH
from jaxops.text.core.native import native_loop, run_if, with_whole_loops
from jaxops.text.core.stream import GAP, Stream
from jaxops.text.core.struct import struct
from jaxops.text.core.texts import TextTokens, gather_texts
from jaxops.text.tables.word_table import END_OF_TEXT, FIRST_WORD, NO_WORD, WordTable

# New words are tokenized in blocks of this many bytes, and a longer word cannot be cached. The last
# block of each chunk is partly empty, so a larger one wastes more.
BLOCK = 1 << 15
_COPIED = 4  # Tokens that are copied for every word. The rest of a longer one's need a loop.
# The cache's capacity, as multiples of a chunk's size. A larger one is emptied less often. The hash
# table has a slot for each byte of a chunk, so the share of words is also its highest load factor.
_CAPACITY = {"text": 6, "words": 5 / 8, "tokens": 3}
# What a chunk of real text may add. The cache is emptied when less than this is left.
_RESERVE = {"text": 3 / 2, "words": 1 / 4, "tokens": 1}


@struct
class WordCache:
    """The words that earlier chunks had, and their tokens. Donate it, so that none is copied.

    `words.text`, `tokens` and `starts` each end with `BLOCK` spare entries, for a block's excess.
    """

    words: WordTable
    tokens: Any  # int32: the words' tokens, in order of their numbers
    starts: Any  # int32[words + 1]: where in `tokens` each word's begin
    block_fill: Any  # How many bytes of words a block takes, leaving room for them to grow.
    # Scratch space, which XLA would otherwise clear for each chunk.
    numbers: Any  # int32[size + BATCH], for `number_words`
    unfinished: Any  # int32[2 * size], for `_copy_tokens`

    @classmethod
    def blank(cls, size: int) -> "WordCache":
        """For chunks of `size` bytes, a power of two. Its first use must `forget`."""
        room = {name: int(share * size) + BLOCK for name, share in _CAPACITY.items()}
        return cls(
            WordTable.blank(slots=size, words=room["words"], text_size=room["text"]),
            tokens=np.zeros(room["tokens"], np.int32),
            starts=np.zeros(room["words"], np.int32),
            block_fill=np.int32(0),
            numbers=np.zeros(size + BATCH, np.int32),
            unfinished=np.zeros(2 * size, np.int32),
        )

    def replace(self, **fields: Any) -> "WordCache":
        return dataclasses.replace(self, **fields)

    def tokenize(
        self,
        stream: Stream,
        tokenize_words: Callable[[jax.Array], Stream],
        max_texts: int,
        spacing: jax.Array,
        forget: jax.Array,
    ) -> tuple[TextTokens, jax.Array, "WordCache"]:
        """The tokens of one row of words, whether that failed, and the cache for the next chunk.

        It fails if a word outgrows a block, or if there are more new words than any real text has.
        The tokens are then arbitrary, and so is the cache until it is told to `forget`.

        Args:
            tokenize_words: runs the later stages on `uint8[BLOCK]`.
            max_texts, spacing: as for `gather_texts`. The spacing may change only with `forget`.
        """
        reserve = {name: int(share * stream.size) for name, share in _RESERVE.items()}
        is_nearly_full = ~self._has_room(**reserve)
        old = run_if(forget | is_nearly_full, lambda cache: cache._emptied(spacing), self)
        words, numbers, count = with_whole_loops(
            lambda: old.words.number_words(stream, old.numbers)
        )
        cache = old.replace(words=words, numbers=numbers)
        cache, failed = _tokenize_new_words(cache, old.words.count, tokenize_words)
        count = jnp.where(failed, 0, count)
        tokens, unfinished = with_whole_loops(lambda: _copy_tokens(cache, count, max_texts))
        return tokens, failed, cache.replace(unfinished=unfinished)

    def _has_room(self, text: int, words: int, tokens: int | None) -> jax.Array:
        has_room = (self.words.text_size + text <= self.words.text.size - BLOCK) & (
            self.words.count + words <= self.starts.size - BLOCK
        )
        if tokens is None:
            return has_room
        return has_room & (take(self.starts, self.words.count) + tokens <= self.tokens.size - BLOCK)

    def _emptied(self, spacing: jax.Array) -> "WordCache":
        """`NO_WORD` has no tokens, and those of `END_OF_TEXT` are the spacing."""
        starts = put(self.starts, FIRST_WORD, spacing)
        return self.replace(words=self.words.emptied(), starts=starts, block_fill=jnp.int32(BLOCK))


def _tokenize_new_words(
    cache: WordCache, number: jax.Array, tokenize_words: Callable[[jax.Array], Stream]
) -> tuple[WordCache, jax.Array]:
    """Store the tokens of the words from this `number` on, and say whether that failed."""
    words = cache.words

    def tokenize_block(carry: tuple) -> tuple:
        number, tokens, starts, fill, _ = carry
        address = take(words.addresses, number)
        stop = _last_below(words.addresses, address + fill, number + 1, words.count)
        size = take(words.addresses, stop) - address
        size = jnp.where(size < BLOCK, size, 0)  # A row must end with a gap.
        stream = tokenize_words(
            jnp.where(indices(BLOCK) < size, read_slice(words.text, address, BLOCK), GAP)
        )
        found = with_whole_loops(lambda: gather_texts(stream, stream.tokens, BLOCK // 2, 0))

        first, overflow = materialize(take(starts, number)), stream.overflow[0]
        fits = overflow == 0
        smaller_fill = lax.div(size * (BLOCK * 9 // 10), BLOCK + overflow)
        return (
            jnp.where(fits, stop, number),
            write_slice(tokens, first, found.values),
            write_slice(starts, number + 1, first + found.ends),
            # Text that more than doubles is an outlier, which must not slow the rest.
            jnp.where(fits, jnp.maximum(fill, BLOCK // 2), smaller_fill),
            (size == 0) | (~fits & (stop == number + 1)) | (first > tokens.size - BLOCK),
        )

    _, tokens, starts, fill, failed = lax.while_loop(
        lambda carry: (carry[0] < words.count) & ~carry[-1],
        tokenize_block,
        (number, cache.tokens, cache.starts, cache.block_fill, ~cache._has_room(0, 0, None)),
    )
    cache = cache.replace(tokens=tokens, starts=starts, block_fill=fill)
    return cache, failed | ~cache._has_room(0, 0, 0)


def _last_below(values: jax.Array, limit: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """The last index up to `high` whose value is below `limit`, or else `low`. By bisection."""

    def halve(bounds: tuple) -> tuple:
        middle = bounds[0] + bounds[1] + 1 >> 1
        is_below = take(values, middle) < limit
        return jnp.where(is_below, middle, bounds[0]), jnp.where(is_below, bounds[1], middle - 1)

    return lax.while_loop(lambda bounds: bounds[0] < bounds[1], halve, (low, high))[0]


def _copy_tokens(
    cache: WordCache, count: jax.Array, max_texts: int
) -> tuple[TextTokens, jax.Array]:
    """The tokens of the first `count` entries of `cache.numbers`, and the new `unfinished`."""

    def span_of(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The start and the size of a word's tokens. An added token is one."""
        first, stop = read_slice(cache.starts, jnp.maximum(number, NO_WORD), 2)
        return materialize((first, stop - first - (number >> 31)))

    # This loop has no branch. Each copy overwrites the excess of the one before, and the words that
    # need more are listed for the next loop.
    def copy_first(index: jax.Array, carry: tuple) -> tuple:
        at, ids, unfinished, listed = carry
        number = take(cache.numbers, index)
        first, size = span_of(number)
        return (
            at + size,
            write_slice(ids, at, read_slice(cache.tokens, first, _COPIED)),
            write_slice(unfinished, listed, jnp.stack([number, at])),
            listed + 2 * ((size > _COPIED) | (number < FIRST_WORD)).astype(jnp.int32),
        )

    def finish(index: jax.Array, carry: tuple) -> tuple:
        ids, ends, texts = carry
        number, at = read_slice(unfinished, 2 * index, 2)
        first, size = span_of(number)

        def copy(offset: jax.Array, ids: jax.Array) -> jax.Array:
            offset = jnp.minimum(offset, size - _COPIED)  # The next word's tokens are in place.
            return write_slice(ids, at + offset, read_slice(cache.tokens, first + offset, _COPIED))

        ids = for_range(_COPIED, size, _COPIED, copy, ids)
        ids = put(ids, jnp.where(number < 0, at, ids.size - 1), ~number)
        return ids, put(ends, texts, at), texts + (number == END_OF_TEXT).astype(jnp.int32)

    zero = jnp.int32(0)
    carry = zero, jnp.zeros(cache.numbers.size - BATCH + _COPIED, jnp.int32), cache.unfinished, zero
    total, ids, unfinished, listed = native_loop(count, copy_first, carry)
    ids, ends, _ = native_loop(
        listed // 2, finish, (ids, jnp.zeros(max_texts + 1, jnp.int32), zero)
    )
    return TextTokens(ids, ends[:-1], total), unfinished
