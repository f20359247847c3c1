"""What `jaxops check` runs: a call that reaches each kernel, and its answer in NumPy float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import jaxops
from jaxops.cli import check_attention


@dataclass(frozen=True)
class Case:
    """`function` and `reference` take the arrays that `operands` names, as keywords.

    Attributes:
        operands: the axes of each, in letters that `sizes` gives values to.
        sizes: for a GPU. None is a multiple of a tile, so that ragged edges are checked too.
        small_sizes: for the interpreter.
    """

    function: Callable[..., jax.Array]
    reference: Callable[..., np.ndarray]
    operands: dict[str, str]
    sizes: dict[str, int]
    small_sizes: dict[str, int]


def _log_softmax(x: np.ndarray, mask: np.ndarray) -> np.ndarray:
    logits = np.where(mask, x / 2, -np.inf)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def _softmax(x: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.exp(_log_softmax(x, mask))


def _softmax_backward(x: np.ndarray, mask: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    y = _softmax(x, mask)
    return y * (cotangent - (y * cotangent).sum(-1, keepdims=True)) / 2


def _log_softmax_backward(x: np.ndarray, mask: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    kept = cotangent * mask
    return (kept - _softmax(x, mask) * kept.sum(-1, keepdims=True)) / 2


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(-1, keepdims=True)


def _rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def _rms_norm_backward(x: np.ndarray, scale: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    normalized, scaled = x / _rms(x), cotangent * scale
    return (scaled - normalized * (normalized * scaled).mean(-1, keepdims=True)) / _rms(x)


def _layer_norm_backward(x: np.ndarray, scale: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    return _centred(_rms_norm_backward(_centred(x), scale, cotangent))


def _silu(y: np.ndarray) -> np.ndarray:
    return y / (1 + np.exp(-y))


def _backward(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def gradient(x: jax.Array, cotangent: jax.Array, **others: jax.Array) -> jax.Array:
        return jax.vjp(lambda x: function(x, **others), x)[1](cotangent)[0]

    return gradient


def _masked(op: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, mask: op(x, where=mask, scale=0.5)


def _rows(function: Any, reference: Any, columns: int, **operands: str) -> Case:
    sizes = {"m": 2**24 // columns, "k": columns}
    small_sizes = {"m": 2, "k": 20011} if columns > 20011 else {"m": 5, "k": 197}
    return Case(function, reference, {"x": "mk", **operands}, sizes, small_sizes)


def _product(function: Any, reference: Any, **operands: str) -> Case:
    operands = {"x": "mk", "weight": "kn", **operands}
    sizes = {"m": 4001, "k": 1000, "n": 3048}
    return Case(function, reference, operands, sizes, {"m": 67, "k": 136, "n": 72})


def _attention(function: Any, reference: Any, **operands: str) -> Case:
    operands = {"query": "btnd", "key": "bskd", "value": "bskd", **operands}
    sizes = {"b": 1, "t": 1501, "s": 2003, "n": 16, "k": 4, "d": 128}
    small_sizes = {"b": 1, "t": 37, "s": 150, "n": 2, "k": 1, "d": 64}
    return Case(function, reference, operands, sizes, small_sizes)


CASES = {
    "softmax": _rows(_masked(jaxops.softmax), _softmax, 2001, mask="k"),
    "softmax_long_rows": _rows(_masked(jaxops.softmax), _softmax, 50257, mask="k"),
    "log_softmax": _rows(_masked(jaxops.log_softmax), _log_softmax, 151936, mask="k"),
    "softmax_backward": _rows(
        _backward(_masked(jaxops.softmax)), _softmax_backward, 2001, mask="k", cotangent="mk"
    ),
    "log_softmax_backward": _rows(
        _backward(_masked(jaxops.log_softmax)),
        _log_softmax_backward,
        50257,
        mask="k",
        cotangent="mk",
    ),
    "layer_norm_backward": _rows(
        _backward(jaxops.layer_norm), _layer_norm_backward, 1000, scale="k", cotangent="mk"
    ),
    "rms_norm_backward": _rows(
        _backward(lambda x, scale: jaxops.rms_norm(x, scale, epsilon=1e-5)),
        _rms_norm_backward,
        1000,
        scale="k",
        cotangent="mk",
    ),
    "linear": _product(
        lambda **operands: jaxops.linear(**operands, activation=jax.nn.silu),
        lambda x, weight, bias, residual: _silu(x @ weight + bias) + residual,
        bias="n",
        residual="mn",
    ),
    "layer_norm_linear": _product(
        jaxops.layer_norm_linear,
        lambda x, scale, offset, weight: (
            (_centred(x) / _rms(_centred(x)) * scale + offset) @ weight
        ),
        scale="k",
        offset="k",
    ),
    "rms_norm_linear": _product(
        lambda **operands: jaxops.rms_norm_linear(**operands, epsilon=1e-5),
        lambda x, scale, weight: x / _rms(x) * scale @ weight,
        scale="k",
    ),
    "attention": _attention(check_attention.forward, check_attention.forward_reference),
    "attention_backward": _attention(
        check_attention.backward, check_attention.backward_reference, cotangent="btnd"
    ),
}
