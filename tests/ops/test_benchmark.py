"""The benchmark command, on tiny shapes. No time is asserted."""

import dataclasses
import functools
import json
import types

import jax
import pytest

from benchmarks import eager, ops, timing
from benchmarks.__main__ import main


def tiny_cases(on_cpu=True):
    *_, masked = ops.softmax_cases(4, 16)
    *_, product = ops.linear_cases(4, 16, 8)
    return [masked, product]


def test_ops_are_compared_printed_and_written(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(ops, "cases", tiny_cases)
    monkeypatch.setattr("benchmarks.timing._BURST_SECONDS", 1e-9)
    main(["--json", str(tmp_path / "results.json")])

    results = json.loads((tmp_path / "results.json").read_text())
    assert results["machine"]["jax"] == jax.__version__
    assert [row["pass"] for row in results["ops"]] == ["forward", "gradient"] * len(tiny_cases())
    assert all(
        row["speedup"] == pytest.approx(row["plain ms"] / row["jaxops ms"])
        for row in results["ops"]
    )
    assert capsys.readouterr().out.count("| rms_norm_linear ") == 2


@pytest.mark.parametrize("on_cpu", [True, False])
def test_each_case_has_rivals_of_one_type(on_cpu):
    for case in ops.cases(on_cpu):
        arrays = jax.eval_shape(functools.partial(ops.random_arrays, case, "bfloat16"))
        assert jax.eval_shape(case.ours, *arrays) == jax.eval_shape(case.plain, *arrays)


def test_an_eager_comparison_gives_the_ratio_of_its_times(monkeypatch):
    monkeypatch.setattr("benchmarks.timing._BURST_SECONDS", 1e-9)
    row = eager.compare(tiny_cases()[1], "float32")
    assert row["speedup"] == pytest.approx(row["plain us"] / row["jaxops us"])


def test_rivals_that_disagree_are_not_timed():
    wrong = dataclasses.replace(tiny_cases()[1], ours=lambda x, scale, weight: x @ weight)
    with pytest.raises(AssertionError, match="differ"):
        ops.run([wrong])
    with pytest.raises(AssertionError, match="differ"):
        eager.compare(wrong, "float32")


def spinning_contenders(monkeypatch, spin):
    """Two calls of 50 ms on a simulated clock. One halves the other's speed for `spin` seconds."""
    clock = types.SimpleNamespace(now=0.0, used=0.0, spins_until=0.0)

    def sleep(seconds):
        clock.used += min(max(clock.spins_until - clock.now, 0), seconds)
        clock.now += seconds

    def spinner():
        clock.now += 0.05
        clock.spins_until = clock.now + spin

    def other():
        clock.now += 0.1 if clock.now < clock.spins_until else 0.05

    clocks = {"perf_counter": lambda: clock.now, "process_time": lambda: clock.used}
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(sleep=sleep, **clocks))
    return {"spinner": spinner, "other": other}


def test_threads_that_spin_after_a_call_are_waited_for(monkeypatch):
    contenders = spinning_contenders(monkeypatch, spin=0.25)
    assert timing.time_interleaved(contenders)["other"] == pytest.approx(0.1)
    settled = timing.time_interleaved(contenders, settle=True)
    assert settled == pytest.approx({"spinner": 0.05, "other": 0.05})


def test_threads_that_never_stop_spinning_are_an_error(monkeypatch):
    with pytest.raises(RuntimeError, match="threads are still busy"):
        timing.time_interleaved(spinning_contenders(monkeypatch, spin=1e9), settle=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "tokenizer"], "needs at least one text file"),
        (["missing.txt"], "missing.txt is not a file"),
        (["--json", "missing/results.json"], "a folder that exists"),
    ],
)
def test_bad_arguments_fail_before_the_run(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
