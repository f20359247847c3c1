"""SentencePiece's `.model` files, and what `transformers` adds to one in a model's folder."""

import base64
import re
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxops.text.load import protobuf
from jaxops.text.load.config import Config
from jaxops.text.load.formats import JsonObject
from jaxops.text.load.protobuf import BYTES, FIXED32, VARINT, WireError
from jaxops.text.load.reading import Json, TextFile
from jaxops.text.load.spec import Spec
from jaxops.text.load.templates import Ends, has_settings, with_config
from jaxops.text.stages.models.sentencepiece import CONTROL, NORMAL, UNKNOWN

# A model begins with its first piece: a length, the text with its length, and a score or a type.
_START = re.compile(rb"\n[\x80-\xff]?[\0-\x7f]\n.{2,8002}?[\x15\x18]", re.DOTALL)
_MAX_FIELDS = 1 << 22  # In the whole file. A piece has up to four.
_MAX_EXTRA_IDS = 1 << 16

# The fields of `sentencepiece_model.proto` that change ids or text: their numbers and defaults.
_Schema = Mapping[int, tuple[str, Json]]
_PIECES, _TRAINER, _NORMALIZER, _DENORMALIZER = 1, 2, 3, 5
_TRAINER_SPEC: _Schema = {
    3: ("model_type", 1),
    24: ("treat_whitespace_as_suffix", False),
    35: ("byte_fallback", False),
    44: ("unk_surface", " ⁇ "),
    46: ("bos", "<s>"),
    47: ("eos", "</s>"),
    48: ("pad", "<pad>"),
}
_NORMALIZER_SPEC: _Schema = {
    2: ("precompiled_charsmap", b""),
    3: ("add_dummy_prefix", True),
    4: ("remove_extra_whitespaces", True),
    5: ("escape_whitespaces", True),
}
_MODEL_TYPES = {1: "UNIGRAM", 2: "BPE", 3: "WORD", 4: "CHAR"}
_FLOAT = struct.Struct("<f")


class _Family(NamedTuple):
    """What a `tokenizer_class` of `transformers` does unless its config says otherwise."""

    tokens: Mapping[str, str]
    ends: Ends


_USUAL = {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}
_FAMILIES = {
    "Llama": _Family(_USUAL, Ends(bos=True, eos=False)),
    "Gemma": _Family(
        {"unk": "<unk>", "bos": "<bos>", "eos": "<eos>", "pad": "<pad>", "mask": "<mask>"},
        Ends(bos=True, eos=False),
    ),
    "T5": _Family({"unk": "<unk>", "eos": "</s>", "pad": "<pad>"}, Ends(bos=False, eos=True)),
    "XLMRoberta": _Family(_USUAL | {"pad": "<pad>", "mask": "<mask>"}, Ends(bos=True, eos=True)),
}
# By the `model_type` of config.json, for the folders that name no class.
_BY_MODEL_TYPE = dict.fromkeys(("llama", "mistral", "mixtral"), "Llama")
_BY_MODEL_TYPE |= dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "Gemma")
_BY_MODEL_TYPE |= {"t5": "T5", "mt5": "T5", "xlm-roberta": "XLMRoberta"}
_ADVICE = (
    "Load the model's tokenizer.json; or pass tokenizer_class= if it is like "
    f"{', '.join(f'{name}Tokenizer' for name in _FAMILIES)}; or, for the ids of `sentencepiece`, "
    "copy the file to a folder of its own"
)


def is_model(data: bytes) -> bool:
    return _START.match(data) is not None


def from_model(file: TextFile, config: Config) -> JsonObject:
    try:
        pieces, trainer, normalizer, denormalizer = _parse(file.data)
    except WireError as error:
        raise ValueError(
            f"{file.path} is a SentencePiece model that is cut off or corrupt: {error}"
        ) from None
    if denormalizer["precompiled_charsmap"]:
        Spec(None, "denormalizer_spec").refuse("rules that rewrite decoded text are not supported")

    family = _family_name(file, config)
    if family == "XLMRoberta":
        pieces = _in_fairseq_order(pieces)
    control = {piece[0]: id_ for id_, piece in enumerate(pieces) if piece[2] == CONTROL}
    roles = {role: trainer[role] for role in ("bos", "eos", "pad") if trainer[role] in control}
    is_alone = not (family or has_settings(config))
    folder = {} if is_alone else _folder_fields(config, family, pieces, control, roles)

    has_dummy = normalizer["add_dummy_prefix"]
    dummy = "suffix" if trainer["treat_whitespace_as_suffix"] else "prefix"
    if family == "Llama":
        has_dummy &= config.spec.get("add_prefix_space", bool, True)
        if dummy == "prefix" and not config.spec.get("legacy", bool, False):
            dummy = "first"
    normalizer |= {
        "precompiled_charsmap": base64.b64encode(normalizer["precompiled_charsmap"]).decode(),
        "dummy_space": dummy if has_dummy else "none",
    }
    model = {
        "type": "SentencePiece",
        "model_type": _MODEL_TYPES.get(trainer["model_type"], str(trainer["model_type"])),
        "pieces": pieces,
        "byte_fallback": trainer["byte_fallback"],
        "normalizer_spec": normalizer,
        "roles": roles,
    }
    special = {token["content"] for token in folder.get("added_tokens", ())} | {config.token("unk")}
    unknown = [piece[0] for piece in pieces if piece[2] == UNKNOWN and piece[0] not in special]
    strip = "one" if has_dummy else "none"
    decoder = {
        "type": "SentencePiece",
        "strip": "until_text" if normalizer["remove_extra_whitespaces"] else strip,
        "surfaces": dict.fromkeys(unknown, trainer["unk_surface"]),
        "byte_fallback": trainer["byte_fallback"],
    }
    return folder | {"model": model, "decoder": decoder}


