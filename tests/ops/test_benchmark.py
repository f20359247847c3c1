"""The benchmark command, on tiny shapes. No time is asserted."""

import dataclasses
import json

import jax
import pytest

from benchmarks import ops
from benchmarks.__main__ import main


def tiny_cases(on_cpu=True):
    return [*ops._softmax_cases(4, 16), *ops._norm_cases(4, 16), *ops._linear_cases(4, 16, 8)]


def test_every_op_is_compared_printed_and_written(monkeypatch, tmp_path, capsys):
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


def test_rivals_that_disagree_are_not_timed():
    wrong = dataclasses.replace(tiny_cases()[0], ours=lambda x: 1.1 * jax.nn.softmax(x))
    with pytest.raises(AssertionError, match="differ"):
        ops.run([wrong])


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
