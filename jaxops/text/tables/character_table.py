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
from jaxops.text.core.struct import Array, struct

CODE_POINTS = utf8.NO_CHARACTER


@struct
class CharacterTable:
    """Stops where the values no longer change, which leaves out most of Unicode's empty planes."""

    values: Array  # The last is that of markers, and the one before it that of all the rest.

    @classmethod
    def build(cls, values: np.ndarray, marker: int = 0) -> "CharacterTable":
        """From `values[code_point]`, and the value for bytes that are not text."""
        size = np.flatnonzero(values != values[-1]).max(initial=0) + 2
        return cls(np.append(values[:size], values.dtype.type(marker)))

    def get(self, code_points: jax.Array) -> jax.Array:
        last = len(self.values) - 1
        index = jnp.where(code_points >= CODE_POINTS, last, jnp.minimum(code_points, last - 1))
        return take(self.values, index)

    def of_bytes(self, data: jax.Array) -> jax.Array:
        """For each byte, the value of the character that it is part of."""
        if not on_cpu():
            return once(self.get(utf8.code_points(data)))

        # Only characters of several bytes are decoded, and most text has few.
        byte = indices(256)
        of_ascii = once(self.get(jnp.where(byte < utf8.FIRST_MARKER, byte, CODE_POINTS)))
        padded = with_margins(data, 0)

        def look_up(lead: jax.Array, values: jax.Array) -> jax.Array:
            word = lax.bitcast_convert_type(read_chunk(padded, lead + MARGIN, 4), jnp.uint32)
            point, size = utf8.decode_word(word)
            value, size = once((take(self.values, jnp.minimum(point, len(self.values) - 2)), size))
            for offset in (0, 1, size - 2, size - 1):
                values = put(values, lead + offset, value)
            return values

        leads = pack_bits((data >= 0xC0) & (data < utf8.FIRST_MARKER))
        return for_each_bit(leads, look_up, take(of_ascii, data.astype(jnp.int32)))
