"""Prepend: putting a string in front of each piece."""

import jax.numpy as jnp
import numpy as np

from jaxops.text.core.arrays import take
from jaxops.text.core.rewrite import KEEP, build_pool, rewrite
from jaxops.text.core.stream import Stage, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec


@struct
class Prepend:
    pool: Array
    edits: Array  # int32[256]: writes the prefix, then the byte itself
    growth: int = static()

    @classmethod
    def build(cls, text: str, skip_if_present: bool = False) -> "Prepend":
        """With `skip_if_present`, pieces that start with `text`, a single byte, are unchanged."""
        prefix = text.encode()
        pool, edits = build_pool([prefix + bytes([byte]) for byte in range(256)])
        if skip_if_present:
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
