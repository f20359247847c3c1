"""`load_tokenizer`: find the files, read them as a `tokenizer.json`, and build the tables."""

import dataclasses
import hashlib
import json
import numbers
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxops import _checks
from jaxops.text.load import formats
from jaxops.text.load.added import FLAGS, NO_ID
from jaxops.text.load.building import build_tokenizer
from jaxops.text.load.cache import restore_or_build
from jaxops.text.load.config import CONFIG_FILE, Config
from jaxops.text.load.detection import as_tokenizer_json
from jaxops.text.load.reading import Json, TextFile
from jaxops.text.load.source import Files, files_of, is_loaded_tokenizer, locate, read_files
from jaxops.text.load.spec import Spec, SpecError
from jaxops.text.stages.added_tokens import AddedToken
from jaxops.text.tokenizer import Tokenizer


def load_tokenizer(
    source: str | os.PathLike[str] | Any,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    bos_token: str | None = None,
    eos_token: str | None = None,
    pad_token: str | None = None,
    add_prefix_space: bool | None = None,
    tokenizer_class: str | None = None,
    pattern: str | None = None,
    special_tokens: Mapping[str, int] | None = None,
) -> Tokenizer:
    """Load a tokenizer from a Hub name, a folder, a file or another library's tokenizer.

    It does not start JAX's back end, so a process may load a tokenizer and then fork.

    Args:
        source: a name such as `"openai-community/gpt2"`; a folder; a `tokenizer.json`,
            `vocab.json` (with `merges.txt` beside it), `vocab.txt`, SentencePiece `.model`,
            `tekken.json` or tiktoken rank file; or a loaded tokenizer of `tokenizers` or
            `transformers`.
        revision: a branch, tag or commit on the Hub. A branch or tag is looked up on every
            call. By default a tokenizer that is in the cache loads from there.
        subfolder: where in the Hub model or the folder the tokenizer's files are.
        cache_dir: where the Hub's files are kept, in place of `HF_HUB_CACHE`.
        local_files_only: use only that cache, and never the network.
        bos_token: the token for `bos_id`, in place of the one that the files name. As in
            `transformers`, it becomes a special token, and is added if it is new.
        eos_token: the same for `eos_id`.
        pad_token: the same for `pad_id`.
        add_prefix_space: overrides whether a space is put before the first word. Byte-level
            tokenizers need it for words that are already split.
        tokenizer_class: how a bare vocabulary splits text, or which tokens go with a `.model`.
            It is a class name of `transformers`, such as `"Qwen2Tokenizer"`.
        pattern: the split pattern of a rank file, which does not hold it.
        special_tokens: the special tokens of a rank file, and their ids.

    Raises:
        FileNotFoundError: there is no such tokenizer, or it could not be fetched from the Hub.
        ValueError: a file is malformed, or has something that is not supported.
    """
    special_tokens = _check_tiktoken_options(pattern, special_tokens)
    overrides = _check_overrides(
        bos_token=bos_token,
        eos_token=eos_token,
        pad_token=pad_token,
        tokenizer_class=tokenizer_class,
    )
    if isinstance(add_prefix_space, np.generic):  # The fingerprint needs it as JSON.
        add_prefix_space = add_prefix_space.item()
    if not is_loaded_tokenizer(source):
        files = read_files(*locate(source, revision, subfolder, cache_dir, local_files_only))
    elif revision is None and not subfolder:
        files = files_of(source)
    else:
        name, value = ("subfolder", subfolder) if subfolder else ("revision", revision)
        rule = "be None, since `source` is loaded already"
        raise ValueError(_checks.message("load_tokenizer", name, f"is {value!r}", rule))
    recipe = Recipe(files, add_prefix_space, pattern, special_tokens, overrides)
    tokenizer = restore_or_build(recipe, build)
    for warning in tokenizer._settings.warnings:
        warnings.warn(f"{files.main.path}: {warning}", stacklevel=2)
    return tokenizer


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that decides a tokenizer: the bytes of its files, and the options."""

    files: Files
    add_prefix_space: bool | None
    pattern: str | None
    special_tokens: dict[str, int] | None
    overrides: dict[str, str]  # In place of the fields of `tokenizer_config.json`.
    extra_tokens: tuple[AddedToken, ...] = ()  # From `Tokenizer.with_tokens`.

    def key(self) -> str:
        """A SHA-256 of all of it but the folder's path. Equal keys build equal tokenizers."""
        files = [(self.files.main.path.name, self.files.main), *sorted(self.files.siblings.items())]
        digests = [(name, hashlib.sha256(file.data).hexdigest()) for name, file in files]
        options = [getattr(self, field.name) for field in dataclasses.fields(self)[1:]]
        return hashlib.sha256(ascii([digests, options]).encode()).hexdigest()

    def read(self) -> tuple[Spec, bool, Config, list[TextFile]]:
        """The equivalent `tokenizer.json`; whether the main file is one; the config; and the files
        that the fingerprint covers."""
        files = self.files.copy()  # So that the decoded text is not kept for the tokenizer's life.
        covered = [files.main]

        def read_sibling(name: str) -> TextFile | None:
            if (file := files.siblings.get(name)) is not None:
                covered.append(file)
            return file

        read_sibling(CONFIG_FILE)
        config = Config.parse(files.siblings, self.overrides)
        spec, is_tokenizer_json = as_tokenizer_json(
            files.main, read_sibling, config, self.pattern, self.special_tokens
        )
        if is_tokenizer_json:
            spec.value.pop("tokenizer_class", None)  # Only a bare vocabulary's converter sets it.
        if "tokenizer_class" in self.overrides and "tokenizer_class" not in spec.value:
            raise ValueError(
                f"tokenizer_class is for a vocab.json, vocab.txt or .model, not {files.main.path}"
            )
        if self.add_prefix_space is not None:
            formats.set_prefix_space(spec, bool(self.add_prefix_space))
        return spec, is_tokenizer_json, config, covered


