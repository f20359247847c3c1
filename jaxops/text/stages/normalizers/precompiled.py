"""SentencePiece's precompiled map, applied as the reference does: a grapheme at a time.

A cluster of under six bytes is replaced whole if it begins with a key. Every other character is
looked up alone.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text import unicode
from jaxops.text.core import utf8
from jaxops.text.core.arrays import (
    any_true,
    for_chunks,
    indices,
    lane_count,
    neighbours,
    put,
    read_chunk,
    take,
)
from jaxops.text.core.rewrite import (
    DELETE,
    KEEP,
    MAX_REPLACEMENT,
    SIZE_BITS,
    at_leads,
    pool_of,
    rewrite,
)
from jaxops.text.core.scans import last_marked, next_marked, positions_of, running_count
from jaxops.text.core.stream import Stage, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.normalizers.charsmap import read_charsmap
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.trie import NO_VALUE, Trie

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


_SHORT = 5  # The most bytes in a cluster that is looked up whole.


@struct
class Precompiled:
    pool: Array
    characters: CharacterTable  # The edit of each character alone.
    clusters: Trie  # The edit of each key.
    graphemes: Graphemes
    growth: float = static()

    def __call__(self, stream: Stream) -> Stream:
        points = utf8.code_points(stream.data)
        edits = at_leads(self.characters.get(points), stream.data)
        kinds = self.graphemes.kinds.get(points)
        joined = self.graphemes.joined_to_neighbour(kinds) & stream.is_lead

        def with_clusters() -> jax.Array:
            inner = joined | self.graphemes.joined_from_afar(kinds)
            return self._edit_clusters(stream, inner & stream.is_lead, edits)

        edits = lax.cond(any_true(joined), with_clusters, lambda: edits)
        if stream.origins is not None:
            stream, edits = self._misalign_deletions(stream, edits)
        return rewrite(stream, edits, self.pool, self.growth)

    def _edit_clusters(self, stream: Stream, joined: jax.Array, edits: jax.Array) -> jax.Array:
        """Edit the short clusters, whose characters after the first are `joined`."""
        begins = ~joined & ~utf8.is_continuation(stream.data)
        begin, join = neighbours(begins, True), neighbours(joined, False)
        sizes, several = jnp.zeros(stream.size, jnp.uint8), jnp.zeros(stream.size, bool)
        for k in range(_SHORT, 0, -1):
            sizes, several = jnp.where(begin(k), k, sizes), ~begin(k) & (join(k) | several)
        lanes = lane_count(stream.size, share=16, most_on_cpu=512)
        clusters, count = positions_of(begins & several & (sizes > 0), spare=lanes)

        def edit_chunk(first: jax.Array, edits: jax.Array) -> jax.Array:
            starts = read_chunk(clusters, first, lanes)
            stops = starts + take(sizes, starts).astype(jnp.int32)
            rest, _ = self.clusters.longest_match(stream.data, starts, stops)
            found = (first + indices(lanes) < count) & (rest != NO_VALUE)

            # For the offsets' sake each old character gets one new one, and the last the rest.
            def edit_byte(offset: jax.Array, carry: tuple) -> tuple:
                edits, rest = carry
                at = starts + offset
                byte, left = take(stream.data, at), rest & MAX_REPLACEMENT
                one = jnp.minimum(utf8.character_size(take(self.pool, rest >> SIZE_BITS)), left)
                size = jnp.where(at + utf8.character_size(byte) == stops, left, one)
                size = jnp.where(utf8.is_continuation(byte), 0, size)
                head, rest = _split_edit(rest, size)
                return put(edits, at, head, where=found & (at < stops)), rest

            return lax.fori_loop(0, _SHORT, edit_byte, (edits, rest))[0]

        return for_chunks(0, count, lanes, edit_chunk, edits)

    def _misalign_deletions(self, stream: Stream, edits: jax.Array) -> tuple[Stream, jax.Array]:
        """Repeat two slips in the reference's offsets. Neither changes the text."""
        assert stream.origins is not None
        deleted = stream.is_lead & (edits == DELETE)

        # Characters deleted at the very start are not counted: all later ones move up.
        marker = last_marked(~stream.is_text)
        survivor = take(next_marked(~stream.is_text | (edits != DELETE)), marker + 1)
        seen = running_count(deleted)
        skipped = take(seen, survivor) - jnp.where(marker < 0, 0, take(seen, marker))
        stream = stream.replace(origins=stream.origins - jnp.where(stream.is_text, skipped, 0))

        # A deleted character lends its place to the last character of an expansion before it.
        size, address = edits & MAX_REPLACEMENT, edits >> SIZE_BITS
        last_size = jnp.full_like(size, 4)
        for k in (3, 2, 1):
            inside = utf8.is_continuation(take(self.pool, address + size - k))
            last_size = jnp.where(inside, last_size, k)
        following = stream.positions() + utf8.character_size(stream.data)
        lends = (edits != KEEP) & (size > last_size) & take(deleted, following)
        head, tail = _split_edit(edits, size - last_size)
        return stream, put(jnp.where(lends, head, edits), following, tail, where=lends)


def _split_edit(edit: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The edits that write the first `size` bytes of a replacement, and the rest."""
    head = jnp.where(size > 0, edit & ~MAX_REPLACEMENT | size, DELETE)
    return head, edit + (size << SIZE_BITS) - size


def load(spec: Spec) -> tuple[Stage, ...]:
    field = spec["precompiled_charsmap"]
    with field.blamed():
        mapping = read_charsmap(field.expect(str), _SHORT)
        pool, edits = pool_of([new.encode() for new in mapping.values()])
    alone = np.full(CODE_POINTS, KEEP, np.int32)
    for key, edit in zip(mapping, edits, strict=True):
        if len(key) == 1:
            alone[ord(key)] = edit
    keys = [key.encode() for key in mapping]
    growth = max(
        [1, *((edit & MAX_REPLACEMENT) / len(key) for key, edit in zip(keys, edits, strict=True))]
    )
    characters, clusters = CharacterTable.build(alone, marker=KEEP), Trie.of_bytes(keys, edits)
    return (Precompiled(pool, characters, clusters, Graphemes.build(), float(growth)),)
