"""Which implementation the caller asked for."""

from contextlib import AbstractContextManager

import jax

from jaxops.dispatch.op import Op

_NAMES = ("xla", "pallas", "interpret", "cudnn")

_default = jax.make_user_context(None)


def use_implementation(name: str | None) -> AbstractContextManager[None]:
    """Set the default `implementation` of every op that is traced within a `with` block.

    The setting is part of the `jit` cache key, so a jitted function is traced again under it. An
    op's own `implementation` argument wins, and an op with no implementation of this name keeps its
    default.

    Args:
        name: "xla", "pallas", "interpret", "cudnn", or None for the fastest.
    """
    if name is not None and name not in _NAMES:
        raise ValueError(
            f"use_implementation: `name` is {name!r}, but must be None or one of {_NAMES}."
        )
    return _default(name)


def requested(op: Op, implementation: str | None) -> str | None:
    """An op's `implementation` argument, checked, or else the block's default.

    Call this while tracing: by the time of lowering, the block may have ended.
    """
    if implementation is None:
        return _default.value
    if implementation != "xla" and op.kernel_for(implementation) is None:
        rivals = (*(kernel.name for kernel in op.kernels), "interpret")
        known = ("xla", *(name for name in rivals if op.kernel_for(name)))
        raise ValueError(
            f"{op.name}: `implementation` is {implementation!r}, "
            f"but must be None or one of {known}."
        )
    return implementation
