"""SentencePiece models give the ids of `sentencepiece`, and in a folder those of `transformers`."""

import importlib.resources
import json
import re
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor

from jaxops import text
from jaxops.text.core.arrays import schedule_for
from jaxops.text.core.stream import ADDED, GAP, SEPARATOR, Stream, padded_width
from jaxops.text.host import chunks, planner, programs
from jaxops.text.stages.models.sentencepiece import BYTE, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from scripts.compare_tokenizers import plain_differences
from tests.text.reference import PROSE, hub, one_jax, pieces_after, sample_texts
from tests.text.sentencepiece_models import (
    BYTES,
    LETTERS,
    SPECIAL,
    charsmap,
    field,
    load,
    paired,
    strings_of,
    trained,
    with_odd_pieces,
    written,
)
from tests.text.test_compiled import copies_in_native_loops
from tests.text.test_whole_loops import assert_loops_are_whole

pytestmark = pytest.mark.usefixtures("unoptimised", "smallest_chunks")

T5 = "google-t5/t5-small"
MISTRAL = importlib.resources.files("mistral_common") / "data"
SMALL = [*SPECIAL, ("▁", -1.0, NORMAL), ("a", -2.0, NORMAL), ("▁a", -2.5, NORMAL)]

# Keys that begin one another, and replacements that are empty or have spaces at their ends.
MAP = {"\t": " ", "\1": "", "\1\1": " ", "Ａ": "a", "ab": "b ", "abc": " c", "q": "▁", "r": " a▁ "}
ODD_TEXTS = [
    *strings_of([*LETTERS * 3, *"   xz😀\t\1Ａqr\0"], count=150),
    *strings_of(" ▁\t\1qra", longest=5),
]


def t5_model():
    return Path(huggingface_hub.hf_hub_download(T5, "spiece.model")).read_bytes()


def mistral_model():
    """Its runs of spaces all have one score, and it has user-defined symbols."""
    return (MISTRAL / "mistral_instruct_tokenizer_241114.model.v7").read_bytes()


@pytest.mark.parametrize("model", [t5_model, one_jax(mistral_model)])
def test_real_models(model, tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "size_for", lambda length: 1 << 16)  # One program for all.
    monkeypatch.setitem(planner.PREFERRED_SIZE, "cpu", 1 << 16)
    ours, reference = paired(model())
    # A long text passes the score at which Unigram's sums are reset.
    long = [(PROSE * 9)[:20_000] + "中 " * 5000, " " * 15_000, "a" * 15_000, "e\u0301\1 " * 4000]
    strings = sample_texts(["<s>", "</s>", "<unk>", "[INST]", "[REFERENCE_DOC_1]"], 300) + long
    assert not list(plain_differences(ours, reference, strings))
    if jax.default_backend() == "cpu":
        assert_loops_are_whole(lambda: text.tokenize_ragged(ours, long[:1]).ids[0], tmp_path)
        tables = programs.tables_on(jax.devices("cpu")[0], ours._pipeline)
        options = {"platform": "cpu", "split_special_tokens": False, "offsets": False}
        compiled = chunks._programs("cpu").get(tables, 1 << 16, **options)
        assert max(copies_in_native_loops(compiled.as_text()), default=0) <= 32


def ids_on(platform, tokenizer, strings):
    joined = b"".join(string.encode() + bytes([SEPARATOR]) for string in strings)
    row = np.frombuffer(joined.ljust(padded_width(len(joined)), bytes([GAP])), np.uint8)

    @jax.jit
    def run(pipeline, row):
        with schedule_for(platform):
            width = 3 * row.size
            return pipeline.run(row[None], width, split_special_tokens=False, offsets=False)[0]

    stream = jax.device_get(run(tokenizer._pipeline, row))
    assert not stream.overflow.any()
    texts = np.split(stream.tokens, np.flatnonzero(stream.data == SEPARATOR))[:-1]
    return [tokens[tokens >= 0].tolist() for tokens in texts]


@pytest.mark.one_jax
@pytest.mark.parametrize(
    ("platform", "model_type", "byte_fallback"),
    [("cuda", 1, True), ("cuda", 2, False)],
)
def test_ties_unused_pieces_and_user_defined_symbols(platform, model_type, byte_fallback):
    model = with_odd_pieces(0, model_type, byte_fallback=byte_fallback, remove_extra=False)
    ours, reference = paired(model)
    strings = [*ODD_TEXTS, *strings_of(LETTERS, count=3, longest=3000)]
    assert ids_on(platform, ours, strings) == list(map(reference.encode, strings))


