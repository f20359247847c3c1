"""The formats other than `tokenizer.json`, each converted to an equivalent `tokenizer.json`."""

import dataclasses
import reprlib
from collections.abc import Container, Mapping
from pathlib import Path

from jaxops.text import unicode
from jaxops.text.load.reading import Json, TextFile
from jaxops.text.load.spec import Spec

JsonObject = dict[str, Json]

_ROLES = "bos", "eos", "pad", "unk", "sep", "cls", "mask"
_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_GPT2_CLASSES = "GPT2Tokenizer", "CodeGenTokenizer"
_ROBERTA_CLASSES = "RobertaTokenizer", "BartTokenizer"
_BERT_CLASSES = "BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"

# Old models name their special tokens only in the code of `transformers`, so we look for these.
_USUAL_NAMES = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"),
    "eos": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]"),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """`tokenizer_config.json`, which gives special tokens their roles. It may be empty."""

    spec: Spec

    @classmethod
    def parse(cls, file: TextFile | None) -> "Config":
        spec = Spec({} if file is None else file.json(), "tokenizer_config.json")
        spec.expect(dict)
        return cls(spec)

    def token(self, role: str) -> str | None:
        """The token for `"bos"`, `"eos"`, `"pad"` and so on, if one is named."""
        field = self.spec[f"{role}_token"]
        return None if field.value is None else _content(field)

    def token_id(self, role: str, ids: Mapping[str, int], special: Container[str]) -> int | None:
        """The id for `"bos"`, `"eos"` or `"pad"`, by its usual name if the file names none."""
        if not any(f"{each}_token" in self.spec.value for each in _USUAL_NAMES):
            return next((ids[name] for name in _USUAL_NAMES[role] if name in special), None)
        token = self.token(role)
        if token is not None and token not in ids:
            self.spec[f"{role}_token"].refuse(f"{token!r} is not in the vocabulary")
        return None if token is None else ids[token]

    def added_tokens(
        self, vocab: Mapping[str, int], defaults: Mapping[str, str]
    ) -> list[JsonObject]:
        """The `added_tokens` of a format that has none of its own."""
        named = [self.token(role) or defaults.get(role) for role in _ROLES]
        if self.spec["additional_special_tokens"].value is not None:
            named += map(_content, self.spec["additional_special_tokens"])
        tokens = {
            token: {"content": token, "id": vocab[token], "special": True}
            for token in named
            if token is not None and token in vocab
        }
        listed = self.spec["added_tokens_decoder"]
        for key in self.spec.get("added_tokens_decoder", dict, {}):
            if not (key.isascii() and key.isdigit() and len(key) < 10):
                listed.refuse(f"expected ids as keys, found {key!r}")
            tokens[_content(listed[key])] = listed[key].expect(dict) | {"id": int(key)}
        return list(tokens.values())

    def expect_class(self, classes: tuple[str, ...], path: Path) -> str:
        """Refuse an unknown `tokenizer_class`: a vocabulary does not say how to split text."""
        name = self.spec.get("tokenizer_class", str, "").removesuffix("Fast")
        if name and name not in classes:
            self.spec["tokenizer_class"].refuse(
                f"{name} cannot be rebuilt from {path.name} alone; load the model's tokenizer.json"
            )
        return name


def _content(field: Spec) -> str:
    return field.get("content", str) if isinstance(field.value, dict) else field.expect(str)


def from_vocab_and_merges(
    path: Path, vocab: JsonObject, merges: TextFile | None, config: Config
) -> JsonObject:
    """GPT-2's byte-level BPE; RoBERTa's if the vocabulary has its special tokens."""
    if merges is None:
        raise FileNotFoundError(f"{path} looks like a vocab.json, but has no merges.txt beside it")
    named_class = config.expect_class(_GPT2_CLASSES + _ROBERTA_CLASSES, path)
    if "\u0120" not in vocab:
        raise ValueError(f"{path} is not a byte-level vocabulary; load the model's tokenizer.json")
    prefix_space = config.spec.get("add_prefix_space", bool, False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": False}
    post_processor: JsonObject = byte_level
    defaults = {"eos": "<|endoftext|>"}
    if named_class not in _GPT2_CLASSES and {"<s>", "</s>", "<mask>"} <= vocab.keys():
        defaults = {"bos": "<s>", "eos": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}
        ends = {"cls": ["<s>", vocab["<s>"]], "sep": ["</s>", vocab["</s>"]]}
        post_processor = byte_level | ends | {"type": "RobertaProcessing", "trim_offsets": True}
    if named_class not in _ROBERTA_CLASSES and config.spec.get("add_bos_token", bool, False):
        post_processor = _bos_template(config.token("bos") or "<|endoftext|>", vocab, config)
    added = config.added_tokens(vocab, defaults)
    for token in added:
        if token["content"] == "<mask>":
            token.setdefault("lstrip", True)
    pairs = [line.strip(" \t") for line in merges.lines()]
    return {
        "added_tokens": added,
        "pre_tokenizer": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": [pair for pair in pairs if pair]},
        "post_processor": post_processor,
        "decoder": byte_level,
    }


def _bos_template(token: str, vocab: JsonObject, config: Config) -> JsonObject:
    if token not in vocab:
        config.spec["add_bos_token"].refuse(f"{token!r} is not in the vocabulary")
    first, second = ({"Sequence": {"id": name, "type_id": i}} for i, name in enumerate("AB"))
    single = [{"SpecialToken": {"id": token, "type_id": 0}}, first]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, second],
        "special_tokens": {token: {"ids": [vocab[token]]}},
    }


def from_vocab_txt(file: TextFile, config: Config) -> JsonObject:
    """BERT's WordPiece. Without `do_lower_case`, it is cased if its vocabulary is."""
    config.expect_class(_BERT_CLASSES, path := file.path)
    spaces = "".join(unicode.characters("whitespace"))  # `str.rstrip()` would strip more.
    vocab = {line.rstrip(spaces): index for index, line in enumerate(file.lines())}
    names = {role: config.token(role) or token for role, token in _BERT_TOKENS.items()}
    for role in ("unk", "cls", "sep"):
        if names[role] not in vocab:
            raise ValueError(
                f"{path} is not a BERT vocabulary: it has no line {reprlib.repr(names[role])}"
            )
    cased = any(token != token.lower() for token in vocab if token.isalpha())
    return {
        "added_tokens": config.added_tokens(vocab, names),
        "normalizer": {
            "type": "BertNormalizer",
            "lowercase": config.spec.get("do_lower_case", bool, not cased),
            "strip_accents": config.spec.get("strip_accents", bool, None),
            "handle_chinese_chars": config.spec.get("tokenize_chinese_chars", bool, True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": vocab, "unk_token": names["unk"]},
        "post_processor": {
            "type": "BertProcessing",
            **{role: [names[role], vocab[names[role]]] for role in ("cls", "sep")},
        },
        "decoder": {"type": "WordPiece"},
    }


def set_prefix_space(spec: Spec, wanted: bool) -> None:
    """Set `add_prefix_space`, in place, in every component that has that setting."""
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
