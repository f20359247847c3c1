"""Measured dispatch, with real competing implementations."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.dispatch.contest import Contest, X, as_a_new_process, choice, only_trial, quick, slow


def test_the_fastest_of_those_that_are_right_wins():
    double = Contest("wrong", "broken", "middling", "nan", "quick")
    np.testing.assert_array_equal(jax.jit(double)(X), 2 * X)

    assert double.launched[-1] == ("quick", X.shape)
    assert choice(double)[0] == "rival"
    assert set(only_trial().seconds) == {"xla", "rival 'middling'", "rival 'quick'"}
    rejections = only_trial().rejections
    assert "is off by" in rejections["rival 'wrong'"]
    assert "is off by inf" in rejections["rival 'nan'"]
    assert "ptxas fell over" in only_trial().failures["rival 'broken'"]


@pytest.mark.parametrize(
    ("contest", "reason"),
    [
        (lambda: Contest("slow", xla=quick), "no kernel was clearly faster"),
        (lambda: Contest("wrong"), "no kernel passed autotuning: rival 'wrong' is off by"),
        (lambda: Contest("broken"), "failed with RuntimeError: ptxas fell over"),
        (
            lambda: Contest("quick", why_unsupported=lambda x: "too odd"),
            "rival does not support the call: too odd",
        ),
        (lambda: Contest("quick", why_unsupported=lambda x: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_xla_stays_unless_a_kernel_is_right_and_faster(contest, reason):
    double = contest()
    np.testing.assert_array_equal(double(X), 2 * X)
    assert choice(double)[0] == "xla"
    assert reason in choice(double)[1]


def test_a_slower_kernel_is_timed_and_not_chosen():
    double = Contest("slower", xla=lambda x: slow(x, steps=500), forms={"slower": slow})
    assert choice(double)[0] == "xla"
    assert only_trial().seconds["rival 'slower'"] > only_trial().seconds["xla"]


@pytest.mark.parametrize(("seconds", "winner"), [(1.01, "xla"), (0.98, "xla"), (0.96, "rival")])
def test_a_kernel_must_be_three_percent_faster(seconds, winner, monkeypatch):
    times = {"xla": 1.0, "rival 'quick'": seconds}
    monkeypatch.setattr("jaxops.dispatch.autotuning.timing.time_in_turns", lambda *_: times)
    assert choice(Contest("quick"))[0] == winner


def test_a_trial_runs_once_on_the_shape_after_vmap_from_inside_any_trace():
    double = Contest("wrong", "quick")

    def function(x):
        return jax.lax.scan(lambda x, _: (jax.vmap(double, 1, 1)(x), None), x, length=2)[0]

    np.testing.assert_array_equal(jax.jit(function)(X.reshape(2, 4, 32)), 4 * X.reshape(2, 4, 32))
    np.testing.assert_array_equal(function(X.reshape(2, 4, 32)), 4 * X.reshape(2, 4, 32))
    assert [shape for form, shape in double.launched if form == "wrong"] == [(4, 2, 32)]


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
class TestOnAMesh:
    def sharded(self, spec, axis_type):
        mesh = jax.make_mesh((4,), ("devices",), axis_types=(axis_type,))
        return jax.device_put(X, NamedSharding(mesh, spec))

    def test_explicit_axes_are_tried_on_a_shard(self):
        double, x = Contest("quick"), self.sharded(P("devices"), AxisType.Explicit)
        with jax.set_mesh(x.sharding.mesh):
            np.testing.assert_array_equal(jax.jit(double)(x), 2 * X)
        assert double.launched == [("quick", (2, 32))] * 2

    def test_pmap_is_tried_on_a_shard(self):
        double = Contest("quick")
        np.testing.assert_array_equal(
            jax.pmap(double)(X.reshape(4, 2, 32)), 2 * X.reshape(4, 2, 32)
        )
        assert double.launched == [("quick", (2, 32))] * 2

    def test_a_split_reduction_gets_no_trial(self):
        double, x = Contest("quick"), self.sharded(P(None, "devices"), AxisType.Explicit)
        assert "the reduced axis is sharded" in choice(double, x)[1]
        assert not double.launched


class TestATrustedKernel:
    def test_is_taken_where_trials_are_off(self, monkeypatch):
        monkeypatch.setenv("JAXOPS_TRIALS", "0")
        double = Contest("quick", trusted=True)
        assert choice(double)[0] == "rival"
        assert "taken without timing, since JAXOPS_TRIALS" in choice(double)[1]
        np.testing.assert_array_equal(double(X), 2 * X)

    def test_is_taken_where_a_trial_would_not_fit(self, monkeypatch):
        monkeypatch.setattr("jaxops.dispatch.autotuning.trial._bytes_allowed", lambda device: 100)
        implementation, reason = choice(Contest("quick", trusted=True))
        assert (implementation, "MiB, and may take" in reason) == ("rival", True)

    def test_is_not_taken_if_it_does_not_compile(self, monkeypatch):
        monkeypatch.setenv("JAXOPS_TRIALS", "0")
        double = Contest("broken", trusted=True)
        np.testing.assert_array_equal(double(X), 2 * X)
        assert "rival 'broken' failed with RuntimeError: ptxas fell over" in choice(double)[1]

    @pytest.mark.parametrize("form", ["wrong", "slow"])
    def test_is_not_taken_once_it_has_lost_a_trial(self, form, monkeypatch):
        assert choice(Contest(form, xla=quick, trusted=True))[0] == "xla"
        as_a_new_process()
        monkeypatch.setenv("JAXOPS_TRIALS", "0")
        assert choice(Contest(form, xla=quick, trusted=True))[0] == "xla"

    def test_is_not_exported(self):
        exported = jax.export.export(jax.jit(Contest("quick", trusted=True)))(X)
        assert "sine" in exported.mlir_module()


def test_an_export_ignores_a_kernel_that_won():
    double = Contest("quick")
    assert choice(double)[0] == "rival"
    assert "sine" in jax.export.export(jax.jit(double))(X).mlir_module()


def test_with_trials_off_only_tune_measures_and_compiled_functions_choose_again(monkeypatch):
    monkeypatch.setenv("JAXOPS_TRIALS", "0")
    double = Contest("quick")
    compiled = jax.jit(double)
    compiled(X)
    assert "JAXOPS_TRIALS" in choice(double)[1]
    assert not double.launched

    assert jaxops.tune(double, X).groups[0].implementation == "rival"
    double.launched.clear()
    np.testing.assert_array_equal(compiled(X), 2 * X)
    assert double.launched == [("quick", X.shape)]

    jaxops.tune(double, X)  # Nothing new is learnt, so nothing is compiled again.
    double.launched.clear()
    compiled(X)
    assert not double.launched


def test_a_name_starts_no_trial_but_takes_the_best_configuration_of_one():
    double = Contest("slow", "quick", xla=quick)

    def named(x):
        return double(x, "rival")

    assert choice(named) == ("rival", "asked for by name")
    assert double.launched == [("slow", X.shape)]
    jaxops.tune(named, X)
    assert choice(named)[0] == "rival"
    assert double.launched[-1][0] == "quick"


def test_a_trial_stops_at_its_deadline_and_tune_finishes_it(monkeypatch):
    released = threading.Event()
    forms = {"stuck": lambda x: released.wait(60) and quick(x)}
    double = Contest("stuck", "quick", forms=forms)

    monkeypatch.setenv("JAXOPS_TRIAL_SECONDS", "0.2")
    try:
        assert choice(double) == ("xla", "no kernel passed autotuning: autotuning ran out of time")
    finally:
        released.set()
    assert jaxops.tune(double, X).groups[0].implementation == "rival"
    assert set(only_trial().seconds) == {"xla", "rival 'stuck'", "rival 'quick'"}


def test_a_trial_that_would_not_fit_allocates_nothing_and_is_not_stored(cache_folder):
    double = Contest("quick")
    huge = jax.ShapeDtypeStruct((2**20, 2**18), jnp.float32)
    assert "MiB, and may take" in choice(double, huge)[1]
    assert not double.launched
    assert not cache_folder.exists()


@pytest.mark.parametrize(
    ("name", "value"),
    [("JAXOPS_TRIALS", "never"), ("JAXOPS_TRIAL_SECONDS", "-1"), ("JAXOPS_TRIAL_SECONDS", "3s")],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'"):
        choice(Contest("quick"))
