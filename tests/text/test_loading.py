"""Every file format, however it was saved; and files that must be refused."""

import base64
import codecs
import copy
import json
import re
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import tiktoken
import tokenizers

from jaxops import text
from jaxops.text.load import reading
from jaxops.text.load.source import locate
from jaxops.text.tables import byte_alphabet
from tests.text import patterns
from tests.text.reference import BERT, GPT2, ROBERTA, from_json, hub, sample_texts

pytestmark = [
    pytest.mark.one_jax,
    pytest.mark.filterwarnings("ignore:.*no file says how this vocabulary splits text"),
]

SMALL = {
    "added_tokens": [{"id": 4, "content": "</s>", "special": True}],
    "model": {
        "type": "BPE",
        "vocab": {"a": 0, "b": 1, "ab": 2, "abb": 3},
        "merges": ["a b", "ab b"],
    },
}
RANKS = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}


def tiktoken_file(ranks):
    return "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())


def assert_same_tables(found, expected):
    for a, b in zip(*(jax.tree.leaves(each) for each in (found, expected)), strict=True):
        np.testing.assert_array_equal(a, b)
    assert repr(found) == repr(expected)
    assert found._vocabulary.tokens == expected._vocabulary.tokens


def test_a_hub_name_a_folder_and_a_file_give_one_tokenizer(tmp_path):
    shutil.copy(locate(GPT2, None)[0], tmp_path / "tokenizer.json")
    from_folder, from_file = (
        text.load_tokenizer(tmp_path),
        text.load_tokenizer(f"{tmp_path}/tokenizer.json"),
    )
    assert_same_tables(from_folder, hub(GPT2)[0])
    assert jax.tree.structure(from_folder) == jax.tree.structure(from_file)  # So jit compiles once.


def test_a_cached_hub_model_needs_no_network(monkeypatch):
    expected = hub(BERT)[0]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert_same_tables(text.load_tokenizer(BERT), expected)


@pytest.mark.parametrize("name", [GPT2, ROBERTA, BERT, "google-bert/bert-base-cased"])
def test_bare_vocabularies_are_their_tokenizer_json(name, tmp_path):
    expected, reference = hub(name)
    reference.model.save(str(tmp_path))
    found = text.load_tokenizer(tmp_path)
    assert_same_tables(found, expected)
    assert found._post_processor == expected._post_processor


@pytest.mark.usefixtures("smallest_chunks")
def test_tiktoken_ranks_give_tiktoken_s_ids(tmp_path):
    gpt2 = hub(GPT2)[0]
    ranks = {byte_alphabet.to_bytes(gpt2.id_to_token(rank)): rank for rank in range(9000)}
    ranks |= {b"Hellothe": 9000, b"  ": 9001, b"   ": 9002, b"\n\n ": 9003}
    special = {"<|endoftext|>": 9100}
    (tmp_path / "small.tiktoken").write_text(tiktoken_file(ranks))
    ours = text.load_tokenizer(tmp_path, pattern=patterns.CL100K, special_tokens=special)
    peer = tiktoken.Encoding(
        "small", pat_str=patterns.CL100K, mergeable_ranks=ranks, special_tokens=special
    )
    strings = sample_texts(list(special))
    ids = text.tokenize_ragged(ours, strings).ids
    assert ids.tolist() == [peer.encode(string, allowed_special="all") for string in strings]
    assert text.detokenize(ours, ids, skip_special_tokens=False) == strings
    assert (ours.eos_id, ours.vocab_size, ours.id_to_token(9050)) == (9100, 9101, None)


