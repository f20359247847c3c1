"""Decoding and validating UTF-8, at every byte in parallel."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import materialize, neighbours, on_cpu

FIRST_MARKER = 0xF8  # No UTF-8 text has this byte or a higher one.
NO_CHARACTER = 0x110000  # What a marker decodes to: one past the last code point.


def is_continuation(data: jax.Array) -> jax.Array:
    """Whether each byte is a continuation byte, as opposed to a character's first (lead) byte."""
    return data & 0xC0 == 0x80


def character_size(lead: jax.Array) -> jax.Array:
    """The size in bytes, as int32, of the character that each lead byte starts."""
    return jnp.where(lead < 0xE0, jnp.where(lead < 0xC0, 1, 2), jnp.where(lead < 0xF0, 3, 4))


def decode(lead: jax.Array, second: jax.Array, third: jax.Array, fourth: jax.Array) -> jax.Array:
    """The code point of the character that starts at `lead`, given the next three bytes."""
    first = lead.astype(jnp.int32)
    two = first << 6 | (second & 63).astype(jnp.int32)
    three = two << 6 | (third & 63).astype(jnp.int32)
    four = three << 6 | (fourth & 63).astype(jnp.int32)
    return jnp.where(
        first < 0xE0,
        jnp.where(first < 0xC0, first, two & 0x7FF),
        jnp.where(
            first < 0xF0,
            three & 0xFFFF,
            jnp.where(first < FIRST_MARKER, four & 0x1FFFFF, NO_CHARACTER),
        ),
    )


def decode_word(word: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The code point and size of the multi-byte character in the low bytes of a uint32."""
    size = lax.clz(~word << 24) & 7  # The leading ones of the first byte.
    bits = (
        (word & 0x7F >> size) << 18
        | (word >> 8 & 63) << 12
        | (word >> 16 & 63) << 6
        | word >> 24 & 63
    )
    return (bits >> (24 - 6 * size & 31)).astype(jnp.int32), size.astype(jnp.int32)


def code_points(data: jax.Array) -> jax.Array:
    """int32[size]: for each byte of valid text, the code point of its character."""
    byte = neighbours(data, 0)
    past_first, past_second, past_third = (is_continuation(byte(-k)) for k in range(3))

    def from_lead(k: int) -> jax.Array:
        """Byte `k` of the character that each position belongs to."""
        late = jnp.where(past_third, byte(k - 3), byte(k - 2))
        return jnp.where(past_first, jnp.where(past_second, late, byte(k - 1)), byte(k))

    points = decode(*map(from_lead, range(4)))
    return materialize(points) if on_cpu() else points


def errors(data: jax.Array, markers_end_texts: bool = False) -> jax.Array:
    """bool[size]: true at each byte that is invalid after the bytes before it.

    End each text with an ASCII byte, which is where a truncated last character shows up. With
    `markers_end_texts`, a marker counts as such a byte.
    """
    raw = neighbours(data, 0)

    def byte(k: int) -> jax.Array:
        return jnp.where(raw(k) >= FIRST_MARKER, 0, raw(k)) if markers_end_texts else raw(k)

    previous, current = byte(-1), byte(0)
    # A continuation is expected only if none was missed so far, so no error leaks to the next text.
    fourth = (byte(-3) >= 0xF0) & is_continuation(byte(-2))
    expected = (previous >= 0xC0) | (is_continuation(previous) & ((byte(-2) >= 0xE0) | fourth))
    overlong = (
        (current & 0xFE == 0xC0)
        | ((previous == 0xE0) & (current < 0xA0))
        | ((previous == 0xF0) & (current < 0x90))
    )
    surrogate = (previous == 0xED) & (current >= 0xA0)
    past_unicode = (current >= 0xF5) | ((previous == 0xF4) & (current >= 0x90))
    return (expected != is_continuation(current)) | overlong | surrogate | past_unicode
