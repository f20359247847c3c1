"""The examples in the manual and in the docstrings run, and say what is so."""

import doctest
import re
from pathlib import Path

import pytest

from jaxops.batching import batcher, grouping, packing, padding, ragged


def test_the_manual():
    manual = Path(__file__).parents[2] / "docs" / "batching.md"
    blocks = re.findall(r"```python\n(.*?)```", manual.read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("module", [batcher, grouping, packing, padding, ragged])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed
