"""What `jaxops check` runs the attention kernels on, and the right answers in NumPy."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxops.ops.attention.api import attention
from jaxops.ops.check_case import Arrays, CheckCase, Sizes


def _forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    is_causal: bool,
) -> jax.Array:
    heads = query.reshape(*query.shape[:2], -1, query.shape[-1])
    bias = None if bias is None else bias.reshape(1, -1, *bias.shape[2:])
    mask = None if mask is None else mask[None, None]
    offset = key.shape[1] - query.shape[1]
    output = attention(heads, key, value, bias, mask, is_causal=is_causal, query_offset=offset)
    return output.reshape(query.shape)


def _backward(
    query: jax.Array, key: jax.Array, value: jax.Array, cotangent: jax.Array, **rules: Any
) -> tuple[jax.Array, ...]:
    return jax.vjp(functools.partial(_forward, **rules), query, key, value)[1](cotangent)


def _attention(query: np.ndarray, key: np.ndarray, value: np.ndarray, **rules: Any) -> np.ndarray:
    """`query` is `[batch, queries, key heads, group, size]`, and the others have no group."""
    queries, keys, values = map(_by_head, (query, key, value))
    return _by_position(_weights(queries, keys, **rules) @ values)


def _attention_backward(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    cotangent: np.ndarray,
    output: np.ndarray,
    **rules: Any,
) -> tuple[np.ndarray, ...]:
    """The gradients of query, key and value.

    `output` is as the forward pass saved it. Its rounding can be a large part of the gradient of a
    query that sees few keys, and is no fault of the backward kernel.
    """
    queries, keys, values, cotangents = map(_by_head, (query, key, value, cotangent))
    weights, of_weights = _weights(queries, keys, **rules), cotangents @ values.mT
    of_logits = weights * (of_weights - (cotangents * _by_head(output)).sum(-1, keepdims=True))
    of_products = of_logits * query.shape[-1] ** -0.5
    return (
        _by_position(of_products @ keys),
        _by_position(of_products.mT @ queries).sum(3),
        _by_position(weights.mT @ cotangents).sum(3),
    )


def _weights(
    queries: np.ndarray,
    keys: np.ndarray,
    bias: np.ndarray | float = 0.0,
    mask: np.ndarray | bool = True,
    *,
    is_causal: bool,
) -> np.ndarray:
    """Causal queries are at the last of the keys' positions."""
    weights = np.exp(queries @ keys.mT * queries.shape[-1] ** -0.5 + bias) * mask
    if is_causal:
        rows, columns = weights.shape[-2:]
        weights *= np.tri(rows, columns, columns - rows, dtype=bool)
    return weights / weights.sum(-1, keepdims=True)


def _by_head(x: np.ndarray) -> np.ndarray:
    """To `[batch, key heads, group or 1, length, size]`."""
    return np.moveaxis(x.reshape(*x.shape[:3], -1, x.shape[-1]), 1, 3)


def _by_position(x: np.ndarray) -> np.ndarray:
    return np.moveaxis(x, 3, 1)


def _flops(products: int, is_causal: bool, sizes: Sizes) -> int:
    """As is usual, only the visible scores count."""
    queries, keys = sizes["t"], sizes["s"]
    hidden = queries * (queries - 1) // 2 if is_causal else 0
    return 2 * products * (queries * keys - hidden) * math.prod(sizes[axis] for axis in "bhgd")


def _with_boolean_mask(noise: Arrays) -> Arrays:
    return noise | {"mask": noise["mask"] < 1} if "mask" in noise else noise


def case(op: str, *sizes: int, is_causal: bool = True, biased: bool = False) -> CheckCase:
    """A case of "attention" or "attention_backward".

    Args:
        sizes: batch, queries, keys, key heads, query heads for each key head, and head size.
        is_causal: the queries are then at the last of the keys' positions.
        biased: add a bias for each head, and a mask.
    """
    is_backward = op == "attention_backward"
    operands = {"query": "bthgd", "key": "bshd", "value": "bshd"}
    rules = {"bias": "hgts", "mask": "ts"} if biased else {}
    return CheckCase(
        op,
        functools.partial(_backward if is_backward else _forward, is_causal=is_causal),
        functools.partial(_attention_backward if is_backward else _attention, is_causal=is_causal),
        operands=operands | rules | ({"cotangent": "bthgd"} if is_backward else {}),
        results=tuple(operands.values()) if is_backward else ("bthgd",),
        sizes=dict(zip("btshgd", sizes, strict=True)),
        small_sizes=dict(zip("btshgd", (1, 21, 70, 1, 2, 64), strict=True)),
        variant=" ".join(["causal"] * is_causal + ["biased"] * biased),
        dtypes={"mask": "bool"},
        prepare=_with_boolean_mask,
        matmul_flops=functools.partial(_flops, 5 if is_backward else 2, is_causal),
        saved={"output": "bthgd"} if is_backward else {},
    )


