import jax
import pytest


@pytest.fixture
def x64():
    """Set globally: the interpreter's threads would not see `with jax.enable_x64()`."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture(autouse=True)
def _no_races(capsys):
    """JAX 0.11.2's interpreter only prints a race; later ones raise."""
    yield
    printed = capsys.readouterr().out
    assert "RACE DETECTED" not in printed, printed
