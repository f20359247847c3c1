"""Attention for `fuse`, where masked logits are filled with a number such as -1e9.

The kernels leave masked keys out of the softmax. That gives the same result as a fill whenever each
query has a logit far above the fill, which its log-sum-exp shows. The wrappers here check that at
run time, and otherwise fall back to the XLA implementation.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops.dispatch import Kernel, Operands, Results
from jaxops.ops.attention import xla
from jaxops.ops.attention.layouts import FlatOperands
from jaxops.ops.attention.options import AttentionOptions
from jaxops.ops.softmax.masked_fill import LOGIT_ERASING_BIAS, add_bias

# This far below the log-sum-exp of up to 2**31 keys, a logit has no weight in float32.
_MARGIN = 150.0


@dataclasses.dataclass(frozen=True)
class FilledOptions(AttentionOptions):
    """Attention as written by hand, `softmax(where(mask, logits, fill)) @ value`, for `fuse`.

    A masked key stays in the softmax with the logit `fill`, and a bias of `-inf` is not treated as
    a mask.

    Attributes:
        masked_logit: the fill, such as -1e9.
        bias_sum_dtype: the half-precision dtype in which the original adds the bias, if it does.
    """

    masked_logit: float = -math.inf
    bias_sum_dtype: DTypeLike | None = None

    @property
    def fill(self) -> float:
        return self.masked_logit

    def add_bias(self, logits: jax.Array, bias: jax.Array) -> jax.Array:
        return add_bias(logits, bias, self.bias_sum_dtype)


def guarded_forward(kernel: Kernel) -> Kernel:
    """A forward kernel that also takes `FilledOptions`."""

    def adapt(
        launch: Callable[..., Results], options: AttentionOptions, **operands: jax.Array
    ) -> Results:
        if not isinstance(options, FilledOptions):
            return kernel.adapt(launch, options, **operands)
        with_residual = dataclasses.replace(_without_fill(options), residual=True)
        results = kernel.adapt(launch, with_residual, **operands)

        def with_xla() -> Results:
            flat = FlatOperands.of(options, operands)
            exact = xla.forward(options, **flat.operands)
            return tuple(map(flat.unflatten, exact, ("query", "residual")))

        is_exact = _fill_has_no_effect(options, results[1], operands)
        return jax.lax.cond(is_exact, lambda: results[: 1 + options.residual], with_xla)

    return dataclasses.replace(kernel, adapt=adapt)


def guarded_backward(kernel: Kernel) -> Kernel:
    """A backward kernel that also takes `FilledOptions`."""

    def adapt(
        launch: Callable[..., Results], options: AttentionOptions, **operands: jax.Array
    ) -> Results:
        if not isinstance(options, FilledOptions):
            return kernel.adapt(launch, options, **operands)
        gradients = kernel.adapt(launch, _without_fill(options), **operands)

        def with_xla() -> Results:
            flat = FlatOperands.of(options, operands)
            exact = xla.backward(options, **flat.operands)
            return tuple(map(flat.unflatten, exact, ("query", "key", "value")))

        is_exact = _fill_has_no_effect(options, operands["residual"], operands)
        return jax.lax.cond(is_exact, lambda: gradients, with_xla)

    return dataclasses.replace(kernel, adapt=adapt)


def _without_fill(options: FilledOptions) -> AttentionOptions:
    fields = dataclasses.fields(AttentionOptions)
    return AttentionOptions(*(getattr(options, field.name) for field in fields))


def _fill_has_no_effect(
    options: FilledOptions, residual: jax.Array, operands: Operands
) -> jax.Array:
    """Whether leaving masked keys out gives the same result as filling their logits.

    Keys and values must be finite too: the original spreads a masked NaN, and a kernel does not.
    """
    floor = max(options.fill, options.fill / 2)  # Half the fill allows for a kernel's rounding.
    if options.bias_sum_dtype is not None:
        floor = max(floor, LOGIT_ERASING_BIAS)
    is_finite = jnp.isfinite(operands["key"]).all() & jnp.isfinite(operands["value"]).all()
    return (residual > floor + _MARGIN).all() & is_finite