def _folder_fields(
    config: Config,
    family: str,
    pieces: list[list[Json]],
    control: dict[str, int],
    roles: dict[str, str],
) -> JsonObject:
    """The tokens that `transformers` finds in text, and those that it puts around a text."""
    vocab, special = {piece[0]: id_ for id_, piece in enumerate(pieces)}, dict(control)
    if family == "T5":
        count = config.spec.count("extra_ids", _MAX_EXTRA_IDS, 100)
        sentinels = [f"<extra_id_{index}>" for index in reversed(range(count))]
        new = [name for name in sentinels if name not in vocab]
        special |= {name: len(pieces) + index for index, name in enumerate(new)}
    named, ends = _FAMILIES.get(family) or _Family(roles, Ends(bos=False, eos=False))
    fields = with_config(config, vocab, named, ends, special)
    if family == "XLMRoberta":
        ids = {"cls": ["<s>", 0], "sep": ["</s>", 2]}
        fields["post_processor"] = {"type": "RobertaProcessing", "trim_offsets": False, **ids}
    if family:
        fields["tokenizer_class"] = config.corrections["tokenizer_class"] = f"{family}Tokenizer"
    return fields


def _family_name(file: TextFile, config: Config) -> str:
    """The key of `_FAMILIES` for the folder, or "" if it names no class.

    Other classes are refused, since many renumber the pieces or change the text in their own code.
    """
    is_given = "tokenizer_class" in config.overrides
    field = (Spec(dict(config.overrides)) if is_given else config.spec)["tokenizer_class"]
    if field.value is None and "config.json" in config.siblings:
        model = Spec(config.siblings["config.json"].json(), "config.json")
        field = model["tokenizer_class"]
        if field.value is None and (kind := model.get("model_type", str, "")):
            if kind not in _BY_MODEL_TYPE:
                model["model_type"].refuse(f"the tokenizer of {kind!r} is not known. {_ADVICE}")
            return _BY_MODEL_TYPE[kind]
    if field.value is None:
        if has_settings(config) and file.path.name == "sentencepiece.bpe.model":
            config.spec["tokenizer_class"].refuse(
                f"is needed, since models with a {file.path.name} renumber its pieces. {_ADVICE}"
            )
        return ""
    name = field.expect(str).removesuffix("Fast").removesuffix("Tokenizer")
    if (name := {"MT5": "T5"}.get(name, name)) not in _FAMILIES:
        field.refuse(f"{field.value:.80} cannot be rebuilt from {file.path.name} alone. {_ADVICE}")
    return name


def _in_fairseq_order(pieces: list[list[Json]]) -> list[list[Json]]:
    """XLM-R's ids: fairseq's four special tokens, the other pieces one higher, then `<mask>`."""
    if [piece[0] for piece in pieces[:3]] != ["<unk>", "<s>", "</s>"]:
        Spec(None, "model.pieces").refuse("for XLM-R, expected <unk>, <s> and </s> first")
    unknown, begin, end, *rest = pieces
    return [begin, ["<pad>", 0.0, CONTROL], end, unknown, *rest, ["<mask>", 0.0, CONTROL]]


def _parse(data: bytes) -> tuple[list[list[Json]], JsonObject, JsonObject, JsonObject]:
    """The pieces, as [text, score, type], and the specs of the trainer and of both normalizers."""
    pieces, parts, count = [], dict[int, list[bytes]](), 0

    def counted(message: bytes) -> Iterator[tuple[int, int, Json]]:
        nonlocal count
        for field in protobuf.fields(message):
            if (count := count + 1) > _MAX_FIELDS:
                Spec(None).refuse(f"has more than {_MAX_FIELDS} fields, which is the limit")
            yield field

    for number, kind, value in counted(data):
        if kind == BYTES and number == _PIECES:
            pieces.append(_read_piece(counted(value)))
        elif kind == BYTES:
            parts.setdefault(number, []).append(value)
    # They come last, so a file that is cut between two pieces shows in no other way.
    if _TRAINER not in parts or _NORMALIZER not in parts:
        raise WireError(f"it has no {'normalizer' if _TRAINER in parts else 'trainer'}_spec")

    def read(number: int, schema: _Schema) -> JsonObject:
        return _read_spec(counted(b"".join(parts.get(number, ()))), schema)  # Repeats are merged.

    normalizers = read(_NORMALIZER, _NORMALIZER_SPEC), read(_DENORMALIZER, _NORMALIZER_SPEC)
    return pieces, read(_TRAINER, _TRAINER_SPEC), *normalizers


def _read_piece(fields: Iterator[tuple[int, int, Json]]) -> list[Json]:
    piece = ["", 0.0, NORMAL]
    for number, kind, value in fields:
        if (number, kind) == (1, BYTES):
            piece[0] = _text(value)
        elif (number, kind) == (2, FIXED32):
            (piece[1],) = _FLOAT.unpack(value)
        elif (number, kind) == (3, VARINT):
            piece[2] = value
    return piece


def _read_spec(fields: Iterator[tuple[int, int, Json]], schema: _Schema) -> JsonObject:
    """Fields that the schema lacks, or that have another wire type, are skipped, as usual."""
    values = dict(schema.values())
    for number, kind, value in fields:
        if number in schema:
            name, default = schema[number]
            if kind == (VARINT if isinstance(default, int) else BYTES):
                values[name] = _text(value) if isinstance(default, str) else type(default)(value)
    return values


def _text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise WireError(f"{value[:40]!r} is not UTF-8") from None
