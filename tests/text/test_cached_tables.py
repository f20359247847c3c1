"""`load_tokenizer` with the cache on, and a second run that neither builds nor compiles."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxops import _disk_cache, text
from jaxops.text.host import chunks
from jaxops.text.load import api
from tests.text.reference import BERT, GPT2

pytestmark = pytest.mark.usefixtures("unoptimised")

T5 = "google-t5/t5-small"


@pytest.fixture
def builds(store, monkeypatch):
    """The recipes that were built, and so did not come from the cache."""
    recipes, build = [], api.build
    monkeypatch.setattr(api, "build", lambda recipe: recipes.append(recipe) or build(recipe))
    return recipes


def write_tokenizer(folder, *tokens):
    model = {"type": "WordLevel", "vocab": {t: i for i, t in enumerate(tokens)}, "unk_token": "?"}
    description = {"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


def test_a_cached_tokenizer_is_the_one_that_was_built(builds, tmp_path):
    built = text.load_tokenizer(folder := write_tokenizer(tmp_path / "a", "?", "a", "b"))
    cached = text.load_tokenizer(shutil.copytree(folder, tmp_path / "b"))
    assert len(builds) == 1
    jax.tree.map(np.testing.assert_array_equal, built, cached)
    assert text.tokenize(cached, ["b a"]).ids.tolist() == [[2, 1]]
    assert cached.with_tokens(["c"]).token_to_id("c") == 3


def test_a_change_of_a_file_or_an_option_builds_again(builds, tmp_path):
    folder = write_tokenizer(tmp_path / "a", "?", "a", "b")
    assert text.load_tokenizer(folder).token_to_id("a") == 1
    assert text.load_tokenizer(write_tokenizer(folder, "?", "b", "a")).token_to_id("a") == 2
    assert text.load_tokenizer(folder, pad_token="a").pad_id == 2
    (folder / "tokenizer_config.json").write_text('{"pad_token": "b"}')
    assert text.load_tokenizer(folder).pad_id == 1
    (folder / "chat_template.jinja").write_text("{{ 1 }}")
    assert text.load_tokenizer(folder).chat_template == "{{ 1 }}"
    assert len(builds) == 5


def test_a_cached_load_warns_as_the_first_did(builds, tmp_path):
    def warnings_of(folder):
        with pytest.warns(UserWarning) as caught:  # noqa: PT030
            text.load_tokenizer(folder)
        return [str(each.message).replace(str(folder), "FOLDER") for each in caught]

    folder = write_tokenizer(tmp_path / "a", "?")
    (folder / "tokenizer_config.json").write_text('{"padding_side": "top"}')
    assert warnings_of(folder) == (expected := warnings_of(folder))
    assert len(builds) == 1
    assert warnings_of(shutil.copytree(folder, tmp_path / "b")) == expected


def test_a_damaged_or_switched_off_cache_costs_a_build(builds, store, tmp_path, monkeypatch):
    text.load_tokenizer(folder := write_tokenizer(tmp_path / "a", "?", "a"))
    (entry,) = store.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [text.load_tokenizer(folder).vocab_size for _ in range(2)] == [2, 2]
    assert len(builds) == 2
    monkeypatch.setenv("JAXOPS_TOKENIZER_CACHE", "0")
    text.load_tokenizer(folder)
    assert len(builds) == 3


SECOND_RUN = """
import pickle, sys, jax
from jaxops import _disk_cache, text
from jaxops.text.host import programs
from jaxops.text.load import api

api.build = programs.Programs._compile = None
first, *others = map(text.load_tokenizer, sys.argv[1:])
for tokenizer in first, pickle.load(sys.stdin.buffer):
    print(text.tokenize(tokenizer, ["Hello, world"]).ids.tolist())
    jax.clear_caches()
for tokenizer in others:
    print(_disk_cache.entry_name("test", jax.tree.structure(tokenizer._pipeline)))
assert "huggingface_hub.file_download" not in sys.modules
"""


def test_a_second_run_and_a_spawned_worker_neither_build_nor_compile(store, monkeypatch):
    """Of BERT and T5 it only shows that their programs have the same key in another process."""
    monkeypatch.setattr(chunks, "_programs", chunks._programs.__wrapped__)  # None is in memory.
    first, *others = map(text.load_tokenizer, (GPT2, BERT, T5))
    text.tokenize(first, [""])
    unoptimised = str(jax.config.values["jax_disable_most_optimizations"])
    done = subprocess.run(
        [sys.executable, "-c", SECOND_RUN, GPT2, BERT, T5],
        input=pickle.dumps(first),
        capture_output=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": unoptimised},
    )
    assert done.returncode == 0, done.stderr.decode()
    keys = [_disk_cache.entry_name("test", jax.tree.structure(each._pipeline)) for each in others]
    assert done.stdout.decode().splitlines() == [*["[[15496, 11, 995]]"] * 2, *keys]
