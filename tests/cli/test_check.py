"""`jaxops check`: right kernels pass, wrong ones do not, and the cases reach every schedule."""

import dataclasses
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxops
import pallas_kernels
from jaxops import cli
from jaxops.cli.check import command
from jaxops.cli.check.command import CASES
from jaxops.cli.check.kernels import XLA, KernelTask
from jaxops.cli.check.machine import Machine
from jaxops.devices import nvidia
from pallas_kernels.rows.plan import Columns
from tests import absent_gpu
from tests.cli.fake_tasks import FakeTask

ROOT = Path(pallas_kernels.__file__).parents[1]


def tables(report):
    """The rows of each table, as dictionaries."""
    found = []
    for block in report.split("\n\n"):
        if block.startswith("|"):
            lines = [line.split("|")[1:-1] for line in block.splitlines()]
            header, _, *body = ([cell.strip() for cell in line] for line in lines)
            found.append([dict(zip(header, cells, strict=True)) for cells in body])
    return found


def small_task(name, dtype="bfloat16", **changes):
    case = dataclasses.replace(CASES[name][0].shrunk(), **changes)
    return KernelTask(name, case, dtype, interpret=True, is_timed=True)


def with_candidate(task, change):
    """`task`, with one candidate whose results are `change` of XLA's."""
    vars(task)["functions"] = {"mine": lambda *xs: tuple(map(change, task.call.xla(*xs)))}
    task.compile("mine")
    return task


