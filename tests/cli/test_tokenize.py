"""`jaxops tokenize`."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from jaxops import cli, corpus
from tests.corpus.samples import DESCRIPTION, IDS, TEXTS, contents, documents, jsonl, write

# The command, in a process that kills itself with tokens written that no manifest lists yet.
KILLED_MIDWAY = """
import itertools, os, signal, sys
import jax
from jaxops import cli
from jaxops.corpus import storage, tokenizing, writer

jax.config.update("jax_disable_most_optimizations", True)
tokenizing.batch_bytes, writer.SAVE_SECONDS = lambda device: 300, 0
save, saves = storage.Manifest.save, itertools.count()
def save_or_die(*args):
    save(*args) if next(saves) < 3 else os.kill(os.getpid(), signal.SIGKILL)
storage.Manifest.save = save_or_die
cli.main(sys.argv[1:])
"""


@pytest.fixture
def command(tmp_path):
    tokenizer = write(tmp_path / "tokenizer.json", json.dumps(DESCRIPTION))

    def arguments(content, *options, out="out"):
        path = write(tmp_path / "a.jsonl", content)
        return [
            "tokenize",
            str(path),
            f"--tokenizer={tokenizer}",
            f"--out={tmp_path / out}",
            *options,
        ]

    return arguments


def test_it_shows_progress_then_figures_and_what_it_skipped(command, tmp_path, capsys):
    assert cli.main(command(jsonl(TEXTS, "body") + "{}", "--field=body", "--skip-bad")) == 0
    assert documents(tmp_path / "out") == IDS
    out, err = capsys.readouterr()
    assert "100%" in err
    figures = rf"60 documents, {sum(map(len, IDS))} tokens, [\d,]+ tokens a second, peak memory \d"
    assert re.match(figures, out)
    assert re.search(r"1 skipped, .*skipped.jsonl\n .*a.jsonl:61: there is no field 'body'", out)


def test_processes_share_a_corpus(command, tmp_path, capsys):
    for shard in ("1/2", "0/2"):
        assert cli.main(command(jsonl(TEXTS), "--shard", shard, "--no-progress")) == 0
    assert documents(tmp_path / "out") == IDS
    assert not capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_process_is_resumed_to_the_same_bytes(command, tmp_path, capsys):
    arguments = command(jsonl(TEXTS), "--shard-tokens=50")
    killed = subprocess.run([sys.executable, "-c", KILLED_MIDWAY, *arguments], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    with pytest.raises(ValueError, match="unfinished"):
        corpus.Corpus(tmp_path / "out")
    assert cli.main(arguments) == 0
    assert "from an earlier run" in capsys.readouterr().out
    assert cli.main(command(jsonl(TEXTS), "--shard-tokens=50", out="unbroken")) == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "a.jsonl, line 2: broken JSON"),
        (["--separator=<eot>"], "'<eot>', but must be in the tokenizer's vocabulary"),
        (["--tokenizer=./nowhere.json"], "there is no tokenizer file"),
    ],
)
def test_an_error_is_one_line(command, capsys, options, message):
    assert cli.main(command(jsonl(["a"]) + "{", "--no-progress", *options)) == 1
    assert re.fullmatch(f"jaxops tokenize: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space left"), 1)]
)
def test_ctrl_c_and_a_full_disk_say_how_to_resume(command, capsys, monkeypatch, error, status):
    def fail(descriptor):
        raise error

    monkeypatch.setattr(os, "fsync", fail)
    assert cli.main(command("")) == status
    assert "the same command to resume" in capsys.readouterr().err


def test_the_flags_for_reading_reach_the_reader(command, tmp_path):
    table = 'id\ttext\n1\t" é\n'.encode("cp1252")
    flags = "--format=tsv", "--encoding=cp1252", "--no-quoting", "--begin=<end>"
    assert cli.main(command(table, *flags)) == 0
    assert documents(tmp_path / "out") == [[4, 0, 3, 5]]


def test_verify(command, tmp_path, capsys):
    def verify(folder):
        return cli.main(["verify", str(folder), "--no-progress"]), *capsys.readouterr()

    cli.main(command(jsonl(["a", "b"])))
    capsys.readouterr()
    whole = "2 documents, 4 tokens, 1 shard(s): all match their checksums\n"
    assert verify(tmp_path / "out") == (0, whole, "")
    np.load(path := next(tmp_path.glob("out/*/*.ids.npy")), mmap_mode="r+")[0] = 2
    status, out, err = verify(tmp_path / "out")
    assert (status, out) == (1, "")
    assert err.startswith(f"jaxops verify: {path} is damaged")

    with warnings.catch_warnings(action="default"):
        status, out, err = verify(Path(__file__).parents[1] / "released" / "shards-v1")
    assert (status, out.partition(": ")[2]) == (0, "no damage found, but 2 with no checksum\n")
    assert err.startswith("jaxops verify: warning: 2 of the 2 shards")


@pytest.mark.parametrize("shard", ["2/2", "1", "0/0", "a/b"])
def test_a_bad_shard(command, capsys, shard):
    with pytest.raises(SystemExit):
        cli.main(command("", "--shard", shard))
    assert "is not I/N" in capsys.readouterr().err
