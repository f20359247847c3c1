"""`tokenizer_config.json`, which says what the special tokens are for."""

import dataclasses
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from jaxops.text.load.reading import TextFile
from jaxops.text.load.spec import Spec

_ROLES = "bos", "eos", "pad", "unk", "sep", "cls", "mask"

# Old models leave their special tokens to the code of `transformers`, so they go by name.
_USUAL_NAMES = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"),
    "eos": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]"),
}


@dataclasses.dataclass(frozen=True)
class Config:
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
        if not any(f"{each}_token" in self.spec.value for each in _USUAL_NAMES):
            return next((ids[name] for name in _USUAL_NAMES[role] if name in special), None)
        token = self.token(role)
        if token is not None and token not in ids:
            self.spec[f"{role}_token"].refuse(f"{token!r} is not in the vocabulary")
        return None if token is None else ids[token]

    def added_tokens(self, vocab: Mapping[str, int], defaults: Mapping[str, str]) -> list[Any]:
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
        """A bare vocabulary does not say how its text is split; only known classes are trusted."""
        name = self.spec.get("tokenizer_class", str, "").removesuffix("Fast")
        if name and name not in classes:
            self.spec["tokenizer_class"].refuse(
                f"{name} cannot be rebuilt from {path.name} alone; load the model's tokenizer.json"
            )
        return name


def _content(field: Spec) -> str:
    return field.get("content", str) if isinstance(field.value, dict) else field.expect(str)
