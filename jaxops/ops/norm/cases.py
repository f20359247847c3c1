"""What `jaxops check` runs the norms' backward kernels on, and the right answers in NumPy."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxops.ops.check_case import Arrays, CheckCase, row_sizes
from jaxops.ops.norm.api import layer_norm, rms_norm

EPSILON = 1e-5


def _backward(
    op: Callable[..., jax.Array], x: jax.Array, scale: jax.Array, cotangent: jax.Array
) -> jax.Array:
    return jax.vjp(lambda x: op(x, scale, epsilon=EPSILON), x)[1](cotangent)[0]


def centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(-1, keepdims=True)


def rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON)


def _rms_norm_backward(x: np.ndarray, scale: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    normalized, scaled = x / rms(x), cotangent * scale
    return (scaled - normalized * (normalized * scaled).mean(-1, keepdims=True)) / rms(x)


def _layer_norm_backward(x: np.ndarray, scale: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    return centred(_rms_norm_backward(centred(x), scale, cotangent))


def with_a_mean(noise: Arrays) -> Arrays:
    """With a mean of zero, a LayerNorm that forgot to subtract it would be nearly right."""
    return noise | {"x": noise["x"] + 0.5}


def case(op: str, columns: int, *, elements: int = 2**24) -> CheckCase:
    is_layer_norm = op == "layer_norm_backward"
    return CheckCase(
        op,
        functools.partial(_backward, layer_norm if is_layer_norm else rms_norm),
        _layer_norm_backward if is_layer_norm else _rms_norm_backward,
        operands={"x": "mk", "cotangent": "mk", "scale": "k"},
        results=("mk",),
        **row_sizes(columns, elements, most_in_registers=4096),
        prepare=with_a_mean,
    )


CASES = {
    "layer_norm_backward": [case("layer_norm_backward", k) for k in (1000, 12289)],
    "rms_norm_backward": [case("rms_norm_backward", k) for k in (1000, 12296)],
}
