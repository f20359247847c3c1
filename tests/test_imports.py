"""Imports go one way, and never into JAX's insides."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "pallas_kernels": [],
    "jaxops.devices": [],
    "jaxops.dispatch": ["jaxops.devices"],
    "jaxops.ops": ["jaxops.dispatch", "pallas_kernels"],
    "jaxops.fusion": ["jaxops.ops", "jaxops.dispatch"],
    "jaxops.batching": [],
    "jaxops.text": ["jaxops.batching"],
    "jaxops.corpus": ["jaxops.text", "jaxops.batching"],
    "jaxops.cli": ["jaxops", "pallas_kernels"],
}
FOR_ALL = (
    "jaxops._checks",
    "jaxops._disk_cache",
    "jaxops._fork",
    "jaxops._jax_compat",
    "jaxops._types",
)


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    allowed = tuple(f"{each}." for each in (package, *MAY_IMPORT[package], *FOR_ALL))
    paths = list(ROOT.joinpath(*package.split(".")).rglob("*.py"))
    assert paths
    assert not [
        (path.name, name)
        for path in paths
        for name in imported_by(path)
        if name.startswith(("jaxops", "pallas_kernels", "jax._src"))
        and not f"{name}.".startswith(allowed)
    ]


def test_a_plain_import_reaches_every_subpackage_and_starts_no_backend():
    program = """
import sys, jax, jaxops
from jax._src import xla_bridge
assert "jaxops.text" not in sys.modules and "text" in dir(jaxops)
assert jaxops.text.encode and jaxops.batching.pad and jaxops.corpus.Corpus
assert jaxops.devices.configure and jaxops.flax.attention_fn
assert not hasattr(jaxops, "txet") and not xla_bridge.backends_are_initialized()
print(jaxops.__version__)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", done.stdout)
