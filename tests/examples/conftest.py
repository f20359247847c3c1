"""The examples share their models and tokenizers, and compile without LLVM's optimiser."""

import functools

import gpt2
import jax
import minilm
import pytest

from jaxops import text


@pytest.fixture(scope="package", autouse=True)
def _load_once():
    with pytest.MonkeyPatch.context() as patch:
        for module, name in (gpt2, "load"), (minilm, "load"), (text, "load_tokenizer"):
            patch.setattr(module, name, functools.cache(getattr(module, name)))
        yield


@pytest.fixture(autouse=True)
def _unoptimised(_quick_compiles):
    """Each program runs once, on a few tokens."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
