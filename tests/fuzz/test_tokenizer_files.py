"""Damaged tokenizer files load as the reference loads them, or are refused by name."""

import base64
import json
import random
import shutil

import pytest
import tokenizers

from jaxops import text
from jaxops.text.stages.normalizers.precompiled import read_charsmap
from scripts.compare_tokenizers import differences, random_strings
from tests.fuzz import descriptions
from tests.fuzz.descriptions import CONFIG, MAPPING, SPARES, TOKENS, charsmap, description, of
from tests.fuzz.harness import SCALE, SEED, capped, fuzz, result_or_none
from tests.fuzz.mutations import damaged_json, mutate_bytes, mutate_lines

# Damaged files that load may well be warned of. Such a warning begins with the file's path.
pytestmark = [pytest.mark.one_jax, pytest.mark.filterwarnings("ignore:/:UserWarning")]


@pytest.fixture
def load(tmp_path):
    """From the content of each file, by name, to a tokenizer or None."""

    def load(files, **options):
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        return result_or_none(text.load_tokenizer, tmp_path, naming=tmp_path, **options)

    load({"tokenizer.json": json.dumps(description(random.Random(0))).encode()})  # Warms up.
    return load


def unless_it_fails(function, *arguments):
    """The reference refuses with a bare `Exception`, or else panics."""
    try:
        return function(*arguments)
    except BaseException as error:
        if type(error).__name__ not in ("Exception", "PanicException"):
            raise
        return None


def both(load, content, **options):
    ours = load({"tokenizer.json": content}, **options)
    return ours, ours and unless_it_fails(
        tokenizers.Tokenizer.from_str, content.decode(errors="replace")
    )


def test_damaged_descriptions(load):
    def case(rng):
        content = damaged_json(rng, description(rng), SPARES)
        ours, reference = both(load, content, add_prefix_space=rng.choice([None] * 9 + [False]))
        if reference:
            expected = reference.get_vocab()
            assert {token: ours.token_to_id(token) for token in expected} == expected
        return ours

    fuzz(case, 150)


@pytest.mark.skipif(SCALE < 10, reason="compiles each case; set JAXOPS_FUZZ to 10 or more")
def test_damaged_descriptions_that_load_give_the_reference_s_ids(load):
    rng, compared = random.Random(SEED), 0
    strings = random_strings(40, [*TOKENS, *MAPPING, "<x>"], SEED)
    while compared < SCALE:
        content = damaged_json(rng, description(rng), SPARES)
        ours, reference = both(load, content)
        if reference and unless_it_fails(reference.encode_batch, strings):
            found = unless_it_fails(list, differences(ours, reference, strings))
            assert not found, f"{min(found, key=len)}\n{content[:3000]}"
            compared += 1


RANKS = [*(bytes([byte]) for byte in range(256)), b"ab", b"abb"]
FOLDERS = [
    {"tokenizer.json": json.dumps({"model": descriptions.COMPONENTS["model"][0]})},
    {"vocab.json": json.dumps(descriptions.VOCAB), "merges.txt": "#version: 0.2\na b\nĠ a\n"},
    {"vocab.txt": "\n".join(["[UNK]", "[CLS]", "[SEP]", *TOKENS])},
    {"a.tiktoken": "".join(f"{base64.b64encode(t).decode()} {n}\n" for n, t in enumerate(RANKS))},
]


def test_damaged_folders_of_every_format(load):
    def case(rng):
        (folder,) = rng.choices(FOLDERS, weights=[4, 4, 1, 4])  # BERT's tables take longest.
        folder = folder | {"tokenizer_config.json": json.dumps(CONFIG)}
        files = {name: content.encode() for name, content in folder.items()}
        name = rng.choice(list(folder))
        if name.endswith(".json"):
            files[name] = damaged_json(rng, json.loads(folder[name]), TOKENS)
        elif rng.random() < 0.3:
            files[name] = mutate_bytes(rng, files[name])
        else:
            files[name] = mutate_lines(rng, folder[name]).encode(errors="surrogatepass")
        if "a.tiktoken" in files:
            return load(files, pattern=".", special_tokens={"<s>": 300, "</s>": 301})
        return load(files)

    fuzz(case, 80)


