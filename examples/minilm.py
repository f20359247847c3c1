"""all-MiniLM-L6-v2, a small BERT that embeds sentences, written with jaxops ops."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import checkpoint
import jax
import jax.numpy as jnp

import jaxops

NAME = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 256  # Tokens. sentence-transformers truncates at this length too.

Affine = tuple[jax.Array, jax.Array]  # A weight as PyTorch's [out, in] and a bias; or a LayerNorm.


class Block(NamedTuple):
    query_key_value: Affine
    attention_out: Affine
    attention_norm: Affine
    mlp_in: Affine
    mlp_out: Affine
    mlp_norm: Affine


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    token_embedding: jax.Array
    position_embedding: jax.Array
    type_embedding: jax.Array
    embedding_norm: Affine
    blocks: tuple[Block, ...]
    heads: int = field(metadata={"static": True})
    epsilon: float = field(metadata={"static": True})


def embed(model: Model, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """`[batch, length]` ids, padded on the right, to unit vectors `[batch, width]`."""
    linear = functools.partial(jaxops.linear, transpose_weight=True)
    norm = functools.partial(jaxops.layer_norm, epsilon=model.epsilon)
    gelu = functools.partial(jax.nn.gelu, approximate=False)

    positions = model.position_embedding[: ids.shape[1]] + model.type_embedding[:1]
    x = norm(model.token_embedding[ids] + positions[None], *model.embedding_norm)
    for block in model.blocks:
        projected = linear(x, *block.query_key_value).reshape(*ids.shape, 3, model.heads, -1)
        query, key, value = jnp.unstack(projected, axis=2)
        attended = jaxops.attention(query, key, value, mask=mask[:, None, None])
        x = linear(attended.reshape(x.shape), *block.attention_out, residual=x)
        x = norm(x, *block.attention_norm)
        hidden = linear(x, *block.mlp_in, activation=gelu)
        x = norm(linear(hidden, *block.mlp_out, residual=x), *block.mlp_norm)
    pooled = x.sum(axis=1, where=mask[..., None])  # Once normalized, the same as mean pooling.
    return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def load(name: str = NAME) -> Model:
    assumed = {"hidden_act": "gelu", "position_embedding_type": "absolute"}
    config, tensors = checkpoint.load(name, "bert", assumed)

    def affine(*layers: str) -> Affine:
        weight, bias = (
            [tensors[f"{each}.{part}"] for each in layers] for part in ("weight", "bias")
        )
        return jnp.concatenate(weight), jnp.concatenate(bias)

    def block(prefix: str) -> Block:
        inputs = (f"{prefix}.attention.self.{each}" for each in ("query", "key", "value"))
        rest = "attention.output.dense", "attention.output.LayerNorm", "intermediate.dense"
        rest += "output.dense", "output.LayerNorm"
        return Block(affine(*inputs), *(affine(f"{prefix}.{layer}") for layer in rest))

    kinds = "word", "position", "token_type"
    return Model(
        *(jnp.asarray(tensors[f"embeddings.{kind}_embeddings.weight"]) for kind in kinds),
        embedding_norm=affine("embeddings.LayerNorm"),
        blocks=tuple(block(f"encoder.layer.{i}") for i in range(config["num_hidden_layers"])),
        heads=config["num_attention_heads"],
        epsilon=config["layer_norm_eps"],
    )
