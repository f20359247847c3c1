"""Post-processors: which special tokens go around the sequences, and how offsets are trimmed."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jaxops.text.load.spec import Spec
from jaxops.text.stages.models.vocab import MAX_ID

_MAX_SPECIAL_TOKENS = 256


class Part(NamedTuple):
    """One slot of a template: sequence 0 or 1, or else a special token."""

    sequence: int | None
    token: int | None
    type_id: int


def _sequence(index: int, type_id: int) -> Part:
    return Part(index, None, type_id)


def _special(token: int, type_id: int = 0) -> Part:
    return Part(None, token, type_id)


@dataclasses.dataclass(frozen=True)
class PostProcessor:
    single: tuple[Part, ...] = (_sequence(0, 0),)
    pair: tuple[Part, ...] = (_sequence(0, 0), _sequence(1, 1))
    trim_offsets: bool = False  # Leave the whitespace at a token's ends out of its offsets.
    keep_prefix_space: bool = False  # Do not trim a single space before the first token.

    def template(self, is_pair: bool, add_special_tokens: bool) -> tuple[Part, ...]:
        parts = self.pair if is_pair else self.single
        return tuple(part for part in parts if add_special_tokens or part.token is None)


def load(spec: Spec) -> PostProcessor:
    """A `Sequence` may have one component that adds tokens, and one that trims offsets."""
    fields: dict = {}
    for component in spec.components("processors"):
        own = component.load(LOADERS)
        if own.keys() & fields.keys():
            component.refuse("a second template, or a second trimming of offsets, is not supported")
        fields |= own
    return PostProcessor(**fields)


def _load_byte_level(spec: Spec) -> dict:
    if not spec.get("trim_offsets", bool, True):
        return {}
    return {"trim_offsets": True, "keep_prefix_space": spec.get("add_prefix_space", bool, True)}


def _id(spec: Spec) -> int:
    if not 0 <= spec.expect(int) <= MAX_ID:
        spec.refuse(f"expected an id from 0 to {MAX_ID}, found {spec.value}")
    return spec.value


def _id_of_pair(spec: Spec) -> int:
    fields = list(spec)
    if len(fields) != 2:
        spec.refuse("expected a token and its id")
    return _id(fields[1])


def _load_bert(spec: Spec) -> dict:
    cls, sep = _id_of_pair(spec["cls"]), _id_of_pair(spec["sep"])
    single = _special(cls), _sequence(0, 0), _special(sep)
    return {"single": single, "pair": (*single, _sequence(1, 1), _special(sep, 1))}


def _load_roberta(spec: Spec) -> dict:
    single = _load_bert(spec)["single"]
    pair = *single, single[-1], _sequence(1, 0), single[-1]
    return {"single": single, "pair": pair} | _load_byte_level(spec)


def _load_template(spec: Spec) -> dict:
    def parts(name: str, sequences: list[int]) -> tuple[Part, ...]:
        found = []
        for item in spec[name]:
            is_sequence = item["Sequence"].value is not None
            body = item["Sequence" if is_sequence else "SpecialToken"]
            type_id = body.count("type_id", MAX_ID)
            if is_sequence:
                found.append(_sequence(body.choice("id", {"A": 0, "B": 1}), type_id))
            else:
                ids = spec["special_tokens"][body.get("id", str)]["ids"]
                found += [_special(_id(token), type_id) for token in ids]
            if len(found) > _MAX_SPECIAL_TOKENS:
                spec[name].refuse(f"has more than {_MAX_SPECIAL_TOKENS} tokens, which is the limit")
        if sorted(part.sequence for part in found if part.sequence is not None) != sequences:
            spec[name].refuse(
                "a template that repeats a sequence or leaves one out is not supported"
            )
        return tuple(found)

    return {"single": parts("single", [0]), "pair": parts("pair", [0, 1])}


# Each returns the fields of `PostProcessor` that its component sets.
LOADERS: dict[str, Callable[[Spec], dict]] = {
    "BertProcessing": _load_bert,
    "ByteLevel": _load_byte_level,
    "RobertaProcessing": _load_roberta,
    "TemplateProcessing": _load_template,
}
