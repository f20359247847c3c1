"""What `jaxops check` runs the matmul kernels on, and the right answers in NumPy."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from jaxops.ops.check_case import Arrays, CheckCase, Sizes
from jaxops.ops.linear.api import layer_norm_linear, linear, rms_norm_linear
from jaxops.ops.norm.cases import EPSILON, centred, rms, with_a_mean


def _linear_with_silu(
    x: jax.Array, weight: jax.Array, bias: jax.Array, residual: jax.Array
) -> jax.Array:
    return linear(x, weight, bias, activation=jax.nn.silu, residual=residual)


def _linear(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, residual: np.ndarray
) -> np.ndarray:
    """With SiLU as the activation."""
    y = x @ weight + bias
    return y / (1 + np.exp(-y)) + residual


def _rms_norm_linear(x: np.ndarray, scale: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return x / rms(x) * scale @ weight


def _layer_norm_linear(
    x: np.ndarray, scale: np.ndarray, offset: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    return _rms_norm_linear(centred(x), scale, weight) + offset @ weight


# Each op's function, its reference, and its operands beside `x` and `weight`.
_CALLS: dict[str, tuple[Callable[..., jax.Array], Callable[..., np.ndarray], dict[str, str]]] = {
    "linear": (_linear_with_silu, _linear, {"bias": "n", "residual": "mn"}),
    "layer_norm_linear": (
        functools.partial(layer_norm_linear, epsilon=EPSILON),
        _layer_norm_linear,
        {"scale": "k", "offset": "k"},
    ),
    "rms_norm_linear": (
        functools.partial(rms_norm_linear, epsilon=EPSILON),
        _rms_norm_linear,
        {"scale": "k"},
    ),
}


def _prepare(noise: Arrays) -> Arrays:
    return with_a_mean(noise) | {"weight": noise["weight"] / math.sqrt(noise["x"].shape[-1])}


def _flops(sizes: Sizes) -> int:
    return 2 * sizes["m"] * sizes["k"] * sizes["n"]


def case(op: str, m: int, k: int, n: int) -> CheckCase:
    function, reference, others = _CALLS[op]
    return CheckCase(
        op,
        function,
        reference,
        operands={"x": "mk", "weight": "kn", **others},
        results=("mn",),
        sizes={"m": m, "k": k, "n": n},
        small_sizes={"m": 3 if m <= 32 else 35, "k": 72, "n": 40},
        prepare=_prepare,
        matmul_flops=_flops,
    )


def _head(x: jax.Array, scale: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return layer_norm_linear(
        x, scale, None, weight, bias, epsilon=EPSILON, transpose_weight=True, activation=jax.nn.gelu
    )


def _head_reference(
    x: np.ndarray, scale: np.ndarray, weight: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    y = _rms_norm_linear(centred(x), scale, weight.T) + bias
    return y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))


def head_case(m: int, k: int, n: int) -> CheckCase:
    """LayerNorm, an `[out, in]` weight, which may have any N, and a GELU."""
    plain = case("layer_norm_linear", m, k, n)
    return replace(
        plain,
        function=_head,
        reference=_head_reference,
        operands={"x": "mk", "scale": "k", "weight": "nk", "bias": "n"},
        small_sizes={**plain.small_sizes, "n": 37},
        variant="[out, in]",
    )


# The three values of M take the wide tiles, the narrow ones and the skinny ones, which split K.
CASES = {
    op: [case(op, m, 1000, 3048) for m in (4001, 50, few_rows)]
    for op, few_rows in {"linear": 27, "layer_norm_linear": 13, "rms_norm_linear": 3}.items()
}
CASES["layer_norm_linear"] += [head_case(301, 776, 8195), head_case(5, 4008, 1001)]
