"""Bare vocabularies, each converted to an equivalent `tokenizer.json`.

A `vocab.json` or `vocab.txt` does not say how text is split. In `transformers` the tokenizer's
class does, so the result has one field of our own, `tokenizer_class`.
"""

import contextlib
import hashlib
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path

from jaxops.text import unicode
from jaxops.text.load.config import Config
from jaxops.text.load.reading import Json, TextFile
from jaxops.text.load.spec import Spec

JsonObject = dict[str, Json]

_GPT2, _ROBERTA, _QWEN = "GPT2Tokenizer", "RobertaTokenizer", "Qwen2Tokenizer"
_CLIP, _BERT = "CLIPTokenizer", "BertTokenizer"
_SAME_AS = {
    "CodeGenTokenizer": _GPT2,
    "BartTokenizer": _ROBERTA,
    "DistilBertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
}
# By `model_type` in the model's `config.json`.
_CLASS_OF_MODEL = {
    **dict.fromkeys(["gpt2", "gpt_neo", "gptj", "codegen", "opt", "phi"], _GPT2),
    **dict.fromkeys(["roberta", "bart", "longformer"], _ROBERTA),
    **dict.fromkeys(["qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe"], _QWEN),
    "clip": _CLIP,
}
_END = "<|endoftext|>"
# The special tokens of each class, where the files name no others. "" is for none.
_TOKENS = {
    _GPT2: {"bos": _END, "eos": _END, "unk": _END},
    _ROBERTA: {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
    | {"cls": "<s>", "sep": "</s>"},
    _QWEN: {"bos": "", "eos": _END, "unk": _END, "pad": _END},
    _CLIP: {"bos": "<|startoftext|>", "eos": _END, "unk": _END, "pad": _END},
    _BERT: {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"},
}
_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_QWEN_PATTERN = (
    rf"(?i:{_CONTRACTIONS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CLIP_PATTERN = (
    rf"<\|startoftext\|>|<\|endoftext\|>|{_CONTRACTIONS}|[\p{{L}}]+|[\p{{N}}]|[^\s\p{{L}}\p{{N}}]+"
)

# The SHA-256 of GPT-2's own merges, one a line, which RoBERTa, BART, OPT and GPT-J share.
_GPT2_MERGES = "04e3597d7996f292ca9b8b7285ca4d58a6ae171ac47d73fc7140ceb0c7a6bbc0"
# A merge across a place where GPT-2 always splits: before a space or a line feed, which the byte
# alphabet spells Ġ and Ċ, or between punctuation and a letter.
_NOT_GPT2_MERGE = re.compile(r"[!-~] [ĠĊ]|[!-&(-/:-@\[-`{-~] [A-Za-z]")
_STRAY_MERGES = 0.005  # A vocabulary of a known class may have had this share added by hand.


def class_tokens(spec: Spec, config: Config) -> Mapping[str, str]:
    """The special tokens of the tokenizer's class by role, if it is one that we know."""
    name = spec["tokenizer_class"].value or config.spec["tokenizer_class"].value
    processors = spec["post_processor"].components("processors")
    if name is None and any(each["type"].value == "RobertaProcessing" for each in processors):
        name = _ROBERTA
    return _TOKENS.get(_usual_name(name), {}) if isinstance(name, str) else {}


def _usual_name(tokenizer_class: str) -> str:
    name = tokenizer_class.removesuffix("Fast")
    return _SAME_AS.get(name, name)


def _named_class(config: Config, classes: tuple[str, ...], path: Path) -> str:
    """The one of `classes` that the caller or the config names, or "". Any other is refused."""
    fields = Spec(dict(config.overrides)) if "tokenizer_class" in config.overrides else config.spec
    name = fields.get("tokenizer_class", str, "")
    if name and _usual_name(name) not in classes:
        fields["tokenizer_class"].refuse(
            f"{name} cannot be rebuilt from {path.name} alone; load the model's tokenizer.json, "
            f"or pass tokenizer_class= if it is like {' or '.join(classes)}"
        )
    return _usual_name(name)


def from_vocab_and_merges(
    path: Path, vocab: JsonObject, merges: TextFile | None, config: Config
) -> JsonObject:
    """Byte-level BPE: GPT-2's, RoBERTa's, Qwen's or CLIP's."""
    if merges is None:
        raise FileNotFoundError(f"{path} looks like a vocab.json, but has no merges.txt beside it")
    lines = (line.strip(" \t") for line in merges.lines())
    pairs = [line for line in lines if line]
    implied, usual = _implied_class(vocab, config)
    if (name := _byte_level_class(path, vocab, pairs, config, implied)) != implied:
        config.corrections["tokenizer_class"], usual = name, _TOKENS[name]
    prefix_space = name != _CLIP and config.spec.get("add_prefix_space", bool, False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": False}
    spec: JsonObject = {
        "tokenizer_class": name,
        "added_tokens": config.added_tokens(vocab, usual),
        "pre_tokenizer": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": pairs},
        "post_processor": byte_level,
        "decoder": byte_level,
    }
    if name == _QWEN:
        split = _split(_QWEN_PATTERN, "Isolated", invert=False)
        spec["normalizer"] = {"type": "NFC"}
        spec["pre_tokenizer"] = _sequence("pretokenizers", split, byte_level | {"use_regex": False})
    elif name == _CLIP:
        spaces = {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}
        split = _split(_CLIP_PATTERN, "Removed", invert=True)
        spec["normalizer"] = _sequence(
            "normalizers", {"type": "NFC"}, spaces, {"type": "Lowercase"}
        )
        spec["pre_tokenizer"] = _sequence("pretokenizers", split, byte_level)
        spec["model"] |= {"end_of_word_suffix": "</w>", "unk_token": _in_use("unk", spec, config)}

    if name in (_ROBERTA, _CLIP):
        roles = {"cls": "cls", "sep": "sep"} if name == _ROBERTA else {"cls": "bos", "sep": "eos"}
        ends = {field: _in_use(role, spec, config) for field, role in roles.items()}
        if name == _ROBERTA and ends != {"cls": "<s>", "sep": "</s>"}:
            config.corrections["template"] = ends
        spec["post_processor"] = byte_level | {field: [t, vocab[t]] for field, t in ends.items()}
        spec["post_processor"] |= {"type": "RobertaProcessing", "trim_offsets": name == _ROBERTA}
    elif template := _template(spec, config):
        spec["post_processor"] = template
    for token in (
        *spec["added_tokens"],
        *config.spec.get("added_tokens_decoder", dict, {}).values(),
    ):
        if isinstance(token, dict) and token.get("content") == "<mask>":
            token.setdefault("lstrip", True)
    return spec


def _implied_class(vocab: JsonObject, config: Config) -> tuple[str, Mapping[str, str]]:
    """GPT-2's or RoBERTa's, and its special tokens, by the files that the fingerprint covers.

    The fingerprint of those files stands for this reading, so any other is a correction.
    """
    own = _usual_name(str(config.spec["tokenizer_class"].value))
    if own == _GPT2 or not {"<s>", "</s>", "<mask>"} <= vocab.keys():
        return _GPT2, {"eos": _END}
    adds_only_bos = own != _ROBERTA and config.spec.get("add_bos_token", bool, False)
    tokens = {role: _TOKENS[_ROBERTA][role] for role in ("bos", "eos", "unk", "pad", "mask")}
    return _GPT2 if adds_only_bos else _ROBERTA, tokens


def _byte_level_class(
    path: Path, vocab: JsonObject, pairs: list[str], config: Config, implied: str
) -> str:
    """The class that is named, or else the one that the vocabulary shows. It must fit."""
    classes = _GPT2, _ROBERTA, _QWEN, _CLIP
    hint = _named_class(config, classes, path) or _class_of_model(config)
    named = hint if hint in classes else ""
    if "\u0120" not in vocab:
        raise ValueError(f"{path} is not a byte-level vocabulary; load the model's tokenizer.json")
    advice = (
        f"Load the model's tokenizer.json, or pass tokenizer_class= as one of {', '.join(classes)}"
    )
    marks_ends = sum(token.endswith("</w>") for token in vocab) * 10 > len(vocab)
    name = named or (_CLIP if marks_ends else implied)
    if "tokenizer_class" in config.overrides:
        return name
    if marks_ends != (name == _CLIP):
        found = "marks" if marks_ends else "does not mark"
        raise ValueError(f"{path} {found} the ends of words with </w>, unlike a {name}. {advice}")
    if name in (_GPT2, _ROBERTA):
        merges = "\n".join(pair for pair in pairs if not pair.startswith("#version"))
        # Models that we do not know, such as DeBERTa, put other tokens around GPT-2's merges.
        if hint == named and hashlib.sha256(merges.encode()).hexdigest() == _GPT2_MERGES:
            return name
        strays = [pair for pair in merges.split("\n") if _NOT_GPT2_MERGE.search(pair)]
        if len(strays) > (_STRAY_MERGES * len(pairs) if named else 0):
            raise ValueError(
                f"{path} is not of GPT-2's kind: it has merges, such as {reprlib.repr(strays[0])}, "
                f"across places where GPT-2 always splits. {advice}"
            )
        if not named:
            config.warnings.append(
                f"no file says how this vocabulary splits text, so it is read as a {name}. "
                f"{advice}."
            )
    return name


def _class_of_model(config: Config) -> str:
    """The class by the model's `config.json`, or else its `model_type`, or ""."""
    with contextlib.suppress(KeyError, ValueError):  # It is the model's file, and only a hint.
        model = Spec(config.siblings["config.json"].json())
        kind = model.get("model_type", str, "")
        return _usual_name(model.get("tokenizer_class", str, "")) or _CLASS_OF_MODEL.get(kind, kind)
    return ""


def _in_use(role: str, spec: JsonObject, config: Config) -> str:
    """The token for a role that the model or its template needs."""
    name = spec["tokenizer_class"]
    token = config.token_in_use(role, _TOKENS[name][role])
    if token not in spec["model"]["vocab"]:
        Spec(None, f"{role}_token").refuse(
            f"a {name} needs {token!r}, which is not in the vocabulary; "
            "load the model's tokenizer.json"
        )
    return token


def _sequence(members: str, *components: JsonObject) -> JsonObject:
    return {"type": "Sequence", members: list(components)}


def _split(pattern: str, behavior: str, invert: bool) -> JsonObject:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def _template(spec: JsonObject, config: Config) -> JsonObject | None:
    """The post-processor that `add_bos_token` and `add_eos_token` ask for, if they do."""
    begin, end = (
        [_in_use(role, spec, config)] if config.spec.get(f"add_{role}_token", bool, False) else []
        for role in ("bos", "eos")
    )
    if end:
        config.corrections["add_eos_token"] = True

    def parts(before: list[str], type_id: int) -> list[JsonObject]:
        kinds = [*(("SpecialToken", token) for token in before), ("Sequence", "AB"[type_id])]
        kinds += [("SpecialToken", token) for token in end]
        return [{kind: {"id": name, "type_id": type_id}} for kind, name in kinds]

    vocab = spec["model"]["vocab"]
    tokens = {
        token: {"id": token, "ids": [vocab[token]], "tokens": [token]} for token in begin + end
    }
    template = {"single": parts(begin, 0), "pair": parts(begin, 0) + parts([], 1)}
    return {"type": "TemplateProcessing", **template, "special_tokens": tokens} if tokens else None


def from_vocab_txt(file: TextFile, config: Config) -> JsonObject:
    """BERT's WordPiece. Without `do_lower_case`, it is cased if its vocabulary is."""
    _named_class(config, (_BERT,), path := file.path)
    spaces = "".join(unicode.characters("whitespace"))  # `str.rstrip()` would strip more.
    vocab = {line.rstrip(spaces): index for index, line in enumerate(file.lines())}
    names = {
        role: config.token_in_use(role, _TOKENS[_BERT][role]) for role in ("unk", "cls", "sep")
    }
    for token in names.values():
        if token not in vocab:
            raise ValueError(
                f"{path} is not a BERT vocabulary: it has no line {reprlib.repr(token)}"
            )
    cased = any(token != token.lower() for token in vocab if token.isalpha())
    return {
        "tokenizer_class": _BERT,
        "added_tokens": config.added_tokens(vocab, _TOKENS[_BERT]),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "lowercase": config.spec.get("do_lower_case", bool, not cased),
            "strip_accents": config.spec.get("strip_accents", bool, None),
            "handle_chinese_chars": config.spec.get("tokenize_chinese_chars", bool, True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": names["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": {
            "type": "BertProcessing",
            **{role: [names[role], vocab[names[role]]] for role in ("cls", "sep")},
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def set_prefix_space(spec: Spec, wanted: bool) -> None:
    """Set `add_prefix_space`, in place, in every component that has that setting."""
    if spec["decoder"].value and spec["decoder"]["type"].value == "SentencePiece":
        normalizer, decoder = spec["model"]["normalizer_spec"], spec["decoder"].value
        if (dummy := normalizer.get("dummy_space", str)) == "suffix":
            normalizer.refuse("add_prefix_space is not supported with treat_whitespace_as_suffix")
        if wanted == (dummy == "none"):
            normalizer.value["dummy_space"] = "prefix" if wanted else "none"
        if decoder.get("strip") != "until_text":
            decoder["strip"] = "one" if wanted else "none"
        return
    fields = {
        "pre_tokenizer": "pretokenizers",
        "post_processor": "processors",
        "decoder": "decoders",
    }
    changed = []
    for field, members in fields.items():
        for component in spec[field].components(members):
            if component["type"].value in ("ByteLevel", "RobertaProcessing", "Metaspace"):
                component.value["add_prefix_space"] = wanted
                if (component["prepend_scheme"].value == "never") == wanted:
                    component.value["prepend_scheme"] = "always" if wanted else "never"
                changed.append(field)
    if "pre_tokenizer" not in changed:
        spec["pre_tokenizer"].refuse("add_prefix_space needs ByteLevel or Metaspace here")
