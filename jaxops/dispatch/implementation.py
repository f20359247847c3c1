"""Which implementation the caller asked for."""

from contextlib import AbstractContextManager
from typing import Literal, get_args

import jax

from jaxops import _checks
from jaxops.dispatch.op import Op

Implementation = Literal["xla", "pallas", "interpret", "cudnn"]

_default = jax.make_user_context(None)


def use_implementation(name: Implementation | None) -> AbstractContextManager[None]:
    """Set the default `implementation` of every op that is traced within a `with` block.

    The setting is part of the `jit` cache key, so a jitted function is traced again under it. An
    op's own `implementation` argument wins, and an op with no implementation of this name keeps its
    default.

    Args:
        name: "xla", "pallas", "interpret", "cudnn", or None for the fastest.
    """
    return _default(
        _checks.choice("use_implementation", "name", name, (None, *get_args(Implementation)))
    )


def requested(op: Op, implementation: str | None) -> str | None:
    """An op's `implementation` argument, checked, or else the block's default.

    Call this while tracing: by the time of lowering, the block may have ended.
    """
    if implementation is None:
        return _default.value
    kernels = (*(kernel.name for kernel in op.kernels), "interpret")
    choices = (None, "xla", *filter(op.kernel_for, kernels))
    return _checks.choice(op.name, "implementation", implementation, choices)
