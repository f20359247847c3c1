"""Added tokens, such as `<s>` or `[MASK]`, which are found in the text before it is split.

Their bytes become `ADDED` markers, so that later stages leave them alone.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text import unicode
from jaxops.text.core.arrays import (
    MARGIN,
    any_true,
    indices,
    lane_count,
    materialize,
    neighbours,
    on_cpu,
    put,
    read_slice,
    take,
)
from jaxops.text.core.native import run_if
from jaxops.text.core.scans import last_marked, next_marked, positions_of, running_count
from jaxops.text.core.stream import ADDED, AFTER_ADDED, BEFORE_ADDED, GAP, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.tables.character_table import CharacterTable
from jaxops.text.tables.trie import NO_VALUE, Trie

# A trie value is `id << _FLAG_BITS | flags`.
_LSTRIP, _RSTRIP, _SINGLE_WORD, _SPECIAL = 1, 2, 4, 8
_FLAG_BITS = 4
_MAX_COMPARED_PREFIXES = 8  # Up to this many comparisons are faster than one gather.
_MAX_LITERAL_BYTES = 255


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
    """Finds leftmost-longest matches that do not overlap.

    A match that is then rejected, by `single_word` or `skip_special`, still hides those that it
    overlaps, as in `tokenizers`.
    """

    trie: Trie
    # A cheap test finds candidates for the trie. It uses `prefixes` if they are few.
    prefixes: tuple[bytes, ...] = static()  # The first four bytes of each token.
    prefix_table: Array | None  # bool[256 * 256]: whether a token starts with these two bytes
    word: CharacterTable | None  # Only if some token is `single_word`.
    whitespace: CharacterTable | None  # Only if some token has `lstrip` or `rstrip`.
    all_special: bool = static()
    # Each token's text and trie value, if they are few, plain, and can never overlap.
    literals: tuple[tuple[bytes, int], ...] = static(default=())
    skip_special: bool = static(default=False)

    @classmethod
    def build(cls, tokens: Mapping[str, AddedToken]) -> "AddedTokens":
        """`tokens` is keyed by the text to look for, which may be a token's normalized content."""
        if any(token.rstrip for token in tokens.values()):
            for text, token in tokens.items():
                if token.lstrip and text.isspace():  # `tokenizers` loses it, or crashes.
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
        prefixes = tuple(sorted({key[:4] for key in keys}))
        are_few = len(prefixes) <= _MAX_COMPARED_PREFIXES
        prefix_table = np.zeros((256, 256), bool)
        for prefix in prefixes:
            prefix_table[tuple(prefix[:2])] = True

        def table_for(flags: int, name: str) -> CharacterTable | None:
            return CharacterTable.build(unicode.members(name)) if (values & flags).any() else None

        return cls(
            Trie.of_bytes(keys, values),
            prefixes=prefixes if are_few else (),
            prefix_table=None if are_few else prefix_table.ravel(),
            word=table_for(_SINGLE_WORD, "word"),
            whitespace=table_for(_LSTRIP | _RSTRIP, "whitespace"),
            all_special=all(token.special for token in tokens.values()),
            literals=tuple(zip(keys, values.tolist(), strict=True))
            if _are_literals(keys, values)
            else (),
        )

    def __call__(self, stream: Stream) -> Stream:
        byte = neighbours(stream.data, GAP)

        def begins_with(prefix: bytes) -> jax.Array:
            return functools.reduce(operator.and_, (byte(k) == x for k, x in enumerate(prefix)))

        if self.literals and not on_cpu():  # This spares an accelerator its waits for the host.
            return self._mark_literals(stream, begins_with)
        if self.prefix_table is None:
            candidates = materialize(
                functools.reduce(operator.or_, map(begins_with, self.prefixes))
            )
        else:
            pairs = byte(0).astype(jnp.int32) << 8 | byte(1).astype(jnp.int32)
            candidates = materialize(take(self.prefix_table, pairs))
        return run_if(any_true(candidates), lambda same: self._extract(same, candidates), stream)

    def _mark_literals(self, stream: Stream, begins_with: Callable[[bytes], jax.Array]) -> Stream:
        kept = [each for each in self.literals if not (self.skip_special and each[1] & _SPECIAL)]
        kept.sort(key=lambda each: -len(each[0]))
        found = jnp.zeros_like(stream.data)  # The number of the token that begins here, from 1.
        for number, (text, _) in enumerate(kept, 1):
            found = jnp.where(begins_with(text), number, found)
        number_at, tokens, inside = (
            neighbours(found, 0),
            stream.tokens,
            jnp.zeros(stream.size, bool),
        )
        for number, (_, value) in enumerate(kept, 1):
            tokens = jnp.where(number_at(0) == number, value >> _FLAG_BITS, tokens)
        # The longest are first, so those that reach `back` bytes on have low numbers.
        for back in range(max((len(text) for text, _ in kept), default=0)):
            inside |= number_at(-back) - 1 < sum(len(text) > back for text, _ in kept)
        return stream.replace(data=jnp.where(inside, ADDED, stream.data), tokens=tokens)

    def _extract(self, stream: Stream, candidates: jax.Array) -> Stream:
        """Match the trie at bool[size] `candidates`, a batch at a time, and mark the tokens found.

        A candidate's successor is the first candidate after its match, or just the next one if
        nothing matches. The matches that count are on the chain of successors from the first.
        """
        lanes = lane_count(stream.size, bytes_per_lane=32)
        positions, count = positions_of(candidates, spare=lanes)
        candidate_counts = running_count(candidates)
        is_word = None if self.word is None else self.word.of_bytes(stream.data)

        def match_batch(carry: tuple) -> tuple:
            first, values, is_stop = carry
            starts = read_slice(positions, first, lanes)
            is_active = first + indices(lanes) < count
            found, stops = self.trie.longest_match(
                stream.data, starts, jnp.where(is_active, stream.size, 0)
            )
            successors = jnp.where(
                found == NO_VALUE, indices(lanes) + 1, take(candidate_counts, stops - 1) - first
            )
            reached = follow_chain(successors)
            accepted = reached & (found != NO_VALUE)
            if self.skip_special:
                accepted &= found & _SPECIAL == 0
            if is_word is not None:
                in_word = ((starts > 0) & take(is_word, starts - 1)) | take(is_word, stops)
                accepted &= ~(in_word & (found & _SINGLE_WORD != 0))
            values = put(values, starts, found, where=accepted)
            is_stop = put(is_stop, stops, True, where=accepted)
            return first + jnp.where(reached, successors, 0).max(), values, is_stop

        carry = jnp.int32(0), jnp.full(stream.size, NO_VALUE, jnp.int32), jnp.zeros_like(candidates)
        _, values, is_stop = lax.while_loop(lambda c: c[0] < count, match_batch, carry)
        begins = values != NO_VALUE  # A byte is in a token if more have begun than have stopped.
        stream = stream.replace(
            data=jnp.where(running_count(begins) > running_count(is_stop), ADDED, stream.data),
            tokens=jnp.where(begins, values >> _FLAG_BITS, stream.tokens),
        )
        if self.whitespace is None:
            return stream
        flags = jnp.where(begins, values & (_LSTRIP | _RSTRIP), 0)
        return lax.cond(any_true(flags != 0), lambda: self._strip(stream, flags), lambda: stream)

    def _strip(self, stream: Stream, flags: jax.Array) -> Stream:
        """Mark the whitespace before each `lstrip` token and after each `rstrip` token."""
        assert self.whitespace is not None
        is_whitespace = self.whitespace.of_bytes(stream.data)
        before = take(flags, next_marked(~is_whitespace)) & _LSTRIP != 0
        # The nearest non-whitespace on the left. A token counts at its first byte, which has flags.
        nearest = last_marked((stream.tokens >= 0) | ~(is_whitespace | (stream.data == ADDED)))
        after = (nearest >= 0) & (take(flags, nearest) & _RSTRIP != 0)
        markers = jnp.where(after, jnp.uint8(AFTER_ADDED), jnp.uint8(BEFORE_ADDED))
        return stream.replace(
            data=jnp.where(is_whitespace & (before | after), markers, stream.data)
        )


def _are_literals(keys: list[bytes], values: np.ndarray) -> bool:
    """Whether comparing bytes finds exactly the tokens, and is not too much to compile."""
    if sum(map(len, keys)) > _MAX_LITERAL_BYTES or max(map(len, keys)) > MARGIN:
        return False
    overlap = any(
        key[start:].startswith(other) or other.startswith(key[start:])
        for key in keys
        for other in keys
        for start in range(key == other, len(key))
    )
    return not (overlap or (values & (_LSTRIP | _RSTRIP | _SINGLE_WORD)).any())


def follow_chain(successors: jax.Array) -> jax.Array:
    """bool[n]: the items reached from item 0 by following int32[n] `successors`.

    Needs `successors[i] > i`. This is pointer doubling: after `k` steps the first `2 ** k` items of
    the chain are marked, and `jumps` leads `2 ** k` items ahead.
    """
    size = successors.shape[0]

    def double(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        reached, jumps = carry
        reached = put(reached, jumps, True, where=reached)
        return reached, jnp.where(jumps < size, take(jumps, jumps), size)

    return lax.fori_loop(0, (size - 1).bit_length(), double, (indices(size) == 0, successors))[0]
