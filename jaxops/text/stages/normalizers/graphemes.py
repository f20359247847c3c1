"""Where extended grapheme clusters begin (Unicode Standard Annex 29)."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text import unicode
from jaxops.text.core.arrays import neighbours, take
from jaxops.text.core.scans import last_marked
from jaxops.text.core.struct import Array, struct
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable

# A kind is a break class in the low four bits, and a part in Indic conjuncts above them.
_BREAK_CLASSES = ["CR", "LF", "Control", "Extend", "ZWJ", "SpacingMark", "Prepend"]
_CR, _LF, _CONTROL, _EXTEND, _ZWJ, _SPACING, _PREPEND = range(1, 8)
_BREAK_CLASSES += ["L", "V", "T", "LV", "LVT"]
_L, _V, _T, _LV, _LVT, _PICTURE = range(8, 14)
_CONSONANT, _BETWEEN, _LINKER = 1, 2, 3


@struct
class Graphemes:
    """Regional indicators are left unpaired: no caller looks inside clusters that long."""

    kinds: CharacterTable
    joins: Array  # bool[16 * 16]: by the break classes of two neighbours

    @classmethod
    def build(cls) -> "Graphemes":
        kinds = np.zeros(CODE_POINTS, np.uint8)
        kinds[unicode.members("Extended_Pictographic")] = _PICTURE
        for index, name in enumerate(_BREAK_CLASSES, start=1):
            kinds[unicode.members(f"GCB={name}")] = index
        for part, name in (_CONSONANT, "Consonant"), (_BETWEEN, "Extend"), (_LINKER, "Linker"):
            kinds[unicode.members(f"InCB={name}")] |= part << 4

        joins = np.zeros((16, 16), bool)
        joins[:, [_EXTEND, _ZWJ, _SPACING]] = joins[_PREPEND] = True
        joins[_L, [_L, _V, _LV, _LVT]] = True
        joins[np.ix_([_LV, _V], [_V, _T])] = joins[[_LVT, _T], _T] = True
        joins[[_CR, _LF, _CONTROL]] = joins[:, [_CR, _LF, _CONTROL]] = False
        joins[_CR, _LF] = True
        return cls(CharacterTable.build(kinds, marker=_CONTROL), joins.ravel())

    def joined_to_neighbour(self, kinds: jax.Array) -> jax.Array:
        """At a lead byte, whether its class and the one before make them one cluster."""
        classes = neighbours(kinds & 15, _CONTROL)
        return take(self.joins, (classes(-1) << 4 | classes(0)).astype(jnp.int32))

    def joined_from_afar(self, kinds: jax.Array) -> jax.Array:
        """At a lead byte, whether it continues an emoji sequence or an Indic conjunct.

        Either needs a mark or a joiner before it, which is itself joined to its neighbour.
        """
        classes, parts = kinds & 15, kinds >> 4

        def last_before(mask: jax.Array) -> jax.Array:
            return neighbours(last_marked(mask), -1)(-1)

        def is_at(positions: jax.Array, mask: jax.Array) -> jax.Array:
            return (positions >= 0) & take(mask, positions)

        follows_picture = is_at(last_before(classes != _EXTEND), classes == _PICTURE)
        after_joiner = neighbours(follows_picture & (classes == _ZWJ), False)(-3)
        base = last_before(parts < _BETWEEN)
        linked = is_at(base, parts == _CONSONANT) & (last_before(parts == _LINKER) > base)
        return ((classes == _PICTURE) & after_joiner) | ((parts == _CONSONANT) & linked)
