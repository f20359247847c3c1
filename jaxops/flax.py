"""`jaxops.attention` for Flax's attention layers. This module does not import Flax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks
from jaxops.ops.arrays import cast, with_rank
from jaxops.ops.attention.api import attention

__all__ = ["attention_fn"]


def attention_fn(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: Any = None,
    force_fp32_for_softmax: bool = True,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **keywords: Any,
) -> jax.Array:
    """Pass this as the `attention_fn` of a Linen or NNX `MultiHeadAttention`.

    The arguments are those of Flax's `dot_product_attention`: any number of batch axes, and a mask
    of any dtype in which nonzero means keep. The softmax is always taken in at least float32. Bind
    other `keywords` of `jaxops.attention`, such as `is_causal`, with `functools.partial`.

    Raises:
        NotImplementedError: for what needs the attention weights, which are never formed: dropout,
            `sow_weights` and custom einsums.
    """
    if dropout_rate > 0 and not deterministic:
        raise NotImplementedError(
            f"attention_fn: `dropout_rate` is {dropout_rate}, but attention dropout is not "
            "supported. Set dropout_rate=0 or deterministic=True, or use Flax's own attention_fn."
        )
    needs_weights = {
        "sow_weights": module,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, argument in needs_weights.items():
        if argument is not None:
            raise NotImplementedError(
                f"attention_fn: `{name}` is not supported, because the attention weights are never "
                "formed. Use Flax's own attention_fn."
            )

    given = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
    arrays = {n: _checks.array("attention_fn", n, x) for n, x in given.items() if x is not None}
    attended = ("query", "key", "value")
    if dtype is None:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*(arrays[name] for name in attended))
    arrays |= {name: cast(arrays[name], dtype) for name in attended}
    if "mask" in arrays:  # Flax's masks are float32 by default.
        arrays["mask"] = cast(arrays["mask"], bool)
    # At full rank, a mask of [queries, keys] cannot be taken for [batch, keys].
    rank = arrays["query"].ndim
    arrays = {name: with_rank(x, max(rank, x.ndim)) for name, x in arrays.items()}
    return _over_batch_axes(functools.partial(attention, precision=precision, **keywords), arrays)


def _over_batch_axes(attend: Any, arrays: dict[str, jax.Array]) -> jax.Array:
    """`attend(**arrays)`, mapped over all batch axes but the last. Those of size 1 broadcast."""
    if arrays["query"].ndim <= 4:
        return attend(**arrays)
    size = arrays["query"].shape[0]
    mapped = {name: x for name, x in arrays.items() if x.shape[0] == size or x.shape[0] != 1}
    shared = {name: x[0] for name, x in arrays.items() if name not in mapped}
    return jax.vmap(lambda row: _over_batch_axes(attend, row | shared))(mapped)
