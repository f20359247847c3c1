"""The files beside a vocabulary, read as `transformers` reads them; and editing and saving."""

import json
import random

import pytest
import tiktoken
import tokenizers
import transformers

from jaxops import text
from jaxops.text.tables import byte_alphabet
from tests.fuzz.harness import SCALE
from tests.text import patterns, sentencepiece_models
from tests.text.reference import BERT, CODE, GPT2, PROSE, hub, sample_texts
from tests.text.test_loading import assert_same_tables, tiktoken_file
from tests.text.test_rank_files import tekken

pytestmark = pytest.mark.one_jax

FLAGS = "special", "normalized", "lstrip", "rstrip", "single_word"
LETTERS = {letter: byte for byte, letter in enumerate(byte_alphabet.ALPHABET)}
VOCAB = LETTERS | {"ab": 256, "<|endoftext|>": 257}
BARE = {"vocab.json": VOCAB, "merges.txt": "#version: 0.2\na b\n"}


def described(*special):
    made = tokenizers.Tokenizer(tokenizers.models.BPE(VOCAB, [("a", "b")]))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<|endoftext|>", *special])
    return {"tokenizer.json": json.loads(made.to_str())}


def config(**fields):
    return {"tokenizer_config.json": fields}


@pytest.fixture
def folder(tmp_path_factory):
    def write(files):
        path = tmp_path_factory.mktemp("tokenizer")
        for name, content in files.items():
            (path / name).parent.mkdir(exist_ok=True)
            content = content if isinstance(content, str) else json.dumps(content)
            (path / name).write_bytes(content.encode())
        return path

    return write


@pytest.fixture
def load(folder):
    return lambda files, **options: text.load_tokenizer(folder(files), **options)


def added_in(tokens):
    """From ours, or from the `added_tokens_decoder` of theirs."""
    by_id = tokens if isinstance(tokens, dict) else {token.id: token for token in tokens}
    return {i: [getattr(t, name) for name in ("content", *FLAGS)] for i, t in by_id.items()}


def random_siblings(rng):
    names = ["<a>", "<b>", "<c>", "<d>", "ab", "<x>", "<|endoftext|>"]

    def flagged(content, flags=FLAGS):
        return {"content": content} | {flag: rng.random() < 0.5 for flag in flags}

    def roles(spell):
        keys = rng.sample(["bos_token", "pad_token", "unk_token", "image_token"], rng.randrange(3))
        return {key: spell(name) for key, name in zip(keys, rng.sample(names, 2), strict=False)}

    fields = {"eos_token": "<|endoftext|>"} | roles(str)
    if rng.random() < 0.4:
        key = rng.choice(["additional_special_tokens", "extra_special_tokens"])
        fields[key] = rng.sample(names, 2)
    listed = dict(zip(rng.sample(names[:4], 3), rng.sample(range(259, 264), 3), strict=True))
    if rng.random() < 0.5:
        listed |= rng.choice([{}, {"<x>": 258}, {"ab": 256}])
        fields["added_tokens_decoder"] = {i: flagged(name) for name, i in listed.items()}
    files = config(**fields)
    if rng.random() < 0.6:
        files["added_tokens.json"] = listed
    if rng.random() < 0.6:
        files["special_tokens_map.json"] = roles(rng.choice([str, lambda t: flagged(t, FLAGS[1:])]))
        files["special_tokens_map.json"].pop("image_token", None)
        if rng.random() < 0.5:
            files["special_tokens_map.json"]["additional_special_tokens"] = rng.sample(names, 2)
    return files


@pytest.mark.filterwarnings("ignore:.*As in transformers, a known token keeps its id")
def test_a_folder_adds_the_tokens_that_transformers_adds(folder):
    for seed in range(int(40 * SCALE)):
        files = random_siblings(random.Random(seed))
        path = folder(described("<x>") | files)
        ours = text.load_tokenizer(path)
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(path)
        expected = added_in(theirs.added_tokens_decoder)
        for token_id, fields in expected.items():  # Once special, it is skipped whatever its flag.
            fields[1] = not theirs.decode([token_id], skip_special_tokens=True)
        assert added_in(ours.added_tokens) == expected, files
        assert (ours.vocab, ours.named_tokens) == (theirs.get_vocab(), theirs.special_tokens_map)


USER = {"content": "<|user|>", "special": True}


