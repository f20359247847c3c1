"""The kernels, for a call whose hidden logits are a number such as -1e9. See `FilledOptions`.

A kernel hides keys outright. That is the same as long as each query sees something far above the
fill, which its log-sum-exp tells. For data on which it is not, the XLA form runs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import Kernel, Operands, Results
from jaxops.ops.attention import xla
from jaxops.ops.attention.layouts import FlatCall
from jaxops.ops.attention.options import AttentionOptions, FilledOptions
from jaxops.ops.softmax.masked_fill import SWAMPING_BIAS

# This far below the log-sum-exp of up to 2**31 keys, a logit has no weight in float32.
_MARGIN = 150.0


def guarded_forward(kernel: Kernel) -> Kernel:
    def adapt(launch: Callable[..., Any], options: AttentionOptions, **operands: Any) -> Results:
        if not isinstance(options, FilledOptions):
            return kernel.adapt(launch, options, **operands)
        results = kernel.adapt(launch, _hiding(options, residual=True), **operands)

        def exact() -> Results:
            call = FlatCall.of(options, operands)
            flat = xla.forward(options, **call.operands)
            return tuple(map(call.restored, flat, ("query", "residual")))

        agrees = _agrees(options, results[1], operands)
        return jax.lax.cond(agrees, lambda: results[: 1 + options.residual], exact)

    return dataclasses.replace(kernel, adapt=adapt)


def guarded_backward(kernel: Kernel) -> Kernel:
    def adapt(launch: Callable[..., Any], options: AttentionOptions, **operands: Any) -> Results:
        if not isinstance(options, FilledOptions):
            return kernel.adapt(launch, options, **operands)
        gradients = kernel.adapt(launch, _hiding(options), **operands)

        def exact() -> Results:
            call = FlatCall.of(options, operands)
            flat = xla.backward(options, **call.operands)
            return tuple(map(call.restored, flat, ("query", "key", "value")))

        agrees = _agrees(options, operands["residual"], operands)
        return jax.lax.cond(agrees, lambda: gradients, exact)

    return dataclasses.replace(kernel, adapt=adapt)


def _hiding(options: AttentionOptions, **changes: Any) -> AttentionOptions:
    names = (field.name for field in dataclasses.fields(AttentionOptions))
    return AttentionOptions(**{name: getattr(options, name) for name in names} | changes)


def _agrees(options: FilledOptions, residual: jax.Array, operands: Operands) -> jax.Array:
    """Half the fill leaves room for a kernel's rounding. A kernel also keeps hidden NaNs out."""
    floor = max(options.fill, options.fill / 2)
    if options.bias_sum_dtype is not None:
        floor = max(floor, SWAMPING_BIAS)
    is_finite = jnp.isfinite(operands["key"]).all() & jnp.isfinite(operands["value"]).all()
    return (residual > floor + _MARGIN).all() & is_finite
