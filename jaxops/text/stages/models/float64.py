"""Adding non-negative float64 values, each held as two uint32 halves.

`tokenizers` sums Unigram scores in float64, and the rounding decides between paths that nearly tie.
Most users have x64 off, and some accelerators have no float64 at all. So a CPU turns x64 on for the
one addition, and an accelerator adds with integer operations.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import on_cpu

_IMPLICIT = 1 << 20  # The leading bit of a significand, in the high word.
_GUARD = 3  # Extra bits below the significand, the last of them sticky.


class Bits(NamedTuple):
    """The halves of a float64. Non-negative floats are ordered as their bits are."""

    high: jax.Array
    low: jax.Array


def at_most(a: Bits, b: Bits) -> jax.Array:
    return (a.high < b.high) | ((a.high == b.high) & (a.low <= b.low))


def where(condition: jax.Array, a: Bits, b: Bits) -> Bits:
    return Bits(jnp.where(condition, a.high, b.high), jnp.where(condition, a.low, b.low))


def add(a: Bits, b: Bits) -> Bits:
    """`a + b`, rounded to nearest even. Neither is subnormal, and the sum is finite."""
    if not on_cpu():
        return _add_in_software(a, b)
    with jax.enable_x64():
        return _add_in_hardware(a, b)


@jax.jit  # Keeps the 64-bit types when the program around it is traced again with x64 off.
def _add_in_hardware(a: Bits, b: Bits) -> Bits:
    def joined(value: Bits) -> jax.Array:
        bits = value.high.astype(jnp.uint64) << 32 | value.low.astype(jnp.uint64)
        return lax.bitcast_convert_type(bits, jnp.float64)

    total = lax.bitcast_convert_type(joined(a) + joined(b), jnp.uint64)
    return Bits((total >> 32).astype(jnp.uint32), total.astype(jnp.uint32))


def _add_in_software(a: Bits, b: Bits) -> Bits:
    """IEEE 754 addition: align the significands, add them, and round to nearest even."""
    a_is_smaller = a.high < b.high
    large, small = where(a_is_smaller, b, a), where(a_is_smaller, a, b)
    exponent = large.high >> 20
    aligned = _shift_right_sticky(
        _significand(small), jnp.minimum(exponent - (small.high >> 20), 63)
    )
    total = _add_integers(_significand(large), aligned)

    carry = total.high >> 21 + _GUARD
    dropped = carry + _GUARD
    almost_half = (jnp.uint32(1) << dropped - 1) - 1
    total = _add_integers(total, Bits(jnp.uint32(0), almost_half + (total.low >> dropped & 1)))
    # The implicit bit is still set and adds one to the exponent, as does a carry from rounding.
    high = ((jnp.maximum(exponent, 1) - 1 + carry) << 20) + (total.high >> dropped)
    return Bits(high, total.high << 32 - dropped | total.low >> dropped)


def _significand(value: Bits) -> Bits:
    high = jnp.where(value.high == 0, 0, value.high & _IMPLICIT - 1 | _IMPLICIT)
    return Bits(high << _GUARD | value.low >> 32 - _GUARD, value.low << _GUARD)


def _add_integers(a: Bits, b: Bits) -> Bits:
    low = a.low + b.low
    return Bits(a.high + b.high + (low < a.low).astype(jnp.uint32), low)


def _shift_right_sticky(value: Bits, distance: jax.Array) -> Bits:
    """Shift right, and set the last bit if any lost bit was set. In XLA, `x << 32` is 0."""
    far = distance >= 32
    high, low = where(far, Bits(jnp.uint32(0), value.high), value)
    within = distance & 31
    lost = jnp.where(far, value.low, 0) | low << 32 - within
    return Bits(
        high >> within, high << 32 - within | low >> within | (lost != 0).astype(jnp.uint32)
    )