@pytest.mark.parametrize(
    "siblings",
    [
        config(added_tokens_decoder={"258": USER}),
        config(pad_token="<|user|>"),
        {"added_tokens.json": {"<|user|>": 258}},
        {"special_tokens_map.json": {"additional_special_tokens": ["<|user|>"]}},
    ],
)
@pytest.mark.parametrize("main", [described(), BARE], ids=["described", "bare"])
def test_a_token_that_only_a_sibling_lists_is_one_id(load, main, siblings):
    options = {"tokenizer_class": "GPT2Tokenizer"} if main is BARE else {}
    tokenizer = load(main | siblings, **options)
    assert [(each.content, each.id) for each in tokenizer.added_tokens][-1] == ("<|user|>", 258)


def test_an_id_that_is_not_the_listed_one_is_warned_of(load):
    with pytest.warns(UserWarning, match=r"decoder\.300 lists '<\|user\|>' as 300, not 258"):
        tokenizer = load(described() | config(added_tokens_decoder={"300": USER}))
    assert tokenizer.token_to_id("<|user|>") == 258


NAMED_GPT2 = config(tokenizer_class="GPT2Tokenizer")
LISTS_USER = config(tokenizer_class="GPT2Tokenizer", added_tokens_decoder={"258": USER})
WITH_FLAGS = {"eos_token": {"content": "<|endoftext|>", "normalized": True}}


@pytest.mark.parametrize(
    ("files", "released"),
    [
        (BARE | NAMED_GPT2, "fd6ecbffccb9"),
        (BARE | LISTS_USER, "77d91492c252"),
        (described() | NAMED_GPT2, "cc25e8428ac7"),
    ],
)
def test_only_a_change_of_ids_changes_the_fingerprint(load, files, released):
    harmless = {
        "special_tokens_map.json": WITH_FLAGS,
        "added_tokens.json": {"<|endoftext|>": 257},
        "chat_template.jinja": "{{ messages }}",
    }
    for same in (load(files), load(files | harmless), load(files, pad_token="<|endoftext|>")):
        assert same.fingerprint.startswith(released)
    changed = load(files, pad_token="ab"), load(files).with_tokens(["<new>"]), load(files)
    assert len({each.fingerprint for each in changed}) == 3


def test_a_corrected_folder_gets_a_new_fingerprint(load):
    assert not load(described() | LISTS_USER).fingerprint.startswith("a8be0f5d7efb")
    plain, more = load(described()), load(described() | {"added_tokens.json": {"<a>": 258}})
    assert plain.fingerprint != more.fingerprint


def trained(kind):
    """The bare vocabulary of a small tokenizer of this `transformers` class."""
    backend = getattr(transformers, kind)().backend_tokenizer
    ends = {"end_of_word_suffix": "</w>"} if kind == "CLIPTokenizer" else {}
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<|startoftext|>", "<|endoftext|>"],
        initial_alphabet=list(LETTERS),
        show_progress=False,
        **ends,
    )
    backend.train_from_iterator([PROSE, CODE], trainer)
    model = json.loads(backend.to_str())["model"]
    return {"vocab.json": model["vocab"], "merges.txt": "\n".join(map(" ".join, model["merges"]))}


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "CLIPTokenizer"])
def test_qwen_s_and_clip_s_bare_vocabularies_give_the_ids_of_transformers(folder, load, kind):
    files = trained(kind)
    path = folder(files | config(tokenizer_class=kind))
    ours, theirs = text.load_tokenizer(path), transformers.AutoTokenizer.from_pretrained(path)
    strings = sample_texts(["<|endoftext|>", "<|startoftext|>"], count=300)
    ours.save(path)  # Running the same components in `tokenizers` saves compiling them.
    same = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
    assert [each.ids for each in same.encode_batch(strings)] == theirs(strings).input_ids
    assert ours.named_tokens == theirs.special_tokens_map

    hint = {"config.json": {"model_type": kind.removesuffix("Tokenizer").lower()}}
    assert_same_tables(load(files | hint), ours)
    assert_same_tables(load(files, tokenizer_class=kind), ours)
    with pytest.raises(ValueError, match=r"(unlike a GPT2|not of GPT-2's kind).*tokenizer_class="):
        load(files | NAMED_GPT2)
    if kind == "CLIPTokenizer":
        assert_same_tables(load(files), ours)
    else:
        with pytest.raises(ValueError, match="not of GPT-2's kind: it has merges, such as"):
            load(files)
    assert (
        load(files | hint).fingerprint != load(files, tokenizer_class="GPT2Tokenizer").fingerprint
    )


