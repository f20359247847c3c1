import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def compile_quickly():
    """These tests compile hundreds of tiny programs, where LLVM's optimiser is half the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
