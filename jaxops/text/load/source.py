"""Finding a tokenizer's files, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from jaxops import _checks
from jaxops.text.load.detection import MAIN_FILES, main_file

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_SUFFIXES = ".json", ".txt", ".tiktoken", ".model"

# Finds a file by name in the main file's folder or Hub commit, or returns None.
Sibling = Callable[[str], Path | None]


def locate(source: str | os.PathLike[str], revision: str | None) -> tuple[Path, Sibling]:
    """The main file of `source`, and a function that finds the files beside it.

    If `source` is both a local path and a Hub name, the local path is used.
    """
    if not isinstance(source, str | os.PathLike) or source == "":
        rule = "be a Hub name or a path"
        raise TypeError(_checks.message("load_tokenizer", "source", f"is {source!r}", rule))
    if revision is not None and not (isinstance(revision, str) and revision):
        rule = "name a branch, tag or commit"
        raise TypeError(_checks.message("load_tokenizer", "revision", f"is {revision!r}", rule))
    path = Path(os.path.expanduser(source))  # `Path.expanduser` raises for an unknown user.
    if not path.exists():
        if (
            isinstance(source, str)
            and _HUB_NAME.fullmatch(source)
            and path.suffix.lower() not in _FILE_SUFFIXES
        ):
            return _on_hub(source, revision)
        raise FileNotFoundError(f"there is no tokenizer file or folder at {path}")
    if revision is not None:
        rule = f"be None, since {path} is a local path and not a Hub name"
        raise ValueError(_checks.message("load_tokenizer", "revision", f"is {revision!r}", rule))
    if path.is_dir():
        path = main_file(path)
    return path, lambda name: path.with_name(name) if path.with_name(name).is_file() else None


def _on_hub(name: str, revision: str | None) -> tuple[Path, Sibling]:
    from jaxops.text.load.hub import Repository  # `huggingface_hub` is slow to import.

    repository = Repository(name, revision)
    return repository.first_of(MAIN_FILES), repository.sibling
