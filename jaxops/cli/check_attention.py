"""The attention calls of `jaxops check`, and their answers in NumPy float64.

They are causal with grouped heads, and the queries are the last of the keys' positions.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops


def forward(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    offset = key.shape[1] - query.shape[1]
    return jaxops.attention(query, key, value, is_causal=True, query_offset=offset)


def backward(query: jax.Array, key: jax.Array, value: jax.Array, cotangent: jax.Array) -> jax.Array:
    """All three gradients, end to end."""
    gradients = jax.vjp(forward, query, key, value)[1](cotangent)
    return jnp.concatenate([gradient.ravel() for gradient in gradients])


def forward_reference(query: np.ndarray, key: np.ndarray, value: np.ndarray) -> np.ndarray:
    queries, keys, values = (_by_head(x, key) for x in (query, key, value))
    return _by_position(_weights(queries, keys) @ values)


def backward_reference(
    query: np.ndarray, key: np.ndarray, value: np.ndarray, cotangent: np.ndarray
) -> np.ndarray:
    queries, keys, values, cotangents = (_by_head(x, key) for x in (query, key, value, cotangent))
    weights, of_weights = _weights(queries, keys), cotangents @ values.mT
    of_logits = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
    of_products = of_logits * query.shape[-1] ** -0.5
    gradients = (
        of_products @ keys,
        (of_products.mT @ queries).sum(2, keepdims=True),
        (weights.mT @ cotangents).sum(2, keepdims=True),
    )
    return np.concatenate([_by_position(gradient).ravel() for gradient in gradients])


def _weights(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    logits = queries @ keys.mT * queries.shape[-1] ** -0.5
    rows, columns = logits.shape[-2:]
    weights = np.exp(logits) * np.tri(rows, columns, columns - rows)
    return weights / weights.sum(-1, keepdims=True)


def _by_head(x: np.ndarray, key: np.ndarray) -> np.ndarray:
    """`[batch, length, heads, size]` to `[batch, key heads, group, length, size]`."""
    return np.moveaxis(x.reshape(*x.shape[:2], key.shape[2], -1, x.shape[3]), 1, 3)


def _by_position(x: np.ndarray) -> np.ndarray:
    return np.moveaxis(x, 3, 1).reshape(len(x), x.shape[3], -1, x.shape[4])
