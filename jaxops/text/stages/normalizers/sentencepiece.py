"""The normalizer of a SentencePiece model, as `sentencepiece` applies it.

From left to right, it keeps the longest user-defined symbol, or else replaces the longest key of
the character map. It then drops extra spaces, adds the dummy space and writes spaces as "▁".

Each byte gets a *rule*, which says what it becomes, and one `rewrite` applies them all. In the pool
each rule's text has a space on both sides, so a dummy space only widens an edit.
"""

from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import (
    indices,
    lane_count,
    materialize,
    neighbours,
    on_cpu,
    put,
    read_slice,
    take,
)
from jaxops.text.core.native import for_each_bit
from jaxops.text.core.rewrite import KEEP, MAX_REPLACEMENT, SIZE_BITS, build_pool, rewrite
from jaxops.text.core.scans import (
    last_marked,
    next_marked,
    pack_bits,
    positions_of,
    running_count,
)
from jaxops.text.core.stream import ADDED, AFTER_ADDED, GAP, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.added_tokens import follow_chain
from jaxops.text.stages.normalizers import charsmap
from jaxops.text.stages.normalizers.charsmap import Charsmap
from jaxops.text.tables.trie import NO_VALUE, Trie

SPACE_SYMBOL = "▁"

# Where the dummy space goes. Added tokens cut a text into parts, and "first" is a prefix for only
# the part that begins the text.
Dummy = Literal["prefix", "first", "suffix", "none"]

# Rules 0 to 255 write that byte. The character map's replacements follow these two.
_COVERED = 256  # A later byte of a key, which writes nothing.
_WRITTEN_SYMBOL = 257  # A "▁" that the text has. It counts as a space only at the text's end.
_FIRST_REPLACEMENT = 258

# A rule's traits are `bytes of trailing spaces << _TRAIT_BITS | flags`.
_STARTS_WITH_SPACE, _ENDS_WITH_SPACE = 1, 2
_HAS_TEXT = 4  # It writes something.
_HAS_WORD = 8  # It writes something other than spaces.
_NEEDS_DUMMY = 16  # A text that has this rule is not empty.
_TRAIT_BITS = 5


