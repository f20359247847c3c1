"""`Tokenizer.save`: a `tokenizer.json`, its config and its chat templates."""

import json
import os
import re
import tempfile
from pathlib import Path

import jax
import numpy as np

from jaxops import _checks
from jaxops.text.load import config
from jaxops.text.load.added import FLAGS
from jaxops.text.load.config import Config
from jaxops.text.load.formats import JsonObject
from jaxops.text.load.reading import Json
from jaxops.text.load.spec import Spec, SpecError
from jaxops.text.regex.pattern import load_pattern
from jaxops.text.stages.added_tokens import AddedToken
from jaxops.text.tokenizer import Tokenizer

_COMPONENTS = "normalizer", "pre_tokenizer", "post_processor", "decoder", "model"
_MODELS = None, "BPE", "Unigram", "WordLevel", "WordPiece"  # Those that `tokenizers` has.
# Fields of the config that only `transformers` reads, and that hold for a `tokenizer.json` too.
_KEPT_FIELDS = "model_input_names", "truncation_side", "clean_up_tokenization_spaces"
# An escape, a class, a count, or any other character.
_PATTERN_PART = re.compile(r"\\[pPx]\{[^}]*\}|\\.|\[(?:\\.|[^]\\])*\]|\{[\d,]+\}\+?|.", re.DOTALL)
_TEMPLATE_NAME = re.compile(r"\w[\w .-]{0,100}")


def save(tokenizer: Tokenizer, folder: str | os.PathLike[str]) -> None:
    """See `Tokenizer.save`. Nothing is written unless all of it can be made."""
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise TypeError(_checks.message("save", "folder", f"is {folder!r}", "be a path"))
    path = Path(os.path.expanduser(folder))
    recipe = tokenizer._settings.recipe
    spec, is_tokenizer_json, source_config, _ = recipe.read()
    if is_tokenizer_json and isinstance(spec["model"]["vocab"].value, list):
        # Scores are read with the rounding of `tokenizers`, which must not be applied twice.
        spec.value["model"] = recipe.files.copy().main.json()["model"]
    try:
        description = _description(tokenizer, spec)
    except SpecError as error:
        source = recipe.files.main.path
        raise ValueError(f"no tokenizer.json gives exactly the ids of {source}: {error}") from None
    contents = {
        "tokenizer.json": json.dumps(description, ensure_ascii=False),
        config.CONFIG_FILE: json.dumps(_config(tokenizer, source_config), indent=2),
        **_template_files(tokenizer),
    }
    others = [path / config.TEMPLATE_FILE, *path.glob(f"{config.TEMPLATE_FOLDER}/*.jinja")]
    others += [] if tokenizer.chat_template else [path / config.PROCESSOR_TEMPLATE_FILE]
    for other in others:
        if other.exists() and other.relative_to(path).as_posix() not in contents:
            raise FileExistsError(
                f"{other} would be read as this tokenizer's chat template; remove it first"
            )
    for name, text in contents.items():
        _replace(path / name, text + "\n" * name.endswith(".json"))


