"""The files beside a vocabulary, which name its special tokens and hold its chat templates.

They are read as `transformers` 5 reads them. `special_tokens_map.json` and `added_tokens.json`
count only if `tokenizer_config.json` has no `added_tokens_decoder`, which replaced them.
"""

import dataclasses
import functools
from collections.abc import Container, Mapping
from typing import Literal

from jaxops.text.load.reading import Json, TextFile, one_line
from jaxops.text.load.spec import Spec

CONFIG_FILE = "tokenizer_config.json"
LEGACY_FILES = "special_tokens_map.json", "added_tokens.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"

ROLES = "bos", "eos", "unk", "sep", "pad", "cls", "mask"  # In the order that new ones get ids.

# Old models name their special tokens only in the code of `transformers`, so we look for these.
_USUAL_NAMES = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"),
    "eos": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
    "sep": ("[SEP]",),
    "cls": ("[CLS]",),
    "mask": ("<mask>", "[MASK]"),
}
# Chat models often end with one of these instead. They are never guessed, but put a guess in doubt.
_TURN_ENDS = "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|return|>"
_NO_LIMIT = 10**20  # `transformers` writes about 1e30 for a model with no limit.


@dataclasses.dataclass
class Config:
    """`tokenizer_config.json` and its siblings. Any of them may be absent.

    Attributes:
        spec: `tokenizer_config.json` alone.
        overrides: what the caller of `load_tokenizer` gave in place of its fields.
        warnings: collects what the user should be told.
        corrections: collects what decides ids, yet does not follow from the files that every
            fingerprint covers. It goes into the fingerprint too.
    """

    spec: Spec
    siblings: Mapping[str, TextFile] = dataclasses.field(default_factory=dict)
    overrides: Mapping[str, str] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    corrections: dict[str, Json] = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, siblings: Mapping[str, TextFile], overrides: Mapping[str, str]) -> "Config":
        return cls(_object_in(siblings, CONFIG_FILE), siblings, overrides)

    @property
    def is_legacy(self) -> bool:
        return self.spec["added_tokens_decoder"].value is None

    def legacy_file(self, name: str) -> Spec:
        return _object_in(self.siblings if self.is_legacy else {}, name)

    @functools.cached_property
    def _map(self) -> Spec:
        return self.legacy_file("special_tokens_map.json")

    @functools.cached_property
    def named(self) -> dict[str, Spec]:
        """The field that names each token with a role, by keys such as `"eos_token"`.

        A field's value is a string, an object with `content` and flags, or null for no token.
        """
        standard = [f"{role}_token" for role in ROLES]
        fields: dict[str, Spec] = {}
        for file in (self.spec, self._map, Spec(dict(self.overrides))):
            for key, value in file.value.items():
                is_token = isinstance(value, str) or (type(value) is dict and "content" in value)
                if key in standard or (key.endswith("_token") and is_token):
                    fields[key] = file[key]
            if isinstance((extra := file["extra_special_tokens"]).value, dict):
                fields |= {key: extra[key] for key in extra.value}
        return {key: fields[key] for key in (*standard, *fields) if key in fields}

    def token(self, role: str) -> str | None:
        """The token for `"bos"`, `"eos"`, `"pad"` and so on, if one is named."""
        return content(self.named.get(f"{role}_token", Spec(None))) or None

    def token_in_use(self, role: str, default: str) -> str:
        """The token for a role that the model or its template is built with."""
        token = self.token(role) or default
        if token != (content(self.spec[f"{role}_token"]) or default):
            self.corrections[role] = token
        return token

    def extra_tokens(self, with_old_key: bool = True) -> list[Spec]:
        """The special tokens that have no role.

        Args:
            with_old_key: fall back on `additional_special_tokens` in `special_tokens_map.json`.
        """
        own = _listed(self.spec["extra_special_tokens"])
        own = own or _listed(self.spec["additional_special_tokens"])
        found = own + _listed(self._map["extra_special_tokens"])
        return found or (_listed(self._map["additional_special_tokens"]) if with_old_key else [])

    def added_tokens(self, vocab: Mapping[str, int], defaults: Mapping[str, str]) -> list[Json]:
        """The `added_tokens` of a format that has none: its special tokens that `vocab` has."""
        named = [content(self.spec[f"{role}_token"]) or defaults.get(role) for role in ROLES]
        named += map(content, _listed(self.spec["additional_special_tokens"]))
        return [
            {"content": token, "id": vocab[token], "special": True}
            for token in dict.fromkeys(named)
            if token and token in vocab
        ]

    def replaced_tokens(self, defaults: Mapping[str, str]) -> set[str]:
        """The config's tokens whose every role went to another, by a later file or the caller."""
        in_use = {self.token(role) or defaults.get(role) for role in ROLES}
        return {content(self.spec[f"{role}_token"]) for role in ROLES} - in_use

    def named_tokens(self, special: Container[str], defaults: Mapping[str, str]) -> dict[str, str]:
        """The token for each role, such as `{"eos_token": "</s>"}`.

        A role that no file mentions gets its class's token from `defaults`, or else a usual one.
        The ids that calls use are guessed only if `tokenizer_config.json` names none of them.
        """
        tokens = {key: content(field) for key, field in self.named.items()}
        names_some = any(f"{role}_token" in self.spec.value for role in ("bos", "eos", "pad"))
        for role, usual in _USUAL_NAMES.items():
            if (key := f"{role}_token") in tokens:
                continue
            if (default := defaults.get(role)) is not None and (default in special or not default):
                tokens[key] = default
            elif not (names_some and role in ("bos", "eos", "pad")):
                fitting = [name for name in usual if name in special]
                tokens[key] = next(iter(fitting), "")
                if role == "eos" and fitting:
                    self._doubt_end_token(fitting + [t for t in _TURN_ENDS if t in special])
        return {key: token for key, token in tokens.items() if token}

    def _doubt_end_token(self, fitting: list[str]) -> None:
        if len(fitting) > 1:
            self.warnings.append(
                f"no file names the end token, and it could be {' or '.join(map(repr, fitting))}. "
                f"{fitting[0]!r} is used; pass eos_token= to choose."
            )

    def model_max_length(self) -> int | None:
        field = self.spec[
            "model_max_length" if "model_max_length" in self.spec.value else "max_len"
        ]
        if type(field.value) in (int, float) and field.value >= 1:
            return int(field.value) if field.value < _NO_LIMIT else None
        if field.value is not None:
            self._ignore(f"{field.path}: expected a positive number, found {field.value!r}")
        return None

    def padding_side(self) -> Literal["left", "right"]:
        field = self.spec["padding_side"]
        if field.value not in (None, "left", "right"):
            self._ignore(f"{field.path}: expected 'left' or 'right', found {field.value!r}")
        return "left" if field.value == "left" else "right"

    def chat_template(self) -> str | tuple[tuple[str, str], ...] | None:
        """One template, or (name, template) pairs. A damaged one does not stop the tokenizer."""
        try:
            return self._read_chat_template()
        except ValueError as error:
            self._ignore(f"the chat template cannot be read: {error}")
            return None

    def _read_chat_template(self) -> str | tuple[tuple[str, str], ...] | None:
        names = {TEMPLATE_FILE: "default"} | {
            file: file.removeprefix(f"{TEMPLATE_FOLDER}/").removesuffix(".jinja")
            for file in sorted(self.siblings)
            if file.startswith(f"{TEMPLATE_FOLDER}/")
        }
        found = {n: self.siblings[file].text for file, n in names.items() if file in self.siblings}
        if found:
            return found["default"] if list(found) == ["default"] else tuple(found.items())
        field = self.spec["chat_template"]
        if field.value is None:
            field = _object_in(self.siblings, PROCESSOR_TEMPLATE_FILE)["chat_template"]
        if isinstance(field.value, list):
            return tuple((each.get("name", str), each.get("template", str)) for each in field)
        if isinstance(field.value, dict):
            return tuple((name, field.get(name, str)) for name in field.value)
        return None if field.value is None else field.expect(str)

    def _ignore(self, fault: str) -> None:
        self.warnings.append(f"{one_line(fault).rstrip('.')}. It is ignored.")


def content(field: Spec) -> str:
    """The text of a token that is written as a string or an object, or "" for null."""
    if field.value is None:
        return ""
    return field.get("content", str) if isinstance(field.value, dict) else field.expect(str)


def _listed(field: Spec) -> list[Spec]:
    return [] if field.value is None or isinstance(field.value, dict) else list(field)


def _object_in(files: Mapping[str, TextFile], name: str) -> Spec:
    spec = Spec(files[name].json() if name in files else {}, name)
    spec.expect(dict)
    return spec
