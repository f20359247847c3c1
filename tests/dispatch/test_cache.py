"""Trials on disk: reused by the next process, and harmless when they cannot be."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxops
from jaxops.dispatch.autotuning import cache, trial
from jaxops.dispatch.autotuning.trial import Trial
from tests.dispatch.contest import Contest, as_a_new_process, choice, on_launch, quick, raising

X = np.ones((8, 32), np.float32)


def trial_runs_in_a_new_process(x=X, **keywords):
    """Whether an op that nothing in memory knows of is measured. The kernel must win either way."""
    as_a_new_process()
    double = Contest("unlowerable", "wrong", "quick", **keywords)
    assert jaxops.explain(double, x).groups[0].implementation == "rival"
    return double.launched != [("quick", x.shape)]


def test_a_trial_is_reused_even_with_trials_off(monkeypatch):
    assert trial_runs_in_a_new_process()
    assert not trial_runs_in_a_new_process()
    monkeypatch.setenv("JAXOPS_TRIALS", "off")
    assert not trial_runs_in_a_new_process()


@pytest.mark.parametrize(
    "form",
    [
        raising("cuDNN is not detected"),
        raising("CUDA_ERROR_OUT_OF_MEMORY: loading module"),
        on_launch(raising("RESOURCE_EXHAUSTED: out of memory")),
    ],
    ids=["missing library", "CUDA error", "out of memory"],
)
def test_the_next_process_tries_again_what_failed_and_nothing_else(form):
    first = Contest("wrong", "unlucky", "middling", forms={"unlucky": form})
    choice(first, X)
    assert first.launched[-1][0] == "middling"
    first.launched.clear()
    choice(first, X)
    assert [name for name, _ in first.launched] == ["middling"]  # Once a process is enough.

    as_a_new_process()
    second = Contest("wrong", "unlucky", "middling", forms={"unlucky": quick})
    choice(second, X)
    assert [name for name, _ in second.launched] == ["unlucky", "unlucky"]


def test_the_next_process_goes_on_where_time_ran_out(monkeypatch):
    reached, released = threading.Event(), threading.Event()

    def stuck(x):
        reached.set()
        return released.wait(60) and quick(x)

    outcome = trial._Runner.outcome  # Time runs out when the second candidate is reached.
    first = Contest("middling", "late", forms={"late": stuck})
    with monkeypatch.context() as patch:
        patch.setattr(trial._Runner, "outcome", lambda self, _: reached.wait() and outcome(self, 0))
        choice(first, X)
    released.set()
    assert first.launched[-1][0] == "middling"

    as_a_new_process()
    second = Contest("middling", "late", forms={"late": quick})
    choice(second, X)
    assert [name for name, _ in second.launched] == ["late", "late"]


def test_the_key_has_the_call_and_every_version(monkeypatch, cache_folder):
    assert trial_runs_in_a_new_process()
    (path,) = cache_folder.iterdir()
    assert json.loads(path.read_text())["key"]["device"] == jax.devices()[0].device_kind

    assert trial_runs_in_a_new_process(X[:4])
    assert trial_runs_in_a_new_process(version=2)
    assert trial_runs_in_a_new_process(library_version=lambda: 91200)
    assert trial_runs_in_a_new_process(library_version=lambda: 91300)
    monkeypatch.setattr(jax, "__version__", "99.0")
    assert trial_runs_in_a_new_process()
    monkeypatch.setattr(cache, "_FORMAT", 99)
    assert trial_runs_in_a_new_process()


def test_the_key_of_an_activation_is_what_it_computes():
    def key(activation):
        jaxpr = jax.make_jaxpr(lambda x: jaxops.linear(x, x.T, activation=activation))(X)
        return repr([each.params["call"] for each in jaxpr.eqns if "call" in each.params][-1])

    assert key(jax.nn.gelu) == key(lambda y: jax.nn.gelu(y))
    assert " at 0x" not in key(jax.nn.gelu)
    assert key(lambda y: y * 0.1) != key(lambda y: y * 0.10000001)


def edited(**changes):
    return lambda stored: json.dumps(json.loads(stored) | changes).encode()


DAMAGE = {
    "empty": lambda stored: b"",
    "cut off": lambda stored: stored[: len(stored) // 2],
    "binary": lambda stored: bytes(range(256)),
    "a list": lambda stored: b"[]",
    "nested without end": lambda stored: b"[" * 100_000,
    "another call's": edited(key={}),
    "times that are no numbers": edited(seconds={"xla": "soon"}),
    "a time that is NaN": edited(seconds={"xla": 1.0, "rival 'broken'": float("nan")}),
    "no time for XLA": edited(seconds={"rival 'broken'": 1.0}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_no_trial(damage, cache_folder):
    path, key, found = cache_folder / "trial.json", {"call": "double"}, Trial({"xla": 1.0})
    cache._write(path, key, found)
    assert cache._read(path, key) == found
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert cache._read(path, key) is None


def test_a_damaged_file_is_measured_again_and_repaired(cache_folder):
    trial_runs_in_a_new_process()
    (path,) = cache_folder.iterdir()
    path.write_text("{")
    assert trial_runs_in_a_new_process()
    assert not trial_runs_in_a_new_process()


def test_a_cache_that_cannot_be_written_costs_one_trial_a_process(cache_folder):
    cache_folder.write_text("A file is in the way, which unlike permissions stops root too.")
    assert trial_runs_in_a_new_process()

    double = Contest("unlowerable", "wrong", "quick")
    jaxops.explain(double, X)
    assert double.launched == [("quick", X.shape)]


def test_a_reader_never_sees_half_of_what_others_write(cache_folder):
    path, key = cache_folder / "trial.json", {"call": "x" * 100_000}

    def write_and_read(number):
        cache._write(path, key, Trial({"xla": float(number)}))
        return cache._read(path, key)

    with ThreadPoolExecutor(8) as pool:
        assert None not in list(pool.map(write_and_read, range(1, 200)))
    assert list(cache_folder.iterdir()) == [path]
