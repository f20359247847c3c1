"""NFC, NFD, NFKC and NFKD: decompose, sort the combining marks, and for the C forms compose."""

from collections.abc import Iterable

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
    materialize,
    neighbours,
    put,
    read_slice,
    take,
)
from jaxops.text.core.rewrite import DELETE, KEEP, build_pool, keep_lead_edits, rewrite
from jaxops.text.core.scans import last_marked, positions_of, running_count
from jaxops.text.core.stream import Stage, Stream
from jaxops.text.core.struct import Array, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.normalizers.character_map import CharacterMap
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.hash_table import HashTable


@struct
class Reorder:
    """Sorts each run of marks by combining class, stably. Skipped if all are in order."""

    classes: CharacterTable

    @classmethod
    def build(cls) -> "Reorder":
        marks = unicode.combining_classes()
        classes = np.zeros(CODE_POINTS, np.uint8)
        classes[list(map(ord, marks))] = list(marks.values())
        return cls(CharacterTable.build(classes))

    def __call__(self, stream: Stream) -> Stream:
        classes = self.classes.of_bytes(stream.data)
        unsorted = (classes > 0) & (classes < neighbours(classes, 0)(-1))
        return lax.cond(any_true(unsorted), lambda: _sort_marks(stream, classes), lambda: stream)


def _sort_marks(stream: Stream, classes: jax.Array) -> Stream:
    """Sort all bytes by (last starter, combining class, position), which moves only marks."""
    keys = last_marked(classes == 0), classes, stream.positions()
    order = lax.sort(keys, num_keys=3, is_stable=False)[2]
    data = take(stream.data, order)
    if stream.origins is None:
        return stream.replace(data=data)
    # `tokenizers` moves the marks but not their offsets. So the nth character that starts an
    # origin gets the nth origin, after sorting as before it.
    origins = jnp.where(stream.is_text, stream.origins, -1)
    begins = origins != neighbours(origins, -2)(-1)
    source = take(positions_of(begins)[0], running_count(take(begins, order)) - 1)
    origins = jnp.where(classes > 0, take(stream.origins, source), stream.origins)
    return stream.replace(data=data, origins=origins)


@struct
class Compose:
    """Canonical composition: joins each starter with the later characters not blocked from it.

    A starter has combining class 0. Each run of `attaches` characters can combine only within
    itself and with the character before it, so runs are independent and get a lane each.
    """

    classes: CharacterTable
    attaches: CharacterTable  # Marks, and starters that can be the second of a pair.
    pairs: HashTable  # Two code points to the index of their composite.
    composites: Array  # int32[pairs]: code points
    edits: Array  # int32[pairs]
    pool: Array

    @classmethod
    def build(cls, classes: CharacterTable, attaching: Iterable[str]) -> "Compose":
        compositions = unicode.compositions()
        pairs = np.array([list(map(ord, pair)) for pair in compositions])
        composites = np.array(list(map(ord, compositions.values())), np.int32)
        pool, edits = build_pool([composite.encode() for composite in compositions.values()])
        table = HashTable.build(pairs, np.arange(len(pairs)))
        return cls(classes, _set_of(attaching), table, composites, edits, pool)

    def __call__(self, stream: Stream) -> Stream:
        points = utf8.code_points(stream.data)
        attaches = materialize(self.attaches.get(points))
        run_starts = attaches & ~neighbours(attaches, False)(-1)
        lanes = lane_count(stream.size, bytes_per_lane=16, max_on_cpu=128)
        runs, count = positions_of(run_starts, spare=lanes)
        leads = last_marked(~utf8.is_continuation(stream.data))

        def compose_next(carry: tuple) -> tuple:
            """Advance each lane by one character. `blocking_class` is -1 right after a starter."""
            active, at, starter_at, starter, blocking_class, edits = carry
            point = take(points, at)
            own_class = self.classes.get(point).astype(jnp.int32)
            composite = materialize(
                jnp.where(blocking_class < own_class, self.pairs.get(starter, point), -1)
            )
            joins = active & (composite >= 0)
            edits = put(edits, starter_at, take(self.edits, composite), where=joins)
            edits = put(edits, at, DELETE, where=joins)
            starts = ~joins & (own_class == 0)
            following = at + utf8.character_size(take(stream.data, at))
            return (
                active & take(attaches, following),
                following,
                jnp.where(starts, at, starter_at),
                jnp.where(
                    joins, take(self.composites, composite), jnp.where(starts, point, starter)
                ),
                jnp.where(joins, blocking_class, jnp.where(starts, -1, own_class)),
                edits,
            )

        def compose_batch(first: jax.Array, edits: jax.Array) -> jax.Array:
            at = read_slice(runs, first, lanes)
            starter = jnp.where(at > 0, take(points, at - 1), utf8.NO_CHARACTER)
            active = first + indices(lanes) < count
            carry = active, at, take(leads, at - 1), starter, jnp.full(lanes, -1, jnp.int32), edits
            return lax.while_loop(lambda c: c[0].any(), compose_next, carry)[-1]

        edits = for_range(0, count, lanes, compose_batch, jnp.full(stream.size, KEEP, jnp.int32))
        return rewrite(
            stream, keep_lead_edits(take(edits, leads), stream.data), self.pool, growth=1
        )


@struct
class ComposedForm:
    """NFC or NFKC. Most text is normalized already, so this works only where it may not be.

    Only the characters that may change, and the one before each, are decomposed.
    """

    may_change: CharacterTable
    decompose: CharacterMap
    reorder: Reorder
    compose: Compose

    def __call__(self, stream: Stream) -> Stream:
        may_change = self.may_change.of_bytes(stream.data)

        def normalize() -> Stream:
            may_change_at = neighbours(may_change, False)
            continues = neighbours(utf8.is_continuation(stream.data), False)
            next_may_change = may_change_at(4)
            for k in (3, 2, 1):
                next_may_change = jnp.where(continues(k), next_may_change, may_change_at(k))
            edits = self.decompose.edits.of_bytes(stream.data)
            edits = jnp.where(may_change | next_may_change, edits, KEEP)
            return self.compose(self.reorder(self.decompose.apply(stream, edits)))

        width = stream.grown_width(self.decompose.growth)
        return lax.cond(any_true(may_change), normalize, lambda: stream.widen(width))


def _set_of(characters: Iterable[str]) -> CharacterTable:
    members = np.zeros(CODE_POINTS, bool)
    members[list(map(ord, characters))] = True
    return CharacterTable.build(members)


def load(spec: Spec) -> tuple[Stage, ...]:
    form = spec.get("type", str)
    decompositions = unicode.decompositions(compatible="K" in form)
    decompose, reorder = CharacterMap.build(decompositions), Reorder.build()
    if form.endswith("D"):
        return decompose, reorder
    compositions, canonical = unicode.compositions(), unicode.decompositions(compatible=False)
    attaching = unicode.combining_classes().keys() | {pair[1] for pair in compositions}
    recomposed = {c for c in compositions.values() if decompositions[c] == canonical[c]}
    may_change = _set_of(attaching | (decompositions.keys() - recomposed))
    compose = Compose.build(reorder.classes, attaching)
    return (ComposedForm(may_change, decompose, reorder, compose),)
