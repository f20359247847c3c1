"""Calls outside every transformation, where a small op costs what Python spends on it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import get_opaque_trace_state

F = TypeVar("F", bound=Callable[..., Any])

with jax.core.eval_context():  # The import itself may happen inside a trace.
    _NO_TRACE = get_opaque_trace_state()


def is_eager() -> bool:
    """The operands cannot tell: under `jit`, even an op on constants is staged."""
    return get_opaque_trace_state() == _NO_TRACE


def as_one_program(function: F) -> F:
    """Make an eager call of `function(*static, operands)` a single dispatch.

    Under a transformation it is called as it is, so jaxprs and derivatives do not change. The
    static arguments are a cache key: they must be checked already, and must settle the trace.
    """
    compiled = jax.jit(lambda static, operands: function(*static, operands), static_argnums=0)

    @functools.wraps(function)
    def wrapper(*args: Any) -> Any:
        return compiled(args[:-1], args[-1]) if is_eager() else function(*args)

    return cast(F, wrapper)
