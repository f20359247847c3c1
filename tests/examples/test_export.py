"""The exported MiniLM, run by a process that cannot import jaxops, against PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import export
import jax
import numpy as np
import pytest
import run_exported

from tests.examples.test_embed import COSINE, SENTENCES

# A None in `sys.modules` makes importing that name fail.
WITH_ONLY_JAX = """
import runpy, sys
sys.modules.update(dict.fromkeys(["jaxops", "pallas_kernels", "huggingface_hub", "safetensors"]))
import jax
jax.config.update("jax_disable_most_optimizations", True)  # It compiles in a third of the time.
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_process_with_only_jax_runs_it_on_raw_bytes(tmp_path, capsys):
    artifact = tmp_path / "minilm.jax"
    export.main([str(artifact), "--width=32"])
    assert "takes uint8[batch,32] and int32[batch]" in capsys.readouterr().out

    cut_in_a_character = SENTENCES[0].ljust(31) + "é and more"
    texts = [each.encode() for each in (*SENTENCES, cut_in_a_character)] + [b"caf\xe9"]
    runner = Path(export.__file__).with_name("run_exported.py")
    command = [sys.executable, "-I", "-c", WITH_ONLY_JAX, runner, artifact, "--json", *texts]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    artifact.unlink()  # It has 100 MB.
    assert process.returncode == 0, process.stderr

    results = json.loads(process.stdout)
    vectors = np.array(results["embeddings"])
    np.testing.assert_allclose(vectors[:4] @ vectors[:4].T, COSINE, rtol=0, atol=1e-4)
    np.testing.assert_allclose(vectors[4], vectors[0], rtol=0, atol=1e-6)
    assert results["truncated"] == [False] * 4 + [True, False]
    assert results["valid"] == [True] * 5 + [False]


def test_an_artifact_for_another_platform_is_refused_in_one_line(tmp_path):
    lengths_alone = jax.export.export(jax.jit(lambda data, lengths: lengths), platforms=["tpu"])
    exported = lengths_alone(np.zeros((1, 4), np.uint8), np.zeros(1, np.int32))
    (artifact := tmp_path / "tpu.jax").write_bytes(exported.serialize())
    with pytest.raises(SystemExit, match=r"\A.*cannot run .*platforms.*tpu.*\Z"):
        run_exported.main([str(artifact), "a"])


def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "flatbuffers", None)
    with pytest.raises(SystemExit, match=r"jaxops\[export\]"):
        export.main([str(tmp_path / "minilm.jax")])
