"""`jaxops check`: right kernels pass, and a wrong, crashing or hanging one is a line."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxops
from jaxops import cli
from jaxops.cli import check, check_worker
from jaxops.cli.check_cases import CASES
from tests import absent_gpu


def rows(report):
    """The cells of the table, by kernel."""
    lines = [line for line in report.splitlines() if line.startswith("|")]
    header, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {cells[0]: dict(zip(header, cells, strict=True)) for cells in body}


def small(case):
    return dataclasses.replace(case, sizes=case.small_sizes)


def test_the_command_checks_a_kernel_in_the_interpreter_where_there_is_no_gpu():
    command = [sys.executable, "-m", "jaxops", "check", "--kernel", "softmax"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"jax {jax.__version__}" in done.stdout
    assert ("no CUDA GPU" in done.stdout) == (jax.default_backend() != "gpu")

    row = rows(done.stdout)["softmax"]
    if reason := absent_gpu.why_no_interpreter():
        assert (row["result"], row["note"]) == ("declined", reason)
    else:
        assert row["result"] == "ok"
        assert 0 < float(row["error"]) < 1e-2


@pytest.mark.parametrize("name", CASES)
def test_each_reference_is_right_and_each_case_is_timed(name):
    row = check_worker.check(small(CASES[name]), "float32", "xla")
    assert row["result"] == "ok"
    assert float(row["kernel us"]) > 0
    assert float(row["XLA us"]) > 0


@absent_gpu.needs_interpreter
@pytest.mark.parametrize("name", CASES)
def test_each_case_reaches_its_kernel_at_its_size_for_a_gpu(name):
    case = CASES[name]
    shapes = {
        operand: jax.ShapeDtypeStruct(
            [case.sizes[axis] for axis in axes], bool if operand == "mask" else "bfloat16"
        )
        for operand, axes in case.operands.items()
    }
    with jaxops.use_implementation("pallas"):
        traced = jax.jit(lambda operands: case.function(**operands)).trace(shapes)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("factor", [1.1, np.nan])
def test_a_wrong_answer_is_reported(factor):
    case = small(CASES["softmax"])
    wrong = dataclasses.replace(
        case, function=lambda **o: case.function(**o).at[-1].multiply(factor)
    )
    assert check_worker.check(wrong, "bfloat16", "xla")["result"] == "WRONG"


def test_an_error_that_is_no_refusal_is_a_failure():
    def unlowerable(**operands):
        raise NotImplementedError("no lowering rule")

    row = check_worker.check(
        dataclasses.replace(small(CASES["softmax"]), function=unlowerable), "float32", "xla"
    )
    assert (row["result"], row["note"]) == ("FAILED", "NotImplementedError: no lowering rule")


UNRELIABLE_WORKER = """
import json, os, signal, sys, time
name = sys.argv[1]
if name == "device":
    print(json.dumps({"gpu": True, "kind": "A card", "capability": "9.0", "platform": "cuda"}))
elif name == "softmax":
    print("illegal | address", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
elif name == "log_softmax":
    time.sleep(60)
else:
    print("a library's chatter")
    print(json.dumps({"result": "ok"}))
"""


def test_a_crash_and_a_hang_are_lines_in_the_report(monkeypatch, capsys):
    monkeypatch.setattr(check, "_WORKER", [sys.executable, "-c", UNRELIABLE_WORKER])
    kernels = ["--kernel=softmax", "--kernel=log_softmax", "--kernel=linear"]
    assert cli.main(["check", *kernels, "--timeout=3"]) == 1

    report = capsys.readouterr().out
    assert [row["result"] for row in rows(report).values()] == ["CRASHED", "TIMEOUT", "ok"]
    assert rows(report)["softmax"]["note"].endswith("illegal / address")
    assert "A card, compute capability 9.0" in report
    assert "1 ok, 0 declined, 2 failed" in report


def test_a_jax_that_cannot_start(monkeypatch, capsys):
    monkeypatch.setattr(check, "_WORKER", [sys.executable, "-c", "raise SystemExit('no driver')"])
    assert cli.main(["check"]) == 1
    assert "JAX could not start: exit status 1: no driver" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["check", "--kernel", "gelu"], "invalid choice: 'gelu'"),
        (["check", "--timeout", "0"], "'0' is not a number of seconds"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err
