"""Metaspace, from SentencePiece: spaces become a visible character, usually "▁"."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp

from jaxops.text.core.arrays import neighbours, take
from jaxops.text.core.rewrite import KEEP, build_pool, rewrite
from jaxops.text.core.stream import GAP, Stage, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec

_SPACE = ord(" ")
PrependScheme = Literal["always", "first", "never"]


@struct
class Metaspace:
    pool: Array
    edits: Array  # int32[256]: writes the replacement, then the byte itself unless it is a space
    replacement: bytes = static()
    prepend: PrependScheme = static()  # Which pieces get the replacement in front.
    split: bool = static()

    def __call__(self, stream: Stream) -> Stream:
        edited = stream.data == _SPACE
        if self.prepend != "never":
            lacks_prefix = stream.piece_edges()[0] & ~self._at_replacement(stream)
            if self.prepend == "first":
                lacks_prefix &= stream.origins == 0
            edited |= lacks_prefix
        edits = jnp.where(edited, take(self.edits, stream.data.astype(jnp.int32)), KEEP)
        stream = rewrite(stream, edits, self.pool, growth=len(self.replacement) + 1)
        return stream.split_at(self._at_replacement(stream)) if self.split else stream

    def _at_replacement(self, stream: Stream) -> jax.Array:
        """bool[size]: true at the first byte of each replacement character."""
        byte = neighbours(stream.data, GAP)
        found = byte(0) == self.replacement[0]
        for offset, expected in enumerate(self.replacement[1:], start=1):
            found &= byte(offset) == expected
        return found


def prepend_scheme(spec: Spec) -> PrependScheme:
    """Old files have `add_prefix_space`, and new ones `prepend_scheme`."""
    default = "always" if spec.get("add_prefix_space", bool, True) else "never"
    scheme = spec.choice("prepend_scheme", {s: s for s in get_args(PrependScheme)}, default)
    if default == "never" and scheme != "never":
        spec["prepend_scheme"].refuse(f"{scheme!r} contradicts add_prefix_space, which is false")
    return scheme


def load(spec: Spec) -> tuple[Stage, ...]:
    replacement = spec.character("replacement").encode()
    pool, edits = build_pool(
        [replacement + bytes([byte] * (byte != _SPACE)) for byte in range(256)]
    )
    return (
        Metaspace(pool, edits, replacement, prepend_scheme(spec), spec.get("split", bool, True)),
    )
