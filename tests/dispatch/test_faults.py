"""Candidates that hang, crash the process or break the device."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

import jaxops
from jaxops.dispatch.autotuning import markers, trial
from tests.dispatch.contest import (
    Contest,
    X,
    as_a_new_process,
    choice,
    on_launch,
    only_trial,
    quick,
    raising,
)

PROGRAM = """
import os, threading
from jaxops.dispatch.autotuning import trial
from tests.dispatch.contest import Contest, choice, on_launch
trial._HANG_SECONDS = 0.1
contest = Contest("bad", "quick", forms={{"bad": {form}}})
print(choice(contest))
"""


def run_program(form):
    command = [sys.executable, "-c", PROGRAM.format(form=form)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)


def assert_the_next_process_skips_it(cache_folder, monkeypatch):
    monkeypatch.setattr(markers, "_ABANDONED_SECONDS", 0)
    (marker,) = cache_folder.glob("*.launched")
    assert marker.read_text() == "rival 'bad'\n"

    as_a_new_process()
    contest = Contest("bad", "quick", forms={"bad": quick})
    (group,) = jaxops.tune(contest, X).groups
    assert group.implementation == "rival", group.reason
    assert {name for name, _ in contest.launched} == {"quick"}

    marker.unlink()
    jaxops.tune(contest, X)
    assert "rival 'bad'" in only_trial().seconds


def test_a_hung_kernel_is_reported_and_the_process_can_exit(cache_folder, monkeypatch):
    done = run_program("on_launch(threading.Event().wait)")
    assert done.returncode == 0, done.stderr
    assert "('xla', \"no kernel passed autotuning: rival 'bad' did not finish" in done.stdout
    assert "the kernel rival 'bad' has not finished" in done.stderr
    assert_the_next_process_skips_it(cache_folder, monkeypatch)


def test_a_kernel_that_kills_the_process_does_so_once(cache_folder, monkeypatch):
    assert run_program("on_launch(lambda: os._exit(7))").returncode == 7
    assert_the_next_process_skips_it(cache_folder, monkeypatch)


def test_a_kernel_that_kills_the_compiler_does_so_twice(cache_folder, monkeypatch, caplog):
    """The first time, the process may just have been killed while it compiled."""
    assert [run_program("lambda x: os._exit(7)").returncode for _ in range(2)] == [7, 7]
    monkeypatch.setattr(markers, "_ABANDONED_SECONDS", 0)
    contest = Contest("bad", "quick", forms={"bad": quick})
    assert choice(contest)[0] == "rival"
    assert {name for name, _ in contest.launched} == {"quick"}
    assert "skips the kernel rival 'bad', which hung or crashed" in caplog.text


@pytest.mark.parametrize("known", [True, False], ids=["a known error", "a broken device"])
def test_a_sticky_fault_is_raised_with_the_way_out(known, cache_folder, monkeypatch):
    form = on_launch(raising("CUDA_ERROR_ILLEGAL_ADDRESS" if known else "something new"))
    with monkeypatch.context() as patch:
        patch.setattr(trial, "_still_works", lambda: known)
        with pytest.raises(RuntimeError, match=r"double\(x: .* rival 'bad' .*JAXOPS_TRIALS=0"):
            Contest("bad", "quick", forms={"bad": form})(X)
    assert_the_next_process_skips_it(cache_folder, monkeypatch)


def test_a_trusted_kernel_that_crashed_is_not_trusted_again(monkeypatch):
    form = on_launch(raising("CUDA_ERROR_LAUNCH_FAILED"))
    with pytest.raises(trial.DeviceFault):
        choice(Contest("bad", forms={"bad": form}, trusted=True))
    monkeypatch.setattr(markers, "_ABANDONED_SECONDS", 0)
    monkeypatch.setenv("JAXOPS_TRIALS", "0")
    implementation, reason = choice(Contest("bad", forms={"bad": quick}, trusted=True))
    assert implementation == "xla"
    assert "hung or crashed in earlier autotuning (delete" in reason


def test_no_trial_starts_behind_a_hung_kernel_and_one_that_ends_is_forgiven(
    cache_folder, monkeypatch
):
    monkeypatch.setattr(trial, "_HANG_SECONDS", 0.1)
    released, other = threading.Event(), Contest("quick")
    stuck = Contest("stuck", xla=quick, forms={"stuck": on_launch(lambda: released.wait(60))})
    try:
        with pytest.warns(RuntimeWarning, match="has not finished"):
            jaxops.tune(stuck, X)
        assert "an earlier kernel is still running" in choice(other)[1]
    finally:
        released.set()
    as_a_new_process()
    assert not list(cache_folder.glob("*.launched"))
    assert choice(other)[0] == "rival"


@pytest.mark.parametrize("has_hung", [False, True])
def test_a_long_launch_elsewhere_counts_as_a_fault_only_once_it_has_hung(
    has_hung, tmp_path, monkeypatch
):
    monkeypatch.setattr(markers, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(markers, "_ABANDONED_SECONDS", 0.2 if has_hung else 60)
    shared = markers.Markers(tmp_path / "trial.json")
    marker = shared.place("rival 1", "launched", lambda: has_hung)
    assert (shared.why_skipped("rival 1") is not None) == has_hung
    marker.remove()
    assert not list(tmp_path.iterdir())


def test_a_cache_folder_that_cannot_be_entered_costs_no_kernel(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "glob", refuse)
    assert choice(Contest("quick"))[0] == "rival"
    monkeypatch.setenv("JAXOPS_TRIALS", "0")
    assert choice(Contest("quick", trusted=True, version=2))[0] == "rival"
