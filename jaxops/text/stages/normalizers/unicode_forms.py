"""The Unicode normalization forms: decompose, sort the marks, and for NFC and NFKC compose."""

from collections.abc import Iterable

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
    once,
    put,
    read_chunk,
    take,
)
from jaxops.text.core.rewrite import DELETE, KEEP, at_leads, pool_of, rewrite
from jaxops.text.core.scans import last_marked, positions_of, running_count
from jaxops.text.core.stream import Stage, Stream
from jaxops.text.core.struct import Array, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.normalizers.character_map import CharacterMap
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.hash_table import HashTable


@struct
class Reorder:
    """Sorts each run of marks by combining class, stably. A sort is dear, so it is rare."""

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
    keys = last_marked(classes == 0), classes, stream.positions()
    order = lax.sort(keys, num_keys=3, is_stable=False)[2]
    data = take(stream.data, order)
    if stream.origins is None:
        return stream.replace(data=data)
    # The reference leaves the origins in order: the nth character to begin one has the nth.
    origins = jnp.where(stream.is_text, stream.origins, -1)
    begins = origins != neighbours(origins, -2)(-1)
    source = take(positions_of(begins)[0], running_count(take(begins, order)) - 1)
    origins = jnp.where(classes > 0, take(stream.origins, source), stream.origins)
    return stream.replace(data=data, origins=origins)


@struct
class Compose:
    """Joins each starter with the later characters that nothing blocks from it."""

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
        pool, edits = pool_of([composite.encode() for composite in compositions.values()])
        table = HashTable.build(pairs, np.arange(len(pairs)))
        return cls(classes, _set_of(attaching), table, composites, edits, pool)

    def __call__(self, stream: Stream) -> Stream:
        points = utf8.code_points(stream.data)
        attaches = once(self.attaches.get(points))
        # A run of attaching characters can only be joined to each other and to the one before.
        heads = attaches & ~neighbours(attaches, False)(-1)
        lanes = lane_count(stream.size, share=16, most_on_cpu=128)
        runs, count = positions_of(heads, spare=lanes)
        leads = last_marked(~utf8.is_continuation(stream.data))

        def compose_run(carry: tuple) -> tuple:
            active, at, starter_at, starter, blocking_class, edits = carry
            point = take(points, at)
            own_class = self.classes.get(point).astype(jnp.int32)
            composite = once(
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

        def compose_chunk(first: jax.Array, edits: jax.Array) -> jax.Array:
            at = read_chunk(runs, first, lanes)
            starter = jnp.where(at > 0, take(points, at - 1), utf8.NO_CHARACTER)
            active = first + indices(lanes) < count
            carry = active, at, take(leads, at - 1), starter, jnp.full(lanes, -1, jnp.int32), edits
            return lax.while_loop(lambda c: c[0].any(), compose_run, carry)[-1]

        edits = for_chunks(0, count, lanes, compose_chunk, jnp.full(stream.size, KEEP, jnp.int32))
        return rewrite(stream, at_leads(take(edits, leads), stream.data), self.pool, growth=1)


@struct
class ComposedForm:
    """NFC or NFKC. Most text is in it already, so only what is in doubt is taken apart."""

    in_doubt: CharacterTable
    decompose: CharacterMap
    reorder: Reorder
    compose: Compose

    def __call__(self, stream: Stream) -> Stream:
        in_doubt = self.in_doubt.of_bytes(stream.data)

        def normalize() -> Stream:
            doubt = neighbours(in_doubt, False)
            continues = neighbours(utf8.is_continuation(stream.data), False)
            next_in_doubt = doubt(4)
            for k in (3, 2, 1):
                next_in_doubt = jnp.where(continues(k), next_in_doubt, doubt(k))
            edits = self.decompose.edits.of_bytes(stream.data)
            edits = jnp.where(in_doubt | next_in_doubt, edits, KEEP)
            return self.compose(self.reorder(self.decompose.apply(stream, edits)))

        width = stream.grown_width(self.decompose.growth)
        return lax.cond(any_true(in_doubt), normalize, lambda: stream.widen(width))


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
    restored = {c for c in compositions.values() if decompositions[c] == canonical[c]}
    in_doubt = _set_of(attaching | (decompositions.keys() - restored))
    return (ComposedForm(in_doubt, decompose, reorder, Compose.build(reorder.classes, attaching)),)
