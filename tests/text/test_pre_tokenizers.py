import pytest
from tokenizers import Regex
from tokenizers import pre_tokenizers as reference

from jaxops.text.load.spec import Spec
from jaxops.text.stages.pre_tokenizers import LOADERS
from tests.text import patterns
from tests.text.reference import pieces_after, sample_texts, stages_of

pytestmark = pytest.mark.one_jax

BEHAVIORS = "removed", "isolated", "contiguous", "merged_with_previous", "merged_with_next"

PRE_TOKENIZERS = {
    "BERT": reference.BertPreTokenizer(),
    "Whitespace": reference.Whitespace(),
    "Digits": reference.Digits(),
    "Metaspace": reference.Metaspace(),
    "Metaspace, never": reference.Metaspace("_", "never"),
    "Punctuation, Metaspace first": reference.Sequence(
        [reference.Punctuation("contiguous"), reference.Metaspace(prepend_scheme="first")]
    ),
    "ByteLevel within splits": reference.Sequence(
        [
            reference.Split(Regex("[e1]"), "merged_with_next"),
            reference.ByteLevel(False),
            reference.Digits(True),
        ]
    ),
    "ByteLevel with spaces": reference.Sequence(
        [reference.Punctuation(), reference.ByteLevel(True)]
    ),
    "a string": reference.Split("..", "removed"),
    "Split within splits": reference.Sequence(
        [reference.Digits(), reference.Split(Regex(patterns.LLAMA3), "isolated")]
    ),
    "o200k": reference.Split(Regex(patterns.O200K), "isolated"),
    "cl100k": reference.Split(Regex(patterns.CL100K), "removed", invert=True),
    "CharDelimiterSplit, FixedLength": reference.Sequence(
        [reference.CharDelimiterSplit("é"), reference.FixedLength(3)]
    ),
    "lookbehind and empty matches, within splits": reference.Sequence(
        [
            reference.Split(" ", "merged_with_next"),
            reference.Split(Regex(patterns.BETWEEN_DIGITS + r"|^.|(?<=e)\w|\b"), "contiguous"),
        ]
    ),
    **{
        f"{behavior}, invert={invert}": reference.Split(Regex(r"\s|[a-e]{1,2}"), behavior, invert)
        for behavior in BEHAVIORS
        for invert in (False, True)
        if behavior.startswith("merged") or not invert
    },
}


def check(name, platform):
    strings = sample_texts()
    stages = stages_of(PRE_TOKENIZERS[name], LOADERS, "pretokenizers")
    for string, pieces in zip(strings, pieces_after(stages, strings, platform), strict=True):
        assert pieces == PRE_TOKENIZERS[name].pre_tokenize_str(string), ascii(string)


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_same_pieces_and_offsets_as_the_reference(name):
    check(name, "cpu")


def test_automata_composed_in_blocks_give_the_same_pieces():
    check("Split within splits", "other")


def test_large_automata_take_longer_blocks():
    split = reference.Split(Regex(r"\d{300}"), "isolated")
    strings = ["7" * count + "a" for count in (299, 300, 950)]
    found = pieces_after(stages_of(split, LOADERS, "pretokenizers"), strings, "other")
    assert found == list(map(split.pre_tokenize_str, strings))


@pytest.mark.parametrize(
    ("component", "reason"),
    [
        ({"type": "FixedLength", "length": 0}, "length: expected an integer from 1"),
        ({"type": "CharDelimiterSplit", "delimiter": "ab"}, "delimiter: expected one character"),
        ({"type": "Split", "pattern": {"String": ""}}, "pattern: .* empty string"),
        ({"type": "Split", "pattern": {"Tiktoken": "a*"}}, "pattern: .* empty string"),
    ],
)
def test_refusals(component, reason):
    with pytest.raises(ValueError, match=reason):
        Spec(component).load(LOADERS)
