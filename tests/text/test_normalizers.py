import functools
import itertools

import jax
import numpy as np
import pytest
from tokenizers import Regex, normalizers

from jaxops.text import unicode
from jaxops.text.core.stream import GAP, Stream
from jaxops.text.stages.normalizers import LOADERS
from tests.text import normalizing
from tests.text.reference import hub, sample_texts, stages_of

pytestmark = pytest.mark.one_jax


@functools.cache
def every_changed_character():
    """Each character that normalizing changes, alone and before a mark, and each composing pair."""
    changed = unicode.decompositions(compatible=True).keys() | unicode.lowercase().keys()
    characters = [c for c in sorted(changed) if not "\uac40" < c < "\ud780"]
    marks = itertools.cycle(unicode.combining_classes())
    return [f"{c} {c}{next(marks)}" for c in characters] + sorted(unicode.compositions())


CONTROLS = [*map(chr, [*range(0xA1), 0x1680, *range(0x2000, 0x2030), 0x2581, 0xFEFF, 0xFFFD])]

NORMALIZERS = {
    "NFC": normalizers.NFC,
    "NFD": normalizers.NFD,
    "NFKC": normalizers.NFKC,
    "NFKD": normalizers.NFKD,
    "BERT": normalizers.BertNormalizer,
    "BERT, lower case only": lambda: normalizers.BertNormalizer(False, False, False, True),
    "Precompiled": lambda: hub("google-t5/t5-small")[1].normalizer,
    "Strip": normalizers.Strip,
    "Strip left, Prepend": lambda: normalizers.Sequence(
        [normalizers.Strip(right=False), normalizers.Prepend("▁x")]
    ),
    "StripAccents, Lowercase": lambda: normalizers.Sequence(
        [normalizers.StripAccents(), normalizers.Lowercase(), normalizers.Strip(left=False)]
    ),
    "Replace": lambda: normalizers.Sequence(
        [
            normalizers.Replace(Regex(" {2,}"), " "),
            normalizers.Replace("''", ""),
            normalizers.Replace("é", "eé"),
        ]
    ),
    "Nmt, Replace empty matches": lambda: normalizers.Sequence(
        [normalizers.Nmt(), normalizers.Replace(Regex(r"(?<!\n)^|e+|\b|$"), "_")]
    ),
}


@pytest.mark.parametrize("name", NORMALIZERS)
def test_same_as_the_reference(name):
    reference = NORMALIZERS[name]()
    strings = sample_texts(count=4000) + every_changed_character() + CONTROLS
    found = normalizing.normalize_strings(stages_of(reference, LOADERS, "normalizers"), strings)
    rows = zip(strings, found, map(reference.normalize_str, strings), strict=True)
    assert [(string, ours, theirs) for string, ours, theirs in rows if ours != theirs][:3] == []


def test_an_insertion_that_overflows_leaves_whole_characters():
    (stage,) = stages_of(normalizers.Replace(Regex("$"), "####"), LOADERS, "normalizers")
    kept = ["a" * 26, "a" * 25 + "é"]
    texts = [(text + last).encode() for text in kept for last in "é中😀"]
    rows = np.array([list(text.ljust(32, bytes([GAP]))) for text in texts], np.uint8)
    stream = jax.jit(lambda rows: stage(Stream.from_rows(rows, 32, False)))(rows)
    found = [bytes(row[row != GAP]).decode() for row in np.asarray(stream.data).reshape(-1, 32)]
    assert found == [text for text in kept for _ in range(3)]
    assert stream.overflow.all()
