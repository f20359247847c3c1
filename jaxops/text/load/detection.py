"""Which file of a folder holds the tokenizer, and which format that file is in."""

from collections.abc import Callable, Mapping
from pathlib import Path

from jaxops.text.load import formats, ranks, sentencepiece, tekken
from jaxops.text.load.config import Config
from jaxops.text.load.reading import TextFile, tokenizers_float
from jaxops.text.load.spec import Spec

_JSON_FILES = "tokenizer.json", "vocab.json", "vocab.txt"
_OTHER_FILES = "tekken.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"
# The files that a tokenizer can be loaded from, in order of preference.
MAIN_FILES = *_JSON_FILES, *_OTHER_FILES
# A local folder is searched with these too. Mistral adds a version, as in ".model.v3".
_SEARCH_ORDER = *_JSON_FILES, "*.tiktoken", *_OTHER_FILES, "tekken*.json", "*.model", "*.model.v*"
# How the description of a loaded tokenizer begins. Its scores are the ones in use, so they must not
# be rounded as `tokenizers` rounds a file's: one bit decides between splits that tie.
EXACT_SCORES = b'{"exact_scores": true, '


def main_file(path: Path) -> Path:
    """The file to load from a folder."""
    for name in _SEARCH_ORDER:
        candidates = sorted(path.glob(name)) if "*" in name else [path / name]
        found = [candidate for candidate in candidates if candidate.is_file()]
        if len(found) > 1:
            kind = name.removeprefix("*")
            raise ValueError(f"{path} has several {kind} files; name the one to load")
        if found:
            return found[0]
    raise FileNotFoundError(
        f"{path} has no {', '.join(_JSON_FILES)}, tekken.json, .model or .tiktoken file"
    )


def as_tokenizer_json(
    file: TextFile,
    read_sibling: Callable[[str], TextFile | None],
    config: Config,
    pattern: str | None,
    special_tokens: Mapping[str, int] | None,
) -> tuple[Spec, bool]:
    """The `tokenizer.json` that is equivalent to the files, and whether `file` already was one."""
    path, suffix = file.path, file.path.suffix.lower()
    is_model = suffix not in (".json", ".txt") and sentencepiece.is_model(file.data)
    if not is_model and _has_ranks(file, pattern):
        if pattern is None:
            raise ValueError(
                f"{path} is a tiktoken rank file, which does not hold its split pattern: pass it "
                "as pattern=, and any special tokens as special_tokens="
            )
        return Spec(ranks.from_tiktoken(file, pattern, special_tokens or {})), False
    if pattern is not None or special_tokens is not None:
        kind = "a SentencePiece model" if is_model else "not one"
        raise ValueError(
            f"pattern and special_tokens are for .tiktoken files and other rank files, but {path} "
            f"is {kind}"
        )
    if is_model:
        return Spec(sentencepiece.from_model(file, config)), False
    if path.name.lower() == "merges.txt":
        raise ValueError(f"{path} is half of a tokenizer: name its vocab.json or its folder")
    if suffix == ".txt":
        return Spec(formats.from_vocab_txt(file, config)), False
    spec = Spec(file.json(float if file.data.startswith(EXACT_SCORES) else tokenizers_float))
    fields = spec.expect(dict)
    if fields and all(type(value) is int for value in fields.values()):
        merges = read_sibling("merges.txt")
        return Spec(formats.from_vocab_and_merges(path, fields, merges, config)), False
    if tekken.is_tekken(fields):
        return Spec(tekken.from_tekken(spec, config)), False
    spec.choice("version", {"1.0": None}, default="1.0")
    return spec, True


def _has_ranks(file: TextFile, pattern: str | None) -> bool:
    """Whether to read a file as ranks. Raises if neither its name nor its content has a format."""
    suffix = file.path.suffix.lower()
    if suffix in (".json", ".txt"):
        # A vocab.txt may begin with lines that look like ranks.
        return (pattern is not None or file.path.name != "vocab.txt") and ranks.is_rank_file(file)
    try:
        text = file.text
    except ValueError:
        text = None
    if text is not None and text.lstrip().startswith("{"):
        return False
    if suffix == ".tiktoken" or (text and (pattern is not None or ranks.is_rank_file(file))):
        return True
    raise ValueError(
        f"{file.path} is not a SentencePiece model, a rank file or JSON: it begins with "
        f"{file.data[:24]!r}. Pass the model's folder, or its tokenizer.json or .model file"
    )
