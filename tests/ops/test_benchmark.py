"""The benchmark command, on tiny shapes. No time is asserted."""

import dataclasses
import functools
import json

import jax
import pytest

from benchmarks import eager, ops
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
