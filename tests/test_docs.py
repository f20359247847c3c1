"""The code in the manual and in the docstrings runs, and says what is so."""

import doctest
import importlib
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.flax_nnx import nnx

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
# The blocks of the guide to adding an op are whole files, and `test_guide.py` runs those.
WITH_CODE = [
    page for page, text in PAGES.items() if "```python" in text and "adding-an-op" not in page
]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("jaxops/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.one_jax
@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.lagging] * ("nnx" in PAGES[p])) for p in WITH_CODE],
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "released" / "shards-v1", tmp_path / "shards")
    shutil.copytree(ROOT / "tests" / "released" / "shards-v2", tmp_path / "chat-shards")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    exec("\n".join(block for block in blocks if nnx or "nnx" not in block), {})


@pytest.mark.one_jax
@pytest.mark.parametrize("module", MODULES)
def test_docstrings(module):
    usual = {"jax": jax, "jnp": jnp, "np": np}
    failed, attempted = doctest.testmod(importlib.import_module(module), extraglobs=usual)
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
