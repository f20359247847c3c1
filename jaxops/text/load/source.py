"""Finding a tokenizer's files, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path

# The files that a tokenizer can be loaded from, best first.
MAIN_FILES = "tokenizer.json", "vocab.json", "vocab.txt"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_SUFFIXES = ".json", ".txt", ".tiktoken", ".model"

# Gives the file of that name that belongs with the main one, if there is such a file.
Sibling = Callable[[str], Path | None]


def locate(source: str | os.PathLike[str], revision: str | None) -> tuple[Path, Sibling]:
    """The main file of `source`, and the way to those beside it. A local path comes first."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise TypeError(f"source must be a Hub name or a path, but it is {source!r}")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise TypeError(f"revision must name a branch, tag or commit, but it is {revision!r}")
    path = Path(os.path.expanduser(source))  # Path's own raises for an unknown user.
    if not path.exists():
        if (
            isinstance(source, str)
            and _HUB_NAME.fullmatch(source)
            and path.suffix.lower() not in _FILE_SUFFIXES
        ):
            return _on_hub(source, revision)
        raise FileNotFoundError(f"there is no tokenizer file or folder at {path}")
    if revision is not None:
        raise ValueError(f"revision is for Hub names, but {path} is a local path")
    if path.is_dir():
        candidates = [*(path / name for name in MAIN_FILES), *sorted(path.glob("*.tiktoken"))]
        found = [candidate for candidate in candidates if candidate.is_file()]
        if not found:
            raise FileNotFoundError(f"{path} has no {', '.join(MAIN_FILES)} or .tiktoken file")
        if found[0].suffix == ".tiktoken" and len(found) > 1:
            raise ValueError(f"{path} has several .tiktoken files; name the one to load")
        path = found[0]
    return path, lambda name: path.with_name(name) if path.with_name(name).is_file() else None


def _on_hub(name: str, revision: str | None) -> tuple[Path, Sibling]:
    from jaxops.text.load.hub import Repository  # `huggingface_hub` is slow to import.

    repository = Repository(name, revision)
    return repository.first_of(MAIN_FILES), repository.sibling
