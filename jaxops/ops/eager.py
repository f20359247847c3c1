"""Fast eager calls. Outside `jit`, the time of a small op is mostly Python overhead."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import get_opaque_trace_state

F = TypeVar("F", bound=Callable[..., Any])

with jax.core.eval_context():  # The import itself may happen inside a trace.
    _NO_TRACE = get_opaque_trace_state()


def is_eager() -> bool:
    """True outside every transformation.

    Looking for tracers among the operands is not enough: under `jit`, ops on constants are staged.
    """
    return get_opaque_trace_state() == _NO_TRACE


def as_one_program(function: F) -> F:
    """Run an eager call of `function(*static, operands)` as one jitted program.

    Under a transformation it is called as it is, so jaxprs and derivatives do not change. The
    static arguments are the cache key, so they must be hashable, already checked, and cover all
    that the trace depends on.
    """
    compiled = jax.jit(lambda static, operands: function(*static, operands), static_argnums=0)

    @functools.wraps(function)
    def wrapper(*args: object) -> object:
        return compiled(args[:-1], args[-1]) if is_eager() else function(*args)

    return cast(F, wrapper)
