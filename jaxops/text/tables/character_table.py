"""A look-up table from code points to values, such as character classes or edits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import (
    MARGIN,
    indices,
    materialize,
    on_cpu,
    put,
    read_slice,
    take,
    with_margins,
)
from jaxops.text.core.native import for_each_bit
from jaxops.text.core.scans import pack_bits
from jaxops.text.core.struct import Array, static, struct

CODE_POINTS = utf8.NO_CHARACTER
_MAX_ASCII_STEPS = 16  # Up to this many vectorised comparisons are faster than a gather.


@struct
class CharacterTable:
    """A value for each code point. The constant tail, which is most of Unicode, is stored once."""

    values: Array  # By code point. `values[-2]` is for all higher ones, `values[-1]` for markers.
    # (byte, new value) wherever the value changes within ASCII. Empty if there are too many.
    ascii_steps: tuple[tuple[int, int], ...] = static(default=())

    @classmethod
    def build(cls, values: np.ndarray, marker: int = 0) -> "CharacterTable":
        """From `values[CODE_POINTS]`. `marker` is the value for bytes that are not text."""
        size = np.flatnonzero(values != values[-1]).max(initial=0) + 2
        changes = [0, *(np.flatnonzero(np.diff(values[:128])) + 1).tolist()]
        steps = (*((byte, int(values[byte])) for byte in changes), (utf8.FIRST_MARKER, marker))
        table = np.append(values[:size], values.dtype.type(marker))
        return cls(table, steps if len(steps) <= _MAX_ASCII_STEPS else ())

    def get(self, code_points: jax.Array) -> jax.Array:
        last = len(self.values) - 1
        index = jnp.where(code_points >= CODE_POINTS, last, jnp.minimum(code_points, last - 1))
        return take(self.values, index)

    def of_string(self, text: str) -> list[int]:
        """The value of each character, from NumPy tables."""
        points = np.fromiter(map(ord, text), np.int64, len(text))
        return self.values[np.minimum(points, len(self.values) - 2)].tolist()

    def of_bytes(self, data: jax.Array) -> jax.Array:
        """For each byte of uint8[size] `data`, the value of the character that it belongs to."""
        if not on_cpu():
            return materialize(self.get(utf8.code_points(data)))

        # Treat all bytes as ASCII, then correct the multi-byte characters, which are usually few.
        padded = with_margins(data, 0)

        def look_up(lead: jax.Array, values: jax.Array) -> jax.Array:
            word = lax.bitcast_convert_type(read_slice(padded, lead + MARGIN, 4), jnp.uint32)
            point, size = utf8.decode_word(word)
            value, size = materialize(
                (take(self.values, jnp.minimum(point, len(self.values) - 2)), size)
            )
            for offset in (0, 1, size - 2, size - 1):  # Covers 2, 3 or 4 bytes with no branch.
                values = put(values, lead + offset, value)
            return values

        leads = pack_bits((data >= 0xC0) & (data < utf8.FIRST_MARKER))
        return for_each_bit(leads, look_up, self._of_ascii(data))

    def _of_ascii(self, data: jax.Array) -> jax.Array:
        """Like `of_bytes`, but the bytes of multi-byte characters get arbitrary values."""
        if not self.ascii_steps:
            byte = indices(256)
            table = materialize(self.get(jnp.where(byte < utf8.FIRST_MARKER, byte, CODE_POINTS)))
            return take(table, data.astype(jnp.int32))
        found = jnp.zeros_like(data, self.values.dtype)
        for first, value in self.ascii_steps:
            found = jnp.where(data >= first, found.dtype.type(value), found)
        return found
