"""BertNormalizer: cleans text, puts spaces around Chinese, strips accents, and lowercases."""

from jax import lax

from jaxops.text import unicode
from jaxops.text.core.arrays import any_true
from jaxops.text.core.stream import Stage, Stream, run_stages
from jaxops.text.core.struct import struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.normalizers.character_map import CharacterMap, chain_maps
from jaxops.text.stages.normalizers.unicode_forms import Reorder

_NEEDS_REORDERING = -2  # In place of an edit: the character has a mark that is not stripped.


@struct
class AccentStripping:
    """Applies NFD and then removes accents, along with BERT's other replacements.

    NFD also sorts combining marks, but that matters only for the few that are not removed. Text
    without those takes `single_pass`, one replacement per character. Other text takes `steps`.
    """

    single_pass: CharacterMap
    steps: tuple[Stage, ...]

    def __call__(self, stream: Stream) -> Stream:
        edits = self.single_pass.edits.of_bytes(stream.data)
        width = stream.grown_width(self.single_pass.growth)
        narrow = stream.replace(max_width=width)
        normalized = lax.cond(
            any_true(edits == _NEEDS_REORDERING),
            lambda: run_stages(self.steps, narrow).widen(width),
            lambda: self.single_pass.apply(narrow, edits),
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
        before = chain_maps(before, {c: f" {c} " for c in unicode.characters("bert_chinese")})
    after = unicode.lowercase() if lowercase else {}
    if not spec.get("strip_accents", bool, lowercase):
        return (CharacterMap.build(chain_maps(before, after)),)

    accents = dict.fromkeys(unicode.characters("bert_accent"), "")
    decompositions = unicode.decompositions(compatible=False)
    before, after = chain_maps(before, decompositions), chain_maps(accents, after)
    kept_marks = unicode.combining_classes().keys() - accents.keys()
    kept_marks |= {c for c, parts in decompositions.items() if not kept_marks.isdisjoint(parts)}
    steps = CharacterMap.build(before), Reorder.build(), CharacterMap.build(after)
    single_pass = CharacterMap.build(
        chain_maps(before, after), dict.fromkeys(kept_marks, _NEEDS_REORDERING)
    )
    return (AccentStripping(single_pass, steps),)
