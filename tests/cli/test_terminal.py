"""What every command does with control characters, and with a pipe that nobody reads."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from tqdm import tqdm

from jaxops import cli
from jaxops.cli.check import command as check
from tests.corpus.samples import DESCRIPTION, jsonl, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs its file names and pipes")

NAME, SHOWN = "a\x1b[2J\r\n\x9b\u202e", r"a\x1b[2J\r\n\x9b\u202e"
SHARDS = Path(__file__).parents[1] / "released" / "shards-v1"
TOKENIZE = ["tokenize", "--tokenizer=tokenizer.json", "--no-progress"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "tokenizer.json", json.dumps(DESCRIPTION))
    write(tmp_path / "a.jsonl", jsonl(["a"]))
    write(tmp_path / f"{NAME}.jsonl", jsonl(["a"]) + jsonl(["a", "b"], NAME))


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize(
    "arguments",
    [
        [*TOKENIZE, f"{NAME}.jsonl", "--out=out"],
        [*TOKENIZE, f"{NAME}.jsonl", f"--out={NAME}", "--skip-bad"],
        [*TOKENIZE, f"{NAME}.missing", "--out=out"],
        [*TOKENIZE, "a.jsonl", "--out=out", f"--tokenizer=./{NAME}.json"],
        ["benchmark", f"{NAME}.jsonl", "--tokenizer=tokenizer.json"],
        ["verify", NAME],
        ["devices", NAME],
    ],
)
def test_control_characters_are_shown_as_escapes(files, capsys, arguments):
    with contextlib.suppress(SystemExit):
        cli.main(arguments)
    printed = "".join(capsys.readouterr())
    assert SHOWN[:8] in printed
    assert printed.replace("\n", "").isprintable()


@contextlib.contextmanager
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:  # Closing flushes it, as Python does when it exits.
        yield pipe


@pytest.mark.filterwarnings("ignore:.*no checksum")
@pytest.mark.parametrize(
    ("stream", "arguments"),
    [
        ("stdout", ["--help"]),
        ("stdout", ["devices"]),
        ("stdout", ["check"]),
        ("stdout", ["verify", str(SHARDS), "--no-progress"]),
        ("stdout", ["benchmark", "a.jsonl", "--tokenizer=tokenizer.json"]),
        ("stdout", [*TOKENIZE, "a.jsonl", "--out=out"]),
        ("stderr", [*TOKENIZE[:-1], "a.jsonl", "--out=out"]),
    ],
)
def test_a_closed_pipe_ends_a_command_quietly(files, capsys, monkeypatch, stream, arguments):
    monkeypatch.delattr(check, "find_machine")  # It must stop before it starts any work.
    with closed_pipe() as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, stream, pipe)
        # tqdm keeps its lock when a write fails, and would then block the threads of later tests.
        patch.setattr(tqdm, "_lock", threading.RLock(), raising=False)
        assert cli.main(arguments) == 141
    assert not capsys.readouterr().err


@pytest.mark.one_jax
def test_python_itself_prints_nothing_at_exit():
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    with closed_pipe() as pipe:
        command = [sys.executable, "-m", "jaxops", "--version"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=environment)
    assert (done.returncode, done.stderr) == (141, b"")
