"""A small GPT and a small Llama for the examples' tests."""

import json

import gpt2
import jax
import llama
import numpy as np
import safetensors.numpy
import tokenizers
from checkpoint import Checkpoint

from jaxops.text.tables.byte_alphabet import ALPHABET


def small_model(spread=0.2, **sizes):
    """Noise in every weight, so that no bias is zero. The norms' scales are around 1."""
    generator = np.random.default_rng(0)

    def noise(path, leaf):
        is_scale = leaf.ndim == 1 and path[-1].name == "weight"
        return generator.normal(is_scale, spread, leaf.shape).astype(leaf.dtype)

    return jax.tree.map_with_path(noise, gpt2.initialize(jax.random.key(0), **sizes))


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_LLAMA = {
    "model_type": "llama",
    "vocab_size": 264,  # More than the tokenizer has, as is usual.
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 257,
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


def write_llama(folder, **changes):
    """A chat model with random weights, whose tokens are bytes."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA | changes))
    shapes = llama.tensors(llama.blank(llama.read_config(Checkpoint(str(folder)))))
    normal = np.random.default_rng(0).normal
    weights = {name: np.float32(normal("norm" in name, 0.3, x.shape)) for name, x in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})

    bytes_only = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(ALPHABET)}, [])
    )
    bytes_only.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    bytes_only.decoder = tokenizers.decoders.ByteLevel()
    bytes_only.add_special_tokens(["<s>", "</s>"])
    bytes_only.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