@pytest.mark.one_jax
def test_a_trained_model_with_whitespace_as_suffix_and_pieces_that_span_words():
    model = trained(
        treat_whitespace_as_suffix=True,
        split_by_whitespace=False,
        normalization_rule_name="nmt_nfkc_cf",
        user_defined_symbols="ＡB,Hello",
        control_symbols="<c>",
    )
    ours, reference = paired(model)
    assert any(re.search(r"\w▁\w", ours.id_to_token(id_)) for id_ in range(ours.vocab_size))
    strings = sample_texts(["ＡB", "<c>"], 300)
    assert ids_on("cpu", ours, strings) == list(map(reference.encode, strings))


@pytest.mark.one_jax
@pytest.mark.parametrize(
    ("platform", "options"),
    [
        ("cuda", {"suffix": True}),
        ("cpu", {"remove_extra": False, "escape": False}),
    ],
)
def test_the_normalizer(platform, options):
    symbols = [(symbol, 0.0, USER_DEFINED) for symbol in ("Ａx", "ca", "q q")]
    model = written([*SMALL, *symbols], charsmap=charsmap(MAP), **options)
    normalizer, reference = load(model)._pipeline.model.normalizer, SentencePieceProcessor()
    reference.load_from_serialized_proto(model)
    found = pieces_after((normalizer,), ODD_TEXTS, platform)
    found = ["".join(piece for piece, _ in pieces) for pieces in found]
    assert found == list(map(reference.normalize, ODD_TEXTS))


def normalized(tokenizer, rows, max_width=32):
    data = np.array([list(row.ljust(32, bytes([GAP]))) for row in rows], np.uint8)
    stream = jax.jit(lambda stage: stage(Stream.from_rows(data, max_width, False)))(
        tokenizer._pipeline.model.normalizer
    )
    rows = np.asarray(stream.data).reshape(len(rows), -1)
    return [row.tobytes().rstrip(bytes([GAP])) for row in rows], stream.overflow.tolist()


@pytest.mark.one_jax
def test_a_row_that_overflows_at_its_suffix_keeps_whole_characters():
    tokenizer = load(written(SMALL, suffix=True, remove_extra=False))
    rows, overflow = normalized(tokenizer, [("中" * count).encode() for count in (9, 10)])
    assert [row.decode() for row in rows] == ["中" * 9 + "▁", "中" * 9]
    assert overflow[0] == 0 < overflow[1]


def folder_with(path, model, name="tokenizer.model", **files):
    (path / name).write_bytes(model)
    for stem, fields in files.items():
        (path / f"{stem}.json").write_text(json.dumps(fields))
    return text.load_tokenizer(path)


def template_of(tokenizer, is_pair=False):
    parts = tokenizer._post_processor.template(is_pair, add_special_tokens=True)
    return ["AB"[part.sequence] if part.token is None else part.token for part in parts]


@pytest.mark.one_jax
def test_t5_s_folder_gives_what_its_tokenizer_json_gives(tmp_path):
    config = json.loads(
        Path(huggingface_hub.hf_hub_download(T5, "tokenizer_config.json")).read_text()
    )
    ours, reference = folder_with(tmp_path, t5_model(), tokenizer_config=config), hub(T5)[1]
    assert (ours.vocab_size, ours.eos_id, ours.pad_id) == (32100, 1, 0)
    strings = ["The <extra_id_0> walks in<extra_id_99>parks</s> été", "unbelievably so"]
    found = text.tokenize_ragged(ours, strings, return_offsets=True)
    for row, expected in enumerate(reference.encode_batch(strings)):
        assert found.ids[row].tolist() == expected.ids
        assert found.word_ids[row].tolist() == [*expected.word_ids[:-1], -1]
    assert found.offsets[0].tolist()[:3] == [[0, 3], [4, 16], [17, 22]]


@pytest.mark.one_jax
def test_xlm_r_s_folder_has_fairseq_s_ids(tmp_path):
    name, model = "sentencepiece.bpe.model", written(SMALL)
    assert folder_with(tmp_path, model, name).token_to_id("a") == 4
    with pytest.raises(ValueError, match=r"tokenizer_class: is needed, since .* renumber"):
        folder_with(tmp_path, model, name, tokenizer_config={"model_max_length": 512})
    with pytest.raises(ValueError, match="model_type: the tokenizer of 'mbart' is not known"):
        folder_with(tmp_path, model, name, config={"model_type": "mbart"})
    named = text.load_tokenizer(tmp_path, tokenizer_class="XLMRobertaTokenizer")
    ours = folder_with(tmp_path, model, name, config={"model_type": "xlm-roberta"})
    assert ours.fingerprint == named.fingerprint
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "▁a", "<mask>"]
    assert list(map(ours.id_to_token, range(ours.vocab_size))) == tokens
    assert (ours.pad_id, ours._pipeline.model.unknown) == (1, 3)
    assert template_of(ours, is_pair=True) == [0, "A", 2, 2, "B", 2]


