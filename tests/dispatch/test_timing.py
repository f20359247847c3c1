"""Chains of calls, which keep Python's time out of a short kernel's. No time is asserted."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxops
from jaxops.dispatch.autotuning import timing
from tests.dispatch.contest import Contest, only_trial

X = np.arange(16, dtype=np.float32).reshape(4, 4)


def test_a_chain_makes_each_of_its_calls():
    chain = jax.jit(timing.chained(lambda x: x @ x))
    np.testing.assert_array_equal(chain([X], [X], [X]), [X @ X] * 3)
    text = chain.lower([X], [X], [X]).as_text()
    assert (text.count("call @"), text.count("optimization_barrier")) == (3, 2)


@pytest.mark.parametrize(
    ("platform", "seconds", "chain_length"),
    [("gpu", 2e-5, timing.CHAIN_LENGTH), ("gpu", 1e-3, 1), ("cpu", 2e-5, 1)],
)
def test_only_short_calls_on_an_accelerator_are_chained(
    platform, seconds, chain_length, monkeypatch
):
    monkeypatch.setattr(timing, "time_in_turns", lambda each, *_: dict.fromkeys(each, seconds))
    assert timing.chain_length_for(print, [], SimpleNamespace(platform=platform)) == chain_length


def test_a_trial_of_chains_checks_them_and_records_single_calls(monkeypatch):
    monkeypatch.setattr(timing, "chain_length_for", lambda *_: 4)
    monkeypatch.setattr(timing, "time_in_turns", lambda each, *_: dict.fromkeys(each, 4.0))
    jaxops.tune(Contest("wrong", "quick"), X)

    assert only_trial().seconds == {"xla": 1.0, "rival 'quick'": 1.0}
    assert list(only_trial().rejections) == ["rival 'wrong'"]


def test_a_trial_times_the_weights_of_a_linear_op_cold():
    jaxpr = jax.make_jaxpr(lambda x: jaxops.layer_norm_linear(x, x[0], None, x, residual=x))(X)
    (call,) = (each.params["call"] for each in jaxpr.eqns if "call" in each.params)
    assert [call.names[at] for at in call.weight_positions] == ["weight", "scale"]


def addresses_of_calls(platform, monkeypatch, **keywords):
    """Where the input and the 1 KiB weight of each of 40 successive calls lie in memory."""
    monkeypatch.setattr(timing, "_COLD_BYTES", 16 << 10)
    operands = jax.device_put([np.ones((2, 16), np.float32), np.eye(16, dtype=np.float32) * 3])
    device = SimpleNamespace(platform=platform)
    monkeypatch.setattr(timing, "chain_length_for", lambda *_: 4)
    workload = timing.Workload.of(jax.numpy.matmul, operands, device, weights=[1], **keywords)
    np.testing.assert_array_equal(workload.compile(jax.numpy.matmul)(), np.full((2, 16), 3))

    calls = []
    program = workload.program(lambda *operands: calls.extend(operands) or [None])
    while len(calls) < 40:
        program()
    return ([call[at].unsafe_buffer_pointer() for call in calls] for at in range(2))


def test_a_weight_is_read_again_only_after_more_than_a_cache_of_others(monkeypatch):
    inputs, weights = addresses_of_calls("gpu", monkeypatch)
    assert len(set(inputs)) == 1
    assert all(len(set(weights[start : start + 17])) == 17 for start in range(23))


def test_copies_of_a_weight_stay_within_the_spare_memory_and_off_the_cpu(monkeypatch):
    assert len(set(list(addresses_of_calls("gpu", monkeypatch, spare_bytes=6 << 10))[1])) == 4
    assert len(set(list(addresses_of_calls("cpu", monkeypatch))[1])) == 1
