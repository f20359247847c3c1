"""`jaxops benchmark`, with a fake clock."""

import gzip
import json
import types

import jax
import pytest

from jaxops import cli, devices, text
from jaxops.cli import benchmark
from tests.corpus.samples import DESCRIPTION, IDS, TEXTS, jsonl, write

pytestmark = pytest.mark.one_jax

TOKENS, BYTES = sum(len(ids) - 1 for ids in IDS), len("".join(TEXTS).encode())
SECONDS = {8: 4, 16: 1, 60: 5, None: 2}  # Of a call, by batch size. Device 1 takes half as long.


@pytest.fixture
def calls(monkeypatch):
    """The documents of each call. The real tokenizer runs, but a batch of 7 is out of memory."""
    tokenize, calls, clock = text.tokenize_ragged, [], [0.0]

    def with_fake_time(tokenizer, documents, *, device, batch_size, **options):
        if batch_size == 7:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room\nand a long dump")
        assert jax.tree.leaves(tokenizer)[0].devices() == {device}
        calls.append(documents)
        clock[0] += SECONDS.get(batch_size, 1) / (1 + device.id)
        return tokenize(tokenizer, documents, **options)

    monkeypatch.setattr(text, "tokenize_ragged", with_fake_time)
    monkeypatch.setattr(benchmark, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    return calls


@pytest.fixture
def run(tmp_path, capsys, calls):
    tokenizer = write(tmp_path / "tokenizer.json", json.dumps(DESCRIPTION))

    def run(*options, files=None):
        files = {"a.jsonl": jsonl(TEXTS)} if files is None else files
        paths = [str(write(tmp_path / name, content)) for name, content in files.items()]
        status = cli.main(["benchmark", *paths, f"--tokenizer={tokenizer}", *options])
        return status, *capsys.readouterr()

    return run


def test_json_has_every_setting_and_the_fastest(run):
    status, out, _ = run("--json", "--devices=cpu:0,cpu:1", "--batch-sizes=auto,999,8,16,70")
    report = json.loads(out)
    assert (status, report["documents"], report["bytes"]) == (0, 60, BYTES)
    assert [(r["device"], r["batch_size"], r["tokens_per_second"]) for r in report["results"]] == [
        (f"cpu:{number}", size, TOKENS / seconds * (1 + number))
        for number in range(2)
        for size, seconds in SECONDS.items()
    ]
    best = report["best"]
    assert (best["device"], best["batch_size"], best["bytes_per_second"]) == (
        "cpu:1",
        16,
        2 * BYTES,
    )
    assert best["peak_host_bytes"] > 10_000_000
    assert best["peak_device_bytes"] is None


def test_the_table_goes_on_past_a_failure_and_its_advice_runs(run, monkeypatch):
    monkeypatch.setattr(devices, "memory_stats", lambda _: devices.MemoryStats(0, 7e6, 0, 0, 0))
    status, out, _ = run("--devices=cpu:0", "--batch-sizes=7,16,auto")
    sample, _, failed, fastest, auto, advice = out.splitlines()
    assert (status, sample) == (0, f"60 documents, {BYTES} bytes")
    assert failed.split(maxsplit=2) == ["cpu:0", "7", "failed: RESOURCE_EXHAUSTED: no room"]
    assert fastest.split()[:3] + fastest.split()[-2:] == ["cpu:0", "16", str(TOKENS), "7", "MB"]
    assert auto.split()[1] == "auto"
    options = eval(f"dict({advice.removeprefix('Best: ')})", {"devices": devices})
    assert options == {"device": jax.devices("cpu")[0], "batch_size": 16}
    assert run("--batch-sizes=7")[0] == 1


def test_by_default_it_tries_one_device_of_each_kind(run):
    results = json.loads(run("--json", "--repeats=1")[1])["results"]
    on_cpu = [(r["device"], r["batch_size"]) for r in results if "cpu" in r["device"]]
    assert on_cpu == [("cpu:0", 16), ("cpu:0", 60), ("cpu:0", None)]


def test_the_sample_comes_from_every_file_as_tokenize_reads_it(run, calls):
    files = {
        "large.txt": "a a a\r\nb\r\n\r\n" * 1000,
        "small.jsonl.gz": gzip.compress(b'{"body": "b b"}\n{}'),
    }
    options = "--field=body", "--unit=paragraph", "--skip-bad", "--sample-bytes=2000"
    assert "1 skipped" in run(*options, "--batch-sizes=auto", files=files)[1]
    assert set(calls[0]) == {"b b", "a a a\nb"}
    assert 50 < len(calls[0]) <= 2000 / len("a a a\nb")


@pytest.mark.parametrize(
    ("options", "files", "message"),
    [
        ((), {"a.txt": "\n"}, "there is no text to time in"),
        ((), {"a.jsonl": "{"}, "a.jsonl, line 1: broken JSON"),
        (("--devices=cpu:99",), None, "no device of this process has"),
        (("--devices=abacus",), None, "'abacus', but must be one of"),
        (("--tokenizer=missing.json",), None, "there is no tokenizer file"),
    ],
)
def test_bad_input(run, options, files, message):
    status, out, error = run(*options, files=files)
    assert (status, out) == (1, "")
    assert message in error


@pytest.mark.parametrize("option", ["--batch-sizes=8,", "--repeats=0", "--devices=cpu:x"])
def test_bad_options(run, option, capsys):
    with pytest.raises(SystemExit):
        run(option)
    assert "is not a" in capsys.readouterr().err
