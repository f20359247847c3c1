"""`python -m benchmarks.card`. CI rehearses all of it too; the runner's tests are in tests/cli."""

import dataclasses
import json
from types import SimpleNamespace

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from benchmarks import peers
from benchmarks.card import __main__ as card
from benchmarks.card import plan, record, tables, text
from benchmarks.card.plan import Plan
from benchmarks.card.record import Record
from jaxops.cli.check import kernels
from jaxops.cli.check.command import CASES
from jaxops.cli.check.kernels import KernelTask
from jaxops.cli.check.machine import Machine
from jaxops.cli.check.runner import TIMING, Outcome
from jaxops.dispatch.autotuning.timing import Workload
from jaxops.ops.attention import cases as attention_cases
from jaxops.ops.linear import cases as linear_cases
from tests import absent_gpu
from tests.cli.fake_tasks import FakeTask
from tests.cli.test_check import tables as read_tables

pytestmark = pytest.mark.one_jax

FULL, REHEARSAL = Plan("bfloat16", False), Plan("bfloat16", True)
H100 = SimpleNamespace(
    compute_capability="9.0", core_count=132, client=SimpleNamespace(runtime_type="pjrt_ifrt")
)


def kernels_of(tasks):
    return list(dict.fromkeys(task.key[0] for task in tasks))


def test_the_plan_is_in_order_of_value_and_a_rehearsal_has_all_of_it():
    order = kernels_of(FULL.tasks())
    assert set(CASES) < set(order)
    firsts = "softmax", "layer_norm_linear", "tokenizer BPE", "attention", "softmax_backward"
    assert [each for each in order if each in firsts] == list(firsts)
    assert order.index("default") > max(map(order.index, plan.TIMED))

    def kinds(tasks):
        return {(task.key[0], type(task)) for task in tasks if task.is_timed}

    assert kernels_of(REHEARSAL.tasks()) == order
    assert kinds(REHEARSAL.tasks()) == kinds(FULL.tasks())


def test_only_takes_parts_and_kernels():
    chosen = kernels_of(FULL.tasks(["tokenizer", "linear"]))
    assert chosen == ["linear", "tokenizer BPE", "tokenizer WordPiece"]
    assert kernels_of(FULL.tasks(["softmax"])) == ["softmax", "softmax_long_rows", "log_softmax"]


@absent_gpu.needs_interpreter
@pytest.mark.parametrize("kernel", CASES)
def test_an_h100_declines_nothing_by_accident_and_each_kernel_lowers(kernel, monkeypatch):
    monkeypatch.setattr(kernels, "get_default_device", lambda: H100)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr("jaxops._jax_compat.cudnn_version", lambda: 91000)
    tasks = [task for task in FULL.tasks([kernel]) if task.kernel == kernel]
    for task in tasks:
        has_traced_positions = {"query_offset", "before"} & set(task.call.names)
        declined = [name for name, refusal in task.candidates().items() if refusal]
        assert declined == (["cudnn"] if has_traced_positions else [])

    task = tasks[-1]
    names = list(task.functions)
    for name, target in [(names[0], "mosaic_gpu"), (names[-1], "__cudnn$fmha")]:
        if target == "mosaic_gpu" or "attention" in kernel:
            traced = jax.jit(task.functions[name]).trace(*task.types)
            assert target in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_small_products_are_timed_in_chains_on_cold_weights(monkeypatch):
    assert [task.chain_length for task in FULL.tasks(["linear"]) if task.is_timed] == [1, 8, 8]

    monkeypatch.setattr("jaxops.dispatch.autotuning.timing._COLD_BYTES", 100_000)
    monkeypatch.setattr(kernels, "get_default_device", lambda: SimpleNamespace(platform="gpu"))
    monkeypatch.setattr(KernelTask, "functions", {"pallas": "not here"})
    weights = []

    def record_weights(workload, programs, rounds):
        weights.extend(next(workload.operands)[1].unsafe_buffer_pointer() for _ in range(16))
        assert programs[plan.PRODUCT]()[0].shape == programs["xla"]()[0].shape
        return dict.fromkeys(programs, 1.0)

    monkeypatch.setattr(Workload, "seconds", record_weights)
    case = linear_cases.case("linear", 3, 72, 40)
    task = plan.BoundedTask("linear", case, "bfloat16", is_timed=True)
    outcome = task.time([])
    assert (task.chain_length, task.check("xla").status) == (8, "ok")
    assert (outcome.status, outcome.figures["operations"]) == ("ok", 2 * 3 * 72 * 40)
    assert len(set(weights)) == 16