@struct
class Replacements:
    """Finds where the character map applies."""

    keys: Charsmap
    protected: Trie | None  # User-defined symbols.
    first_bytes: Array  # bool[256 * 256]: whether either can match at these two bytes

    def rules(self, stream: Stream) -> jax.Array:
        """int32[size]: the rule of each byte."""
        byte, rules = neighbours(stream.data, GAP), stream.data.astype(jnp.int32)
        candidates = materialize(take(self.first_bytes, rules << 8 | byte(1).astype(jnp.int32)))
        if not on_cpu():
            return self._in_parallel(stream, candidates, rules)

        def visit(start: jax.Array, carry: tuple) -> tuple:
            done, rules = carry
            rule, stop = self._match(stream.data, start, jnp.where(start < done, 0, stream.size))

            def write(at: jax.Array, rules: jax.Array) -> jax.Array:
                return put(rules, at, jnp.where(at == start, rule, _COVERED))

            rules = lax.fori_loop(start, jnp.where(rule == NO_VALUE, start, stop), write, rules)
            return jnp.maximum(done, stop), rules

        return for_each_bit(pack_bits(candidates), visit, (jnp.int32(0), rules))[1]

    def _in_parallel(self, stream: Stream, candidates: jax.Array, rules: jax.Array) -> jax.Array:
        """Match at a batch of candidates, and keep the chain of matches that do not overlap."""
        lanes = lane_count(stream.size, bytes_per_lane=8)
        positions, count = positions_of(candidates, spare=lanes)
        counts = running_count(candidates)

        def match_batch(carry: tuple) -> tuple:
            first, found, is_stop = carry
            starts, is_active = read_slice(positions, first, lanes), first + indices(lanes) < count
            rule, stops = self._match(stream.data, starts, jnp.where(is_active, stream.size, 0))
            following = take(counts, stops - 1) - first
            successors = jnp.where(stops > starts, following, indices(lanes) + 1)
            reached = follow_chain(successors)
            applies = reached & (rule != NO_VALUE)
            found, is_stop = put(found, starts, rule, applies), put(is_stop, stops, True, applies)
            return first + jnp.where(reached, successors, 0).max(), found, is_stop

        carry = jnp.int32(0), jnp.full_like(rules, NO_VALUE), jnp.zeros_like(candidates)
        _, found, is_stop = lax.while_loop(lambda c: c[0] < count, match_batch, carry)
        begins = found != NO_VALUE
        in_key = running_count(begins) > running_count(is_stop)
        return jnp.where(begins, found, jnp.where(in_key, _COVERED, rules))

    def _match(
        self, data: jax.Array, starts: jax.Array, limits: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The rule and the end of the match at each start. A user-defined symbol has no rule."""
        rules, stops = self.keys.longest_match(data, starts, limits)
        if self.protected is None:
            return rules, stops
        _, ends = self.protected.longest_match(data, starts, limits)
        return jnp.where(ends > starts, NO_VALUE, rules), jnp.where(ends > starts, ends, stops)


@struct
class Normalizer:
    replacements: Replacements | None
    pool: Array
    edits: Array  # int32[rules]
    traits: Array  # int32[rules]
    space: bytes = static()  # What a space becomes.
    dummy: Dummy = static()
    removes_extra_spaces: bool = static()
    growth: int = static()

    def __call__(self, stream: Stream) -> Stream:
        own = stream.data.astype(jnp.int32)
        rules = own if self.replacements is None else self.replacements.rules(stream)
        if self.removes_extra_spaces and self.space != b" ":
            is_symbol = neighbours(starts_with(rules, self.space), False)
            is_rest = is_symbol(-1) | is_symbol(-2)
            rules = jnp.where(is_symbol(0), _WRITTEN_SYMBOL, jnp.where(is_rest, _COVERED, rules))
        whole = edits = take(self.edits, materialize(rules))
        is_text, (first, last), width = stream.is_text, stream.piece_edges(), len(self.space)

        if self.removes_extra_spaces:
            edits, first, last = self._without_extra_spaces(stream, rules, edits, last)
        if self.dummy == "first":
            before = neighbours(stream.data, GAP)(-1)
            follows_token = (before == ADDED) | (before == AFTER_ADDED)
            if self.removes_extra_spaces:  # `first` may have moved past some spaces.
                follows_token = take(follows_token, last_marked(stream.piece_edges()[0]))
            first &= ~follows_token
        if self.dummy == "suffix":
            edits = jnp.where(last, edits + width, edits)
        elif self.dummy != "none":
            edits = jnp.where(first, edits - (width << SIZE_BITS) + width, edits)

        is_same = (edits == whole) & (rules == own) & (own != ord(" "))
        stream = rewrite(stream, jnp.where(is_same | ~is_text, KEEP, edits), self.pool, self.growth)
        return _without_cut_characters(stream) if self.dummy == "suffix" else stream

    def _without_extra_spaces(
        self, stream: Stream, rules: jax.Array, edits: jax.Array, last: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The new edits, and the bytes that would get a dummy prefix and a dummy suffix."""
        traits, is_marker, width = take(self.traits, rules), ~stream.is_text, len(self.space)
        traits = materialize(jnp.where(is_marker, 0, traits))

        def traits_before(flag: int) -> jax.Array:
            """Those of the nearest earlier rule of the piece that has `flag`, or else 0."""
            at = neighbours(last_marked((traits & flag != 0) | is_marker), -1)(-1)
            return jnp.where(at < 0, 0, take(traits, at))

        previous = traits_before(_HAS_TEXT)
        follows_space = (previous == 0) | (previous & _ENDS_WITH_SPACE != 0)
        is_extra = follows_space & (traits & _STARTS_WITH_SPACE != 0)
        edits = jnp.where(is_extra, edits + (width << SIZE_BITS) - width, edits)

        has_word = traits & _HAS_WORD != 0
        next_word = neighbours(next_marked(has_word | is_marker), stream.size - 1)(1)
        word_follows = take(has_word, jnp.minimum(next_word, stream.size - 1))
        trailing = jnp.minimum(traits >> _TRAIT_BITS, edits & MAX_REPLACEMENT)
        edits = jnp.where(word_follows, edits, edits - trailing)

        is_content, follows_content = traits & _NEEDS_DUMMY != 0, traits_before(_NEEDS_DUMMY) != 0
        first = is_content & ~follows_content & (has_word | word_follows)
        return edits, first, last & (is_content | follows_content)


def starts_with(values: jax.Array, prefix: bytes) -> jax.Array:
    """bool[size]: where `values` has the bytes of `prefix`."""
    value = neighbours(values, GAP)
    found = value(0) == prefix[0]
    for offset, expected in enumerate(prefix[1:], start=1):
        found &= value(offset) == expected
    return found


def _without_cut_characters(stream: Stream) -> Stream:
    """A suffix is written with a character's last byte, so a row that overflows may lack both."""
    errors = utf8.errors(jnp.where(stream.is_text, stream.data, 0))
    following = neighbours(next_marked(~utf8.is_continuation(stream.data)), 0)(1)
    return stream.replace(data=jnp.where(take(errors, following), GAP, stream.data))


def load(spec: Spec, user_defined: Sequence[str]) -> Normalizer:
    """From a `normalizer_spec`, in which `dummy_space` stands for the two options that place it."""
    space = SPACE_SYMBOL.encode() if spec.get("escape_whitespaces", bool) else b" "
    removes = spec.get("remove_extra_whitespaces", bool)
    dummy = spec.choice("dummy_space", {name: name for name in get_args(Dummy)})
    field = spec["precompiled_charsmap"]
    with field.blamed():
        replacements, texts = _read_replacements(field.expect(str), user_defined)
        rules = [bytes([byte]) for byte in range(256)] + [b"", SPACE_SYMBOL.encode()]
        rules += map(str.encode, texts)
        escaped = [rule.replace(b" ", space) for rule in rules]
        pool, edits = build_pool([space + text + space for text in escaped])
    if removes and (doubled := [text for text in (*user_defined, *texts) if "  " in text]):
        spec["remove_extra_whitespaces"].refuse(
            "is not supported with a user-defined symbol or a replacement that has two spaces in a "
            f"row, such as {doubled[0]!r:.60}"
        )

    traits = np.array([_traits(rule, space) for rule in rules], np.int32)
    traits[_COVERED] = 0
    edits += (len(space) << SIZE_BITS) - 2 * len(space)
    growth = max(len(space), *map(len, escaped[_FIRST_REPLACEMENT:]), 1) + len(space)
    return Normalizer(replacements, pool, edits, traits, space, dummy, removes, growth)


def _read_replacements(
    encoded: str, user_defined: Sequence[str]
) -> tuple[Replacements | None, list[str]]:
    if not encoded:
        return None, []
    keys, texts = charsmap.read(encoded, _FIRST_REPLACEMENT)
    first_bytes, symbols = keys.first_bytes(), [symbol.encode() for symbol in user_defined]
    for symbol in symbols:
        first_bytes[tuple(symbol[:2])] = True
    protected = Trie.of_bytes(symbols, [0] * len(symbols)) if symbols else None
    return Replacements(keys, protected, first_bytes.ravel()), texts


def _traits(rule: bytes, space: bytes) -> int:
    word = text = rule.replace(b" ", space)
    while word.endswith(space):
        word = word.removesuffix(space)
    return (
        len(text) - len(word) << _TRAIT_BITS
        | rule.startswith(b" ") * _STARTS_WITH_SPACE
        | rule.endswith(b" ") * _ENDS_WITH_SPACE
        | bool(rule) * _HAS_TEXT
        | bool(word) * _HAS_WORD
        | (rule != b" ") * _NEEDS_DUMMY
    )
