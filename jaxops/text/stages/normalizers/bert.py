"""BERT's normalizer: cleaning, spaces around Chinese characters, no accents, lower case."""

from jax import lax

from jaxops.text import unicode
from jaxops.text.core.arrays import any_true
from jaxops.text.core.stream import Stage, Stream, run_stages
from jaxops.text.core.struct import struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.normalizers.character_map import CharacterMap, then
from jaxops.text.stages.normalizers.unicode_forms import Reorder

_LASTING = -2


@struct
class AccentStripping:
    """Accents go after NFD, which also sorts marks. That shows only in the few marks that stay.

    So text without those takes one replacement a character, and other text takes each step.
    """

    at_once: CharacterMap  # With `_LASTING` as the edit of those marks.
    steps: tuple[Stage, ...]

    def __call__(self, stream: Stream) -> Stream:
        edits = self.at_once.edits.of_bytes(stream.data)
        width = stream.grown_width(self.at_once.growth)
        narrow = stream.replace(max_width=width)
        normalized = lax.cond(
            any_true(edits == _LASTING),
            lambda: run_stages(self.steps, narrow).widen(width),
            lambda: self.at_once.apply(narrow, edits),
        )
        return normalized.replace(max_width=stream.max_width)


def handles_chinese(spec: Spec) -> bool:
    return spec["type"].value == "BertNormalizer" and spec.get("handle_chinese_chars", bool, True)


def load(spec: Spec, space_chinese: bool = True) -> tuple[Stage, ...]:
    lowercase = spec.get("lowercase", bool, True)
    before: dict[str, str] = {}
    if spec.get("clean_text", bool, True):
        before = dict.fromkeys(unicode.characters("whitespace"), " ")
        before |= dict.fromkeys(unicode.characters("bert_control"), "")
    if handles_chinese(spec) and space_chinese:
        before = then(before, {c: f" {c} " for c in unicode.characters("bert_chinese")})
    after = unicode.lowercase() if lowercase else {}
    if not spec.get("strip_accents", bool, lowercase):
        return (CharacterMap.build(then(before, after)),)

    accents = dict.fromkeys(unicode.characters("bert_accent"), "")
    decompositions = unicode.decompositions(compatible=False)
    before, after = then(before, decompositions), then(accents, after)
    lasting = unicode.combining_classes().keys() - accents.keys()
    lasting |= {c for c, parts in decompositions.items() if not lasting.isdisjoint(parts)}
    steps = CharacterMap.build(before), Reorder.build(), CharacterMap.build(after)
    at_once = CharacterMap.build(then(before, after), dict.fromkeys(lasting, _LASTING))
    return (AccentStripping(at_once, steps),)