def test_the_operations_of_attention():
    assert attention_cases.case("attention", 2, 8, 8, 3, 2, 16, is_causal=False).flops == 49152
    assert attention_cases.case("attention_backward", 1, 3, 5, 1, 1, 8).flops == 5 * 2 * 12 * 8


def test_the_default_is_checked_and_timed():
    outcome = REHEARSAL.tasks(["default"])[0].time([])
    assert (outcome.status, outcome.figures["choice"]) == ("ok", "xla")
    assert 0 < outcome.figures["error"] < 1e-2
    assert list(outcome.figures["seconds"]) == ["xla", "default"]


def test_the_tables():
    def timed(seconds, **figures):
        in_seconds = {name: each * 1e-6 for name, each in seconds.items()}
        return Outcome("ok", figures={"seconds": in_seconds, "first": "pallas a", **figures})

    ours = {"xla": 400, "pallas a": 250, "pallas b": 200}
    outcomes = {
        ("attention", "3", TIMING): timed(ours | {"cudnn default": 160}, operations=8e10),
        ("softmax", "1", TIMING): timed(ours | {"copy": 100}, bytes=4e8, copied_bytes=3e8),
        ("softmax", "1", "pallas a"): Outcome("ok"),
        ("softmax", "1", "pallas c"): Outcome("CRASHED", "a | b\nc"),
        ("linear", "2", TIMING): timed({"xla": 400, "bare product": 300}, operations=1e11),
        ("tokenizer BPE", "t", TIMING): timed({"on the device": 8000}, bytes=16e6),
        ("default", "4", TIMING): timed({"xla": 300, "default": 200}, choice="pallas"),
    }
    keys = [("softmax", "1"), ("linear", "2"), ("tokenizer BPE", "t"), ("attention", "3")]
    markdown = tables.markdown("A card.", [*keys, ("default", "4"), ("linear", "5")], outcomes)
    assert "1 ok, 0 declined, 1 failed" in markdown
    assert [list(row.values()) for (row,) in read_tables(markdown)] == [
        ["softmax", "1", "200", "250", "400", "2.00", "2,000", "3,000"],
        ["linear", "2", "", "", "400", "", "", "300"],
        ["BPE", "t", "2.00"],
        ["attention", "3", "200", "250", "400", "2.00", "400", "160", "500"],
        ["4", "pallas", "200", "300", "1.50"],
        ["softmax", "1", "pallas c", "CRASHED", "a / b c"],
    ]


def test_a_record_survives_a_line_that_was_cut_short(tmp_path):
    first = Record(tmp_path, "A card", {"code": "1"})
    first.add(("a", "1", "x"), Outcome("WRONG", "é", {"error": float("inf")}))
    with first.path.open("a") as file:
        file.write('{"kernel": "a", "ca')
    second = Record(tmp_path, "A card", {"code": "1"})
    second.add(("a", "1", "y"), Outcome("ok"))
    assert second.read() == {
        ("a", "1", "x"): Outcome("WRONG", "é", {"error": float("inf")}),
        ("a", "1", "y"): Outcome("ok"),
    }


