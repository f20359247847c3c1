"""The tokenizers that people use give the reference's ids, text and offsets."""

import hypothesis
import hypothesis.strategies as st
import pytest

from jaxops import text
from scripts import compare_tokenizers
from tests.text.reference import ALL_OF_UNICODE, BERT, GPT2, ROBERTA, assert_same, hub, one_jax


@pytest.mark.parametrize(
    ("name", "offsets", "bos_eos_pad"),
    [
        (GPT2, False, (50256, 50256, 50256)),
        one_jax(ROBERTA, True, (0, 2, 1)),
        one_jax("HuggingFaceTB/SmolLM2-135M-Instruct", False, (1, 2, 2)),
        one_jax("EleutherAI/pythia-70m", False, (0, 0, 0)),
        one_jax("answerdotai/ModernBERT-base", False, (None, None, 50283)),
        (BERT, True, (None, None, 0)),
        one_jax("google-bert/bert-base-cased", False, (None, None, 0)),
        one_jax("google-bert/bert-base-multilingual-cased", False, (None, None, 0)),
        ("google-t5/t5-small", True, (None, 1, 0)),
        one_jax("FacebookAI/xlm-roberta-base", False, (0, 2, 1)),
    ],
)
def test_same_as_the_reference(name, offsets, bos_eos_pad):
    ours, reference = hub(name)
    assert (ours.bos_id, ours.eos_id, ours.pad_id) == bos_eos_pad
    assert ours.vocab_size == reference.get_vocab_size()
    assert_same(ours, reference, offsets=offsets)


@hypothesis.given(st.lists(ALL_OF_UNICODE, max_size=8))
def test_gpt2_is_exact_and_round_trips_over_all_of_unicode(strings):
    ours, reference = hub(GPT2)
    ids = text.tokenize_ragged(ours, strings).ids
    assert ids.tolist() == [encoding.ids for encoding in reference.encode_batch(strings)]
    assert text.detokenize(ours, ids, skip_special_tokens=False) == strings


@pytest.mark.one_jax
def test_users_text_need_not_become_a_control_token():
    ours, _ = hub(GPT2)
    assert text.tokenize(ours, ["a<|endoftext|>"]).ids.tolist() == [[64, 50256]]
    plain = text.tokenize(ours, ["a<|endoftext|>"], split_special_tokens=True).ids
    assert plain.tolist() == [[64, 27, 91, 437, 1659, 5239, 91, 29]]


def test_looks_tokens_up_both_ways():
    ours, _ = hub(GPT2)
    assert (ours.token_to_id("Ġthe"), ours.id_to_token(262)) == (262, "Ġthe")
    assert ours.token_to_id("<|endoftext|>") == 50256
    assert [ours.token_to_id("no such token"), ours.id_to_token(-1), ours.id_to_token(50257)] == [
        None
    ] * 3


def test_the_comparison_script_reports_differences(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("A little text.")
    assert compare_tokenizers.main([GPT2, str(tmp_path / "text.txt"), "--random", "20"]) == 0
    assert "0 differences in 21 rows" in capsys.readouterr().out
    assert list(compare_tokenizers.differences(hub(GPT2)[0], hub(ROBERTA)[1], ["a"], decode=False))
