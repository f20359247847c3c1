"""Loading starts no back end, and a tokenizer's tables go to the device once."""

import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxops import text
from jaxops.text.core.struct import on_device
from jaxops.text.stages.normalizers import LOADERS
from jaxops.text.stages.normalizers.strings import normalize_string
from tests.text.reference import from_json, sample_texts, stages_of
from tests.text.test_normalizers import NORMALIZERS

MODEL = {"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"}

LOAD_THEN_FORK = """
import json, multiprocessing, pathlib, pickle, sys
from jax._src import xla_bridge
from jaxops import text

path = pathlib.Path(sys.argv[1], "tokenizer.json")
model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
path.write_text(json.dumps({"model": model, "normalizer": {"type": "Lowercase"}}))
tokenizer = pickle.loads(pickle.dumps(text.load_tokenizer(path).with_tokens(["É"])))
tokenizer.save(path.parent)
assert tokenizer.id_to_bytes(1) == " é".encode() and text.detokenize(tokenizer, [[1]]) == ["é"]
assert not xla_bridge.backends_are_initialized()

def work(string):
    return text.tokenize(tokenizer, [string]).ids.tolist()

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(work, ["éxÉ"]).get(120))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_load_then_fork_then_tokenize(tmp_path):
    command = [sys.executable, "-c", LOAD_THEN_FORK, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout == "[[1, 0, 1]]\n", done.stderr


def pool_size(tokenizer):
    return tokenizer._decoder.pool.astype(np.int32).sum()


def test_jit_copies_the_tables_once():
    tokenizer, function = from_json({"model": MODEL}), jax.jit(pool_size)
    with jax.transfer_guard("disallow_explicit"):
        results = [function(tokenizer) for _ in range(2)]
    assert results == [pool_size(tokenizer)] * 2
    first, second = (jax.tree.leaves(tokenizer) for _ in range(2))
    assert all(a is b and not a.committed for a, b in zip(first, second, strict=True))
    assert isinstance(pickle.loads(pickle.dumps(tokenizer))._decoder.pool, np.ndarray)


def test_the_first_use_may_be_inside_a_trace_on_a_mesh():
    tokenizer, mesh = from_json({"model": MODEL}), jax.make_mesh((jax.device_count(),), ("x",))
    closes_over = jax.shard_map(
        lambda: jax.jit(pool_size)(tokenizer), in_specs=(), out_specs=PartitionSpec()
    )
    with jax.set_mesh(mesh), jax.checking_leaks():
        assert jax.jit(closes_over)() == pool_size(tokenizer)
        assert jax.jit(pool_size)(tokenizer) == pool_size(tokenizer)
    assert all(jax.typeof(leaf).sharding.mesh.empty for leaf in jax.tree.leaves(tokenizer))
    assert jax.jit(pool_size)(tokenizer) == pool_size(tokenizer)


def test_leaves_that_the_user_made_stay_as_they_are():
    tokenizer = from_json({"model": MODEL})
    assert {type(leaf) for leaf in jax.tree.leaves(jax.device_get(tokenizer))} == {np.ndarray}
    assert set(jax.tree.leaves(jax.tree.map(lambda _: 0, tokenizer))) == {0}
    assert jax.tree.structure(jax.eval_shape(lambda t: t, tokenizer)) == jax.tree.structure(
        tokenizer
    )
    last = jax.devices()[-1]
    placed = jax.device_put(tokenizer, last)
    assert on_device(placed._decoder) is placed._decoder
    assert on_device(tokenizer._decoder, last) is on_device(tokenizer._decoder, last)
    assert on_device(tokenizer._decoder, last).pool.devices() == {last}


def test_special_ids_can_be_read_inside_jit():
    tokenizer = from_json({"model": MODEL}).with_tokens(["<a>"], special=True)
    assert jax.jit(lambda traced: traced.special_ids)(tokenizer) == (2,)


def test_jit_does_not_mix_up_the_settings_of_tokenizers_with_one_fingerprint(tmp_path):
    from_json({"model": MODEL}).save(tmp_path)
    same, loaded = jax.jit(lambda tokenizer: tokenizer), []
    for template in ("a", "b"):
        (tmp_path / "chat_template.jinja").write_text(template)
        loaded.append(same(text.load_tokenizer(tmp_path)))
    assert [each.chat_template for each in loaded] == ["a", "b"]
    assert loaded[0].fingerprint == loaded[1].fingerprint


@pytest.mark.one_jax
@pytest.mark.parametrize("name", NORMALIZERS)
def test_normalizing_without_jax_gives_the_reference_s_text(name):
    reference = NORMALIZERS[name]()
    stages = stages_of(reference, LOADERS, "normalizers")
    strings = [string for string in sample_texts() if len(string) < 100]
    assert [s for s in strings if normalize_string(stages, s) != reference.normalize_str(s)] == []
