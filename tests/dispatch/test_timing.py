"""Chains of calls, which keep Python's time out of a short kernel's. No time is asserted."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxops
from jaxops.dispatch import measurements, timing, trial
from tests.dispatch.contest import Contest

X = np.arange(16, dtype=np.float32).reshape(4, 4)


def test_a_chain_makes_each_of_its_calls():
    chain = jax.jit(timing.chained(lambda x: x @ x, links=3))
    np.testing.assert_array_equal(chain(X), [X @ X] * 3)
    text = chain.lower(X).as_text()
    assert (text.count("call @"), text.count("optimization_barrier")) == (3, 2)


@pytest.mark.parametrize(
    ("platform", "seconds", "links"),
    [("gpu", 2e-5, timing.MOST_LINKS), ("gpu", 1e-3, 1), ("cpu", 2e-5, 1)],
)
def test_only_short_calls_on_an_accelerator_are_chained(platform, seconds, links, monkeypatch):
    monkeypatch.setattr(timing, "time_in_turns", lambda each, *_: dict.fromkeys(each, seconds))
    assert timing.links_for(print, [], SimpleNamespace(platform=platform)) == links


def test_a_trial_of_chains_checks_them_and_records_single_calls(monkeypatch):
    def a_second_a_call(chains, operands):
        return {name: float(len(chain(*operands))) for name, chain in chains.items()}

    monkeypatch.setattr(trial, "links_for", lambda *_: 4)
    monkeypatch.setattr(trial, "time_in_turns", a_second_a_call)
    jaxops.tune(Contest("wrong", "quick"), X)

    (found,) = measurements.snapshot().values()
    assert found.seconds == {"xla": 1.0, "rival 'quick'": 1.0}
    assert list(found.rejections) == ["rival 'wrong'"]
