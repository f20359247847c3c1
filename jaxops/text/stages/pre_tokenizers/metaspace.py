"""SentencePiece's way with spaces: they become a visible character that begins each word."""

import jax
import jax.numpy as jnp

from jaxops.text.core.arrays import neighbours, take
from jaxops.text.core.rewrite import KEEP, pool_of, rewrite
from jaxops.text.core.stream import GAP, Stage, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec

_SPACE = ord(" ")


@struct
class Metaspace:
    pool: Array
    edits: Array  # int32[256]: the replacement and then that byte; for a space, the replacement
    replacement: bytes = static()
    prepend: str = static()  # To which pieces: "always", "first" or "never".
    split: bool = static()

    def __call__(self, stream: Stream) -> Stream:
        edited = stream.data == _SPACE
        if self.prepend != "never":
            bare = stream.piece_edges()[0] & ~self._at_replacement(stream)
            edited |= bare & (stream.origins == 0) if self.prepend == "first" else bare
        edits = jnp.where(edited, take(self.edits, stream.data.astype(jnp.int32)), KEEP)
        stream = rewrite(stream, edits, self.pool, growth=len(self.replacement) + 1)
        return stream.split_at(self._at_replacement(stream)) if self.split else stream

    def _at_replacement(self, stream: Stream) -> jax.Array:
        byte = neighbours(stream.data, GAP)
        found = byte(0) == self.replacement[0]
        for offset, expected in enumerate(self.replacement[1:], start=1):
            found &= byte(offset) == expected
        return found


def prepend_scheme(spec: Spec) -> str:
    """Old files say `add_prefix_space`, and new ones `prepend_scheme`."""
    default = "always" if spec.get("add_prefix_space", bool, True) else "never"
    scheme = spec.choice("prepend_scheme", {s: s for s in ("always", "first", "never")}, default)
    if default == "never" and scheme != "never":
        spec["prepend_scheme"].refuse(f"{scheme!r} contradicts add_prefix_space, which is false")
    return scheme


def load(spec: Spec) -> tuple[Stage, ...]:
    replacement = spec.character("replacement").encode()
    pool, edits = pool_of([replacement + bytes([byte] * (byte != _SPACE)) for byte in range(256)])
    return (
        Metaspace(pool, edits, replacement, prepend_scheme(spec), spec.get("split", bool, True)),
    )
