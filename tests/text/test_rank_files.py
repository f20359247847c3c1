"""Mistral's tekken.json, and rank files under any name."""

import base64
import functools
import importlib.resources
import json

import pytest

from jaxops import text
from scripts.compare_tokenizers import load_plain_reference, plain_differences
from tests.text.reference import sample_texts

pytestmark = [pytest.mark.one_jax, pytest.mark.usefixtures("smallest_chunks")]

TOKENS = [*(bytes([byte]) for byte in range(256)), b"ab"]
RANKS = "".join(f"{base64.b64encode(token).decode()} {n}\n" for n, token in enumerate(TOKENS))


def tekken(special=("<unk>", "<s>", "</s>", "[X]"), **config):
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(TOKENS)
    ]
    sizes = {"default_vocab_size": 262, "default_num_special_tokens": 5}
    return {
        "config": {"pattern": ".", "version": "v13", **sizes, **config},
        "vocab": vocab,
        "special_tokens": [{"rank": n, "token_str": name} for n, name in enumerate(special)],
    }


@functools.cache
def real_tekken():
    """Mistral NeMo's file, with only its first 9,000 tokens, so that it loads quickly."""
    path = importlib.resources.files("mistral_common") / "data" / "tekken_240911.json"
    fields = json.loads(path.read_bytes())
    fields["config"]["default_vocab_size"] = 10_000
    return json.dumps(fields | {"vocab": fields["vocab"][:9500]})


def test_tekken_gives_the_ids_and_text_of_mistral_common(tmp_path):
    (path := tmp_path / "tekken.json").write_text(real_tekken())
    ours, reference = text.load_tokenizer(tmp_path), load_plain_reference(path)
    assert list(map(ours.id_to_token, range(1000))) == reference.special
    assert ours.vocab_size == 10_000
    strings = [string[:1000] for string in sample_texts(["<s>", "[INST]"], 300)]
    assert not list(plain_differences(ours, reference, strings))
    assert text.tokenize(ours, ["Hi"]).ids.tolist() == [[1, *reference.encode("Hi")]]


def test_tekken_s_control_tokens_are_found_in_text_only_with_a_config(tmp_path):
    (tmp_path / "tekken.json").write_text(json.dumps(tekken()))
    bare = text.load_tokenizer(tmp_path)
    assert list(map(bare.token_to_id, ["[X]", "<SPECIAL_4>", "ab"])) == [3, 4, 261]
    assert (bare.added_tokens, bare.bos_id, bare.eos_id) == ((), 1, 2)
    assert text.detokenize(bare, [[1, 3, 261, 2]]) == ["ab"]
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    configured = text.load_tokenizer(tmp_path)
    assert (configured.bos_id, configured.eos_id) == (1, 2)
    assert b"[X]" in configured._pipeline.added.prefixes


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (tekken(default_vocab_size=263), "default_vocab_size: leaves 258 ids .* the 257 listed"),
        (tekken(default_num_special_tokens=3), "has 4 tokens, but default_num_special_tokens is 3"),
        (tekken(special=["<s>", "<s>"]), "special_tokens: has '<s>' twice"),
        (tekken(special=["ab"]), r"vocab\[256\]: 'ab' already has the id 0"),
        (tekken() | {"special_tokens": None}, "special_tokens: expected a list"),
        (tekken() | {"vocab": tekken()["vocab"][::-1]}, r"vocab\[0\]: expected the rank 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tekken_file_is_refused_by_field(tmp_path, fields, message):
    (tmp_path / "tekken.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=message):
        text.load_tokenizer(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.model", "ranks", "ranks.txt"])
def test_a_rank_file_has_any_name(tmp_path, name):
    (path := tmp_path / name).write_text(RANKS)
    with pytest.raises(ValueError, match=r"is a tiktoken rank file, .* pass it as pattern="):
        text.load_tokenizer(path)
    assert text.load_tokenizer(path, pattern=".").token_to_id("ab") == 256


@pytest.mark.parametrize("line", ["= 257", " 257"])
def test_an_empty_token_has_its_id_and_no_text(tmp_path, line):
    (tmp_path / "multilingual.tiktoken").write_text(f"{RANKS}{line}\n")
    ours = text.load_tokenizer(tmp_path, pattern=".", special_tokens={"<|endoftext|>": 258})
    assert (ours.id_to_token(257), ours.vocab_size) == ("", 259)
    assert text.detokenize(ours, [[97, 257, 256]]) == ["aab"]


def test_a_rank_file_without_every_byte_is_not_called_cut_off(tmp_path):
    (tmp_path / "a.tiktoken").write_text(RANKS.partition("\n")[2])
    with pytest.raises(ValueError, match=r"no token for the byte 0x00, .* It has 256 tokens\.$"):
        text.load_tokenizer(tmp_path, pattern=".")
