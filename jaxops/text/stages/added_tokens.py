"""Tokens that are found in the text as they stand, before it is split."""

import dataclasses
import functools
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text import unicode
from jaxops.text.core.arrays import (
    any_true,
    indices,
    lane_count,
    neighbours,
    once,
    put,
    read_chunk,
    take,
)
from jaxops.text.core.native import run_if
from jaxops.text.core.scans import last_marked, next_marked, positions_of, running_count
from jaxops.text.core.stream import ADDED, AFTER_ADDED, BEFORE_ADDED, GAP, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.tables.character_table import CharacterTable
from jaxops.text.tables.trie import NO_VALUE, Trie

# A trie value is an id above these flags.
_LSTRIP, _RSTRIP, _SINGLE_WORD, _SPECIAL = 1, 2, 4, 8
_FLAG_BITS = 4
_FEW_BEGINNINGS = 8  # Comparing with so many costs less than one look-up.


@dataclasses.dataclass(frozen=True)
class AddedToken:
    content: str
    id: int
    lstrip: bool
    rstrip: bool
    single_word: bool
    normalized: bool
    special: bool


@struct
class AddedTokens:
    """Finds the leftmost, longest matches. One that is then turned down still hides the others."""

    trie: Trie
    # How tokens begin: a few bytes each if they are few, or else as bool[256 * 256], by two bytes.
    few_beginnings: tuple[bytes, ...] = static()
    beginnings: Array | None
    word: CharacterTable | None  # Only if some token is `single_word`,
    whitespace: CharacterTable | None  # and only if some token strips.
    all_special: bool = static()
    skip_special: bool = static(default=False)

    @classmethod
    def build(cls, tokens: Mapping[str, AddedToken]) -> "AddedTokens":
        """From each token, by the text that it is found as."""
        if any(token.rstrip for token in tokens.values()):
            for text, token in tokens.items():
                if token.lstrip and text.isspace():  # The reference loses it, or crashes.
                    raise ValueError(
                        f"{text!r} with lstrip, beside a token with rstrip, is not supported"
                    )
        keys = [text.encode() for text in tokens]
        values = np.array(
            [
                token.id << _FLAG_BITS
                | token.lstrip * _LSTRIP
                | token.rstrip * _RSTRIP
                | token.single_word * _SINGLE_WORD
                | token.special * _SPECIAL
                for token in tokens.values()
            ]
        )
        starts = tuple(sorted({key[:4] for key in keys}))
        are_few = len(starts) <= _FEW_BEGINNINGS
        beginnings = np.zeros((256, 256), bool)
        for start in starts:
            beginnings[tuple(start[:2])] = True

        def table_for(flags: int, name: str) -> CharacterTable | None:
            return CharacterTable.build(unicode.members(name)) if (values & flags).any() else None

        return cls(
            Trie.of_bytes(keys, values),
            few_beginnings=starts if are_few else (),
            beginnings=None if are_few else beginnings.ravel(),
            word=table_for(_SINGLE_WORD, "word"),
            whitespace=table_for(_LSTRIP | _RSTRIP, "whitespace"),
            all_special=all(token.special for token in tokens.values()),
        )

    def __call__(self, stream: Stream) -> Stream:
        byte = neighbours(stream.data, GAP)
        if self.beginnings is None:

            def begins_with(start: bytes) -> jax.Array:
                return functools.reduce(operator.and_, (byte(k) == x for k, x in enumerate(start)))

            candidates = once(functools.reduce(operator.or_, map(begins_with, self.few_beginnings)))
        else:
            pairs = byte(0).astype(jnp.int32) << 8 | byte(1).astype(jnp.int32)
            candidates = once(take(self.beginnings, pairs))
        return run_if(any_true(candidates), lambda same: self._extract(same, candidates), stream)

    def _extract(self, stream: Stream, candidates: jax.Array) -> Stream:
        lanes = lane_count(stream.size, share=32)
        positions, count = positions_of(candidates, spare=lanes)
        seen = running_count(candidates)
        is_word = None if self.word is None else self.word.of_bytes(stream.data)

        def match_chunk(carry: tuple) -> tuple:
            first, values, stop_at = carry
            starts = read_chunk(positions, first, lanes)
            is_real = first + indices(lanes) < count
            found, stops = self.trie.longest_match(
                stream.data, starts, jnp.where(is_real, stream.size, 0)
            )
            successors = jnp.where(
                found == NO_VALUE, indices(lanes) + 1, take(seen, stops - 1) - first
            )
            reached = follow_chain(successors)
            accepted = reached & (found != NO_VALUE)
            if self.skip_special:
                accepted &= found & _SPECIAL == 0
            if is_word is not None:
                in_word = ((starts > 0) & take(is_word, starts - 1)) | take(is_word, stops)
                accepted &= ~(in_word & (found & _SINGLE_WORD != 0))
            values = put(values, starts, found, where=accepted)
            stop_at = put(stop_at, stops, True, where=accepted)
            return first + jnp.where(reached, successors, 0).max(), values, stop_at

        carry = jnp.int32(0), jnp.full(stream.size, NO_VALUE, jnp.int32), jnp.zeros_like(candidates)
        _, values, stop_at = lax.while_loop(lambda c: c[0] < count, match_chunk, carry)
        begins = values != NO_VALUE
        stream = stream.replace(
            data=jnp.where(running_count(begins) > running_count(stop_at), ADDED, stream.data),
            tokens=jnp.where(begins, values >> _FLAG_BITS, stream.tokens),
        )
        if self.whitespace is None:
            return stream
        flags = jnp.where(begins, values & (_LSTRIP | _RSTRIP), 0)
        return lax.cond(any_true(flags != 0), lambda: self._strip(stream, flags), lambda: stream)

    def _strip(self, stream: Stream, flags: jax.Array) -> Stream:
        """Swallow the whitespace that leads up to a token or away from one, as its flags say."""
        assert self.whitespace is not None
        is_whitespace = self.whitespace.of_bytes(stream.data)
        before = take(flags, next_marked(~is_whitespace)) & _LSTRIP != 0
        # The nearest thing to the left, where a token counts at its first byte.
        nearest = last_marked((stream.tokens >= 0) | ~(is_whitespace | (stream.data == ADDED)))
        after = (nearest >= 0) & (take(flags, nearest) & _RSTRIP != 0)
        swallowed = jnp.where(after, jnp.uint8(AFTER_ADDED), jnp.uint8(BEFORE_ADDED))
        return stream.replace(
            data=jnp.where(is_whitespace & (before | after), swallowed, stream.data)
        )


def follow_chain(successors: jax.Array) -> jax.Array:
    """Which items are reached from the first, where `successors[i] > i`. Takes log(n) steps."""
    size = successors.shape[0]

    def double(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        reached, jumps = carry
        reached = put(reached, jumps, True, where=reached)
        return reached, jnp.where(jumps < size, take(jumps, jumps), size)

    return lax.fori_loop(0, (size - 1).bit_length(), double, (indices(size) == 0, successors))[0]