def test_a_bare_vocabulary_that_shows_nothing_is_warned_of(load, tmp_path):
    with pytest.warns(UserWarning, match="read as a GPT2Tokenizer.*pass tokenizer_class="):
        guessed = load(BARE)
    assert load(BARE, tokenizer_class="GPT2Tokenizer").fingerprint == guessed.fingerprint
    hub(GPT2)[1].model.save(str(tmp_path))
    assert text.load_tokenizer(tmp_path).eos_id == 50256  # Its own merges show it.
    (tmp_path / "config.json").write_text('{"model_type": "deberta"}')
    with pytest.warns(UserWarning, match="read as a GPT2Tokenizer"):
        text.load_tokenizer(tmp_path)
    with pytest.raises(ValueError, match=r"tokenizer_class is for a vocab\.json"):
        load(described(), tokenizer_class="GPT2Tokenizer")
    with pytest.raises(ValueError, match="tokenizer_class: Magic cannot be rebuilt"):
        load(BARE, tokenizer_class="Magic")


def test_the_class_in_the_model_s_config_comes_before_its_type(load):
    model = {"model_type": "gpt2", "tokenizer_class": "RobertaTokenizer"}
    files = BARE | {"vocab.json": VOCAB | {"<s>": 258, "</s>": 259}, "config.json": model}
    assert [part.token for part in load(files)._post_processor.single] == [258, None, 259]


def test_a_token_that_loses_its_role_is_ordinary_in_a_bare_vocabulary(load):
    files = BARE | config(tokenizer_class="GPT2Tokenizer", pad_token="ab")
    replaced = load(files | {"special_tokens_map.json": {"pad_token": "<|endoftext|>"}})
    assert (load(files).special_ids, replaced.special_ids) == ((256, 257), (257,))
    assert load(files).fingerprint != replaced.fingerprint


def test_a_bare_vocabulary_obeys_add_eos_token(load):
    tokenizer = load(BARE | config(tokenizer_class="GPT2Tokenizer", add_eos_token=True))
    assert [part.token for part in tokenizer._post_processor.pair] == [None, 257, None, 257]


def test_an_end_token_that_is_a_guess_among_several_is_warned_of(load):
    files = described("<|im_end|>")
    with pytest.warns(UserWarning, match=r"'<\|endoftext\|>' or '<\|im_end\|>'.*pass eos_token="):
        assert load(files).eos_id == 257
    assert load(files, eos_token="<|im_end|>").eos_id == 258
    assert load(files | {"special_tokens_map.json": {"eos_token": "<|im_end|>"}}).eos_id == 258


def test_the_options_for_special_tokens(load):
    files = described("<a>") | config(eos_token="<|endoftext|>", bos_token="<|endoftext|>")
    with pytest.warns(UserWarning, match="pad_token='<p>' is not in the vocabulary.* id 259"):
        tokenizer = load(files, bos_token="<a>", pad_token="<p>")
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id) == (258, 257, 259)
    with pytest.raises(TypeError, match="`eos_token` is 257, but must be a string"):
        load(files, eos_token=257)


def test_a_subfolder(load):
    files = {f"text/{name}": content for name, content in described().items()}
    assert load(files, subfolder="text").vocab_size == 258
    with pytest.raises(FileNotFoundError, match=r"no tokenizer file or folder at .*other"):
        load(files, subfolder="other")
    with pytest.raises(ValueError, match=r"`subfolder` is '\.\./text', but must lie inside"):
        load(files, subfolder="../text")


def test_attributes(load):
    tokenizer = load(described("<a>") | config(model_max_length=8, padding_side="left"))
    assert (tokenizer.model_max_length, tokenizer.padding_side) == (8, "left")
    assert (tokenizer.vocab, tokenizer.special_ids) == (VOCAB | {"<a>": 258}, (257, 258))
    found = list(map(tokenizer.id_to_bytes, [32, 200, 256, 258, 259, -1]))
    assert found == [b" ", b"\xc8", b"ab", b"<a>", None, None]
    with pytest.raises(TypeError):
        tokenizer.vocab["b"] = 0
    bert = hub(BERT)[0]
    assert [bert.id_to_bytes(bert.vocab[each]) for each in ("the", "##ing")] == [b" the", b"ing"]
    unset = load(described() | config(model_max_length=int(1e30)))
    assert (unset.model_max_length, unset.padding_side, unset.chat_template) == (
        None,
        "right",
        None,
    )


IN_CONFIG, IN_FILE = config(chat_template="a"), {"chat_template.jinja": "b\n"}
TOOLS = {"additional_chat_templates/tool_use.jinja": "c"}
OF_PROCESSOR = {"chat_template.json": {"chat_template": "d"}}


