"""A value for every code point."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import (
    MARGIN,
    indices,
    on_cpu,
    once,
    put,
    read_chunk,
    take,
    with_margins,
)
from jaxops.text.core.native import for_each_bit
from jaxops.text.core.scans import pack_bits
from jaxops.text.core.struct import Array, static, struct

CODE_POINTS = utf8.NO_CHARACTER
_MOST_STEPS = 16  # Up to here, comparing many bytes at once with each step beats a look-up.


@struct
class CharacterTable:
    """Stops where the values no longer change, which leaves out most of Unicode's empty planes."""

    values: Array  # The last is that of markers, and the one before it that of all the rest.
    # Each byte where the value changes, with the new one; empty if there are too many.
    ascii_steps: tuple[tuple[int, int], ...] = static(default=())

    @classmethod
    def build(cls, values: np.ndarray, marker: int = 0) -> "CharacterTable":
        """From `values[code_point]`, and the value for bytes that are not text."""
        size = np.flatnonzero(values != values[-1]).max(initial=0) + 2
        changes = [0, *(np.flatnonzero(np.diff(values[:128])) + 1).tolist()]
        steps = (*((byte, int(values[byte])) for byte in changes), (utf8.FIRST_MARKER, marker))
        table = np.append(values[:size], values.dtype.type(marker))
        return cls(table, steps if len(steps) <= _MOST_STEPS else ())

    def get(self, code_points: jax.Array) -> jax.Array:
        last = len(self.values) - 1
        index = jnp.where(code_points >= CODE_POINTS, last, jnp.minimum(code_points, last - 1))
        return take(self.values, index)

    def of_bytes(self, data: jax.Array) -> jax.Array:
        """For each byte, the value of the character that it is part of."""
        if not on_cpu():
            return once(self.get(utf8.code_points(data)))

        # Only characters of several bytes are decoded, and most text has few.
        padded = with_margins(data, 0)

        def look_up(lead: jax.Array, values: jax.Array) -> jax.Array:
            word = lax.bitcast_convert_type(read_chunk(padded, lead + MARGIN, 4), jnp.uint32)
            point, size = utf8.decode_word(word)
            value, size = once((take(self.values, jnp.minimum(point, len(self.values) - 2)), size))
            for offset in (0, 1, size - 2, size - 1):
                values = put(values, lead + offset, value)
            return values

        leads = pack_bits((data >= 0xC0) & (data < utf8.FIRST_MARKER))
        return for_each_bit(leads, look_up, self._of_ascii(data))

    def _of_ascii(self, data: jax.Array) -> jax.Array:
        """`of_bytes`, but for the bytes of longer characters, whose values are arbitrary."""
        if not self.ascii_steps:
            byte = indices(256)
            table = once(self.get(jnp.where(byte < utf8.FIRST_MARKER, byte, CODE_POINTS)))
            return take(table, data.astype(jnp.int32))
        found = jnp.zeros_like(data, self.values.dtype)
        for first, value in self.ascii_steps:
            found = jnp.where(data >= first, found.dtype.type(value), found)
        return found
