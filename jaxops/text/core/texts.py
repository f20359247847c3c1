"""Many texts in one row of a stream: putting separators between them, and gathering tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import (
    for_range,
    indices,
    materialize,
    on_cpu,
    put,
    read_slice,
    take,
    with_margins,
    write_slice,
)
from jaxops.text.core.native import WORD, for_each_bit, native_loop
from jaxops.text.core.scans import pack_bits, running_count_of_bits, running_counts
from jaxops.text.core.stream import GAP, NO_TOKEN, SEPARATOR, Stream

_COPIED = 128  # Bytes that the CPU copies at a time. The next copy overwrites any excess.


def separate_texts(data: jax.Array, ends: jax.Array, count: jax.Array) -> jax.Array:
    """uint8[size]: each text followed by `SEPARATOR`, and then gaps.

    Args:
        data: uint8[size], `count` texts end to end and then anything.
        ends: int32[max_texts], where each of them ends, and then anything.
    """
    if on_cpu():
        padded = with_margins(data, GAP, _COPIED)

        def copy_text(text: jax.Array, carry: tuple) -> tuple:
            start, row = carry
            stop = take(ends, text)

            def copy(at: jax.Array, row: jax.Array) -> jax.Array:
                return write_slice(row, at + text, read_slice(padded, _COPIED + at, _COPIED))

            return stop, put(for_range(start, stop, _COPIED, copy, row), stop + text, SEPARATOR)

        end, row = native_loop(count, copy_text, (jnp.int32(0), jnp.full_like(padded, GAP)))
        row = write_slice(row, end + count, jnp.full(_COPIED, GAP, jnp.uint8))
        return materialize(row)[: data.size]
    separators = ends + indices(ends.size)
    words = jnp.where(indices(ends.size) < count, separators >> 5, -1)
    bits = jnp.uint32(1) << (separators & WORD - 1).astype(jnp.uint32)
    marks = jnp.zeros(data.size // WORD, jnp.uint32)
    marks = marks.at[words].add(bits, mode="drop", wrap_negative_indices=False)
    is_separator = (marks[:, None] >> lax.iota(jnp.uint32, WORD)[None] & 1).reshape(-1) != 0
    texts = running_count_of_bits(marks)
    byte = jnp.where(texts < count, take(data, indices(data.size) - texts), GAP)
    return jnp.where(is_separator, SEPARATOR, byte)


class TextTokens(NamedTuple):
    """A value for each token of each text, in order, with some unused entries after each text."""

    values: jax.Array  # int32[at least the stream's size]
    ends: jax.Array  # int32[max_texts]: where in `values` each text's tokens end
    size: jax.Array  # The number of entries. If `values` has fewer, it is arbitrary.


def gather_texts(
    stream: Stream, values: jax.Array, max_texts: int, spacing: jax.Array | int
) -> TextTokens:
    """int32[size] `values` at the tokens of a row, with `spacing` entries after each text."""
    has_token, is_separator = stream.tokens != NO_TOKEN, stream.data == SEPARATOR
    if on_cpu():

        def move(position: jax.Array, carry: tuple) -> tuple:
            gathered, ends, count, size = carry
            is_end = (take(stream.data, position) == SEPARATOR).astype(jnp.int32)
            return (
                put(gathered, size, take(values, position)),
                put(ends, count, size),
                count + is_end,
                size + 1 + is_end * (spacing - 1),
            )

        zero = jnp.int32(0)
        carry = jnp.zeros_like(values), jnp.zeros(max_texts, jnp.int32), zero, zero
        gathered, ends, _, size = for_each_bit(pack_bits(has_token | is_separator), move, carry)
        return TextTokens(gathered, ends, size)
    # One scatter writes the values, and after them the ends and the size.
    tokens, texts = running_counts(has_token, is_separator)
    entries, is_last = tokens + spacing * texts, stream.positions() == stream.size - 1
    targets = jnp.where(
        has_token,
        jnp.minimum(entries, stream.size) - 1,
        stream.size + jnp.where(is_last, max_texts, texts - 1),
    )
    written = jnp.where(has_token, values, jnp.where(is_last, entries, entries - spacing))
    result = lax.empty((stream.size + max_texts + 1,), jnp.int32)
    result = put(result, targets, written, where=has_token | is_separator | is_last)
    return TextTokens(result[: stream.size], result[stream.size : -1], result[-1])
