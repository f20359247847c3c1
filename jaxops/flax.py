"""`jaxops.attention` for Flax's attention layers. This module does not import Flax."""

import functools
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks
from jaxops.ops.arrays import cast, with_rank
from jaxops.ops.attention.api import AttentionKeywords, attention, is_narrower

__all__ = ["attention_fn"]


def attention_fn(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: object = None,
    force_fp32_for_softmax: bool = True,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    **keywords: Unpack[AttentionKeywords],
) -> jax.Array:
    """Pass this as the `attention_fn` of a Linen or NNX `MultiHeadAttention`.

    The arguments are those of Flax's `dot_product_attention`: any number of batch axes, and a mask
    of any dtype in which nonzero means keep. The softmax is always taken in at least float32. Bind
    other `keywords` of `jaxops.attention`, such as `is_causal`, with `functools.partial`.

    Raises:
        NotImplementedError: for dropout, `sow_weights` and custom einsums. They need the attention
            weights, which are never materialised.
    """
    if dropout_rate > 0 and not deterministic:
        found, rule = f"is {dropout_rate}", "be 0, because attention dropout is not supported"
        fix = "Set dropout_rate=0 or deterministic=True, or use Flax's own attention_fn."
        raise NotImplementedError(_checks.message("attention_fn", "dropout_rate", found, rule, fix))
    needs_weights = {
        "sow_weights": module,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, argument in needs_weights.items():
        if argument is not None:
            rule = "be left out, because the attention weights are never materialised"
            fix = "Use Flax's own attention_fn."
            raise NotImplementedError(_checks.message("attention_fn", name, "is given", rule, fix))

    given = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
    arrays = {n: _checks.array("attention_fn", n, x) for n, x in given.items() if x is not None}
    qkv = ("query", "key", "value")
    if dtype is None:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*(arrays[name] for name in qkv))
    for name in qkv:  # A narrower KV cache is converted a tile at a time, and not copied here.
        if name == "query" or not is_narrower(arrays[name].dtype, dtype):
            arrays[name] = cast(arrays[name], dtype)
    if "mask" in arrays:  # Flax's masks are float32 by default.
        arrays["mask"] = cast(arrays["mask"], bool)
    # At full rank, a mask of [queries, keys] cannot be mistaken for [batch, keys].
    rank = arrays["query"].ndim
    arrays = {name: with_rank(x, max(rank, x.ndim)) for name, x in arrays.items()}
    return _over_batch_axes(functools.partial(attention, precision=precision, **keywords), arrays)


def _over_batch_axes(attend: Callable[..., jax.Array], arrays: dict[str, jax.Array]) -> jax.Array:
    """`attend(**arrays)`, mapped over all batch axes but the last. Those of size 1 broadcast."""
    if arrays["query"].ndim <= 4:
        return attend(**arrays)
    size = arrays["query"].shape[0]
    mapped = {name: x for name, x in arrays.items() if x.shape[0] == size or x.shape[0] != 1}
    shared = {name: x[0] for name, x in arrays.items() if name not in mapped}
    return jax.vmap(lambda row: _over_batch_axes(attend, row | shared))(mapped)
