import collections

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


def pytest_terminal_summary(terminalreporter):
    """Say how much of the sweep was done, and where."""
    counts = collections.Counter()
    for report in terminalreporter.stats.get("passed", []):
        for name, value in report.user_properties:
            if name.startswith("candidates of"):
                counts[name] += value
    for name, count in sorted(counts.items()):
        terminalreporter.write_line(f"{count:4} {name}")
    if counts:
        terminalreporter.write_line(f"{counts.total():4} candidates agreed with float64")
