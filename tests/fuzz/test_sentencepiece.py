"""Damaged SentencePiece and tekken files load as their references do, or are refused by name."""

import base64
import random

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor

from jaxops import text
from jaxops.text.stages.normalizers import charsmap
from jaxops.text.tables.trie import DEAD, NO_VALUE, ROOT
from scripts.compare_tokenizers import PlainReference, plain_differences
from tests.fuzz.harness import SCALE, SEED, capped, fuzz, result_or_none
from tests.fuzz.mutations import damaged_json, mutate_bytes
from tests.text import sentencepiece_models as models
from tests.text.reference import sample_texts
from tests.text.test_rank_files import tekken
from tests.text.test_sentencepiece import MAP, ODD_TEXTS, SMALL

pytestmark = pytest.mark.one_jax

PIECES = [*SMALL, ("b", -3.0, 1), ("ab", -1.0, 5), ("abc", -1.0, 1), ("é中", 0.0, 4)]


@pytest.fixture
def load(tmp_path):
    def load(content, name="tokenizer.model"):
        (path := tmp_path / name).write_bytes(content)
        return result_or_none(text.load_tokenizer, path, naming=path)

    assert load(models.written(SMALL))
    return load


def reference_for(model):
    try:
        return SentencePieceProcessor(model_proto=model)
    except (RuntimeError, OSError, ValueError):
        return None


def damaged_model(rng):
    flags = {name: rng.random() < 0.5 for name in ("suffix", "dummy", "remove_extra", "escape")}
    pieces = [list(piece) for piece in PIECES]
    if rng.random() < 0.5:
        column = rng.randrange(3)
        others = ["", "a", "\0", "a" * 2000, "  "], [1e-40, -3e38, float("inf"), 5.0], range(8)
        rng.choice(pieces)[column] = rng.choice(others[column])
        return models.written(pieces, model_type=rng.choice([1, 2]), **flags)
    return mutate_bytes(rng, models.written(pieces, model_type=rng.choice([1, 2]), **flags))


def test_damaged_models(load):
    def case(rng):
        model = damaged_model(rng)
        if (ours := load(model)) and (reference := reference_for(model)):
            ids = list(range(reference.get_piece_size()))
            assert list(map(ours.id_to_token, range(ours.vocab_size))) == reference.id_to_piece(ids)
        return ours

    fuzz(case, 100)


@pytest.mark.skipif(SCALE < 10, reason="compiles each case; set JAXOPS_FUZZ to 10 or more")
def test_damaged_models_that_load_give_the_reference_s_ids(load):
    rng, compared = random.Random(SEED), 0
    while compared < SCALE:
        model = damaged_model(rng)
        if (ours := load(model)) and (theirs := reference_for(model)):
            reference = PlainReference(theirs.encode, theirs.decode, [])
            assert not list(plain_differences(ours, reference, ODD_TEXTS[:100], False)), model
            compared += 1


TRAINER_OPTIONS = [
    {},
    {"byte_fallback": True, "split_digits": True, "normalization_rule_name": "identity"},
    {"add_dummy_prefix": False, "user_defined_symbols": "<x>,▁▁,ing", "control_symbols": "<c>"},
    {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "unk_surface": "?"},
    {"treat_whitespace_as_suffix": True, "split_by_whitespace": False},
]


@pytest.mark.skipif(SCALE < 10, reason="compiles each case; set JAXOPS_FUZZ to 10 or more")
@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize("options", TRAINER_OPTIONS)
def test_models_trained_with_each_option(model_type, options):
    ours, reference = models.paired(models.trained(model_type=model_type, **options))
    strings = [string[:500] for string in sample_texts(["<x>", "<c>", "<s>"])]
    assert not list(plain_differences(ours, reference, strings))


def replaced_by(keys, replacements, string):
    """`string` after replacing the longest key at each place, in plain Python."""
    data, result = string.encode(), b""
    while data:
        node, size, new = ROOT, 1, data[:1]
        for count, byte in enumerate(data, start=1):
            child = (keys.bases[node] ^ byte) + ROOT
            node = child if keys.parents[child] == byte else DEAD
            if keys.values[node] != NO_VALUE:
                size, new = count, replacements[keys.values[node]].encode()
        data, result = data[size:], result + new
    return result.decode()


def test_damaged_character_maps():
    whole = models.charsmap(MAP)
    units = np.frombuffer(whole, "<u4", 1 + int.from_bytes(whole[:4], "little") // 4)
    used, string = (4 * np.flatnonzero(units != 1 << 31)).tolist(), "".join(ODD_TEXTS[:6])

    def case(rng):
        blob = bytearray(whole)
        for _ in range(rng.randint(1, 2)):  # Most units are empty, so aim at the others.
            at, other = rng.choice(used), rng.choice(used)
            unit = rng.choice([mutate_bytes(rng, whole[at : at + 4]), whole[other : other + 4]])
            blob[at : at + 4] = unit[:4].ljust(4, b"\0")
        ours = result_or_none(charsmap.read, base64.b64encode(blob).decode(), 0)
        plain = {"dummy": False, "remove_extra": False, "escape": False}
        model = models.written(SMALL, charsmap=bytes(blob), **plain)
        if ours and (reference := reference_for(model)):
            assert replaced_by(*ours, string) == reference.normalize(string)
        return ours

    fuzz(case, 150)


def test_damaged_tekken_files(load):
    fuzz(lambda rng: load(damaged_json(rng, tekken(), ["<s>", "YQ=="]), "tekken.json"), 40)


def test_a_model_of_endless_fields_is_refused_in_time(load, monkeypatch):
    monkeypatch.setattr("jaxops.text.load.sentencepiece._MAX_FIELDS", 1000)
    with capped():
        assert load(models.written(SMALL) + models.field(9, 0) * 20_000_000) is None