@pytest.mark.parametrize(
    ("siblings", "expected"),
    [
        (IN_CONFIG | OF_PROCESSOR, "a"),
        (IN_CONFIG | IN_FILE, "b\n"),
        (IN_CONFIG | IN_FILE | TOOLS, {"default": "b\n", "tool_use": "c"}),
        (config(chat_template=[{"name": "rag", "template": "e"}]), {"rag": "e"}),
        (OF_PROCESSOR, "d"),
    ],
)
def test_chat_templates_are_read_and_saved(load, siblings, expected, tmp_path):
    tokenizer = load(described() | siblings)
    tokenizer.save(tmp_path)
    assert tokenizer.chat_template == text.load_tokenizer(tmp_path).chat_template == expected
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == expected


@pytest.mark.parametrize(
    ("siblings", "warning"),
    [
        (IN_CONFIG | {"chat_template.jinja": "version https://git-lfs"}, "Git LFS pointer"),
        (config(chat_template=3), "chat_template: expected a string, found 3"),
        (config(padding_side="top"), "expected 'left' or 'right', found 'top'"),
        (config(model_max_length="long"), "expected a positive number"),
    ],
)
def test_a_damaged_setting_is_warned_of_and_ignored(load, siblings, warning):
    with pytest.warns(UserWarning, match=f"{warning}.*It is ignored"):
        tokenizer = load(described() | siblings)
    assert (tokenizer.chat_template, tokenizer.model_max_length) == (None, None)


def test_with_tokens_adds_what_tokenizers_adds(load):
    files = described()
    first, theirs = load(files), tokenizers.Tokenizer.from_str(json.dumps(files["tokenizer.json"]))
    plain = ["new", "ab", "new", tokenizers.AddedToken("<l>", lstrip=True)]
    stripping = [tokenizers.AddedToken(each, rstrip=True) for each in ("<r>", "<|endoftext|>")]
    special = ["<s1>", "ab", *stripping]
    ours = first.with_tokens(plain).with_tokens(special, special=True)
    theirs.add_tokens(plain)
    theirs.add_special_tokens(special)
    assert added_in(ours.added_tokens) == added_in(theirs.get_added_tokens_decoder())
    assert_same_tables(ours, text.load_tokenizer(theirs))
    assert first.vocab_size == 258
    assert first.with_tokens(["<|endoftext|>"]).fingerprint == first.fingerprint


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        ("<a>", TypeError, "`tokens` is '<a>', but must be a list of strings"),
        ({"<a>"}, TypeError, "in the order of their ids"),
        (["a", 3], TypeError, r"`tokens\[1\]` is 3, but must be a string"),
        ([""], ValueError, "must not be empty"),
        (["a" * 2000], ValueError, "the limit is 1024"),
    ],
)
def test_with_tokens_refuses_bad_tokens(load, tokens, error, message):
    with pytest.raises(error, match=message):
        load(described()).with_tokens(tokens)


# From a file, `tokenizers` reads the second score one bit off.
UNIGRAM = {"type": "Unigram", "unk_id": 0, "vocab": [["?", -1.0], ["a", -12.647482872009277]]}


@pytest.mark.parametrize(
    "files",
    [
        described() | config(model_max_length=8, padding_side="left", image_token="<i>"),
        {"tokenizer.json": {"model": UNIGRAM}},
        BARE | config(tokenizer_class="GPT2Tokenizer", add_bos_token=True, add_eos_token=True),
        BARE | config(tokenizer_class="Qwen2Tokenizer"),
        {"vocab.txt": "[UNK]\n[CLS]\n[SEP]\n[PAD]\na\n##B"},
    ],
    ids=["described", "Unigram", "GPT-2", "Qwen", "BERT"],
)
def test_what_is_saved_loads_here_in_tokenizers_and_in_transformers(load, files, tmp_path):
    ours = load(files).with_tokens(["New"]).with_tokens(["<t>"], special=True)
    (tmp_path / "added_tokens.json").write_text('{"<stale>": 999}')
    ours.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    reference = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert theirs("ab New<t>", "a").input_ids == reference.encode("ab New<t>", "a").ids
    assert ours.vocab == theirs.get_vocab() == reference.get_vocab()
    for again in (text.load_tokenizer(tmp_path), text.load_tokenizer(theirs)):
        assert_same_tables(again, ours)
        assert (again._settings, again.added_tokens) == (ours._settings, ours.added_tokens)
        assert again._post_processor == ours._post_processor


