"""The tokenizers that people use give the reference's ids, text and offsets."""

import re

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from jaxops import text
from jaxops.text.host import chunks, planner
from jaxops.text.stages.models import pieces
from scripts import compare_tokenizers
from tests.text.reference import (
    ALL_OF_UNICODE,
    BERT,
    GPT2,
    PROSE,
    ROBERTA,
    assert_same,
    hub,
    one_jax,
    sample_texts,
)

T5 = "google-t5/t5-small"
MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"
LETTERS = re.sub("[^a-z]", "", PROSE)


def check(name, offsets, bos_eos_pad):
    ours, reference = hub(name)
    assert (ours.bos_id, ours.eos_id, ours.pad_id) == bos_eos_pad
    assert ours.vocab_size == reference.get_vocab_size()
    assert_same(ours, reference, offsets=offsets)


@pytest.mark.usefixtures("usual_chunks")
@pytest.mark.parametrize(
    ("name", "offsets", "bos_eos_pad"),
    [(GPT2, False, (50256, 50256, 50256)), (BERT, True, (None, None, 0)), (T5, True, (None, 1, 0))],
)
def test_same_as_the_reference(name, offsets, bos_eos_pad):
    check(name, offsets, bos_eos_pad)


@pytest.mark.one_jax
def test_a_vocabulary_that_lacks_some_bytes():
    check("HuggingFaceTB/SmolLM2-135M-Instruct", False, (1, 2, 2))


@pytest.mark.one_jax
@pytest.mark.usefixtures("smallest_chunks")
@pytest.mark.parametrize(
    ("name", "offsets", "bos_eos_pad"),
    [
        (ROBERTA, True, (0, 2, 1)),
        ("EleutherAI/pythia-70m", False, (0, 0, 0)),
        ("answerdotai/ModernBERT-base", False, (None, None, 50283)),
        ("google-bert/bert-base-cased", False, (None, None, 0)),
        (MULTILINGUAL_BERT, False, (None, None, 0)),
        ("FacebookAI/xlm-roberta-base", False, (0, 2, 1)),
    ],
)
@pytest.mark.slow
def test_others_with_the_same_kinds_of_model(name, offsets, bos_eos_pad):
    check(name, offsets, bos_eos_pad)


def words_around_every_limit():
    lengths = [*range(1, 70), 99, 100, 101, *range(507, 514), 1000]
    words = [LETTERS[at : at + n] for n in lengths for at in (0, 0, 300)]
    return words + ["a" * n for n in lengths]


def assert_same_ids(name, strings, return_offsets):
    """Offsets are asked for only to share the program of `test_same_as_the_reference`."""
    ours, reference = hub(name)
    found = text.tokenize_ragged(ours, strings, return_offsets=return_offsets).ids
    for row, encoding in enumerate(reference.encode_batch_fast(strings)):
        np.testing.assert_array_equal(found[row], encoding.ids, f"row {row}")


@pytest.mark.usefixtures("usual_chunks")
@pytest.mark.parametrize(("name", "return_offsets"), [(GPT2, False), (BERT, True)])
def test_repeated_new_and_long_pieces(name, return_offsets):
    """Repeats, more new pieces of one length than fit the queue, and lengths around each limit."""
    queue_size = planner.PREFERRED_SIZE["cpu"] // pieces._BYTES_PER_QUEUE_SLOT
    letters = np.random.default_rng(0).choice(list("etaoinsr"), (queue_size + 2000, 7))
    many, words = list(map("".join, letters)), words_around_every_limit()
    assert_same_ids(name, [" ".join(many * 2), *words, " ".join(words)], return_offsets)


@pytest.mark.parametrize("name", [GPT2, one_jax(MULTILINGUAL_BERT)])
def test_long_pieces_in_a_small_call(name):
    assert_same_ids(name, [" ".join(words_around_every_limit()[::23]), LETTERS[:1000]], False)


@pytest.mark.usefixtures("usual_chunks")
@pytest.mark.parametrize(
    ("name", "size", "return_offsets"),
    # Only BPE's priority queue depends on a piece's length, so only it gets a larger chunk.
    [(GPT2, 1 << 20, False), (BERT, 1 << 18, True), (T5, 1 << 18, True)],
)
@pytest.mark.slow
def test_a_long_text_with_nowhere_to_split(name, size, return_offsets):
    word = (LETTERS * (size // len(LETTERS) + 1))[:size]
    marks = "a" + "\u0301\u0316" * (size // 4)
    assert_same_ids(name, [word, " " * size, marks], return_offsets)


@hypothesis.given(st.lists(ALL_OF_UNICODE, max_size=8))
def test_gpt2_is_exact_and_round_trips_over_all_of_unicode(strings):
    ours, reference = hub(GPT2)
    ids = text.tokenize_ragged(ours, strings).ids
    assert ids.tolist() == [encoding.ids for encoding in reference.encode_batch(strings)]
    assert text.detokenize(ours, ids, skip_special_tokens=False) == strings


@pytest.mark.one_jax
def test_special_tokens_in_the_text_can_be_split():
    ours, _ = hub(GPT2)
    assert text.tokenize(ours, ["a<|endoftext|>"]).ids.tolist() == [[64, 50256]]
    plain = text.tokenize(ours, ["a<|endoftext|>"], split_special_tokens=True).ids
    assert plain.tolist() == [[64, 27, 91, 437, 1659, 5239, 91, 29]]


def test_looks_tokens_up_both_ways():
    ours, _ = hub(GPT2)
    assert (ours.token_to_id("Ġthe"), ours.id_to_token(262)) == (262, "Ġthe")
    assert ours.token_to_id("<|endoftext|>") == 50256
    assert ours.token_to_id("no such token") is None
    assert (ours.id_to_token(-1), ours.id_to_token(50257)) == (None, None)


def test_the_comparison_script_reports_differences(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("A little text.")
    assert compare_tokenizers.main([GPT2, str(tmp_path / "text.txt"), "--random", "20"]) == 0
    assert "0 differences in 21 rows" in capsys.readouterr().out
    assert list(compare_tokenizers.differences(hub(GPT2)[0], hub(ROBERTA)[1], ["a"], decode=False))


@pytest.mark.one_jax
@pytest.mark.parametrize("name", [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_code_for_an_accelerator(name, monkeypatch):
    """It runs on the CPU where there is none. Random letters overfill the first batch of pieces."""
    monkeypatch.setattr(chunks, "platform_of", lambda device: "other")
    monkeypatch.setattr(planner, "size_for", lambda length: 1 << 16)
    letters = np.random.default_rng(0).choice(list("etaoinsr"), (9000, 5))
    strings = [" ".join(map("".join, letters)), *words_around_every_limit(), "the\4re \6" * 9]
    added = [token.content for token in hub(name)[0].added_tokens]
    assert_same_ids(name, strings + sample_texts(added), False)
