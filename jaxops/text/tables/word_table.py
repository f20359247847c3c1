"""A hash table that grows on the CPU as it reads: it gives each distinct word a number.

Numbers are in order of first appearance, so what is stored for frequent words lies close together.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import (
    MARGIN,
    for_range,
    materialize,
    put,
    read_slice,
    take,
    with_margins,
    write_slice,
)
from jaxops.text.core.keys import KEY_BYTES, for_each_batch_of_keys, read_key, same_keys
from jaxops.text.core.native import WORD, distance_to_bit, run_if
from jaxops.text.core.scans import pack_bits
from jaxops.text.core.stream import ADDED, GAP, NO_TOKEN, SEPARATOR, Stream
from jaxops.text.core.struct import struct
from jaxops.text.tables.hash_table import hash_words

NO_WORD, END_OF_TEXT, FIRST_WORD = range(3)  # An empty slot holds the first of these numbers.

_PROBES = 4  # If this many slots are taken, a new word replaces the last. It bounds the worst case.


@struct
class WordTable:
    """Writes past the end of an array are lost, so its user must compare the sizes afterwards."""

    slots: Any  # int32[a power of two]: words' numbers, by linear probing
    keys: Any  # uint32[words * 4]: the first key of each word
    text: Any  # uint8: the words in order, each followed by `SEPARATOR`
    addresses: Any  # int32[words + 1]: where in `text` each begins
    count: Any  # The next word's number.

    @classmethod
    def blank(cls, slots: int, words: int, text_size: int) -> "WordTable":
        keys = np.zeros(4 * words, np.uint32)
        keys[4 * NO_WORD + 1] = 1  # No key that is read has anything after a zero.
        text, addresses = np.zeros(text_size, np.uint8), np.zeros(words, np.int32)
        return cls(np.zeros(slots, np.int32), keys, text, addresses, np.int32(FIRST_WORD))

    @property
    def text_size(self) -> jax.Array:
        return take(self.addresses, self.count)

    def emptied(self) -> "WordTable":
        """Only the slots lead to words, so nothing else needs clearing."""
        slots = jnp.full_like(self.slots, NO_WORD)
        return dataclasses.replace(self, slots=slots, count=jnp.int32(FIRST_WORD))

    def number_words(
        self, stream: Stream, numbers: jax.Array
    ) -> tuple["WordTable", jax.Array, jax.Array]:
        """The table with the stream's words, `numbers` with an entry for each, and their count.

        A separator is `END_OF_TEXT`. An added token is `~id`, and `NO_WORD` for its other bytes.

        Args:
            numbers: int32[stream.size + BATCH] to write to.
        """
        text = with_margins(stream.data, GAP)
        firsts, lasts = _word_edges(stream, text)

        def search(carry: tuple) -> tuple:
            index, table, numbers = carry
            at = materialize(~take(numbers, index))
            byte, length = take(stream.data, at), distance_to_bit(lasts, at) + 1
            table, number = table._find_or_add(text, at + MARGIN, length, byte < utf8.FIRST_MARKER)
            token = take(stream.tokens, jnp.where(byte == ADDED, at, 0))
            number = jnp.where(byte == ADDED, jnp.where(token == NO_TOKEN, NO_WORD, ~token), number)
            numbers = put(numbers, index, jnp.where(byte == SEPARATOR, END_OF_TEXT, number))
            return _next_negative(numbers, index + 1), table, numbers

        def number_batch(
            keys: list[jax.Array], starts: jax.Array, used: jax.Array, carry: tuple
        ) -> tuple:
            """A word that is not found at once is left to `search`, as `~start`."""
            table, numbers, count = carry
            found, is_found = table._in_first_slots(keys)
            entries, stop = materialize(jnp.where(is_found, found, ~starts)), count + used
            numbers = put(write_slice(numbers, count, entries), stop, -1)
            carry = _next_negative(numbers, count), table, numbers
            _, table, numbers = lax.while_loop(lambda carry: carry[0] < stop, search, carry)
            return table, numbers, stop

        # A word that fills its key could be the start of a longer one.
        carry = self, numbers, jnp.int32(0)
        return for_each_batch_of_keys(text, firsts, lasts, KEY_BYTES - 1, number_batch, carry)

    def _slot_of(self, hashed: jax.Array) -> jax.Array:
        return (hashed >> 33 - self.slots.size.bit_length()).astype(jnp.int32)

    def _in_first_slots(self, key: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """For a batch of keys, the number in each one's first slot, and whether it is that."""
        numbers = materialize(take(self.slots, materialize(self._slot_of(hash_words(key, 0)[0]))))
        stored = [materialize(take(self.keys, 4 * numbers + quarter)) for quarter in range(4)]
        return numbers, same_keys(key, stored)

    def _find_or_add(
        self, text: jax.Array, start: jax.Array, length: jax.Array, may_add: jax.Array
    ) -> tuple["WordTable", jax.Array]:
        """The table with the word `text[start : start + length]`, and its number."""

        def key_at(offset: jax.Array | int) -> list[jax.Array]:
            return list(materialize(read_key(text, start + offset, length - offset, None)))

        def hash_more(offset: jax.Array, hashed: jax.Array) -> jax.Array:
            first, *others = key_at(offset)
            return hash_words([first ^ hashed, *others], 0)[0]

        def is_word(number: jax.Array) -> jax.Array:
            def compare(carry: tuple) -> tuple:
                offset, (address, end) = carry[1], read_slice(self.addresses, number, 2)
                stored = list(
                    materialize(read_key(self.text, address + offset, length - offset, None))
                )
                return same_keys(key_at(offset), stored) & (
                    end - address == length + 1
                ), offset + KEY_BYTES

            carry = same_keys(key, list(read_slice(self.keys, 4 * number, 4))), jnp.int32(KEY_BYTES)
            return lax.while_loop(lambda c: c[0] & (c[1] <= length), compare, carry)[0]

        def probe(carry: tuple) -> tuple:
            slot, tries = home + carry[1] & self.slots.size - 1, carry[1] + 1
            number = materialize(take(self.slots, slot))
            is_found = is_word(number)
            return (
                ~is_found & (number != NO_WORD) & (tries < _PROBES),
                tries,
                slot,
                number,
                is_found,
            )

        def add(table: WordTable) -> WordTable:
            address = materialize(table.text_size)

            def append(offset: jax.Array, stored: jax.Array) -> jax.Array:
                return write_slice(stored, address + offset, read_slice(text, start + offset, 8))

            return WordTable(
                put(table.slots, slot, table.count),
                write_slice(table.keys, 4 * table.count, jnp.stack(key)),
                put(for_range(0, length, 8, append, table.text), address + length, SEPARATOR),
                put(table.addresses, table.count + 1, address + length + 1),
                table.count + 1,
            )

        key, zero = key_at(0), jnp.int32(0)
        home = self._slot_of(
            for_range(KEY_BYTES, length, KEY_BYTES, hash_more, hash_words(key, 0)[0])
        )
        *_, slot, number, is_found = lax.while_loop(
            lambda c: c[0], probe, (True, zero, zero, zero, False)
        )
        number = materialize(jnp.where(is_found, number, self.count))
        return run_if(may_add & ~is_found, add, self), number


def _word_edges(stream: Stream, text: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`piece_edges` as packed bits, where a separator or a byte of an added token is a word too."""
    byte, previous = text[MARGIN:-MARGIN], text[MARGIN - 1 : -MARGIN - 1]
    at_marker = jnp.maximum(byte, previous) >= utf8.FIRST_MARKER
    breaks = pack_bits(at_marker if stream.splits is None else at_marker | stream.splits)
    inside = pack_bits((byte < utf8.FIRST_MARKER) | (byte == SEPARATOR) | (byte == ADDED))
    breaks_after = breaks >> 1 | jnp.roll(breaks, -1) << WORD - 1
    return materialize((breaks & inside, breaks_after & inside))


def _next_negative(values: jax.Array, index: jax.Array) -> jax.Array:
    return lax.while_loop(lambda index: take(values, index) >= 0, lambda index: index + 1, index)
