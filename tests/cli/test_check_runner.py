"""The runner: whatever a candidate does is one outcome, and nothing runs beside a timing."""

import os
import time

import pytest

from jaxops.cli.check import runner
from jaxops.cli.check.runner import LISTING, TIMING, Outcome, Runner
from tests.cli.fake_tasks import FakeTask

pytestmark = pytest.mark.one_jax


def run(tasks, workers=2, **options):
    reported = {}
    made = Runner(reported.__setitem__, workers, timeout=120, **options)
    made.run(tasks)
    return made, reported


def test_a_failure_costs_one_outcome(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_CHECK_SECONDS", 3)
    names = "first", "crashes", "raises", "hangs", "declines", "is wrong", "last"
    made, reported = run([FakeTask(("a", "1"), names, tmp_path / "diary")])

    assert reported == made.outcomes
    first, crash, error, hang, refusal, wrong, last = (reported["a", "1", name] for name in names)
    assert (first.status, wrong.status, last.status) == ("ok", "WRONG", "ok")
    assert (crash.status, crash.note) == ("CRASHED", "Killed: illegal | address")
    assert (error.status, error.note) == ("FAILED", "NotImplementedError: no lowering rule")
    assert "Traceback" in error.log
    assert (hang.status, hang.note) == ("TIMEOUT", "no answer in 3 s")
    assert refusal == Outcome("declined", "no such card")
    assert list(reported["a", "1", TIMING].figures["seconds"]) == ["xla", "first", "last"]
    with pytest.raises(ProcessLookupError):
        os.kill(last.figures["pid"], 0)


def test_each_kernel_has_a_process_and_is_timed_alone_in_order(tmp_path):
    diary = tmp_path / "diary"
    keys = ("a", "1"), ("a", "2"), ("b", "1"), ("c", "1")
    _, reported = run([FakeTask(key, ("x", "y"), diary) for key in keys])

    a1, a2, b, c = (reported[(*key, "x")].figures["pid"] for key in keys)
    assert a1 == a2
    assert len({a1, b, c, os.getpid()}) == 4
    events = diary.read_text().splitlines()
    first = events.index("a: start timing")
    timings = [f"{kernel}: {edge} timing" for kernel in "aab" for edge in ("start", "stop")]
    assert events[first : first + 6] == timings
    assert all(event.startswith("c") for event in events[first + 6 :])


def test_only_what_is_missing_runs(tmp_path):
    diary = tmp_path / "diary"
    known = {
        ("a", "1", LISTING): Outcome("ok", figures={"candidates": dict.fromkeys(["x", "y", "z"])}),
        ("a", "1", "x"): Outcome("ok"),
        ("a", "1", "y"): Outcome("CRASHED"),
        ("b", "1", LISTING): Outcome("FAILED"),
    }
    tasks = [FakeTask((kernel, "1"), ("x", "y", "z"), diary) for kernel in "ab"]
    made, reported = run(tasks, outcomes=known)

    assert list(reported) == [("a", "1", "z"), ("a", "1", TIMING)]
    assert list(reported["a", "1", TIMING].figures["seconds"]) == ["xla", "x", "z"]
    assert "a: compile x" in diary.read_text()  # Before timing, while others would compile too.
    assert all(map(made.is_finished, tasks))


def test_a_step_that_the_deadline_cuts_off_has_no_outcome(tmp_path):
    task = FakeTask(("a", "1"), ("hangs",), tmp_path / "diary")
    made, reported = run([task], deadline=time.monotonic() + 4)
    assert set(reported) <= {("a", "1", LISTING)}
    assert not made.is_finished(task)


def test_slow_checks_leave_time_for_timing_and_then_go_on(tmp_path, monkeypatch):
    now, steps = [0.0], []

    def report(step, outcome):
        steps.append(step[1:])
        now[0] += 600 * (step[1:] == ("2", "x"))

    monkeypatch.setattr(runner, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    tasks = [FakeTask(("a", case), ("x", "y"), tmp_path / "diary") for case in "12"]
    Runner(report, workers=1, timeout=120, deadline=1000).run(tasks)
    assert steps[-4:] == [("2", "x"), ("1", TIMING), ("2", "y"), ("2", TIMING)]