@pytest.mark.parametrize("pattern", [patterns.CL100K, patterns.O200K], ids=["cl100k", "o200k"])
def test_saved_ranks_give_tiktoken_s_ids_in_tokenizers(load, pattern, tmp_path):
    gpt2 = hub(GPT2)[0]
    ranks = {gpt2.id_to_bytes(rank): rank for rank in range(3000)}
    ranks |= {b"Hellothe": 3000, b"   ": 3001, b"  ": 3002, b"\n\n ": 3003}
    special = {"<|endoftext|>": 3100}
    ours = load({"a.tiktoken": tiktoken_file(ranks)}, pattern=pattern, special_tokens=special)
    ours.with_tokens(["<t>"], special=True).save(tmp_path)
    special["<t>"] = 3101
    peer = tiktoken.Encoding("a", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    strings = sample_texts(list(special))
    found = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(strings)
    assert [each.ids for each in found] == [peer.encode(s, allowed_special="all") for s in strings]
    assert text.load_tokenizer(tmp_path).special_ids == (3100, 3101)


def test_tekken_is_saved_only_if_its_control_tokens_are_found_in_text(load, tmp_path):
    files = {"tekken.json": tekken(pattern=r"\S+|\s")}
    with pytest.raises(ValueError, match=r"no tokenizer\.json gives exactly.*never found in text"):
        load(files).save(tmp_path)
    ours = load(files | config()).with_tokens(["New"])
    ours.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs("[X]abcNew").input_ids == [1, 3, 261, 5 + ord("c"), 262]
    again = text.load_tokenizer(tmp_path)
    assert (again.vocab, again._post_processor) == (ours.vocab, ours._post_processor)


def test_a_sentencepiece_model_takes_new_tokens_but_is_not_saved(tmp_path):
    pieces = [*sentencepiece_models.SPECIAL, ("▁", -1.0, 1), ("a", -1.0, 1)]
    ours = sentencepiece_models.load(sentencepiece_models.written(pieces)).with_tokens(["<t>"])
    assert (ours.token_to_id("<t>"), ours.id_to_bytes(5), ours.id_to_bytes(3)) == (5, b"<t>", b" ")
    with pytest.raises(ValueError, match=r"no tokenizer\.json gives exactly.*SentencePiece"):
        ours.save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_save_leaves_alone_what_is_not_its_own(load, folder):
    path = folder(IN_FILE | {"linked.json": "kept"})
    with pytest.raises(FileExistsError, match=r"chat_template\.jinja would be read as"):
        load(described()).save(path)
    assert not (path / "tokenizer.json").exists()
    (path / "tokenizer.json").symlink_to(path / "linked.json")
    load(described() | IN_CONFIG).save(path)
    assert (path / "linked.json").read_text() == "kept"
    with pytest.raises(ValueError, match="does not have a file's name"):
        load(described() | config(chat_template={"../up": "a"})).save(path)


def test_a_loaded_unigram_tokenizer_keeps_every_bit_of_its_scores(load):
    scores = dict(UNIGRAM["vocab"])
    theirs = tokenizers.Tokenizer(tokenizers.models.Unigram(list(scores.items()), 0))
    from_file = tokenizers.Tokenizer.from_str(theirs.to_str())
    assert from_file.to_str() != theirs.to_str()
    for each in (theirs, from_file):
        spec = text.load_tokenizer(each)._settings.recipe.read()[0]
        assert spec["model"]["vocab"].value == json.loads(each.to_str())["model"]["vocab"]
    assert_same_tables(load({"tokenizer.json": theirs.to_str()}), text.load_tokenizer(from_file))


def test_a_loaded_tokenizer_is_taken_as_it_is_now(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder(BARE | NAMED_GPT2))
    theirs.add_special_tokens({"pad_token": "<p>"})
    theirs.chat_template, theirs.padding_side = "a", "left"
    ours = text.load_tokenizer(theirs)
    assert (ours.pad_id, ours.chat_template, ours.padding_side) == (258, "a", "left")
    theirs(["a"], padding="max_length", truncation=True, max_length=4)
    assert text.load_tokenizer(theirs).fingerprint == ours.fingerprint
    with pytest.raises(TypeError, match=r"`source` is a ByT5Tokenizer, but must be a tokenizers\."):
        text.load_tokenizer(transformers.ByT5Tokenizer())
    with pytest.raises(ValueError, match="`revision` is 'main', but must be None"):
        text.load_tokenizer(theirs, revision="main")
