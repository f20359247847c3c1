import os

import jax
import pytest

from jaxops.corpus import streams, tokenizing, writer


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """A few documents a batch and a save after each, so that small files take every path."""
    monkeypatch.setattr(tokenizing, "batch_bytes", lambda device: 300)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 100)
    monkeypatch.setattr(writer, "SAVE_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Only a power cut could tell.


@pytest.fixture(autouse=True)
def _unoptimised(_quick_compiles):
    """Each tokenizer here runs on a few bytes."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
