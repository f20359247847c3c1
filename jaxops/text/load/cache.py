"""Keeping built tables on disk, which makes loading the same files again many times faster."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxops import _disk_cache
from jaxops.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxops.text.load.api import Recipe


def restore_or_build(recipe: "Recipe", build: Callable[["Recipe"], Tokenizer]) -> Tokenizer:
    """`build(recipe)`, from the cache if it is there. Its warnings are stored with it."""
    if not _disk_cache.is_enabled():
        return build(recipe)
    name, path = _disk_cache.entry_name("tables", recipe.key()), recipe.files.main.path

    def restore(tokenizer: Tokenizer, built_from: Path) -> Tokenizer | None:
        if tokenizer._settings.warnings and built_from != path:  # They can name the folder.
            return None
        return _with_recipe(tokenizer, recipe)

    if (restored := _disk_cache.read(name, restore)) is not None:
        return restored
    built = build(recipe)
    # The recipe holds the files' bytes, which whoever finds the entry has just read.
    _disk_cache.write(name, lambda: (_with_recipe(built, None), path))
    return built


def _with_recipe(tokenizer: Tokenizer, recipe: Any) -> Tokenizer:
    settings = dataclasses.replace(tokenizer._settings, recipe=recipe)
    return dataclasses.replace(tokenizer, _settings=settings)
