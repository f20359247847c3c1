"""Precompiled, SentencePiece's normalizer, applied per grapheme cluster as `tokenizers` does.

A cluster of up to five bytes that starts with a key of the map is replaced as a whole. Every other
character is looked up on its own.
"""

import base64
import binascii
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text import unicode
from jaxops.text.core import utf8
from jaxops.text.core.arrays import (
    any_true,
    for_range,
    indices,
    lane_count,
    neighbours,
    put,
    read_slice,
    take,
)
from jaxops.text.core.rewrite import (
    DELETE,
    KEEP,
    MAX_REPLACEMENT,
    SIZE_BITS,
    build_pool,
    keep_lead_edits,
    rewrite,
)
from jaxops.text.core.scans import last_marked, next_marked, positions_of, running_count
from jaxops.text.core.stream import Stage, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.trie import NO_VALUE, Trie

MAX_KEYS = 1 << 18  # Short keys and their prefixes. NFKC needs a twentieth of this.
MAX_TRIE_BYTES = 1 << 22


class Darts(NamedTuple):
    """A `precompiled_charsmap`, which is base64 of a Darts double-array trie and then strings.

    A unit holds its label in the low byte, a leaf flag in bit 8, and above that the offset of its
    children. Units with the top bit set hold a leaf's value instead: where its string starts.
    """

    units: np.ndarray
    bases: np.ndarray  # The child for `label` is unit `base ^ label`, and a leaf's value is `base`.
    labels: np.ndarray  # 0 for a unit that is no child.
    strings: bytes

    @classmethod
    def parse(cls, encoded: str) -> "Darts":
        try:
            blob = base64.b64decode(encoded, validate=True)
        except (binascii.Error, ValueError):
            raise ValueError("is not base64") from None
        size = int.from_bytes(blob[:4], "little")
        if not 4 <= size <= len(blob) - 4 or size % 4:
            raise ValueError(
                f"is cut off or corrupt: it has {len(blob)} bytes and a trie of {size}"
            )
        if size > MAX_TRIE_BYTES:
            raise ValueError(f"has a trie of {size} bytes; the limit is {MAX_TRIE_BYTES}")
        units = np.frombuffer(blob, "<u4", size // 4, offset=4).astype(np.int64)
        bases = np.arange(len(units)) ^ (units >> 10 << (units & 512) // 64)
        return cls(units, bases, np.where(units >> 31, 0, units & 255), blob[4 + size :])

    def string_at(self, start: int) -> str | None:
        """The string that starts there, or None if it has no end or is not UTF-8."""
        stop = self.strings.find(b"\0", start, start + 1024)
        try:
            return None if stop < 0 else self.strings[start:stop].decode()
        except UnicodeDecodeError:
            return None


def read_charsmap(encoded: str, longest_key: int) -> dict[str, str]:
    """The replacement for each key of up to `longest_key` bytes in a `precompiled_charsmap`.

    Keys that start with another key are left out, since `tokenizers` takes the shortest match.
    """
    units, children_of, labels, strings = darts = Darts.parse(encoded)
    is_child = np.flatnonzero(labels)
    children: dict[int, list[int]] = {}
    for unit, base in zip(is_child.tolist(), (is_child ^ labels[is_child]).tolist(), strict=True):
        children.setdefault(base, []).append(unit)

    mapping, pending, visited = {}, [(b"", 0)], 0
    while pending:
        key, unit = pending.pop()
        base, visited = int(children_of[unit]), visited + 1
        if visited > MAX_KEYS:
            raise ValueError(f"has more than {MAX_KEYS} short keys, which is the limit")
        if key and units[unit] & 256:
            start = int(units[base] & 0x7FFFFFFF) if base < len(units) else len(strings)
            old, new = key.decode(errors="ignore"), darts.string_at(start)
            if new is None or old.encode() != key:
                raise ValueError(f"is corrupt at the key {key!r}")
            mapping[old] = new
        elif len(key) < longest_key:
            pending += [(key + bytes([labels[child]]), child) for child in children.get(base, ())]
    return mapping


# A character's kind is `Indic_Conjunct_Break << 4 | Grapheme_Cluster_Break`.
_BREAK_CLASSES = ["CR", "LF", "Control", "Extend", "ZWJ", "SpacingMark", "Prepend"]
_CR, _LF, _CONTROL, _EXTEND, _ZWJ, _SPACING, _PREPEND = range(1, 8)
_BREAK_CLASSES += ["L", "V", "T", "LV", "LVT"]
_L, _V, _T, _LV, _LVT, _PICTOGRAPH = range(8, 14)
_CONSONANT, _CONJUNCT_EXTEND, _LINKER = 1, 2, 3


@struct
class Graphemes:
    """Finds the boundaries of extended grapheme clusters (Unicode Standard Annex 29).

    Regional indicators are not paired, since a pair is too long to be looked up as a cluster.
    """

    kinds: CharacterTable
    joins: Array  # bool[16 * 16]: whether neighbours of these break classes are in one cluster

    @classmethod
    def build(cls) -> "Graphemes":
        kinds = np.zeros(CODE_POINTS, np.uint8)
        kinds[unicode.members("Extended_Pictographic")] = _PICTOGRAPH
        for index, name in enumerate(_BREAK_CLASSES, start=1):
            kinds[unicode.members(f"GCB={name}")] = index
        for role, name in (
            (_CONSONANT, "Consonant"),
            (_CONJUNCT_EXTEND, "Extend"),
            (_LINKER, "Linker"),
        ):
            kinds[unicode.members(f"InCB={name}")] |= role << 4

        joins = np.zeros((16, 16), bool)
        joins[:, [_EXTEND, _ZWJ, _SPACING]] = joins[_PREPEND] = True
        joins[_L, [_L, _V, _LV, _LVT]] = True
        joins[np.ix_([_LV, _V], [_V, _T])] = joins[[_LVT, _T], _T] = True
        joins[[_CR, _LF, _CONTROL]] = joins[:, [_CR, _LF, _CONTROL]] = False
        joins[_CR, _LF] = True
        return cls(CharacterTable.build(kinds, marker=_CONTROL), joins.ravel())

    def joined_to_neighbour(self, kinds: jax.Array) -> jax.Array:
        """bool[size]: at a lead byte, whether its break class joins it to the character before."""
        classes = neighbours(kinds & 15, _CONTROL)
        return take(self.joins, (classes(-1) << 4 | classes(0)).astype(jnp.int32))

    def joined_by_context(self, kinds: jax.Array) -> jax.Array:
        """bool[size]: at a lead byte, whether it continues an emoji sequence or Indic conjunct.

        Both need a mark or a joiner earlier in the cluster, so this can be skipped if
        `joined_to_neighbour` finds nothing.
        """
        classes, roles = kinds & 15, kinds >> 4

        def last_before(mask: jax.Array) -> jax.Array:
            return neighbours(last_marked(mask), -1)(-1)

        def is_at(positions: jax.Array, mask: jax.Array) -> jax.Array:
            return (positions >= 0) & take(mask, positions)

        follows_pictograph = is_at(last_before(classes != _EXTEND), classes == _PICTOGRAPH)
        after_joiner = neighbours(follows_pictograph & (classes == _ZWJ), False)(-3)
        base = last_before(roles < _CONJUNCT_EXTEND)
        linked = is_at(base, roles == _CONSONANT) & (last_before(roles == _LINKER) > base)
        return ((classes == _PICTOGRAPH) & after_joiner) | ((roles == _CONSONANT) & linked)


_MAX_CLUSTER_BYTES = 5  # Longer clusters are looked up a character at a time.


@struct
class Precompiled:
    pool: Array
    characters: CharacterTable  # The edit of each character alone.
    clusters: Trie  # The edit of each key.
    graphemes: Graphemes
    growth: float = static()

    def __call__(self, stream: Stream) -> Stream:
        points = utf8.code_points(stream.data)
        edits = keep_lead_edits(self.characters.get(points), stream.data)
        kinds = self.graphemes.kinds.get(points)
        joined = self.graphemes.joined_to_neighbour(kinds) & stream.is_lead

        def with_clusters() -> jax.Array:
            inner = joined | self.graphemes.joined_by_context(kinds)
            return self._edit_clusters(stream, inner & stream.is_lead, edits)

        edits = lax.cond(any_true(joined), with_clusters, lambda: edits)
        if stream.origins is not None:
            stream, edits = self._match_reference_offsets(stream, edits)
        return rewrite(stream, edits, self.pool, self.growth)

    def _edit_clusters(self, stream: Stream, joined: jax.Array, edits: jax.Array) -> jax.Array:
        """Update `edits` for the short clusters of several characters that start with a key.

        `joined` is bool[size], true at the lead byte of each character that continues a cluster.
        """
        begins = ~joined & ~utf8.is_continuation(stream.data)
        begin, join = neighbours(begins, True), neighbours(joined, False)
        sizes, has_several = jnp.zeros(stream.size, jnp.uint8), jnp.zeros(stream.size, bool)
        for k in range(_MAX_CLUSTER_BYTES, 0, -1):
            sizes, has_several = jnp.where(begin(k), k, sizes), ~begin(k) & (join(k) | has_several)
        lanes = lane_count(stream.size, bytes_per_lane=16, max_on_cpu=512)
        clusters, count = positions_of(begins & has_several & (sizes > 0), spare=lanes)

        def edit_batch(first: jax.Array, edits: jax.Array) -> jax.Array:
            starts = read_slice(clusters, first, lanes)
            stops = starts + take(sizes, starts).astype(jnp.int32)
            rest, _ = self.clusters.longest_match(stream.data, starts, stops)
            found = (first + indices(lanes) < count) & (rest != NO_VALUE)

            # To get the offsets of `tokenizers`, each old character becomes one character of the
            # replacement, and the last becomes all that is left of it.
            def edit_byte(offset: jax.Array, carry: tuple) -> tuple:
                edits, rest = carry
                at = starts + offset
                byte, left = take(stream.data, at), rest & MAX_REPLACEMENT
                one = jnp.minimum(utf8.character_size(take(self.pool, rest >> SIZE_BITS)), left)
                size = jnp.where(at + utf8.character_size(byte) == stops, left, one)
                size = jnp.where(utf8.is_continuation(byte), 0, size)
                head, rest = _split_edit(rest, size)
                return put(edits, at, head, where=found & (at < stops)), rest

            return lax.fori_loop(0, _MAX_CLUSTER_BYTES, edit_byte, (edits, rest))[0]

        return for_range(0, count, lanes, edit_batch, edits)

    def _match_reference_offsets(
        self, stream: Stream, edits: jax.Array
    ) -> tuple[Stream, jax.Array]:
        """Reproduce two quirks in the offsets of `tokenizers`. Neither changes the text."""
        assert stream.origins is not None
        deleted = stream.is_lead & (edits == DELETE)

        # Characters deleted at the start of a text are not counted, so later offsets shift down.
        marker = last_marked(~stream.is_text)
        first_kept = take(next_marked(~stream.is_text | (edits != DELETE)), marker + 1)
        seen = running_count(deleted)
        skipped = take(seen, first_kept) - jnp.where(marker < 0, 0, take(seen, marker))
        stream = stream.replace(origins=stream.origins - jnp.where(stream.is_text, skipped, 0))

        # If a character expands to several and the next is deleted, the last of the several gets
        # the offsets of the deleted one.
        size, address = edits & MAX_REPLACEMENT, edits >> SIZE_BITS
        last_size = jnp.full_like(size, 4)
        for k in (3, 2, 1):
            inside = utf8.is_continuation(take(self.pool, address + size - k))
            last_size = jnp.where(inside, last_size, k)
        following = stream.positions() + utf8.character_size(stream.data)
        gives_last = (edits != KEEP) & (size > last_size) & take(deleted, following)
        head, tail = _split_edit(edits, size - last_size)
        return stream, put(jnp.where(gives_last, head, edits), following, tail, where=gives_last)


def _split_edit(edit: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The edits that write the first `size` bytes of a replacement, and the rest."""
    head = jnp.where(size > 0, edit & ~MAX_REPLACEMENT | size, DELETE)
    return head, edit + (size << SIZE_BITS) - size


def load(spec: Spec) -> tuple[Stage, ...]:
    field = spec["precompiled_charsmap"]
    with field.blamed():
        mapping = read_charsmap(field.expect(str), _MAX_CLUSTER_BYTES)
        pool, edits = build_pool([new.encode() for new in mapping.values()])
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