@pytest.fixture
def fake_run(tmp_path, monkeypatch):
    """Runs the command on tasks that cost nothing. Gives its status, and what they were asked."""
    diary, code = tmp_path / "diary", tmp_path / "code" / "jaxops" / "kernel.py"
    code.parent.mkdir(parents=True)
    monkeypatch.setattr(record, "ROOT", tmp_path / "code")
    monkeypatch.setattr(
        Plan, "_tasks_of", lambda _, kernel: [FakeTask((kernel, "1"), ("x",), diary, False)]
    )

    def run(*arguments, kind="A card", source=""):
        diary.write_text("")
        code.write_text(source)
        machine = Machine(kind, "9.0", "cuda", 80 << 30)
        monkeypatch.setattr(card, "find_machine", lambda *_, **__: machine)
        status = card.main(["--output", str(tmp_path / "out"), *arguments])
        return status, [line for line in diary.read_text().splitlines() if "check" in line]

    return run


def test_a_second_run_goes_on_but_never_mixes_cards_or_code(fake_run, tmp_path, capsys):
    assert fake_run("--only=linear", "--minutes=1e-9") == (card.UNFINISHED, [])
    assert "goes on with: linear." in capsys.readouterr().out
    assert fake_run("--only=linear") == (0, ["linear: check x"])
    assert fake_run("--only=linear", "--only=attention") == (0, ["attention: check x"])

    (results,) = (tmp_path / "out").glob("a-card-*.jsonl")
    conditions, *lines = map(json.loads, results.read_text().splitlines())
    assert conditions["machine"].startswith("A card")
    assert [line["kernel"] for line in lines] == ["linear"] * 2 + ["attention"] * 2
    assert "Measured on A card" in results.with_suffix(".md").read_text()
    assert "2 ok" in results.with_suffix(".md").read_text()

    assert fake_run("--only=linear", kind="Another")[1] == ["linear: check x"]
    assert fake_run("--only=linear", source="changed")[1] == ["linear: check x"]
    assert fake_run("--only=linear") == (0, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "missing.txt is not a file"),
        (["--tokenizer", "./missing.json"], "missing.json"),
        (["--minutes", "0"], "not a number above 0"),
        (["--only", "gelu"], "invalid choice"),
        (["--output", __file__], "--output must be a folder"),
    ],
)
def test_bad_arguments_fail_before_the_run(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        card.main(arguments)
    assert message in capsys.readouterr().err


def test_the_generated_text_is_seeded_and_of_the_size_asked_for():
    data = text.generate(300_000)
    assert (len(data), data.isascii()) == (300_000, False)
    assert data == text.generate(300_000)
    assert 3000 < len(set(data.split())) < len(data.split()) / 2


def test_the_tokenizer_on_given_files(tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers

    reference = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    reference.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    reference.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "words.txt").write_text("a b c " * 300)
    given = dataclasses.replace(
        REHEARSAL, texts=(tmp_path / "words.txt",), tokenizers=(str(tmp_path),)
    )
    (task,) = given.tasks(["tokenizer"])
    for name in task.candidates():
        task.compile(name)
        assert task.check(name).status == "ok"

    monkeypatch.setattr(text, "time_interleaved", lambda rivals, _: dict.fromkeys(rivals, 1.0))
    assert task.time(text.STARTS).figures == {
        "seconds": {"on the device": 1, "from host bytes": 1, "from strings": 0.5},
        "bytes": 1500 + 300 + 1500,
    }

    monkeypatch.setattr(peers, "race", lambda *_: (0.0, [[1], [2]]))
    (task,) = given.tasks(["tokenizer"])
    task.compile(text.FROM_STRINGS)
    assert task.check(text.FROM_STRINGS).status == "WRONG"


@pytest.mark.parametrize("version", [None, "1.0.1"])
def test_without_its_reference_the_tokenizer_is_left_out_with_the_reason(version, monkeypatch):
    monkeypatch.setattr(text.peers, "version", lambda package: version)
    reasons = REHEARSAL.tasks(["tokenizer"])[0].candidates().values()
    assert set(reasons) == {"the reference, `tokenizers` 0.23, is not installed"}
