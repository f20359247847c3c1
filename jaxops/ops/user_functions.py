"""Calling the functions that users hand to ops, such as activations."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxops import _checks

T = TypeVar("T")


def call(function: Callable[..., T], *values: jax.Array) -> T:
    """Call it with strict promotion off, since the op picks the dtype and rank that it gets."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return function(*values)


def is_part_of_jax(function: object) -> bool:
    """True for functions such as `jax.nn.gelu`, which read no state, so their trace can be cached.

    Any other function may read a global or an attribute that changes between calls.
    """
    name = getattr(function, "__name__", "")
    return any(vars(module).get(name) is function for module in (jax.nn, jnp, jax.lax))


def check_activation(op: str, function: object) -> None:
    _checks.function(op, "activation", function, "Pass one such as jax.nn.gelu.")


def call_activation(op: str, function: Callable[..., T], y: jax.Array) -> T:
    """`function(y)`, which must have `y`'s shape, in whichever dtype it gives."""
    result = call(function, y)
    if getattr(result, "shape", None) != y.shape:
        gave = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
        found = f"turned shape {y.shape} into {gave}"
        fix = "Apply a function that changes the shape, such as jax.nn.glu, to the op's result."
        raise ValueError(_checks.message(op, "activation", found, "be elementwise", fix))
    return result


def activated(op: str, function: Callable[..., object], y: jax.Array) -> jax.Array:
    """`function(y)` as a JAX array of `y`'s dtype, even if it is weakly typed or from NumPy."""
    return jnp.asarray(call_activation(op, function, y), y.dtype)
