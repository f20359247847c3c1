"""Forked workers tokenize, or if JAX had started, raise at once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forking is usual only on Linux")

IN_A_CHILD = """
import multiprocessing, time

def in_a_child(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function).get(60)

def error_of(call):
    start = time.process_time()
    try:
        call()
    except RuntimeError as error:
        return str(error).split(":")[0], '"spawn"' in str(error), time.process_time() - start < 1
"""


def run(program):
    done = subprocess.run(
        [sys.executable, "-c", IN_A_CHILD + program],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[1],
        env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
    )
    assert done.returncode == 0, done.stderr


def test_a_fork_after_loading_works_and_one_after_computing_raises(tmp_path):
    (tmp_path / "tokenizer.json").write_text(
        '{"model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"}}'
    )
    run(f"""
import jax, numpy as np
from jaxops import text
from jaxops.text.host import chunks
from jaxops.text.host.warm_up import warm_up

tokenizer = text.load_tokenizer({str(tmp_path)!r})
chunks.run_in_threads([int] * 4)  # The child inherits a pool whose threads are gone.

def work():
    return text.tokenize(tokenizer, ["a", "b"] * 4, batch_size=1).ids.ravel().tolist()

assert in_a_child(work) == [1, 0] * 4

def errors():
    assert text.detokenize(tokenizer, [[1]]) == ["a"]  # It needs no backend.
    calls = [
        work,
        lambda: text.tokenize_ragged(tokenizer, ["a"]),
        lambda: warm_up(tokenizer),
        lambda: text.encode(tokenizer, text.from_strings(["a"]), max_length=1),
        lambda: text.decode(tokenizer, [[1]], width=1),
    ]
    return list(map(error_of, calls))

jax.devices()
names = "tokenize", "tokenize_ragged", "warm_up", "encode", "decode"
assert in_a_child(errors) == [(name, True, True) for name in names]
assert error_of(lambda: warm_up(tokenizer, 0)) is None
""")


@pytest.mark.one_jax
def test_jaxops_may_first_be_imported_in_the_child():
    run("""
import jax

def check():
    from jaxops import _fork
    return error_of(lambda: _fork.check_backend("f"))

assert in_a_child(check) is None
jax.devices()
assert in_a_child(check) == ("f", True, True)
assert check() is None
""")
