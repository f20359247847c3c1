"""Small, valid tokenizer files that between them have every component and field."""

import base64
import struct


def charsmap(mapping):
    """SentencePiece's packed trie, with a block of 256 units for the children of each node."""
    keys = {key.encode(): value.encode() for key, value in mapping.items()}
    prefixes = sorted({key[:size] for key in keys for size in range(len(key) + 1)})
    bases = {prefix: 256 * number for number, prefix in enumerate(prefixes, 1)}
    units, strings = [0] * (256 * (len(prefixes) + 1)), b""
    for prefix, base in bases.items():
        at, label = (bases[prefix[:-1]] ^ prefix[-1], prefix[-1]) if prefix else (0, 0)
        units[at] = (at ^ base) << 10 | (prefix in keys) << 8 | label
        if prefix in keys:
            units[base], strings = 1 << 31 | len(strings), strings + keys[prefix] + b"\0"
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + strings


def of(kind, **fields):
    return {"type": kind, **fields}


def numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


TOKENS = ["?", "<s>", "</s>", "a", "b", "é", "▁", "Ġ", "ab", "abb", "▁a", "Ġa", "##b", "a</w>"]
VOCAB = numbered(TOKENS)
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
MERGES = ["a b", "ab b", "▁ a", "Ġ a"]
SCORED = [[token, -1.5 - number / 7] for number, token in enumerate(TOKENS)]
MAPPING = {"A": "a", "é": "e\u0301", "\u200b": "", "ﬁ": "fi", "e\u0301": "é"}

BYTE_LEVEL = of("ByteLevel", add_prefix_space=True, trim_offsets=True, use_regex=True)
METASPACE = of("Metaspace", replacement="▁", prepend_scheme="first", split=True)
ENDS = {"cls": ["<s>", 1], "sep": ["</s>", 2]}
_A, _B = ({"Sequence": {"id": name, "type_id": number}} for number, name in enumerate("AB"))
_END = {"SpecialToken": {"id": "</s>", "type_id": 0}}
_ENDS = {"</s>": {"id": "</s>", "ids": [2], "tokens": ["</s>"]}}
TEMPLATE = of("TemplateProcessing", single=[_A, _END], pair=[_A, _END, _B], special_tokens=_ENDS)

COMPONENTS = {
    "model": [
        of("BPE", vocab=VOCAB, merges=MERGES, unk_token="?", fuse_unk=True, dropout=None),
        of("BPE", vocab=VOCAB, merges=[each.split() for each in MERGES], ignore_merges=True),
        of("BPE", vocab=numbered(TOKENS + BYTE_TOKENS), merges=MERGES, byte_fallback=True),
        of("BPE", vocab=VOCAB, merges=["a ##b"], continuing_subword_prefix="##"),
        of("BPE", vocab=VOCAB, merges=[], end_of_word_suffix="</w>", unk_token="?"),
        of("Unigram", vocab=SCORED, unk_id=0, byte_fallback=False),
        of("WordLevel", vocab=VOCAB, unk_token="?"),
        of(
            "WordPiece",
            vocab=VOCAB,
            unk_token="?",
            continuing_subword_prefix="##",
            max_input_chars_per_word=5,
        ),
    ],
    "normalizer": [
        of("Lowercase"),
        of("Strip", strip_left=True, strip_right=False),
        of("Sequence", normalizers=[of("StripAccents"), of("Prepend", prepend="▁")]),
        of("Replace", pattern={"String": " "}, content="▁"),
        of("Replace", pattern={"Regex": " {2,}"}, content=" "),
        of("Precompiled", precompiled_charsmap=base64.b64encode(charsmap(MAPPING)).decode()),
    ],
    "pre_tokenizer": [
        BYTE_LEVEL,
        METASPACE,
        of("BertPreTokenizer"),
        of("Sequence", pretokenizers=[of("Whitespace"), of("Digits", individual_digits=True)]),
        of("Sequence", pretokenizers=[of("WhitespaceSplit"), METASPACE]),
        of("Punctuation", behavior="Contiguous"),
        of("Split", pattern={"Regex": r"[ab]+|\s"}, behavior="Isolated", invert=False),
        of("Split", pattern={"String": "ab"}, behavior="MergedWithNext", invert=True),
    ],
    "post_processor": [
        TEMPLATE,
        of("BertProcessing", **ENDS),
        of("RobertaProcessing", **ENDS, trim_offsets=True, add_prefix_space=False),
        of("Sequence", processors=[BYTE_LEVEL, TEMPLATE]),
    ],
    "decoder": [
        BYTE_LEVEL,
        METASPACE,
        of("WordPiece", prefix="##", cleanup=True),
        of("BPEDecoder", suffix="</w>"),
        of(
            "Sequence",
            decoders=[
                of("Replace", pattern={"String": "▁"}, content=" "),
                *(of("ByteFallback"), of("Fuse"), of("Strip", content=" ", start=1, stop=0)),
            ],
        ),
    ],
}
# These build tables of all Unicode whatever their fields say, so they are drawn less often.
SLOW_NORMALIZERS = [
    of("NFKC"),
    of("BertNormalizer", clean_text=True, handle_chinese_chars=False, lowercase=True),
]
SPARES = [*(each for stage in COMPONENTS.values() for each in stage), *TOKENS]

FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
CONFIG = {
    "bos_token": "<s>",
    "eos_token": {"content": "</s>", "lstrip": False},
    "pad_token": None,
    "additional_special_tokens": ["a", {"content": "b"}],
    "added_tokens_decoder": {"400": {"content": "<x>", "special": True, **FLAGS}},
    "add_prefix_space": False,
    "add_bos_token": False,
    "do_lower_case": False,
    "tokenize_chinese_chars": False,
    "tokenizer_class": None,
}


def description(rng):
    """A `tokenizer.json` with a model, and some of the other stages."""
    chosen = {
        stage: rng.choice(options) if stage == "model" or rng.random() < 0.5 else None
        for stage, options in COMPONENTS.items()
    }
    if rng.random() < 0.02:
        chosen["normalizer"] = rng.choice(SLOW_NORMALIZERS)
    added = [
        {"id": 2, "content": "</s>", "special": True, **FLAGS},
        {"id": len(chosen["model"]["vocab"]), "content": "<x>", "special": False, **FLAGS},
    ]
    return {"version": "1.0", "added_tokens": added, **chosen}