def _replace(path: Path, text: str) -> None:
    """Replace the file whole. Writing into it would also write through a link, as into a cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        Path(scratch, path.name).write_bytes(text.encode())
        Path(scratch, path.name).replace(path)


def _description(tokenizer: Tokenizer, spec: Spec) -> JsonObject:
    fields = {name: spec[name].value for name in _COMPONENTS}
    if spec["model"]["type"].value == "Tiktoken":
        vocab, control = spec["model"]["vocab"].value, set(spec["model"].get("control", list, []))
        if not control <= {token.content for token in tokenizer.added_tokens}:
            spec["model"]["control"].refuse(
                "these tokens are never found in text, but there all special tokens are. If that "
                "will do, put a tokenizer_config.json beside the file, and load it again"
            )
        merges = _merges_of_ranks({token: vocab[token] for token in vocab if token not in control})
        fields["model"] = {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges}
    elif spec["model"]["type"].value not in _MODELS:
        spec["model"].refuse(
            f"tokenizers does not normalize and split as {spec['model']['type'].value} does. "
            "Keep a copy of the file, and apply any with_tokens again after loading it"
        )
    for component in spec["post_processor"].components("processors"):
        for name, token in component.get("special_tokens", dict, {}).items():
            if isinstance(token, dict) and "tokens" not in token:
                spelled = [tokenizer.id_to_token(each) or "" for each in token.get("ids", [])]
                token |= {"id": name, "tokens": spelled}
    for name, members in (("pre_tokenizer", "pretokenizers"), ("decoder", "decoders")):
        for component in spec[name].components(members):
            if component["type"].value == "ByteLevel":
                component.value.setdefault("trim_offsets", False)
            elif component["type"].value == "Split" and "Tiktoken" in component["pattern"].value:
                component.value["pattern"] = _in_oniguruma(component["pattern"])
    _pin_ids(Spec(fields["model"], "model"), tokenizer.added_tokens)
    added = [{"id": token.id, **_flags(token)} for token in tokenizer.added_tokens]
    return {"version": "1.0", "truncation": None, "padding": None, "added_tokens": added, **fields}


def _flags(token: AddedToken) -> JsonObject:
    return {name: getattr(token, name) for name in ("content", *FLAGS)}


def _pin_ids(model: Spec, added: tuple[AddedToken, ...]) -> None:
    """`tokenizers` numbers new tokens from the model's size on. After a gap, the model must have
    them."""
    vocab = model["vocab"].value
    known = vocab if isinstance(vocab, dict) else {entry[0] for entry in vocab}
    new = {token.content: token.id for token in added if token.content not in known}
    if list(new.values()) == list(range(len(vocab), len(vocab) + len(new))):
        return
    if not isinstance(vocab, dict) or not set(vocab.values()).isdisjoint(new.values()):
        model.refuse("the added tokens' ids do not follow on from the vocabulary's")
    vocab.update(new)


def _merges_of_ranks(ranks: dict[str, int]) -> list[list[str]]:
    """The merges that tiktoken's ranks stand for, in order.

    tiktoken may merge any two parts into a token. But the merges inside a token's span do not
    depend on the text around it, so each token only ever comes from one pair: the last that is
    left when it is merged alone.
    """
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        parts = list(token)
        while len(parts) > 2:
            joined = map(str.__add__, parts, parts[1:])
            options = [(ranks[pair], at) for at, pair in enumerate(joined) if pair in ranks]
            if not options:
                break
            at = min(options)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        if len(parts) == 2:
            merges.append(parts)
    return merges


def _in_oniguruma(pattern: Spec) -> JsonObject:
    """A tiktoken pattern in the dialect of `tokenizers`, checked to compile to the same tables."""
    parts, depth = _PATTERN_PART.findall(pattern.get("Tiktoken", str)), 0
    for index, (part, following) in enumerate(zip(parts, [*parts[1:], "|"], strict=True)):
        depth += (part == "(") - (part == ")")
        # There `{1,3}+` repeats the count. Nothing backtracks into the end of a match, so at that
        # place the possessive form equals the plain one.
        if part.startswith("{") and depth == 0 and following == "|":
            parts[index] = part.removesuffix("+")
    # There `$` matches at the end of every line.
    regex = Spec({"Regex": "".join(r"\z" if part == "$" else part for part in parts)}, pattern.path)
    source = Spec({"Tiktoken": "".join(parts)}, pattern.path)
    ours, theirs = (jax.tree.leaves(load_pattern(each)) for each in (source, regex))
    if len(ours) != len(theirs) or not all(map(np.array_equal, ours, theirs)):
        pattern.refuse("tokenizers would read it differently from tiktoken")
    return regex.value


def _config(tokenizer: Tokenizer, source: Config) -> JsonObject:
    # The other classes of `transformers` replace components of the `tokenizer.json` by their own.
    fields: dict[str, Json] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if any(part.type_id for part in tokenizer._post_processor.pair if part.token is not None):
        fields["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    fields |= {name: source.spec.value[name] for name in _KEPT_FIELDS if name in source.spec.value}
    fields |= dict.fromkeys(f"{role}_token" for role in config.ROLES) | tokenizer.named_tokens
    named = set(tokenizer.named_tokens.values())
    special = [token.content for token in tokenizer.added_tokens if token.special]
    return fields | {
        "extra_special_tokens": [token for token in special if token not in named],
        "model_max_length": tokenizer.model_max_length,
        "padding_side": tokenizer.padding_side,
        # With this field, no loader reads an `added_tokens.json` that was in the folder before.
        "added_tokens_decoder": {str(token.id): _flags(token) for token in tokenizer.added_tokens},
    }


def _template_files(tokenizer: Tokenizer) -> dict[str, str]:
    templates = tokenizer.chat_template or {}
    files = {}
    for name, text in ({"default": templates} if isinstance(templates, str) else templates).items():
        if not _TEMPLATE_NAME.fullmatch(name):
            raise ValueError(f"the chat template {name!r:.200} does not have a file's name")
        other = f"{config.TEMPLATE_FOLDER}/{name}.jinja"
        files[config.TEMPLATE_FILE if name == "default" else other] = text
    return files
