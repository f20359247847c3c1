"""The right answers, in NumPy float64. Each takes the operands of its case by name."""

import numpy as np

EPSILON = 1e-5
# Spreads the logits, so that the parts of a row have sums that differ and must be merged rightly.
SOFTMAX_SCALE = 2.0


def _log_softmax(logits: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    logits = logits if mask is None else np.where(mask, logits, -np.inf)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def log_softmax(x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    return _log_softmax(x * SOFTMAX_SCALE, mask)


def softmax(x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    return np.exp(log_softmax(x, mask))


def softmax_backward(
    x: np.ndarray, cotangent: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    y = np.exp(_log_softmax(x, mask))
    return y * (cotangent - (y * cotangent).sum(-1, keepdims=True))


def log_softmax_backward(
    x: np.ndarray, cotangent: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    kept = cotangent if mask is None else cotangent * mask
    return kept - np.exp(_log_softmax(x, mask)) * kept.sum(-1, keepdims=True)


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(-1, keepdims=True)


def _rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON)


def rms_norm_backward(x: np.ndarray, scale: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    normalized, scaled = x / _rms(x), cotangent * scale
    return (scaled - normalized * (normalized * scaled).mean(-1, keepdims=True)) / _rms(x)


def layer_norm_backward(x: np.ndarray, scale: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    return _centred(rms_norm_backward(_centred(x), scale, cotangent))


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """With SiLU as the activation."""
    y = x @ weight + bias
    return y / (1 + np.exp(-y)) + residual


def rms_norm_linear(x: np.ndarray, scale: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return x / _rms(x) * scale @ weight


def layer_norm_linear(
    x: np.ndarray, scale: np.ndarray, offset: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    return rms_norm_linear(_centred(x), scale, weight) + offset @ weight


def attention(
    query: np.ndarray, key: np.ndarray, value: np.ndarray, *, is_causal: bool
) -> np.ndarray:
    """`query` is `[batch, queries, key heads, group, size]`, and the others have no group."""
    queries, keys, values = map(_by_head, (query, key, value))
    return _by_position(_weights(queries, keys, is_causal) @ values)


def attention_backward(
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
