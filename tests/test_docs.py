"""The Python blocks of these pages run, in order, with their assertions."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.one_jax
@pytest.mark.parametrize(
    "page", ["README.md", "docs/text.md", "docs/attention.md", "docs/devices.md", "docs/fusion.md"]
)
def test_the_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