FOLDERS = {
    "tokenizer.json": {
        "tokenizer.json": json.dumps(SMALL, indent=1) + "\n",
        "tokenizer_config.json": '{\n"pad_token": {"content": "b"}, "eos_token": "</s>"\n}\n',
    },
    "vocab.json": {
        "vocab.json": '{"Ġ": 0, "a": 1, "Ġa": 2}\n',
        "merges.txt": "#version: 0.2\nĠ a\n",
    },
    "vocab.txt": {"vocab.txt": "[UNK]\n[CLS]\n[SEP]\na\u2028b\n##é\n"},
    "tiktoken": {"a.tiktoken": tiktoken_file(RANKS)},
}
SAVED_AS = {
    "CRLF": lambda content: content.replace("\n", "\r\n").encode(),
    "BOM": lambda content: codecs.BOM_UTF8 + content.encode(),
    "UTF-16": lambda content: content.encode("utf-16"),
    "no last newline": lambda content: content[:-1].encode(),
    "blank last lines": lambda content: (content + "\n  \n").encode(),
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_how_a_file_was_saved_changes_nothing(kind, tmp_path):
    def load(save):
        for name, content in FOLDERS[kind].items():
            (tmp_path / name).write_bytes(save(content))
        return text.load_tokenizer(tmp_path, pattern="." if kind == "tiktoken" else None)

    expected = load(str.encode)
    assert expected.vocab_size == {"vocab.json": 3, "tiktoken": 257}.get(kind, 5)
    if kind == "tokenizer.json":
        assert (expected.bos_id, expected.eos_id, expected.pad_id) == (None, 4, 1)
    for save in SAVED_AS.values():
        found = load(save)
        assert_same_tables(found, expected)
        assert found.fingerprint == expected.fingerprint


def changed(path, value):
    description = copy.deepcopy(SMALL)
    *parents, last = path.split(".")
    (description[parents[0]] if parents else description)[last] = value
    return description


def test_merges_as_pairs_and_stored_padding_change_nothing():
    description = changed("model.merges", [["a", "b"], ["ab", "b"]])
    description |= {"truncation": {"max_length": 1}, "padding": {"strategy": {"Fixed": 9}}}
    assert_same_tables(from_json(description), from_json(SMALL))


def test_the_fingerprint_follows_the_files_and_stays_across_releases():
    assert (
        from_json(SMALL).fingerprint
        == "89e023aaaa738751fda43a095689aad068e060c21194c70b5d7f0d5c527f2ebc"
    )
    assert from_json(changed("model.merges", ["a b"])).fingerprint != from_json(SMALL).fingerprint


def test_a_numpy_bool_gives_the_same_fingerprint(tmp_path):
    for name, content in FOLDERS["vocab.json"].items():
        (tmp_path / name).write_bytes(content.encode())
    plain, from_numpy = (
        text.load_tokenizer(tmp_path, add_prefix_space=flag) for flag in (True, np.True_)
    )
    assert from_numpy.fingerprint == plain.fingerprint != text.load_tokenizer(tmp_path).fingerprint


def test_scores_are_read_as_the_reference_reads_them():
    scores = [*(-np.random.default_rng(0).random(3000) * 20).tolist(), -1e-7, -3.0]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[str(i), s] for i, s in enumerate(scores)]}
    saved = json.loads(tokenizers.Tokenizer.from_str(json.dumps({"model": model})).to_str())
    expected = [score for _, score in saved["model"]["vocab"]]
    assert expected != scores
    assert [reading.tokenizers_float(repr(score)) for score in scores] == expected


def sequence(members, *components):
    return {"type": "Sequence", members: list(components)}


