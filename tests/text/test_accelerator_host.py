"""The host's side of `tokenize` for an accelerator, which runs on the CPU where there is none."""

import pytest

from jaxops.text.host import chunks
from tests.text.reference import GPT2, assert_same, hub


@pytest.mark.one_jax
def test_results_that_come_in_slices_are_put_together(monkeypatch):
    monkeypatch.setattr(chunks, "_platform_of", lambda device: "other")
    monkeypatch.setattr(chunks, "_program", chunks._program.__wrapped__)
    monkeypatch.setattr(chunks, "_SLICE", 1 << 12)
    assert_same(*hub(GPT2), decode=False)
