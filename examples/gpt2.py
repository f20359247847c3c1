"""GPT-2 written with jaxops ops, for the other examples to share."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import checkpoint
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxops

# The settings that the code below assumes. Each is also the default of a `config.json`.
_ASSUMED = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Affine(NamedTuple):
    """A linear layer's weight and bias, or a LayerNorm's scale and offset."""

    weight: jax.Array
    bias: jax.Array


class Block(NamedTuple):
    attention_norm: Affine
    query_key_value: Affine
    attention_out: Affine
    mlp_norm: Affine
    mlp_in: Affine
    mlp_out: Affine


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    """A pytree of weights. The token embedding is the output layer too."""

    token_embedding: jax.Array  # [vocab_size, width]
    position_embedding: jax.Array  # [context, width]
    blocks: tuple[Block, ...]
    final_norm: Affine
    heads: int = field(metadata={"static": True})

    @property
    def context(self) -> int:
        return self.position_embedding.shape[0]


def embed(model: Model, ids: jax.Array, positions: jax.Array | None = None) -> jax.Array:
    """`int[batch, length]` to `[batch, length, width]`. By default `positions` count from 0."""
    if positions is None:
        return model.token_embedding[ids] + model.position_embedding[None, : ids.shape[1]]
    return model.token_embedding[ids] + model.position_embedding[positions]


def project(block: Block, x: jax.Array, heads: int) -> tuple[jax.Array, ...]:
    """A block up to its attention: query, key and value, each `[batch, length, heads, size]`."""
    projected = jaxops.layer_norm_linear(x, *block.attention_norm, *block.query_key_value)
    return jnp.unstack(projected.reshape(*x.shape[:2], 3, heads, -1), axis=2)


def attend(query: jax.Array, key: jax.Array, value: jax.Array, **keywords: Any) -> jax.Array:
    # The attention kernels support only half precision, so float32 uses XLA even inside
    # `use_implementation("pallas")`.
    only = "xla" if query.dtype == jnp.float32 else None
    return jaxops.attention(query, key, value, is_causal=True, implementation=only, **keywords)


def finish(block: Block, x: jax.Array, attended: jax.Array) -> jax.Array:
    """The rest of a block after its attention: the output projection and the MLP."""
    x = jaxops.linear(attended.reshape(x.shape), *block.attention_out, residual=x)
    hidden = jaxops.layer_norm_linear(x, *block.mlp_norm, *block.mlp_in, activation=jax.nn.gelu)
    return jaxops.linear(hidden, *block.mlp_out, residual=x)


def apply_block(
    block: Block, x: jax.Array, heads: int, segment_ids: jax.Array | None = None
) -> jax.Array:
    """One transformer block on `[batch, length, width]`: five ops."""
    return finish(block, x, attend(*project(block, x, heads), segment_ids=segment_ids))


def hidden_states(
    model: Model,
    ids: jax.Array,
    segment_ids: jax.Array | None = None,
    positions: jax.Array | None = None,
) -> jax.Array:
    """`[batch, length, width]`. Attention is causal, so padding on the right needs no mask.

    For packed rows, pass each token's `segment_ids` and its `positions` within its segment.
    """
    x = embed(model, ids, positions)
    for block in model.blocks:
        x = apply_block(block, x, model.heads, segment_ids)
    return x


def logits(model: Model, hidden: jax.Array) -> jax.Array:
    """`[..., width]` to `float32[..., vocab_size]`."""
    return jaxops.layer_norm_linear(
        hidden,
        *model.final_norm,
        model.token_embedding,
        transpose_weight=True,
        out_dtype=jnp.float32,
    )


def load(source: str, dtype: DTypeLike = jnp.float32) -> Model:
    """A GPT-2 checkpoint in safetensors, from a name on the Hugging Face Hub or from a folder."""
    config, stored = checkpoint.load(source, "gpt2", _ASSUMED)
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}

    def array(name: str) -> jax.Array:
        return jnp.asarray(tensors[name].astype(dtype))

    def affine(name: str) -> Affine:
        return Affine(array(f"{name}.weight"), array(f"{name}.bias"))

    layers = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    return Model(
        token_embedding=array("wte.weight"),
        position_embedding=array("wpe.weight"),
        blocks=tuple(
            Block(*(affine(f"h.{index}.{layer}") for layer in layers))
            for index in range(config["n_layer"])
        ),
        final_norm=affine("ln_f"),
        heads=config["n_head"],
    )


def initialize(
    key: jax.Array, *, vocab_size: int, context: int, width: int, heads: int, layers: int
) -> Model:
    """An untrained float32 model, initialized in NumPy since JAX would compile for each shape."""
    generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))

    def matrix(rows: int, columns: int) -> jax.Array:
        return jax.device_put(0.02 * generator.standard_normal((rows, columns), np.float32))

    def linear(inputs: int, outputs: int) -> Affine:
        return Affine(matrix(inputs, outputs), jnp.zeros(outputs))

    def norm() -> Affine:
        return Affine(jnp.ones(width), jnp.zeros(width))

    def block() -> Block:
        attention = norm(), linear(width, 3 * width), linear(width, width)
        return Block(*attention, norm(), linear(width, 4 * width), linear(4 * width, width))

    return Model(
        token_embedding=matrix(vocab_size, width),
        position_embedding=matrix(context, width),
        blocks=tuple(block() for _ in range(layers)),
        final_norm=norm(),
        heads=heads,
    )
