"""Calling the functions that users hand to ops, such as activations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def call(function: Callable[..., Any], *values: jax.Array) -> Any:
    """Promotion is lenient: `function` cannot know that it gets float32, nor its rank."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return function(*values)


def is_part_of_jax(function: Callable[..., Any]) -> bool:
    """Whether it is one such as `jax.nn.gelu`, which captures nothing, so a trace stays true.

    Nothing shows that of any other function: it may read a global, or an attribute of one.
    """
    name = getattr(function, "__name__", "")
    return any(vars(module).get(name) is function for module in (jax.nn, jnp, jax.lax))


def check_activation(op: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"{op}: `activation` is {function!r}, but must be a function, such as jax.nn.gelu."
        )


def call_activation(op: str, function: Callable[..., Any], y: jax.Array) -> Any:
    """`function(y)`, which must have `y`'s shape, in whichever dtype it gives."""
    result = call(function, y)
    if getattr(result, "shape", None) != y.shape:
        came = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
        raise ValueError(
            f"{op}: `activation` must be elementwise, but it turned shape {y.shape} into {came}. "
            "Apply a function that changes the shape, such as jax.nn.glu, to the op's result."
        )
    return result


def activated(op: str, function: Callable[..., Any], y: jax.Array) -> jax.Array:
    """`function(y)` as a JAX array of `y`'s dtype, even if it came weakly typed or from NumPy."""
    return jnp.asarray(call_activation(op, function, y), y.dtype)
