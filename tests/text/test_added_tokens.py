import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from jaxops import text
from jaxops.text.host import chunks
from scripts.compare_tokenizers import random_strings
from tests.text.reference import assert_same, paired

pytestmark = pytest.mark.one_jax

TOKENS = [
    AddedToken("<l>", lstrip=True, special=True),
    AddedToken("<r>", rstrip=True, special=True),
    AddedToken("<LR>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("Ab", single_word=True, normalized=True),
    AddedToken("abe", normalized=True),
    AddedToken("be", single_word=True, normalized=False),
    AddedToken("bes", normalized=False, special=True),
    AddedToken("es", normalized=False),
    AddedToken("日", normalized=False, lstrip=True),
    AddedToken("!", normalized=True),
]
STRINGS = random_strings(3000, [token.content for token in TOKENS] + ["<lr>", " ", "\n"])


def with_tokens(tokens):
    reference = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "<": 3}, unk_token="?"))
    reference.normalizer = normalizers.Lowercase()
    reference.pre_tokenizer = pre_tokenizers.Punctuation()
    reference.post_processor = processors.ByteLevel()
    reference.add_tokens(tokens)
    return paired(reference)


def test_every_flag_before_and_after_normalizing():
    assert_same(*with_tokens(TOKENS), STRINGS)


def test_offsets_include_stripped_whitespace():
    ours, reference = with_tokens(TOKENS[:2])
    ours = text.tokenize(ours, ["a  <l><r>\u3000 b"], return_offsets=True)
    expected = reference.encode("a  <l><r>\u3000 b")
    assert ours.offsets[0].tolist() == [list(span) for span in expected.offsets]


def test_split_special_tokens_and_overlapping_runs_of_spaces():
    ours, reference = with_tokens(
        [*TOKENS, *(AddedToken(" " * n, normalized=False) for n in (2, 3, 7))]
    )
    reference.encode_special_tokens = True
    strings = STRINGS + [" " * count for count in (*range(30), 1000, 1001, 100_000)]
    found = text.tokenize_ragged(ours, strings, split_special_tokens=True)
    assert found.ids.tolist() == [encoding.ids for encoding in reference.encode_batch(strings)]


@pytest.mark.parametrize(
    ("tokens", "reason"),
    [
        ([AddedToken("\n", lstrip=True, rstrip=True)], "with lstrip, beside a token with rstrip"),
        ([AddedToken("Xy"), AddedToken("xY")], "both normalize to 'xy'"),
    ],
)
def test_refuses_tokens_for_which_the_reference_is_wrong_or_nondeterministic(tokens, reason):
    with pytest.raises(ValueError, match=f"added_tokens: .*{reason}"):
        with_tokens(tokens)


@pytest.mark.parametrize(
    ("contents", "are_literals"),
    [(["<a>", "[bb]", "<a|" + "b" * 28 + ">"], True), (["aba"], False), (["<a>", "a"], False)],
)
@pytest.mark.parametrize("split", [False, True])
def test_an_accelerator_compares_bytes_only_if_no_tokens_can_overlap(
    contents, are_literals, split, monkeypatch
):
    monkeypatch.setattr(chunks, "platform_of", lambda device: "other")
    tokens = [AddedToken(each, normalized=False, special=i == 1) for i, each in enumerate(contents)]
    ours, reference = with_tokens(tokens)
    assert bool(ours._pipeline.added.literals) == are_literals
    if are_literals:
        reference.encode_special_tokens = split
        strings = random_strings(100, contents * 9)
        found = text.tokenize_ragged(ours, strings, split_special_tokens=split).ids
        assert found.tolist() == [encoding.ids for encoding in reference.encode_batch(strings)]
