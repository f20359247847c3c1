"""A value for every code point."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core import utf8
from jaxops.text.core.arrays import once, take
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
        return once(self.get(utf8.code_points(data)))
