"""Llama, SmolLM2, Mistral, Qwen 2 and Qwen 3, written with jaxops ops, for other examples to share.

Weights keep the names and the `[out, in]` layout of their checkpoint. The activations' dtype is a
separate choice: the ops cast each weight to it as they read it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from checkpoint import Checkpoint
from jax.typing import DTypeLike

import jaxops

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_NO_WINDOW = 2**30

# Each model type, with what `transformers` takes for the fields that its config.json leaves out.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _QWEN | {"num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_ASSUMED = {
    "hidden_act": "silu",
    "is_causal": True,
    "quantization_config": None,
    "rope_interleaved": False,
}

Weights = dict[str, jax.Array]
Cache = list[tuple[jax.Array, jax.Array]]  # Each layer's keys and values: [batch, slots, ...].


@dataclass(frozen=True)
class Config:
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    context: int
    epsilon: float
    rope: tuple[tuple[str, Any], ...]  # The items of `rope_parameters`.
    windows: tuple[int, ...]  # For each layer, how many keys a query sees, its own included.
    biased: tuple[str, ...]  # The projections that have a bias.
    has_head_norms: bool
    is_tied: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    """A pytree of weights. `layers` has a dict for each layer, or after `stack` one for all."""

    outer: Weights  # The embedding, the final norm, and the head unless it is tied.
    layers: list[Weights] | Weights
    config: Config = field(metadata={"static": True})

    @property
    def head(self) -> jax.Array:
        return self.outer[EMBEDDING if self.config.is_tied else HEAD]


def apply_layer(
    config: Config, layer: Weights, x: jax.Array, positions: jax.Array, attend: Callable[..., Any]
) -> tuple[jax.Array, Any]:
    """One layer on `[batch, length, width]`. `attend` gives its result, and any new cache."""
    norm = functools.partial(jaxops.rms_norm, epsilon=config.epsilon)

    def linear(name: str, x: jax.Array, **options: Any) -> jax.Array:
        weight, bias = layer[f"{name}_proj.weight"], layer.get(f"{name}_proj.bias")
        return jaxops.linear(x, weight, bias, transpose_weight=True, **options)

    def heads(name: str, x: jax.Array) -> jax.Array:
        y = linear(f"self_attn.{name}", x).reshape(*x.shape[:2], -1, config.head_size)
        if name == "v":
            return y
        y = norm(y, layer[f"self_attn.{name}_norm.weight"]) if config.has_head_norms else y
        return jaxops.rope(y, positions, scaling=dict(config.rope))

    y = norm(x, layer["input_layernorm.weight"])
    attended, cache = attend(heads("q", y), heads("k", y), heads("v", y))
    x = linear("self_attn.o", attended.reshape(*x.shape[:2], -1), residual=x)
    y = norm(x, layer["post_attention_layernorm.weight"])
    if "gate" in config.biased:
        y = linear("mlp.gate", y, activation=jax.nn.silu) * linear("mlp.up", y)
    else:
        gate, up = layer["mlp.gate_proj.weight"], layer["mlp.up_proj.weight"]
        y = jaxops.gated_linear(y, gate, up, transpose_weight=True)
    return linear("mlp.down", y, residual=x), cache


def _attention(window: int | jax.Array, *arrays: jax.Array, **options: Any) -> jax.Array:
    sides = None if isinstance(window, int) and window == _NO_WINDOW else (window - 1, 0)
    return jaxops.attention(*arrays, is_causal=True, local_window_size=sides, **options)


def hidden_states(
    model: Model,
    ids: jax.Array,
    positions: jax.Array,
    segment_ids: jax.Array | None = None,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """`[batch, length, width]` after the final norm, from a stacked model.

    The layers are a `scan`, so they compile once. The backward pass keeps only each layer's input.
    """
    config = model.config

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(x: jax.Array, scanned: tuple[Weights, jax.Array]) -> tuple[jax.Array, None]:
        layer, window = scanned
        window = window if len(set(config.windows)) > 1 else config.windows[0]

        def attend(*arrays: jax.Array) -> tuple[jax.Array, None]:
            return _attention(window, *arrays, segment_ids=segment_ids), None

        return apply_layer(config, layer, x, positions, attend)

    x = model.outer[EMBEDDING][ids].astype(dtype)
    x, _ = jax.lax.scan(step, x, (model.layers, np.int32(config.windows)))
    return jaxops.rms_norm(x, model.outer[FINAL_NORM], epsilon=config.epsilon)


def empty_cache(config: Config, batch_size: int, slots: int, dtype: DTypeLike) -> Cache:
    shape = batch_size, slots, config.key_heads, config.head_size
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in config.windows]


def extend(
    model: Model, cache: Cache, ids: jax.Array, offset: jax.Array
) -> tuple[jax.Array, Cache]:
    """The hidden states of `ids` after `offset` cached tokens, in the cache's dtype.

    A query sees no slot past its own, so whatever later slots hold needs no mask. Each layer has
    its own arrays: a `scan` would copy a layer's weights and cache out of the stack for each token.
    """
    config, positions = model.config, offset + jnp.arange(ids.shape[1])

    @jax.jit(static_argnames="window")  # So that equal layers are traced once.
    def step(layer: Weights, x: jax.Array, cached: Any, window: int) -> tuple[jax.Array, Any]:
        def attend(query: jax.Array, *new: jax.Array) -> tuple[jax.Array, Any]:
            write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1)
            updated = tuple(write(old, part, offset) for old, part in zip(cached, new, strict=True))
            return _attention(window, query, *updated, query_offset=offset), updated

        return apply_layer(config, layer, x, positions, attend)

    x, extended = model.outer[EMBEDDING][ids].astype(cache[0][0].dtype), []
    for layer, cached, window in zip(model.layers, cache, config.windows, strict=True):
        x, updated = step(layer, x, cached, window)
        extended.append(updated)
    return jaxops.rms_norm(x, model.outer[FINAL_NORM], epsilon=config.epsilon), extended


def logits(model: Model, hidden: jax.Array) -> jax.Array:
    """`[..., width]` to `float32[..., vocab_size]`."""
    return jaxops.linear(hidden, model.head, transpose_weight=True, out_dtype=jnp.float32)


def read_config(checkpoint: Checkpoint) -> Config:
    """Fields mean what they do in `transformers`. One that this model lacks is refused by name."""
    checkpoint.check(tuple(_DEFAULTS), _ASSUMED)
    kind = checkpoint.config["model_type"]
    fields = _DEFAULTS[kind] | checkpoint.config

    def refuse(name: str, value: object, need: str) -> ValueError:
        return ValueError(f"{checkpoint.source} has {name}={value!r}; this example needs {need}")

    def size(name: str, default: int | None = None) -> int:
        value = default if fields.get(name) is None else fields[name]
        if type(value) is not int or value < 1:
            raise refuse(name, value, "a positive integer")
        return value

    width, heads = size("hidden_size"), size("num_attention_heads")
    layers, context = size("num_hidden_layers"), size("max_position_embeddings")
    head_size = size("head_dim", width // heads)

    # Before transformers 5, `rope_parameters` was `rope_scaling` and a few fields beside it.
    rope = {
        name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields
    }
    rope |= fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise refuse("partial_rotary_factor", rope["partial_rotary_factor"], "1")
    if rope.get("rope_type", rope.get("type")) in ("llama3", "yarn"):
        name = "original_max_position_embeddings"
        rope[name] = size(name, rope.get(name, context))
    jax.eval_shape(lambda: jaxops.rope(jnp.ones((1, 1, head_size)), 0, scaling=rope))  # Its checks.

    slides = kind == "mistral" or (kind != "llama" and fields.get("use_sliding_window"))
    window = size("sliding_window", _NO_WINDOW) if slides else _NO_WINDOW
    full = 0 if kind == "mistral" else min(fields.get("max_window_layers", 28), layers)
    by_type = {"full_attention": _NO_WINDOW, "sliding_attention": window}
    types = fields.get("layer_types") or [[*by_type][index >= full] for index in range(layers)]
    if len(types) != layers or not set(types) <= set(by_type):
        raise refuse("layer_types", types, f"{layers} of {' or '.join(by_type)}")

    biased = ("q", "k", "v") if kind == "qwen2" else ()
    if kind in ("llama", "qwen3") and fields.get("attention_bias"):
        biased += ("q", "k", "v", "o")
    if kind == "llama" and fields.get("mlp_bias"):
        biased += ("gate", "up", "down")
    return Config(
        vocab_size=size("vocab_size"),
        width=width,
        mlp_width=size("intermediate_size"),
        heads=heads,
        key_heads=size("num_key_value_heads", heads),
        head_size=head_size,
        context=context,
        epsilon=fields.get("rms_norm_eps", 1e-6),
        rope=tuple(rope.items()),
        windows=tuple(by_type[each] for each in types),
        biased=biased,
        has_head_norms=kind == "qwen3",
        is_tied=bool(fields.get("tie_word_embeddings")),
    )


def blank(config: Config) -> Model:
    """The model with a float32 `ShapeDtypeStruct` for each weight."""
    width, mlp = config.width, config.mlp_width
    queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
    outer = {EMBEDDING: (config.vocab_size, width), FINAL_NORM: (width,)}
    outer |= {} if config.is_tied else {HEAD: outer[EMBEDDING]}
    layer = {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    if config.has_head_norms:
        layer |= {f"self_attn.{name}_norm.weight": (config.head_size,) for name in "qk"}
    for name, shape in {
        "self_attn.q": (queries, width),
        "self_attn.k": (keys, width),
        "self_attn.v": (keys, width),
        "self_attn.o": (width, queries),
        "mlp.gate": (mlp, width),
        "mlp.up": (mlp, width),
        "mlp.down": (width, mlp),
    }.items():
        layer[f"{name}_proj.weight"] = shape
        if name.split(".")[1] in config.biased:
            layer[f"{name}_proj.bias"] = shape[:1]

    def structs(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}

    return Model(structs(outer), [structs(layer) for _ in config.windows], config)


def load(checkpoint: Checkpoint) -> Model:
    """NumPy weights, in the dtype that they are stored in. Every tensor must have its place."""
    model = blank(read_config(checkpoint))
    expected, stored = tensors(model), checkpoint.weights()
    if model.config.is_tied and np.array_equal(stored.get(HEAD), stored.get(EMBEDDING)):
        stored.pop(HEAD, None)
    for name in sorted(expected.keys() | stored.keys()):
        found, wanted = (each[name].shape if name in each else None for each in (stored, expected))
        if found != wanted and not name.endswith("rotary_emb.inv_freq"):  # Old files hold those.
            raise ValueError(
                f"{checkpoint.source} has {found or 'nothing'} for {name}, "
                f"where its config.json implies {wanted or 'nothing'}"
            )
    layers = [
        {name: stored[f"model.layers.{index}.{name}"] for name in layer}
        for index, layer in enumerate(model.layers)
    ]
    return Model({name: stored[name] for name in model.outer}, layers, model.config)


def stack(model: Model) -> Model:
    """The model with each weight of its layers as one NumPy array, `[layers, ...]`."""
    return replace(model, layers=jax.tree.map(lambda *each: np.stack(each), *model.layers))


def tensors(model: Model) -> dict[str, Any]:
    """The weights of a model, stacked or not, by their names in a checkpoint."""
    named, layers = dict(model.outer), model.layers
    for index in range(len(model.config.windows)):
        is_stacked = isinstance(layers, dict)
        layer = jax.tree.map(lambda w, i=index: w[i], layers) if is_stacked else layers[index]
        named |= {f"model.layers.{index}.{name}": weight for name, weight in layer.items()}
    return named
