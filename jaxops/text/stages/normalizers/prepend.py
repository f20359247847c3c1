"""Putting a string in front of each piece."""

import jax.numpy as jnp
import numpy as np

from jaxops.text.core.arrays import take
from jaxops.text.core.rewrite import KEEP, pool_of, rewrite
from jaxops.text.core.stream import Stage, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec


@struct
class Prepend:
    pool: Array
    edits: Array  # int32[256]: the prefix, and then that byte
    growth: int = static()

    @classmethod
    def build(cls, text: str, unless_there: bool = False) -> "Prepend":
        """With `unless_there`, `text` is one byte, and a piece that begins with it stays."""
        prefix = text.encode()
        pool, edits = pool_of([prefix + bytes([byte]) for byte in range(256)])
        if unless_there:
            edits = np.where(np.arange(256) == ord(prefix), KEEP, edits)
        return cls(pool, edits, len(prefix) + 1)

    def __call__(self, stream: Stream) -> Stream:
        edits = take(self.edits, stream.data.astype(jnp.int32))
        edits = jnp.where(stream.piece_edges()[0], edits, KEEP)
        return rewrite(stream, edits, self.pool, self.growth)


def load(spec: Spec) -> tuple[Stage, ...]:
    text = spec.get("prepend", str)
    if not text:
        spec["prepend"].refuse("an empty string is not supported")
    return (Prepend.build(text),)
