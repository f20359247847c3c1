"""The example of `fuse` on a Flax block."""

import re
import runpy
import sys

import fuse_flax
import pytest


@pytest.mark.one_jax
def test_the_report_and_both_times_are_printed(capsys):
    fuse_flax.main(["--tokens", "8", "--width", "64"])
    printed = capsys.readouterr().out
    assert "causal mask, softmax" in printed
    assert re.search(r"before +[\d.]+ ms.*\nafter +[\d.]+ ms", printed)
    assert float(re.search(r"Largest difference: (\S+)", printed)[1]) < 1e-4


def test_without_flax_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax", None)
    with pytest.raises(SystemExit, match=r"\A.* -m pip install flax\Z"):
        runpy.run_path(fuse_flax.__file__)