SIBLINGS = {
    "tokenizer_config.json": {
        "eos_token": {"content": "</s>", "lstrip": True},
        "extra_special_tokens": {"image_token": "<i>"},
        "model_max_length": 8,
        "padding_side": "left",
        "chat_template": [{"name": "default", "template": "a"}],
    },
    "special_tokens_map.json": {"pad_token": "<p>", "additional_special_tokens": ["<x>"]},
    "added_tokens.json": {"<x>": 300, "<y>": 301},
    "chat_template.json": {"chat_template": "b"},
    "config.json": {"model_type": "gpt2"},
}


def test_damaged_siblings_and_saving_what_loads(load, tmp_path):
    def case(rng):
        files = {name: content.encode() for name, content in rng.choice(FOLDERS[:2]).items()}
        names = rng.sample(list(SIBLINGS), 3)
        files |= {name: json.dumps(SIBLINGS[name]).encode() for name in names}
        ours = load(files | {names[0]: damaged_json(rng, SIBLINGS[names[0]], TOKENS)})
        if ours and result_or_none(lambda: ours.save(tmp_path / "saved") or True):
            again = text.load_tokenizer(tmp_path / "saved")
            assert (again.added_tokens, repr(again)) == (ours.added_tokens, repr(ours))
        return ours

    fuzz(case, 40)


def test_damaged_precompiled_maps():
    whole = charsmap(MAPPING)
    assert read_charsmap(base64.b64encode(whole).decode(), 5) == MAPPING
    used = [at for at in range(0, len(whole), 4) if any(whole[at : at + 4])]

    def case(rng):
        blob = bytearray(whole)
        for _ in range(rng.randint(1, 3)):  # Most units are empty, so aim at the others.
            at, other = rng.choice(used), rng.choice(used)
            unit = rng.choice([mutate_bytes(rng, whole[at : at + 4]), whole[other : other + 4]])
            blob[at : at + 4] = unit[:4].ljust(4, b"\0")
        blob = mutate_bytes(rng, blob) if rng.random() < 0.1 else bytes(blob)
        mapping = result_or_none(read_charsmap, base64.b64encode(blob).decode(), 5)
        if mapping and (reference := unless_it_fails(tokenizers.normalizers.Precompiled, blob)):
            for character in {*"".join([*MAPPING, *mapping])}:
                expected = unless_it_fails(reference.normalize_str, character)
                assert expected in (None, mapping.get(character, character)), ascii(character)
        return mapping is not None

    fuzz(case, 300)


def nested(component, members, depth):
    for _ in range(depth):
        component = of("Sequence", **{members: [component]})
    return component


def with_model(**fields):
    model = of("WordLevel", vocab={"a": 0, "b": 2_000_000}, unk_token="a")
    return {"tokenizer.json": json.dumps({"model": model} | fields).encode()}


def large_charsmap():
    blob = (1 << 23).to_bytes(4, "little") + b"\1" * (1 << 23)
    return of("Precompiled", precompiled_charsmap=base64.b64encode(blob).decode())


# Files whose cost is out of proportion to any real tokenizer's, and whether they still load.
COSTLY = {
    "decoders over unused ids": (
        lambda: with_model(decoder=of("Sequence", decoders=[of("WordPiece")] * 32)),
        True,
    ),
    "wide and deep": (
        lambda: with_model(
            decoder=nested(of("Sequence", decoders=[None] * 200_000), "decoders", 300)
        ),
        False,
    ),
    "empty lists": (lambda: {"tokenizer.json": b"[" + b"[]," * 9_000_000 + b"[]]"}, False),
    "empty lines": (
        lambda: {"vocab.txt": b"[UNK]\n[CLS]\n[SEP]" + b"\n" * 9_000_000 + b"a"},
        False,
    ),
    "a large map": (lambda: with_model(normalizer=large_charsmap()), False),
}


@pytest.mark.parametrize("name", COSTLY)
def test_costly_files(load, name):
    files, loads = COSTLY[name]
    with capped():
        assert (load(files()) is not None) == loads
