"""What `jaxops check` runs the softmax kernels on, and the right answers in NumPy."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxops.ops.check_case import Arrays, CheckCase, row_sizes
from jaxops.ops.softmax.api import log_softmax, softmax

# Spreads the logits, so that the parts of a row have different sums, which the kernel must merge.
_SCALE = 2.0


def _forward(
    op: Callable[..., jax.Array], x: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    return op(x, where=mask, scale=_SCALE)


def _backward(
    op: Callable[..., jax.Array], x: jax.Array, cotangent: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    return jax.vjp(lambda x: op(x, where=mask), x)[1](cotangent)[0]


def _log_weights(logits: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    logits = logits if mask is None else np.where(mask, logits, -np.inf)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def _log_softmax(x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    return _log_weights(x * _SCALE, mask)


def _softmax(x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    return np.exp(_log_softmax(x, mask))


def _softmax_backward(
    x: np.ndarray, cotangent: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    y = np.exp(_log_weights(x, mask))
    return y * (cotangent - (y * cotangent).sum(-1, keepdims=True))


def _log_softmax_backward(
    x: np.ndarray, cotangent: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    kept = cotangent if mask is None else cotangent * mask
    return kept - np.exp(_log_weights(x, mask)) * kept.sum(-1, keepdims=True)


_FUNCTIONS: dict[str, tuple[Callable[..., jax.Array], Callable[..., np.ndarray]]] = {
    "softmax": (functools.partial(_forward, softmax), _softmax),
    "log_softmax": (functools.partial(_forward, log_softmax), _log_softmax),
    "softmax_backward": (functools.partial(_backward, softmax), _softmax_backward),
    "log_softmax_backward": (
        functools.partial(_backward, log_softmax),
        _log_softmax_backward,
    ),
}


def _prepare(noise: Arrays) -> Arrays:
    return noise | {"mask": noise["mask"] < 1} if "mask" in noise else noise


def case(op: str, columns: int, *, masked: bool = False, elements: int = 2**24) -> CheckCase:
    is_backward = op.endswith("_backward")
    operands = {"x": "mk"} | ({"mask": "k"} if masked else {})
    return CheckCase(
        op,
        *_FUNCTIONS[op],
        operands=operands | ({"cotangent": "mk"} if is_backward else {}),
        results=("mk",),
        **row_sizes(columns, elements, most_in_registers=4096 if is_backward else 8192),
        variant="masked" if masked else "",
        dtypes={"mask": "bool"},
        prepare=_prepare,
    )


# Rows of odd length read a mask that they share from shifted copies, so they are checked both with
# one and without.
CASES = {
    "softmax": [
        case("softmax", 2001, masked=True),
        case("softmax", 197, masked=True),
        case("softmax", 4099),
    ],
    "softmax_long_rows": [case("softmax", 50257, masked=True), case("softmax", 50257)],
    "log_softmax": [case("log_softmax", 151936, masked=True), case("log_softmax", 2051)],
    "softmax_backward": [
        case("softmax_backward", 2001, masked=True),
        case("softmax_backward", 32003),
    ],
    "log_softmax_backward": [
        case("log_softmax_backward", 50257, masked=True),
        case("log_softmax_backward", 2051),
    ],
}
