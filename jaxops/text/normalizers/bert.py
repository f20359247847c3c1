"""BERT's normalizer: cleaning, spaces around Chinese characters, no accents, lower case."""

import numpy as np
from jax import lax

from jaxops.text import unicode
from jaxops.text.core import utf8
from jaxops.text.core.arrays import any_true
from jaxops.text.core.stream import Stage, Stream, run_stages
from jaxops.text.core.struct import struct
from jaxops.text.files.spec import Spec
from jaxops.text.normalizers.character_map import CharacterMap, then
from jaxops.text.normalizers.forms import Reorder
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable


@struct
class AccentStripping:
    """Accents go after NFD, which also sorts marks. That shows only in the few marks that stay.

    So text without those takes one replacement a character, and other text takes each step.
    """

    at_once: CharacterMap
    lasting_marks: CharacterTable
    steps: tuple[Stage, ...]

    def __call__(self, stream: Stream) -> Stream:
        points = utf8.code_points(stream.data)
        width = stream.grown_width(self.at_once.growth)
        narrow = stream.replace(max_width=width)
        normalized = lax.cond(
            any_true(self.lasting_marks.get(points)),
            lambda: run_stages(self.steps, narrow).widen(width),
            lambda: self.at_once.apply(narrow, self.at_once.edits.get(points)),
        )
        return normalized.replace(max_width=stream.max_width)


def load(spec: Spec) -> tuple[Stage, ...]:
    lowercase = spec.get("lowercase", bool, True)
    before: dict[str, str] = {}
    if spec.get("clean_text", bool, True):
        before = dict.fromkeys(unicode.characters("whitespace"), " ")
        before |= dict.fromkeys(unicode.characters("bert_control"), "")
    if spec.get("handle_chinese_chars", bool, True):
        before = then(before, {c: f" {c} " for c in unicode.characters("bert_chinese")})
    after = unicode.lowercase() if lowercase else {}
    if not spec.get("strip_accents", bool, lowercase):
        return (CharacterMap.build(then(before, after)),)

    accents = dict.fromkeys(unicode.characters("bert_accent"), "")
    decompositions = unicode.decompositions(compatible=False)
    before, after = then(before, decompositions), then(accents, after)
    lasting = unicode.combining_classes().keys() - accents.keys()
    lasting |= {c for c, parts in decompositions.items() if not lasting.isdisjoint(parts)}
    is_lasting = np.zeros(CODE_POINTS, bool)
    is_lasting[list(map(ord, lasting))] = True
    steps = CharacterMap.build(before), Reorder.build(), CharacterMap.build(after)
    at_once = CharacterMap.build(then(before, after))
    return (AccentStripping(at_once, CharacterTable.build(is_lasting), steps),)