def build(recipe: Recipe) -> Tokenizer:
    """Build the tables. It reads no file, warns of nothing and does not start JAX's back end."""
    try:
        spec, is_tokenizer_json, config, covered = recipe.read()
        options = [recipe.add_prefix_space, recipe.pattern, recipe.special_tokens or {}]
        return build_tokenizer(
            spec,
            config,
            recipe,
            lambda: _fingerprint(covered, options, config.corrections),
            renumber=is_tokenizer_json,
        )
    except SpecError as error:
        raise ValueError(f"cannot load {recipe.files.main.path}: {error}") from None


def _fingerprint(files: list[TextFile], options: list[Json], corrections: dict[str, Json]) -> str:
    """A hash that ignores encodings and line ends. Corpora store it, so it must never change.

    Whatever else decides ids comes in as `corrections`, and only where it changes them.
    """

    def digest(value: Json) -> bytes:
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()

    digests = [digest(options), *(file.digest() for file in files)]
    digests += [digest(corrections)] if corrections else []
    return hashlib.sha256(b"".join(digests)).hexdigest()


def with_tokens(tokenizer: Tokenizer, tokens: Iterable[Any], special: bool) -> Tokenizer:
    """See `Tokenizer.with_tokens`."""
    special = _checks.flag("with_tokens", "special", special)
    if isinstance(tokens, str | bytes | set | frozenset) or not isinstance(tokens, Iterable):
        found, rule = f"is {tokens!r:.200}", "be a list of strings, in the order of their ids"
        raise TypeError(_checks.message("with_tokens", "tokens", found, rule))
    extra = []
    for index, token in enumerate(tokens):
        flags = dict.fromkeys(FLAGS, False) | {"normalized": not special}
        if all(hasattr(token, name) for name in ("content", *FLAGS)):
            flags, token = {name: getattr(token, name) for name in FLAGS}, token.content
        _check_token("with_tokens", f"tokens[{index}]", token)
        if special and not flags["special"]:  # An `AddedToken` is `normalized` unless special.
            flags |= {"special": True, "normalized": False}
        extra.append(AddedToken(str(token), NO_ID, **flags))
    recipe = tokenizer._settings.recipe
    recipe = dataclasses.replace(recipe, extra_tokens=(*recipe.extra_tokens, *extra))
    return restore_or_build(recipe, build)


def _check_token(function: str, name: str, token: object) -> None:
    if not isinstance(token, str):
        raise TypeError(_checks.message(function, name, f"is {token!r:.200}", "be a string"))
    if not token or any("\ud800" <= character <= "\udfff" for character in token):
        rule = "not be empty or hold a lone surrogate"
        raise ValueError(_checks.message(function, name, f"is {token!r:.200}", rule))


def _check_overrides(**options: str | None) -> dict[str, str]:
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        _check_token("load_tokenizer", name, value)
    return {name: str(value) for name, value in given.items()}


def _check_tiktoken_options(pattern: object, special_tokens: object) -> dict[str, int] | None:
    if not isinstance(pattern, str | None):
        found = f"is of type {type(pattern).__name__}"
        raise TypeError(_checks.message("load_tokenizer", "pattern", found, "be a string"))
    if special_tokens is None:
        return None
    if not isinstance(special_tokens, Mapping) or not all(
        isinstance(token, str) and isinstance(token_id, numbers.Integral)
        for token, token_id in special_tokens.items()
    ):
        found = f"is {special_tokens!r:.200}"
        rule = "map tokens to ids, as in {'<|endoftext|>': 100257}"
        raise TypeError(_checks.message("load_tokenizer", "special_tokens", found, rule))
    return {token: int(token_id) for token, token_id in special_tokens.items()}
