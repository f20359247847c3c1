"""What `jaxops check` runs the attention kernels on, and the right answers in NumPy."""

import functools
import math

import jax
import numpy as np

from jaxops.ops.attention.api import attention
from jaxops.ops.check_case import CheckCase, Sizes


def _forward(query: jax.Array, key: jax.Array, value: jax.Array, *, is_causal: bool) -> jax.Array:
    heads = query.reshape(*query.shape[:2], -1, query.shape[-1])
    offset = key.shape[1] - query.shape[1]
    output = attention(heads, key, value, is_causal=is_causal, query_offset=offset)
    return output.reshape(query.shape)


def _backward(
    query: jax.Array, key: jax.Array, value: jax.Array, cotangent: jax.Array, *, is_causal: bool
) -> tuple[jax.Array, ...]:
    forward = functools.partial(_forward, is_causal=is_causal)
    return jax.vjp(forward, query, key, value)[1](cotangent)


def _attention(
    query: np.ndarray, key: np.ndarray, value: np.ndarray, *, is_causal: bool
) -> np.ndarray:
    """`query` is `[batch, queries, key heads, group, size]`, and the others have no group."""
    queries, keys, values = map(_by_head, (query, key, value))
    return _by_position(_weights(queries, keys, is_causal) @ values)


def _attention_backward(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    cotangent: np.ndarray,
    output: np.ndarray,
    *,
    is_causal: bool,
) -> tuple[np.ndarray, ...]:
    """The gradients of query, key and value.

    `output` is as the forward pass saved it. Its rounding can be a large part of the gradient of a
    query that sees few keys, and is no fault of the backward kernel.
    """
    queries, keys, values, cotangents = map(_by_head, (query, key, value, cotangent))
    weights, of_weights = _weights(queries, keys, is_causal), cotangents @ values.mT
    of_logits = weights * (of_weights - (cotangents * _by_head(output)).sum(-1, keepdims=True))
    of_products = of_logits * query.shape[-1] ** -0.5
    return (
        _by_position(of_products @ keys),
        _by_position(of_products.mT @ queries).sum(3),
        _by_position(weights.mT @ cotangents).sum(3),
    )


def _weights(queries: np.ndarray, keys: np.ndarray, is_causal: bool) -> np.ndarray:
    """Causal queries are at the last of the keys' positions."""
    weights = np.exp(queries @ keys.mT * queries.shape[-1] ** -0.5)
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


def case(op: str, *sizes: int, is_causal: bool = True) -> CheckCase:
    """A case of "attention" or "attention_backward".

    Args:
        sizes: batch, queries, keys, key heads, query heads for each key head, and head size.
        is_causal: the queries are then at the last of the keys' positions.
    """
    is_backward = op == "attention_backward"
    operands = {"query": "bthgd", "key": "bshd", "value": "bshd"}
    return CheckCase(
        op,
        functools.partial(_backward if is_backward else _forward, is_causal=is_causal),
        functools.partial(_attention_backward if is_backward else _attention, is_causal=is_causal),
        operands=operands | ({"cotangent": "bthgd"} if is_backward else {}),
        results=tuple(operands.values()) if is_backward else ("bthgd",),
        sizes=dict(zip("btshgd", sizes, strict=True)),
        small_sizes=dict(zip("btshgd", (1, 21, 70, 1, 2, 64), strict=True)),
        variant="causal" if is_causal else "",
        matmul_flops=functools.partial(_flops, 5 if is_backward else 2, is_causal),
        saved={"output": "bthgd"} if is_backward else {},
    )


CASES = {
    op: [
        case(op, 1, 1501, 2003, 4, 4, 128),
        case(op, 2, 1502, 1502, 3, 2, 64),  # With no query offset, cuDNN takes it too.
        case(op, 2, 37, 2003, 2, 2, 256),  # The schedules with one consumer warpgroup.
    ]
    for op in ("attention", "attention_backward")
}
