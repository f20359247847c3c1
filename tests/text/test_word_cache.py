"""The word cache of large calls on a CPU must change no id, whatever it holds."""

import functools
import itertools
import random

import jax
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from jaxops import text
from jaxops.text.host import chunks, programs
from jaxops.text.stages.word_cache import BLOCK
from jaxops.text.tables.word_table import FIRST_WORD
from tests.text.reference import BERT, assert_same, hub, one_jax, paired, sample_texts

pytestmark = [
    pytest.mark.usefixtures("unoptimised", "usual_chunks"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator has no word cache"),
]

# Words that differ only in their last byte or length, around each multiple of a key's size.
SIMILAR = [
    "x" * size + end
    for size in (0, 1, *range(13, 18), *range(29, 35), 47, 48, 300)
    for end in "xy\0"
]


def word_level(words, normalizer=None):
    vocab = {word: number for number, word in enumerate(["?", *dict.fromkeys(words)])}
    reference = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "?"))
    reference.normalizer, reference.pre_tokenizer = normalizer, pre_tokenizers.WhitespaceSplit()
    reference.add_special_tokens(["<s>"])
    return paired(reference)


@functools.cache
def simple():
    return word_level([*SIMILAR, *map(str, range(0, 900_000, 97)), "صلى"], normalizers.NFKD())


@pytest.fixture
def runs(monkeypatch):
    """On one thread, the cache's count of words after each chunk; None if it was not used."""
    found, run = [], chunks._Runner.run

    def recording(self, chunk, *args):
        result = run(self, chunk, *args)
        uses = self._uses_cache(chunk.size)
        found.append(int(self._caches[chunk.size].words.count) if uses else None)
        return result

    monkeypatch.setattr(chunks, "core_count", lambda: 1)
    monkeypatch.setattr(chunks._Runner, "run", recording)
    return found


def assert_same_ids(pair, strings):
    ours, reference = pair
    found = text.tokenize_ragged(ours, strings).ids.tolist()
    assert found == [each.ids for each in reference.encode_batch_fast(strings)]


def test_a_word_is_stored_once_in_a_call_and_not_kept_for_the_next(runs):
    words = [f"{word}." for word in SIMILAR] + SIMILAR * 3
    random.Random(0).shuffle(words)
    strings = ["<s>".join(words), " ".join(words), "", "<s>"] * 100
    assert_same_ids(simple(), strings)
    assert len(runs) > 2
    assert set(runs) == {FIRST_WORD + len(set(words))}
    assert_same_ids(simple(), ["x"])
    assert runs[-1] == FIRST_WORD + 1


def test_a_full_cache_is_emptied(runs):
    numbers = list(map(str, range(400_000)))
    assert_same_ids(
        simple(), [" ".join(numbers[at : at + 500] + SIMILAR[:9]) for at in range(0, 400_000, 500)]
    )
    assert any(later < earlier for earlier, later in itertools.pairwise(runs))


def test_words_that_grow_take_more_blocks(runs):
    assert_same_ids(simple(), [" ".join(f"{number}ﷺ" for number in range(9000)), "x"])
    assert None not in runs


@pytest.mark.parametrize("word", ["x" * (BLOCK - 1), "ﷺ" * (BLOCK // 20)], ids=["long", "growing"])
def test_a_word_that_outgrows_a_block_is_tokenized_without_the_cache(word, runs):
    assert_same_ids(simple(), ["xx 97", word, "xy"])
    assert runs[-1] is None
    assert_same_ids(simple(), ["x" * (BLOCK - 2), "xx 97"])
    assert runs[-1] is not None


@pytest.mark.slow
def test_warm_up_covers_a_chunk_that_defeats_the_cache(monkeypatch):
    ours, _ = word_level(["x"])
    text.warm_up(ours)
    monkeypatch.setattr(programs.Programs, "_compile", None)
    assert text.tokenize(ours, ["x", "x" * BLOCK]).ids.tolist() == [[1], [0]]
    assert text.tokenize(ours, ["x"]).ids.tolist() == [[1]]


@pytest.mark.parametrize("name", [BERT, one_jax("google-t5/t5-small")])
def test_splitting_before_normalizing_changes_nothing(name, runs):
    ours, reference = hub(name)
    assert ours._pipeline.ascii_words is not None
    around = [
        "",
        "a",
        "é",
        "\u0301",
        "\u0301\u0316",
        "\u0600",
        "\u200d",
        "\u0338",
        "中",
        "\x01",
        "´",
        "<",
    ]
    between = [" ", "\n", "\r\n", "\t", "  ", "<", "."]
    edges = list(map("".join, itertools.product(around, between, around)))
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    assert_same(ours, reference, sample_texts(added) + edges, decode=False)
    assert runs[-1] > 1000


@pytest.mark.parametrize(
    "normalizer", [normalizers.NFC(), normalizers.Replace("a b", "c"), normalizers.Strip()]
)
def test_words_are_not_split_before_a_normalizer_that_looks_across_them(normalizer):
    assert word_level(["a"], normalizer)[0]._pipeline.ascii_words is None
