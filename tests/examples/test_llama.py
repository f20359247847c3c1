"""The Llama that the examples share, against `transformers`."""

import json

import jax
import jax.numpy as jnp
import llama
import numpy as np
import pytest
from checkpoint import Checkpoint

from tests.examples.models import SMOLLM, TINY_LLAMA, write_llama

pytestmark = pytest.mark.one_jax

IDS = np.int32([[504, 3575, 282, 4649, 314, 7042, 30, 198]])
# From `transformers` 5 in float32: at each position of `IDS`, the likeliest token and its logit.
LIKELIEST = [198, 282, 260, 28, 7042, 30, 7042, 198]
LARGEST = [23.20092, 20.43143, 11.34612, 25.51022, 15.96548, 26.98057, 17.22724, 31.76877]

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "rope_scaling": YARN},
    "mistral": {"model_type": "mistral", "sliding_window": 3},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 8, "tie_word_embeddings": True},
}


@jax.jit
def all_logits(model, ids):
    return llama.logits(model, llama.hidden_states(model, ids, jnp.arange(ids.shape[1])))


def test_smollm2_gives_the_logits_that_transformers_did():
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(all_logits(llama.stack(llama.load(Checkpoint(SMOLLM))), IDS))[0]
    assert logits.argmax(1).tolist() == LIKELIEST
    np.testing.assert_allclose(logits.max(1), LARGEST, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", [*CONFIGS, SMOLLM])
def test_every_logit_against_transformers(name, tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    source = str(write_llama(tmp_path, **CONFIGS[name])) if name in CONFIGS else name
    theirs, ids = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), IDS % 250
    expected = theirs(torch.tensor(ids)).logits.detach().numpy()
    with jax.default_matmul_precision("highest"):
        found = all_logits(llama.stack(llama.load(Checkpoint(source))), ids)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4)


def test_the_cache_gives_what_the_whole_sequence_does(tmp_path):
    model = llama.load(Checkpoint(str(write_llama(tmp_path, **CONFIGS["qwen2"]))))
    ids, cache, parts = IDS % 250, llama.empty_cache(model.config, 1, 300, jnp.float32), []
    with jax.default_matmul_precision("highest"):
        for start in (0, 4):
            hidden, cache = jax.jit(llama.extend)(model, cache, ids[:, start : start + 4], start)
            parts.append(llama.logits(model, hidden))
        expected = all_logits(llama.stack(model), ids)
    np.testing.assert_allclose(np.concatenate(parts, 1), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "is of type 'gemma'"),
        ({"hidden_act": "gelu"}, "has hidden_act='gelu'"),
        ({"hidden_size": None}, "has hidden_size=None"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"num_hidden_layers": 1}, "for model.layers.1.* implies nothing"),
        ({"intermediate_size": 8}, r"has \(16, 24\) for .* implies \(16, 8\)"),
    ],
)
def test_a_model_that_would_give_wrong_outputs_is_refused(tmp_path, changes, message):
    (write_llama(tmp_path) / "config.json").write_text(json.dumps(TINY_LLAMA | changes))
    with pytest.raises(ValueError, match=message):
        llama.load(Checkpoint(str(tmp_path)))
