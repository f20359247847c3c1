"""Small tokenizers, trained here, with the components of the families that are not downloaded."""

import json

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tests.text.patterns import LLAMA3, QWEN
from tests.text.reference import CODE, PROSE, assert_same, one_jax, paired, sample_texts

BYTES = pre_tokenizers.ByteLevel.alphabet()
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def train(model, trainer, normalizer=None, pre_tokenizer=None, decoder=None):
    tokenizer = Tokenizer(model)
    for name, part in {
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": decoder,
    }.items():
        if part is not None:
            setattr(tokenizer, name, part)
    tokenizer.train_from_iterator(
        [*PROSE.splitlines(), *CODE.splitlines(), *sample_texts()[-400:]], trainer
    )
    return tokenizer


def bpe_trainer(**options):
    return trainers.BpeTrainer(**{"vocab_size": 1500, "show_progress": False} | options)


def with_model_tokens(tokenizer, tokens):
    """Put tokens in the model's own vocabulary, where training would not."""
    description = json.loads(tokenizer.to_str())
    vocab = description["model"]["vocab"]
    for token in tokens:
        if isinstance(vocab, list):
            vocab.append([token, 0.0])
        else:
            vocab.setdefault(token, len(vocab))
    return Tokenizer.from_str(json.dumps(description))


def split_then_bytes(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])


def sentencepiece_bpe(normalizer, pre_tokenizer, last_decoders):
    tokenizer = train(
        models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True),
        bpe_trainer(special_tokens=["<unk>", "<s>", "</s>"], limit_alphabet=120),
        pre_tokenizer=pre_tokenizers.Metaspace(),
        decoder=decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *last_decoders]
        ),
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)]
    )
    return with_model_tokens(tokenizer, BYTE_TOKENS)


def llama2():
    normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer = sentencepiece_bpe(normalizer, None, [decoders.Strip(" ", 1, 0)])
    tokenizer.add_tokens([AddedToken("[INST]", normalized=True)])
    return tokenizer


def llama2_with_metaspace():
    metaspace = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return sentencepiece_bpe(None, metaspace, [decoders.Strip(" ", 1, 0)])


def gemma():
    split = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer = sentencepiece_bpe(normalizers.Replace(" ", "▁"), split, [])
    tokenizer.add_tokens([AddedToken(t, normalized=False) for t in ("\n", "\n\n", "▁▁", "<b>")])
    return tokenizer


def llama3():
    tokenizer = train(
        models.BPE(ignore_merges=True),
        bpe_trainer(initial_alphabet=BYTES),
        pre_tokenizer=split_then_bytes(LLAMA3),
        decoder=decoders.ByteLevel(),
    )
    # No merges lead to these, so only `ignore_merges` can give them.
    tokenizer = with_model_tokens(tokenizer, ["Hello", "ĠHello", "ingthe", "ta" * 50, "202"])
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|eot_id|>"])
    begin = "<|begin_of_text|>"
    template = processors.TemplateProcessing(
        f"{begin} $A", f"{begin} $A {begin}:1 $B:1", [(begin, tokenizer.token_to_id(begin))]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(False), template])
    return tokenizer


def qwen():
    trainer = bpe_trainer(initial_alphabet=BYTES, special_tokens=["<|im_start|>", "<|im_end|>"])
    return train(
        models.BPE(), trainer, normalizers.NFC(), split_then_bytes(QWEN), decoders.ByteLevel()
    )


def bpe_with_affixes():
    affixes = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
    return train(
        models.BPE(unk_token="?", **affixes),
        bpe_trainer(special_tokens=["?"], limit_alphabet=100, **affixes),
        pre_tokenizer=pre_tokenizers.WhitespaceSplit(),
        decoder=decoders.BPEDecoder(),
    )


def bpe_that_fuses_unknown_characters():
    trainer = bpe_trainer(special_tokens=["<unk>"], limit_alphabet=60)
    return train(
        models.BPE(unk_token="<unk>", fuse_unk=True), trainer, None, pre_tokenizers.Whitespace()
    )


def unigram_with_byte_fallback():
    tokenizer = train(
        models.Unigram(),
        trainers.UnigramTrainer(
            vocab_size=1200, show_progress=False, special_tokens=["<unk>"], unk_token="<unk>"
        ),
        pre_tokenizer=pre_tokenizers.Metaspace(),
        decoder=decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()]),
    )
    description = json.loads(with_model_tokens(tokenizer, BYTE_TOKENS).to_str())
    description["model"]["byte_fallback"] = True
    description["added_tokens"] = []  # So that the model itself meets the text "<unk>".
    return Tokenizer.from_str(json.dumps(description))


def word_level():
    trainer = trainers.WordLevelTrainer(
        vocab_size=3000, show_progress=False, special_tokens=["[UNK]"]
    )
    return train(
        models.WordLevel(unk_token="[UNK]"), trainer, None, pre_tokenizers.WhitespaceSplit()
    )


def word_piece_over_bytes():
    return train(
        models.WordPiece(unk_token="[UNK]", max_input_chars_per_word=12),
        trainers.WordPieceTrainer(vocab_size=900, show_progress=False, special_tokens=["[UNK]"]),
        pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True),
        decoder=decoders.Sequence([decoders.WordPiece(cleanup=False), decoders.ByteLevel()]),
    )


def check(make):
    ours, reference = paired(make())
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    strings = sample_texts([*added, "<unk>"])
    if make is bpe_with_affixes:  # The reference's decoder crashes on a row with no tokens.
        strings = [f"a {string}" for string in strings]
    assert_same(ours, reference, strings)


@pytest.mark.parametrize(
    "make",
    [
        one_jax(llama2),
        llama3,
        one_jax(bpe_with_affixes),
        one_jax(bpe_that_fuses_unknown_characters),
        one_jax(unigram_with_byte_fallback),
        one_jax(word_level),
        one_jax(word_piece_over_bytes),
    ],
)
def test_same_as_the_reference(make):
    check(make)


@pytest.mark.one_jax
@pytest.mark.usefixtures("smallest_chunks")
@pytest.mark.parametrize("make", [llama2_with_metaspace, gemma, qwen])
@pytest.mark.slow
def test_other_stages_around_the_same_models(make):
    check(make)
