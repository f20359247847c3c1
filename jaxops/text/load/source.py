"""Finding and reading a tokenizer's files: in a folder, on the Hub, or in a loaded tokenizer."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from jaxops import _checks
from jaxops.text.load import config
from jaxops.text.load.detection import EXACT_SCORES, MAIN_FILES, main_file
from jaxops.text.load.reading import TextFile

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_SUFFIXES = ".json", ".txt", ".tiktoken", ".model"


@dataclasses.dataclass(frozen=True)
class Files:
    """All that a tokenizer is built from: its main file, and those beside it by name."""

    main: TextFile
    siblings: Mapping[str, TextFile]

    def copy(self) -> "Files":
        """The same bytes, without the text that has been decoded from them."""
        siblings = {name: dataclasses.replace(file) for name, file in self.siblings.items()}
        return Files(dataclasses.replace(self.main), siblings)


class Folder(Protocol):
    """A local folder or a Hub commit. See `hub.Repository`."""

    def sibling(self, file: str) -> Path | None: ...
    def rare_sibling(self, file: str) -> Path | None: ...
    def templates_in(self, folder: str) -> list[str]: ...
    def warn_of_unchecked(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class _LocalFolder:
    path: Path

    def sibling(self, file: str) -> Path | None:
        return self.path / file if (self.path / file).is_file() else None

    def rare_sibling(self, file: str) -> Path | None:
        return self.sibling(file)

    def templates_in(self, folder: str) -> list[str]:
        return [f"{folder}/{path.name}" for path in (self.path / folder).glob("*.jinja")]

    def warn_of_unchecked(self) -> None:
        pass


def locate(
    source: str | os.PathLike[str],
    revision: str | None,
    subfolder: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> tuple[Path, Folder]:
    """The main file of `source`, and the folder that it is in.

    If `source` is both a local path and a Hub name, the local path is used.
    """
    _check_place(source, revision, subfolder, cache_dir)
    local_files_only = _checks.flag("load_tokenizer", "local_files_only", local_files_only)
    path = Path(os.path.expanduser(source))  # `Path.expanduser` raises for an unknown user.
    if (
        not path.exists()
        and isinstance(source, str)
        and _HUB_NAME.fullmatch(source)
        and path.suffix.lower() not in _FILE_SUFFIXES
    ):
        from jaxops.text.load.hub import Repository  # `huggingface_hub` is slow to import.

        repository = Repository(source, revision, subfolder or "", cache_dir, local_files_only)
        return repository.first_of(MAIN_FILES), repository
    path /= subfolder or ""
    if not path.exists():
        raise FileNotFoundError(f"there is no tokenizer file or folder at {path}")
    if revision is not None:
        rule = f"be None, since {path} is a local path and not a Hub name"
        raise ValueError(_checks.message("load_tokenizer", "revision", f"is {revision!r}", rule))
    if path.is_dir():
        path = main_file(path)
    return path, _LocalFolder(path.parent)


def _check_place(source: object, revision: object, subfolder: object, cache_dir: object) -> None:
    def message(name: str, value: object, rule: str) -> str:
        return _checks.message("load_tokenizer", name, f"is {value!r:.200}", rule)

    if not isinstance(source, str | os.PathLike) or source == "":
        rule = "be a Hub name or a path, or a tokenizer of tokenizers or transformers"
        raise TypeError(message("source", source, rule))
    if revision is not None and not (isinstance(revision, str) and revision):
        raise TypeError(message("revision", revision, "name a branch, tag or commit"))
    if not isinstance(cache_dir, str | os.PathLike | None):
        raise TypeError(message("cache_dir", cache_dir, "be a path"))
    if not isinstance(subfolder, str | None):
        raise TypeError(message("subfolder", subfolder, "be a string"))
    if subfolder and (subfolder.startswith("/") or ".." in PurePosixPath(subfolder).parts):
        raise ValueError(message("subfolder", subfolder, "lie inside `source`"))


def read_files(path: Path, folder: Folder) -> Files:
    """Read the main file and its siblings. Those that cannot matter are not fetched."""
    main, siblings = TextFile.read(path), {}
    main.check_present()

    def read(name: str, is_rare: bool = True) -> None:
        if found := (folder.rare_sibling if is_rare else folder.sibling)(name):
            siblings[name] = TextFile.read(found)

    def config_has(field: str) -> bool:
        try:
            return siblings[config.CONFIG_FILE].json().get(field) is not None
        except (KeyError, AttributeError, ValueError):  # Building reports a damaged file.
            return False

    read(config.CONFIG_FILE, is_rare=False)
    if path.name != "tokenizer.json" and path.suffix.lower() != ".txt":
        if path.suffix.lower() == ".json":
            read("merges.txt", is_rare=False)
        if not config_has("tokenizer_class"):
            read("config.json")
    if not config_has("added_tokens_decoder"):
        for name in config.LEGACY_FILES:
            read(name)
    folder.warn_of_unchecked()  # A missing chat template changes no id, and chat reports it.

    for name in (config.TEMPLATE_FILE, *folder.templates_in(config.TEMPLATE_FOLDER)):
        read(name)
    if config.TEMPLATE_FILE not in siblings and not config_has("chat_template"):
        read(config.PROCESSOR_TEMPLATE_FILE)
    return Files(main, siblings)


def is_loaded_tokenizer(source: object) -> bool:
    """Whether it is an object of `tokenizers` or `transformers`, neither of which we import."""
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    return not packages.isdisjoint(("tokenizers", "transformers"))


def files_of(tokenizer: Any) -> Files:
    """The files that a loaded tokenizer would save, with whatever was changed in it since."""
    kind = type(tokenizer).__name__
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(type(backend), "to_str"):
        rule = "be a tokenizers.Tokenizer, or a transformers tokenizer that is backed by one"
        fix = "Pass a processor's `.tokenizer`, or else the name or folder that it was loaded from."
        raise TypeError(_checks.message("load_tokenizer", "source", f"is a {kind}", rule, fix))
    try:
        description = json.loads(backend.to_str())
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise ValueError(f"cannot load this {kind}: {error}") from None
    # Each call of a `transformers` tokenizer sets these, which must not change the fingerprint.
    description |= {"padding": None, "truncation": None}
    data = EXACT_SCORES + json.dumps(description, ensure_ascii=False).encode().removeprefix(b"{")
    main = TextFile(Path(kind, "tokenizer.json"), data)
    if backend is tokenizer:
        return Files(main, {})
    fields = dict.fromkeys(f"{role}_token" for role in config.ROLES) | tokenizer.special_tokens_map
    for name in ("model_max_length", "padding_side", "chat_template", "model_input_names"):
        fields[name] = getattr(tokenizer, name)
    settings = TextFile(Path(kind, config.CONFIG_FILE), json.dumps(fields).encode())
    return Files(main, {config.CONFIG_FILE: settings})
