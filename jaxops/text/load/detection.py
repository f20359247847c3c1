"""Which file of a folder holds the tokenizer, and which format that file is in."""

from collections.abc import Callable, Mapping
from pathlib import Path

from jaxops.text.load import formats, ranks
from jaxops.text.load.formats import Config
from jaxops.text.load.reading import TextFile, tokenizers_float
from jaxops.text.load.spec import Spec

# The files that a tokenizer can be loaded from, in order of preference.
MAIN_FILES = "tokenizer.json", "vocab.json", "vocab.txt"


def main_file(path: Path) -> Path:
    """The file to load from a folder."""
    candidates = [*(path / name for name in MAIN_FILES), *sorted(path.glob("*.tiktoken"))]
    found = [candidate for candidate in candidates if candidate.is_file()]
    if not found:
        raise FileNotFoundError(f"{path} has no {', '.join(MAIN_FILES)} or .tiktoken file")
    if found[0].suffix == ".tiktoken" and len(found) > 1:
        raise ValueError(f"{path} has several .tiktoken files; name the one to load")
    return found[0]


def as_tokenizer_json(
    file: TextFile,
    read_sibling: Callable[[str], TextFile | None],
    config: Config,
    pattern: str | None,
    special_tokens: Mapping[str, int] | None,
) -> tuple[Spec, bool]:
    """The `tokenizer.json` that is equivalent to the files, and whether `file` already was one."""
    path = file.path
    if pattern is not None and path.suffix.lower() not in (".json", ".txt"):
        return Spec(ranks.from_tiktoken(file, pattern, special_tokens or {})), False
    if path.suffix.lower() == ".tiktoken":
        raise ValueError(f"{path} does not hold its split pattern: pass it as pattern=")
    if pattern is not None or special_tokens is not None:
        raise ValueError(f"pattern and special_tokens are for .tiktoken files, but this is {path}")
    if path.name.lower() == "merges.txt":
        raise ValueError(f"{path} is half of a tokenizer: name its vocab.json or its folder")
    if path.suffix.lower() == ".txt":
        return Spec(formats.from_vocab_txt(file, config)), False
    spec = Spec(file.json(parse_float=tokenizers_float))
    fields = spec.expect(dict)
    if fields and all(type(value) is int for value in fields.values()):
        merges = read_sibling("merges.txt")
        return Spec(formats.from_vocab_and_merges(path, fields, merges, config)), False
    spec.choice("version", {"1.0": None}, default="1.0")
    return spec, True
