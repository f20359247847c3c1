"""Ways to spend less on compiling, which is most of what these tests cost."""

import jax
import pytest

from jaxops.text.host import planner


@pytest.fixture
def unoptimised(_quick_compiles):
    """Skip LLVM's optimiser. Each kind of model still goes through it in test_hub_tokenizers."""
    if jax.default_backend() == "cpu":
        jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def smallest_chunks(monkeypatch):
    """Use the smallest chunks, whose program skips the search for repeats and compiles sooner."""
    for platform in planner.PREFERRED_SIZE:
        monkeypatch.setitem(planner.PREFERRED_SIZE, platform, planner.CHUNK_SIZES[0])


@pytest.fixture
def usual_chunks(monkeypatch):
    """Use the chunks of large calls on the CPU, so that short and long texts share a program."""
    size, size_for = planner.PREFERRED_SIZE["cpu"], planner.size_for
    monkeypatch.setattr(planner, "size_for", lambda length: max(size_for(length), size))
    monkeypatch.setattr(planner, "_MIN_PARALLEL_SIZE", size)