@pytest.mark.one_jax
def test_a_config_decides_the_begin_and_end_tokens_and_the_dummy_prefix(tmp_path):
    def configured(**config):
        return folder_with(tmp_path, written(SMALL, remove_extra=False), tokenizer_config=config)

    alone = folder_with(tmp_path, written(SMALL))
    assert (template_of(alone), alone.added_tokens) == (["A"], ())
    assert template_of(configured()) == ["A"]
    assert [token.content for token in configured().added_tokens] == ["<s>", "</s>"]
    assert template_of(configured(add_eos_token=True)) == ["A", 2]
    llama = {"tokenizer_class": "LlamaTokenizerFast"}
    assert template_of(configured(**llama), is_pair=True) == [1, "A", 1, "B"]
    assert template_of(configured(**llama, add_bos_token=False)) == ["A"]
    added = {"6": {"content": "<|end|>", "special": True}}
    chat = configured(**llama, added_tokens_decoder=added, eos_token="<|end|>", add_eos_token=True)
    assert (template_of(chat), chat.eos_id) == ([1, "A", 6], 6)

    token = bytes([ADDED])
    for options, expected in [
        ({}, "▁a".encode() + token + b"a"),
        ({"legacy": True}, token.join(["▁a".encode()] * 2)),
        ({"add_prefix_space": False}, b"a" + token + b"a"),
    ]:
        assert normalized(configured(**llama, **options), [b"a" + token + b"a"])[0] == [expected]
    with pytest.raises(ValueError, match="AlbertTokenizer cannot be rebuilt from"):
        configured(tokenizer_class="AlbertTokenizer")


NESTED = [("b" * size, 0.0, USER_DEFINED) for size in range(1, 66)]
REFUSED = {
    "model_type: 'WORD' is not supported": written(SMALL, model_type=3),
    "denormalizer_spec: rules that": written(SMALL) + field(5, field(2, charsmap(MAP))),
    "cut off or corrupt: a field of": written(SMALL)[:28],
    "cut off or corrupt: it has no trainer_spec": written(SMALL)[:-4],
    r"cut off or corrupt: b'\\xff' is not UTF-8": written([*SMALL, (b"\xff", 0.0, NORMAL)]),
    r"pieces\[6\]: 'a' is also piece 4": written([*SMALL, ("a", 0.0, NORMAL)]),
    r"pieces\[6\]: 'b' has the score nan": written([*SMALL, ("b", float("nan"), NORMAL)]),
    r"pieces\[6\]: expected a text, a score and a type": written([*SMALL, ("b", 0.0, 7)]),
    "expected 0 or a magnitude from": written([*SMALL, ("b", -1e38, NORMAL)]),
    "one piece of type UNKNOWN, found 2": written([*SMALL, ("b", 0.0, UNKNOWN)]),
    "has no piece of type NORMAL": written(SPECIAL),
    "is false, but there is a byte piece": written([*SMALL, ("<0x00>", 0.0, BYTE)]),
    "is true, but there is no byte piece '<0xFF>'": written(SMALL + BYTES[:-1], byte_fallback=True),
    "a piece has 600 bytes; the limit": written([*SMALL, ("a" * 600, 0.0, NORMAL)]),
    "an unused piece has over 100": written([*SMALL, ("a" * 101, 0.0, UNUSED)], model_type=2),
    "over 64 user-defined symbols": written(SMALL + NESTED, model_type=2),
    "two spaces in a row": written(SMALL, charsmap=charsmap({"\t": "  "})),
    "over 32 keys": written(SMALL, charsmap=charsmap({"a" * n: "b" for n in range(1, 34)})),
    "a key of over 256 bytes": written(SMALL, charsmap=charsmap({"a" * 257: "b"})),
    "is not a SentencePiece model, a rank file or JSON: it begins with b'PK": b"PK\3\4\xff",
}


@pytest.mark.one_jax
@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_their_cause(message):
    with pytest.raises(ValueError, match=message):
        load(REFUSED[message])


@pytest.mark.one_jax
def test_a_model_is_found_by_its_content(tmp_path):
    model = written(SMALL)
    assert load(model, "any.model").fingerprint == load(model, "tokenizer.model.v3").fingerprint
    assert load(model).fingerprint != load(written(SMALL, dummy=False)).fingerprint
    (tmp_path / "spm.bin").write_bytes(model)
    assert text.load_tokenizer(tmp_path / "spm.bin").token_to_id("▁a") == 5
    with pytest.raises(ValueError, match=r"for .tiktoken files .* is a SentencePiece model"):
        load(model, pattern=".")
    (tmp_path / "a.model").write_bytes(model)
    with pytest.raises(ValueError, match=r"has several \.model files"):
        folder_with(tmp_path, model, "b.model")