@pytest.mark.parametrize(
    "start", ["module", pytest.param("folder", marks=pytest.mark.one_jax)], ids=str
)
def test_the_command_runs_in_a_checkout_that_is_not_installed(start, tmp_path):
    """The copy renames its candidates, to show that the workers import it and no other jaxops."""
    checkout = tmp_path / "checkout"
    for package in ("jaxops", "pallas_kernels"):
        shutil.copytree(ROOT / package, checkout / package)
    source = checkout / "jaxops/cli/check/kernels.py"
    source.write_text(source.read_text().replace('found[f"{kernel.name} ', 'found[f"copied '))
    arguments, cwd = (
        (["-m", "jaxops"], checkout) if start == "module" else ([checkout / "jaxops"], "/")
    )
    done = subprocess.run(
        [sys.executable, *arguments, "check", "--kernel", "softmax"],
        env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"jax {jax.__version__}" in done.stdout
    assert ("no CUDA GPU" in done.stdout) == (jax.default_backend() != "gpu")

    rows = tables(done.stdout)[0]
    assert len(rows) >= 2
    for row in rows:
        if reason := absent_gpu.why_no_interpreter():
            assert (row["result"], row["candidate and note"]) == ("declined", f"pallas: {reason}")
        else:
            assert row["result"] == "ok"
            assert row["candidate and note"].startswith("copied RowConfig")
            assert 0 < float(row["error"]) < 1e-2


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"{jaxops.__version__}\n"


@pytest.mark.parametrize("name", CASES)
def test_each_reference_is_right_and_each_case_is_timed(name):
    outcome = small_task(name, "float32").time([])
    assert outcome.status == "ok"
    assert outcome.figures["errors"][XLA] < 1e-5
    assert outcome.figures["seconds"][XLA] > 0


@pytest.mark.parametrize("name", ["softmax", "layer_norm_linear", "attention_backward"])
def test_an_answer_that_is_three_percent_off_is_wrong(name):
    assert with_candidate(small_task(name), lambda y: y).check("mine").status == "ok"
    assert with_candidate(small_task(name), lambda y: y * 1.03).check("mine").status == "WRONG"


@pytest.mark.parametrize("factor", [1.2, np.nan])
def test_one_wrong_element_is_found(factor):
    task = with_candidate(small_task("log_softmax"), lambda y: y.at[-1, 1].multiply(factor))
    assert task.check("mine").status == "WRONG"


def test_a_wrong_row_that_the_reference_did_not_sample_is_not_timed():
    task = small_task("linear", sampled={"m": 1})
    task = with_candidate(task, lambda y: y.at[0].multiply(1.2))
    assert task.check("mine").status == "ok"
    outcome = task.time(["mine"])
    assert (outcome.status, list(outcome.figures["seconds"])) == ("WRONG", [XLA])
    assert outcome.note.startswith("mine differs from XLA")


def test_a_sampled_reference_of_attention_takes_whole_heads():
    sizes = dict(zip("btshgd", (2, 5, 7, 3, 2, 8), strict=True))
    task = small_task("attention_backward", "float32", sizes=sizes, sampled={"b": 1, "h": 2})
    assert task.time([]).figures["errors"][XLA] < 1e-5


def test_a_check_leaves_no_right_answer_in_memory(monkeypatch):
    # On a CPU, NumPy's view of a result would keep it from being donated.
    monkeypatch.setattr(KernelTask, "_error_from_float64", lambda task, results: 0.0)
    task, results = with_candidate(small_task("softmax"), lambda y: y), []
    compiled = task._compiled["mine"]
    task._compiled["mine"] = lambda *xs: results.extend(compiled(*xs)) or results
    assert task.check("mine").status == "ok"
    assert results[0][0].is_deleted()  # It was donated, to be overwritten.


@functools.cache
def schedules_on_an_h100(*names):
    """Each case of these kernels with each of its Mosaic configurations."""
    found = []
    for case in (case for name in names for case in CASES[name]):
        task = KernelTask("", case, "bfloat16")
        kernel = task.call.op.kernel_for("pallas")
        assert task.call.why_unsupported(kernel, None, task.types) is None  # None is an H100.
        found += [(case, each) for each in task.call.candidates(kernel, None, task.types)]
    return found


@absent_gpu.needs_interpreter
@pytest.mark.parametrize(
    ("names", "realigns"),
    [
        (("softmax", "softmax_long_rows"), True),
        (("softmax_backward", "log_softmax_backward"), True),
        (("layer_norm_backward",), False),  # Its rows share `scale`.
        (("rms_norm_backward",), False),
    ],
)
def test_the_cases_reach_every_row_schedule(names, realigns):
    def kind(config):
        if config.cluster > 1:
            return "cluster"
        return "shared memory" if config.stash else "streamed" if config.chunk else "registers"

    schedules, every = schedules_on_an_h100(*names), {"registers", "shared memory", "streamed"}
    assert {kind(config) for _, config in schedules} == every | {"cluster"}
    odd = [config for case, config in schedules if Columns.of(case.sizes["k"], config).has_ends]
    assert set(map(kind, odd)) == (every | {"cluster"} if realigns else set())


@absent_gpu.needs_interpreter
def test_the_cases_reach_every_matmul_tile():
    names = "linear", "layer_norm_linear", "rms_norm_linear"
    for name in names:
        configs = [config for _, config in schedules_on_an_h100(name)]
        assert {config.consumers for config in configs} == {1, 2}
        assert {config.panels for config in configs if config.is_skinny} == {2, 4}
    tiles = {(config.tile_rows, config.columns) for _, config in schedules_on_an_h100(*names)}
    assert tiles == {(128, 256), (128, 128), (64, 128), (64, 64), (32, 64), (16, 64), (8, 64)}


@absent_gpu.needs_interpreter
@pytest.mark.parametrize("name", ["attention", "attention_backward"])
def test_the_cases_reach_both_attention_schedules(name):
    assert {config.consumers for _, config in schedules_on_an_h100(name)} == {1, 2}


H100 = Machine("A card", "9.0", "cuda", 80 << 30)


@pytest.mark.one_jax
def test_the_report_on_a_card(monkeypatch, capsys, tmp_path):
    def fake(kernel, case, dtype, is_timed):
        return FakeTask((kernel, "1"), ("fast", "crashes", "declines"), tmp_path / "diary")

    monkeypatch.setattr(command, "find_machine", lambda: H100)
    monkeypatch.setattr(command, "KernelTask", fake)
    assert cli.main(["check", "--kernel=linear", "--kernel=linear"]) == 1

    report = capsys.readouterr().out
    checks, times = tables(report)
    assert [row["result"] for row in checks] == ["ok", "CRASHED", "declined"]
    assert checks[1]["candidate and note"].endswith("illegal / address")
    assert [(row["us"], row["XLA us"], row["candidate"]) for row in times] == [
        ("2.0", "4.0", "fast")
    ]
    assert "A card, compute capability 9.0" in report
    assert "1 ok, 1 declined, 1 failed" in report


@pytest.mark.one_jax
def test_a_card_that_jax_cannot_use(monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(nvidia, "has_card", lambda: True)
    monkeypatch.setattr(nvidia, "driver_cuda_version", lambda: (12, 4))
    monkeypatch.setattr(nvidia, "installed", lambda pattern: {})
    assert cli.main(["check"]) == 1
    report = capsys.readouterr().out
    assert "an NVIDIA GPU that JAX cannot use" in report
    assert 'no CUDA plugin. Install it:\n  pip install "jaxops[cuda12]"' in report
    assert not tables(report)


@pytest.mark.one_jax
def test_a_jax_that_cannot_start(monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "abacus")
    assert cli.main(["check"]) == 1
    assert "JAX could not start: RuntimeError: Unable to initialize" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["check", "--kernel", "gelu"], "invalid choice: 'gelu'"),
        (["check", "--timeout", "0"], "'0' is not a number above 0"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err
