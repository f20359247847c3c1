"""Replacing each character by a string of its own."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text import unicode
from jaxops.text.core.arrays import take
from jaxops.text.core.rewrite import KEEP, at_leads, pool_of, rewrite
from jaxops.text.core.stream import Stage, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable


@struct
class CharacterMap:
    swaps: Array | None  # uint8[256]: the replacements of one byte by another, which move nothing
    pool: Array
    edits: CharacterTable  # All the others.
    growth: float = static()

    @classmethod
    def build(
        cls, replacements: Mapping[str, str], flags: Mapping[str, int] | None = None
    ) -> "CharacterMap":
        """`flags` stand in for the edits of some characters, for the caller to find."""
        changes = {old: new.encode() for old, new in replacements.items() if old != new}
        swaps = {old: new for old, new in changes.items() if old.isascii() and len(new) == 1}
        table = np.arange(256, dtype=np.uint8)
        for old, (new,) in swaps.items():
            table[ord(old)] = new
            del changes[old]
        points = np.fromiter(map(ord, changes), np.int64, len(changes))
        edits = np.full(CODE_POINTS, KEEP, np.int32)
        pool, edits[points] = pool_of(list(changes.values()))
        for character, flag in (flags or {}).items():
            edits[ord(character)] = flag
        sizes = 1 + np.searchsorted([0x80, 0x800, 0x10000], points, side="right")
        growth = (np.fromiter(map(len, changes.values()), np.int64) / sizes).max(initial=1)
        return cls(
            table if swaps else None, pool, CharacterTable.build(edits, marker=KEEP), float(growth)
        )

    def __call__(self, stream: Stream) -> Stream:
        return self.apply(stream, self.edits.of_bytes(stream.data))

    def apply(self, stream: Stream, edits: jax.Array) -> Stream:
        """Rewrite with the edit that each byte has from its character."""
        if self.swaps is not None:
            stream = stream.replace(data=take(self.swaps, stream.data.astype(jnp.int32)))
        return rewrite(stream, at_leads(edits, stream.data), self.pool, self.growth)


def then(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    """The replacements that do what `first` and then `second` do."""
    table = str.maketrans(dict(second))
    return {**second, **{old: new.translate(table) for old, new in first.items()}}


def load_lowercase(spec: Spec) -> tuple[Stage, ...]:
    return (CharacterMap.build(unicode.lowercase()),)


def load_strip_accents(spec: Spec) -> tuple[Stage, ...]:
    return (CharacterMap.build(dict.fromkeys(unicode.characters("mark"), "")),)
