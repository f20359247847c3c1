"""Constant folding, for values such as `jnp.sqrt(64)` or `jnp.zeros_like(x)`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops.fusion.graph.dataflow import Value

FLOAT_DTYPES = frozenset(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))

_IDENTITIES = (
    *("broadcast_in_dim", "convert_element_type", "copy", "pvary"),
    *("reshape", "squeeze", "stop_gradient", "transpose"),
)
# What each primitive does to a scalar, before the result is rounded to the output's dtype.
_FOLDING_RULES: dict[str, Callable[..., np.generic]] = {
    **dict.fromkeys(_IDENTITIES, lambda x: x),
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
_MAX_DEPTH = 16  # A scale or a fill value takes only a few steps. This bounds the recursion.


def constant_array(value: Value) -> np.ndarray | None:
    """The contents of a literal or of a closed-over array, or None if they cannot be read."""
    constant = value.constant
    if constant is None or isinstance(constant, jax.core.Tracer | jax.Ref) or not _is_real(value):
        return None
    if isinstance(constant, jax.Array) and not constant.is_fully_addressable:
        return None
    return np.asarray(constant, value.dtype)


def constant_scalar(value: Value, depth: int = 0) -> np.generic | None:
    """The NumPy scalar that every element of `value` is known to equal, or None."""
    if value.cached_scalar is ...:
        can_fold = depth < _MAX_DEPTH and _is_real(value)
        value.cached_scalar = _fold(value, depth) if can_fold else None
    return value.cached_scalar


def constant_float(value: Value) -> float | None:
    """`constant_scalar`, as a Python float."""
    return None if (scalar := constant_scalar(value)) is None else float(scalar.item())


def round_to(x: float | np.generic, dtype: DTypeLike) -> Any:
    """`x` as a NumPy scalar of `dtype`, with no warning if it overflows."""
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(dtype)[()]


def _fold(value: Value, depth: int) -> np.generic | None:
    node = value.producer
    if node is None:
        array = constant_array(value) if all(size == 1 for size in value.shape) else None
        return None if array is None else array.ravel()[0]
    if node.name not in _FOLDING_RULES:
        return None
    operands = []
    for each in node.inputs:
        if (scalar := constant_scalar(each, depth + 1)) is None:
            return None
        operands.append(scalar)
    # NumPy and XLA disagree on integer division, and on casting a large float to an integer.
    is_integer = value.dtype.kind in "iu"
    if is_integer and (node.name in ("div", "pow") or node.inputs[0].dtype in FLOAT_DTYPES):
        return None
    with np.errstate(all="ignore"):
        return round_to(_FOLDING_RULES[node.name](*operands), value.dtype)


def _is_real(value: Value) -> bool:
    """Whether it holds floats, integers or booleans, rather than PRNG keys or complex numbers."""
    dtype = getattr(value.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and (dtype in FLOAT_DTYPES or dtype.kind in "biu")
