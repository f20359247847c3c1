"""UTF-8, a byte at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import neighbours, once

FIRST_MARKER = 0xF8  # No UTF-8 text has this byte or a higher one.
NO_CHARACTER = 0x110000  # The code point of a marker.


def is_continuation(data: jax.Array) -> jax.Array:
    """Whether each byte continues a character."""
    return data & 0xC0 == 0x80


def character_size(lead: jax.Array) -> jax.Array:
    """The bytes in the character that each byte begins, in int32."""
    return jnp.where(lead < 0xE0, jnp.where(lead < 0xC0, 1, 2), jnp.where(lead < 0xF0, 3, 4))


def decode(lead: jax.Array, second: jax.Array, third: jax.Array, fourth: jax.Array) -> jax.Array:
    """The code point that begins with these four bytes."""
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
    """The code point and the size of the character of several bytes that a uint32 begins with."""
    size = lax.clz(~word << 24) & 7
    bits = (
        (word & 0x7F >> size) << 18
        | (word >> 8 & 63) << 12
        | (word >> 16 & 63) << 6
        | word >> 24 & 63
    )
    return (bits >> (24 - 6 * size & 31)).astype(jnp.int32), size.astype(jnp.int32)


def code_points(data: jax.Array) -> jax.Array:
    """For each byte of valid text, the code point of the character that it is part of."""
    byte = neighbours(data, 0)
    past_first, past_second, past_third = (is_continuation(byte(-k)) for k in range(3))

    def from_lead(k: int) -> jax.Array:
        late = jnp.where(past_third, byte(k - 3), byte(k - 2))
        return jnp.where(past_first, jnp.where(past_second, late, byte(k - 1)), byte(k))

    return once(decode(*map(from_lead, range(4))))


def errors(data: jax.Array) -> jax.Array:
    """True at a byte that cannot follow those before it. End each text with an ASCII byte."""
    byte = neighbours(data, 0)
    previous, current = byte(-1), byte(0)
    # Only an unbroken character expects more, so that no error shows past an ASCII byte.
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