BERT_PROCESSING = {"type": "BertProcessing", "cls": ["a", 0], "sep": ["b", 1]}
LOOKBEHIND = {"type": "Split", "pattern": {"Regex": "(?<=ab)c"}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("version", "2.0", "version: '2.0' is not supported"),
        ("model", None, "model: expected an object, found nothing"),
        ("model.type", "Magic", "model.type: 'Magic' is not supported; jaxops has BPE"),
        ("model.dropout", 0.1, "model.dropout: BPE dropout is not supported"),
        ("model.vocab", {"a": 0, "b": 0}, "model.vocab: duplicate id 0, of both 'a' and 'b'"),
        ("model.vocab", {"a": 1 << 40}, "model.vocab: the id of 'a' is 1099511627776"),
        ("model.vocab", {"a" * 2000: 0}, "model.vocab: .* the limit is 1024"),
        ("model.merges", ["a b", "b c"], r"model.merges\[1\]: .* 'c' is not in the vocabulary"),
        ("model.merges", ["b a"], r"model.merges\[0\]: .* 'ba' is not in the vocabulary"),
        ("model.merges", ["a b c"], r"model.merges\[0\]: expected two tokens"),
        ("model.unk_token", "?", r"model.unk_token: '\?' is not in the vocabulary"),
        ("model.fuse_unk", "yes", "model.fuse_unk: expected true or false, found 'yes'"),
        ("model", {"vocab": {"<0x00>": 0}, "merges": [], "byte_fallback": True}, "not <0x01>"),
        ("model", {"vocab": [["a", 1.5]], "unk_id": 0}, r"model.vocab\[0\]: .* log-probability"),
        ("model", {"vocab": [["a", -1.5]]}, "model.unk_id: is needed"),
        ("added_tokens", [{"id": 1, "content": "c"}], r"added_tokens\[0\].id: duplicate id 1"),
        ("added_tokens", [{"id": 4, "content": "\ud800"}], "lone surrogate"),
        (
            "normalizer",
            sequence("normalizers", {"type": "NFD"}, {"type": "Magic"}),
            r"normalizer.normalizers\[1\].type: 'Magic'",
        ),
        (
            "normalizer",
            sequence("normalizers", *[{"type": "NFD"}] * 99),
            "normalizer: has 99 components",
        ),
        (
            "normalizer",
            {"type": "Prepend", "prepend": "a" * 999},
            "normalizer: .* the limit is 255",
        ),
        (
            "normalizer",
            {"type": "Precompiled", "precompiled_charsmap": "AAQAAAAA"},
            "normalizer.precompiled_charsmap: is cut off",
        ),
        ("pre_tokenizer", {"type": "UnicodeScripts"}, "pre_tokenizer.type: 'UnicodeScripts'"),
        ("pre_tokenizer", LOOKBEHIND, "pre_tokenizer.pattern: a lookbehind"),
        (
            "post_processor",
            sequence("processors", BERT_PROCESSING, BERT_PROCESSING),
            r"post_processor.processors\[1\]: a second template",
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_an_error_gives_the_path_of_the_field(path, value, reason):
    with pytest.raises(ValueError, match=rf"tokenizer\.json.*{reason}"):
        from_json(changed(path, value))


@pytest.mark.parametrize(
    ("name", "content", "error", "reason"),
    [
        ("other.md", b"", FileNotFoundError, "has no tokenizer.json"),
        ("tokenizer.json", b"", ValueError, "is empty"),
        ("tokenizer.json", json.dumps(SMALL).encode()[:-9], ValueError, "may be cut off"),
        ("tokenizer.json", b'{"a": "\xc4', ValueError, "not UTF-8 text at byte 7"),
        ("tokenizer.json", b"[" * 200_000, ValueError, "nested too deeply"),
        ("tokenizer.json", b" " * 300_000, ValueError, "larger than the limit"),
        ("tokenizer.json", b"[]", ValueError, "expected an object"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", ValueError, "LFS"),
        ("vocab.json", b'{"a": 0}', FileNotFoundError, "no merges.txt"),
        ("vocab.txt", b"a\nb\n", ValueError, r"no line '\[UNK\]'"),
        ("a.tiktoken", b"YQ== 0\n", ValueError, "pass it as pattern="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(name, content, error, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 250_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=reason):
        text.load_tokenizer(tmp_path)


def test_a_missing_file_and_a_bad_tiktoken_line(tmp_path):
    with pytest.raises(FileNotFoundError, match="no tokenizer file or folder at"):
        text.load_tokenizer("tokenizer.json")
    (tmp_path / "a.tiktoken").write_text("YQ== 0\nYg==\n")
    with pytest.raises(ValueError, match="line 2: expected base64 and a rank"):
        text.load_tokenizer(tmp_path, pattern=".")


def test_tiktoken_options_are_checked(tmp_path):
    (tmp_path / "a.tiktoken").write_text(tiktoken_file(RANKS))
    with pytest.raises(TypeError, match="`pattern` is of type Pattern, but must be a string"):
        text.load_tokenizer(tmp_path, pattern=re.compile("."))
    with pytest.raises(TypeError, match=r"`special_tokens` is .*, but must map tokens to ids"):
        text.load_tokenizer(tmp_path, pattern=".", special_tokens={"<s>"})
    plain, from_numpy = (
        text.load_tokenizer(tmp_path, pattern=".", special_tokens={"<s>": kind(300)})
        for kind in (int, np.int64)
    )
    assert (from_numpy.bos_id, from_numpy.fingerprint) == (300, plain.fingerprint)


def test_the_lines_of_vocab_txt_end_where_the_reference_ends_them(tmp_path):
    (path := tmp_path / "vocab.txt").write_bytes("[UNK]\n[CLS]\n[SEP]\na\x1c\nb\xa0\nc".encode())
    expected, ours = tokenizers.models.WordPiece.read_file(str(path)), text.load_tokenizer(path)
    assert {token: ours.token_to_id(token) for token in expected} == expected


def test_added_tokens_are_normalized():
    contents = ["É" * size for size in range(1, 7)]
    added = [{"id": 4 + n, "content": each} for n, each in enumerate(contents)]
    ours = from_json(SMALL | {"added_tokens": added, "normalizer": {"type": "Lowercase"}})
    assert [ours.id_to_token(4 + n) for n in range(6)] == [each.lower() for each in contents]


def test_a_bare_vocabulary_obeys_add_bos_token(tmp_path):
    (tmp_path / "vocab.json").write_text(
        json.dumps({"\u0120": 0, "<s>": 1, "</s>": 2, "<mask>": 3})
    )
    (tmp_path / "merges.txt").write_text("#version: 0.2")
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": "</s>"}')
    templates = text.load_tokenizer(tmp_path)._post_processor
    assert templates.single == ((None, 2, 0), (0, None, 0))
    assert templates.pair == (*templates.single, (1, None, 1))


def test_the_first_token_added_to_a_unigram_model_is_not_taken_for_unknown():
    model = {"type": "Unigram", "unk_id": 0, "vocab": [["?", -1.0], ["a", -1.0]]}
    ours = from_json({"model": model, "added_tokens": [{"id": 2, "content": "<x>"}]})
    assert text.tokenize(ours, ["a<x>bb<x>"]).ids.tolist() == [[1, 2, 0, 2]]
