"""`load_tokenizer`: find the files, read them as a `tokenizer.json`, and build the tables."""

import hashlib
import json
import numbers
import os
from collections.abc import Mapping

import numpy as np

from jaxops import _checks
from jaxops.text.load import formats
from jaxops.text.load.building import build_tokenizer
from jaxops.text.load.detection import as_tokenizer_json
from jaxops.text.load.formats import Config
from jaxops.text.load.reading import TextFile
from jaxops.text.load.source import locate
from jaxops.text.load.spec import SpecError
from jaxops.text.tokenizer import Tokenizer


def load_tokenizer(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    add_prefix_space: bool | None = None,
    pattern: str | None = None,
    special_tokens: Mapping[str, int] | None = None,
) -> Tokenizer:
    """Load a tokenizer from a Hub name, a folder or a file.

    Args:
        source: a name such as `"openai-community/gpt2"`, a folder, or a `tokenizer.json`,
            `vocab.json` (with `merges.txt` beside it), `vocab.txt` or `.tiktoken` file.
        revision: a branch, tag or commit on the Hub. A branch or tag is looked up on every
            call. By default a tokenizer that is in the cache loads from there.
        add_prefix_space: overrides whether a space is put before the first word. Byte-level
            tokenizers need it for words that are already split.
        pattern: the split pattern of a `.tiktoken` file, which does not hold it.
        special_tokens: the special tokens of a `.tiktoken` file, and their ids.

    Raises:
        FileNotFoundError: there is no such tokenizer, or it could not be fetched from the Hub.
        ValueError: a file is malformed, or has something that is not supported.
    """
    special_tokens = _check_tiktoken_options(pattern, special_tokens)
    if isinstance(add_prefix_space, np.generic):  # The fingerprint needs it as JSON.
        add_prefix_space = add_prefix_space.item()
    path, sibling = locate(source, revision)
    files = [TextFile.read(path)]
    files[0].check_present()

    def read_sibling(name: str) -> TextFile | None:
        if (found := sibling(name)) is None:
            return None
        files.append(TextFile.read(found))
        return files[-1]

    try:
        config = Config.parse(read_sibling("tokenizer_config.json"))
        spec, is_tokenizer_json = as_tokenizer_json(
            files[0], read_sibling, config, pattern, special_tokens
        )
        if add_prefix_space is not None:
            formats.set_prefix_space(spec, bool(add_prefix_space))
        fingerprint = _fingerprint(files, [add_prefix_space, pattern, special_tokens or {}])
        return build_tokenizer(spec, config, fingerprint, renumber=is_tokenizer_json)
    except SpecError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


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


def _fingerprint(files: list[TextFile], options: list[object]) -> str:
    """A hash that ignores encodings and line ends. Corpora store it, so it must never change."""
    of_options = hashlib.sha256(json.dumps(options, sort_keys=True).encode()).digest()
    return hashlib.sha256(b"".join([of_options, *(file.digest() for file in files)])).hexdigest()