def _decode(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    filled: jax.Array,
    mask: jax.Array | None = None,
) -> jax.Array:
    heads = query.reshape(*query.shape[:2], -1, query.shape[-1])
    mask = None if mask is None else mask[:, None, None]
    offset = filled - query.shape[1]
    output = attention(heads, key, value, mask=mask, is_causal=True, query_offset=offset)
    return output.reshape(query.shape)


def _visible_keys(operands: Arrays) -> np.ndarray:
    """`bool[batch, queries, keys]`, for queries at the last of each row's filled positions."""
    queries, keys = operands["query"].shape[1], operands["key"].shape[1]
    position = operands["filled"][:, None] - queries + np.arange(queries)
    visible = np.arange(keys) <= position[..., None]
    return visible & operands["mask"][:, None] if "mask" in operands else visible


def _decoded(**operands: np.ndarray) -> np.ndarray:
    queries, keys, values = (_by_head(operands[name]) for name in ("query", "key", "value"))
    mask = _visible_keys(operands)[:, None, None]
    weights = _weights(queries, np.nan_to_num(keys), mask=mask, is_causal=False)
    return _by_position(weights @ np.nan_to_num(values))


def _fill_cache(noise: Arrays, *, is_ragged: bool) -> Arrays:
    """Put NaN in every hidden slot. Ragged rows are from nearly full down to a few keys."""
    batch, keys = noise["key"].shape[:2]
    least = noise["query"].shape[1] + 8
    filled = np.linspace(keys - 3, least, batch) if is_ragged else np.full(batch, keys)
    operands = _with_boolean_mask(noise) | {"filled": filled.astype(np.int32)}
    is_used = _visible_keys(operands).any(axis=1)[..., None, None]
    return operands | {name: np.where(is_used, noise[name], np.nan) for name in ("key", "value")}


def decoding_case(*sizes: int, is_ragged: bool = True, masked: bool = False) -> CheckCase:
    """A few queries against a KV cache. `sizes` are as for `case`."""
    operands = {"query": "bthgd", "key": "bshd", "value": "bshd", "filled": "b"}
    return CheckCase(
        "attention",
        _decode,
        _decoded,
        operands=operands | ({"mask": "bs"} if masked else {}),
        results=("bthgd",),
        sizes=dict(zip("btshgd", sizes, strict=True)),
        small_sizes=dict(zip("btshgd", (2, 1, 70, 1, 2, 64), strict=True)),
        variant="masked decoding" if masked else "decoding",
        dtypes={"filled": "int32", "mask": "bool"},
        prepare=functools.partial(_fill_cache, is_ragged=is_ragged),
        matmul_flops=None if is_ragged else functools.partial(_flops, 2, True),
    )


def _with_sinks(
    query: jax.Array, key: jax.Array, value: jax.Array, sinks: jax.Array, window: jax.Array
) -> jax.Array:
    heads = query.reshape(*query.shape[:2], -1, query.shape[-1])
    options: Any = {"is_causal": True, "sinks": sinks.ravel(), "local_window_size": (window[0], 0)}
    return attention(heads, key, value, **options).reshape(*query.shape[:4], -1)


def _attention_with_sinks(sinks: np.ndarray, window: np.ndarray, **qkv: np.ndarray) -> np.ndarray:
    queries, keys, values = (_by_head(qkv[name]) for name in ("query", "key", "value"))
    length = keys.shape[-2]
    band = np.tri(length, dtype=bool) & ~np.tri(length, k=-1 - window[0], dtype=bool)
    weights = np.exp(queries @ keys.mT * queries.shape[-1] ** -0.5) * band
    totals = weights.sum(-1, keepdims=True) + np.exp(sinks)[..., None, None]
    return _by_position(weights / totals @ values)


def _heavy_sinks(noise: Arrays) -> Arrays:
    return noise | {"sinks": noise["sinks"] + 4, "window": np.array([noise["key"].shape[1] // 3])}


_SINKS_CASE = CheckCase(
    "attention",
    _with_sinks,
    _attention_with_sinks,
    operands={"query": "bthgd", "key": "bthd", "value": "bthe", "sinks": "hg", "window": "w"},
    results=("bthge",),
    sizes=dict(zip("bthgdew", (2, 701, 2, 3, 192, 128, 1), strict=True)),
    small_sizes=dict(zip("bthgdew", (1, 21, 1, 2, 64, 32, 1), strict=True)),
    variant="sinks, traced window",
    dtypes={"window": "int32"},
    prepare=_heavy_sinks,
)

CASES = {
    op: [
        case(op, 1, 1501, 2003, 4, 4, 128),
        case(op, 2, 1502, 1502, 3, 2, 64),  # With no query offset, cuDNN takes it too.
        case(op, 2, 37, 2003, 2, 2, 256),  # The schedules with one consumer warpgroup.
        case(op, 2, 301, 503, 2, 2, 128, biased=True),
    ]
    for op in ("attention", "attention_backward")
}
CASES["attention"] += [
    decoding_case(3, 1, 4099, 2, 7, 128),
    decoding_case(2, 3, 2003, 3, 1, 64, masked=True),
    decoding_case(2, 90, 1003, 2, 2, 128, masked=True),  # A prompt in chunks, on two consumers.
    _SINKS_CASE,
]
