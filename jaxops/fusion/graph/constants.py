"""Values that are one number throughout, such as `jnp.sqrt(64)` or `jnp.zeros_like(x)`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.fusion.graph.dataflow import Value

FLOATS = frozenset(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))

_UNCHANGED = (
    *("broadcast_in_dim", "convert_element_type", "copy", "pvary"),
    *("reshape", "squeeze", "stop_gradient", "transpose"),
)
_FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_UNCHANGED, lambda x: x),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "gt": np.greater,
}
_DEEPEST = 16  # A scale or a fill takes a few steps. The bound keeps Python's stack shallow.


def concrete(value: Value) -> np.ndarray | None:
    """The contents of a literal, or of an array that the function closes over."""
    known = value.known
    if known is None or isinstance(known, jax.core.Tracer | jax.Ref) or not _is_real(value):
        return None
    if isinstance(known, jax.Array) and not known.is_fully_addressable:
        return None
    return np.asarray(known, value.dtype)


def uniform(value: Value, depth: int = 0) -> Any:
    """The NumPy scalar that fills `value`, or None if there may be no such thing."""
    if value.folded is ...:
        value.folded = _fold(value, depth) if depth < _DEEPEST and _is_real(value) else None
    return value.folded


def number(value: Value) -> float | None:
    return None if (scalar := uniform(value)) is None else float(scalar)


def rounded(x: Any, dtype: Any) -> Any:
    """`x` as a scalar of `dtype`, in which it may overflow."""
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(dtype)[()]


def _fold(value: Value, depth: int) -> Any:
    node = value.producer
    if node is None:
        known = concrete(value) if all(size == 1 for size in value.shape) else None
        return None if known is None else known.ravel()[0]
    if node.name not in _FOLDS:
        return None
    operands = []
    for each in node.inputs:
        if (scalar := uniform(each, depth + 1)) is None:
            return None
        operands.append(scalar)
    # NumPy and XLA differ on what integers make of a division, or of a float that is too large.
    is_integer = value.dtype.kind in "iu"
    if is_integer and (node.name in ("div", "pow") or node.inputs[0].dtype in FLOATS):
        return None
    with np.errstate(all="ignore"):
        return rounded(_FOLDS[node.name](*operands), value.dtype)


def _is_real(value: Value) -> bool:
    dtype = getattr(value.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and (dtype in FLOATS or dtype.kind in "biu")
