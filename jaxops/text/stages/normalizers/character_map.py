"""Lowercase, StripAccents, Nmt and other normalizers that replace each character by a string."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text import unicode
from jaxops.text.core.arrays import take
from jaxops.text.core.rewrite import KEEP, build_pool, keep_lead_edits, rewrite
from jaxops.text.core.stream import Stage, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable


@struct
class CharacterMap:
    swaps: Array | None  # uint8[256]: replacements of one byte by one byte, done in place
    pool: Array
    edits: CharacterTable  # All other replacements.
    growth: float = static()

    @classmethod
    def build(
        cls, replacements: Mapping[str, str], flags: Mapping[str, int] | None = None
    ) -> "CharacterMap":
        """`flags` gives some characters a special value in `edits`, for the caller to detect."""
        changes = {old: new.encode() for old, new in replacements.items() if old != new}
        swaps = {old: new for old, new in changes.items() if old.isascii() and len(new) == 1}
        table = np.arange(256, dtype=np.uint8)
        for old, (new,) in swaps.items():
            table[ord(old)] = new
            del changes[old]
        points = np.fromiter(map(ord, changes), np.int64, len(changes))
        edits = np.full(CODE_POINTS, KEEP, np.int32)
        pool, edits[points] = build_pool(list(changes.values()))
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
        """Rewrite with int32[size] `edits`, where every byte has the edit of its character."""
        if self.swaps is not None:
            stream = stream.replace(data=take(self.swaps, stream.data.astype(jnp.int32)))
        return rewrite(stream, keep_lead_edits(edits, stream.data), self.pool, self.growth)


def chain_maps(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    """One map that has the effect of applying `first` and then `second`."""
    table = str.maketrans(dict(second))
    return {**second, **{old: new.translate(table) for old, new in first.items()}}


def load_lowercase(spec: Spec) -> tuple[Stage, ...]:
    return (CharacterMap.build(unicode.lowercase()),)


def load_nmt(spec: Spec) -> tuple[Stage, ...]:
    controls = map(chr, [*range(0x01, 0x09), 0x0B, *range(0x0E, 0x20), 0x7F, 0x8F, 0x9F])
    spaces = "\t\n\f\r\u1680\u200b\u200c\u200d\u200e\u200f\u2028\u2029\u2581\ufeff\ufffd"
    return (CharacterMap.build(dict.fromkeys(controls, "") | dict.fromkeys(spaces, " ")),)


def load_strip_accents(spec: Spec) -> tuple[Stage, ...]:
    return (CharacterMap.build(dict.fromkeys(unicode.characters("mark"), "")),)
