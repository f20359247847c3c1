"""How the examples get their weights."""

import json
import sys

import checkpoint
import gpt2
import numpy as np
import pytest
import safetensors.numpy

from tests.text.test_hub_files import NEW, OLD, hub  # noqa: F401

pytestmark = pytest.mark.one_jax


def files(value, **config):
    weights = safetensors.numpy.save({"w": np.array([value], np.uint8)}).decode()
    return {
        "config.json": json.dumps({"model_type": "gpt2"} | config),
        "model.safetensors": weights,
    }


def test_weights_match_the_commit_of_the_config_and_download_once(hub):  # noqa: F811
    hub.commits = {OLD: files(1), NEW: files(2)}
    hub.fail("model.safetensors", 401, "GatedRepo", times=1)
    with pytest.raises(OSError, match=r"\Acannot fetch the model.safetensors .*gated repo.*\Z"):
        checkpoint.load("some/model", "gpt2", {})
    hub.main = NEW
    assert checkpoint.load("some/model", "gpt2", {})[1]["w"] == 1
    hub.requests.clear()
    assert checkpoint.load("some/model", "gpt2", {})[1]["w"] == 1
    assert hub.requests == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "is of type 'bert', not 'gpt2'"),
        ({"activation_function": "relu"}, "has activation_function='relu'"),
        ({}, "model.safetensors is damaged or cut off"),
    ],
)
def test_a_checkpoint_that_would_give_wrong_outputs_is_refused(tmp_path, config, message):
    for name, content in files(1, **config).items():
        (tmp_path / name).write_text(content[:-1] if name == "model.safetensors" else content)
    with pytest.raises(ValueError, match=message):
        gpt2.load(str(tmp_path))


def test_without_safetensors_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(SystemExit, match=r"\A.* -m pip install safetensors\Z"):
        gpt2.load("some/model")
