"""The softmax that `fuse` puts in place of `jax.nn.softmax(jnp.where(keep, logits, fill))`.

`fuse` must not change results, and hand-written code differs from `jaxops.softmax` at the edges:

- A row with nothing to keep is uniform, or NaN for a fill of `-inf`.
- A kept NaN makes its whole row NaN, masked entries included.
- A large bias that is added in half precision rounds the logit away, so a row of such biases is
  uniform. `jaxops.softmax` adds in float32, where the logit survives.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops.dispatch import Call, Operands, Results, bind
from jaxops.ops.softmax import op, pallas
from jaxops.ops.softmax.api import check_and_apply
from jaxops.ops.softmax.xla import SoftmaxOptions, keep_mask, scaled

LOGIT_ERASING_BIAS = (
    -256.0
)  # Below this, a sum in bfloat16 loses even the units digit of the logit.
_UNDERFLOW_MARGIN = 128.0  # This far below its row's maximum, a logit has no weight in float32.


@dataclass(frozen=True)
class FilledOptions(SoftmaxOptions):
    masked_logit: float  # The fill, such as -1e9.


def filled_softmax(
    x: jax.Array,
    axes: Sequence[int],
    where: ArrayLike | None,
    fill: float,
    scale: ArrayLike,
    bias: ArrayLike | None,
    is_causal: bool,
) -> jax.Array:
    """`jax.nn.softmax(jnp.where(keep, x * scale + bias, fill), axes)`."""
    options = functools.partial(FilledOptions, masked_logit=fill)
    return check_and_apply(_FILLED_SOFTMAX, x, axes, where, scale, bias, is_causal, None, options)


def add_bias(logits: jax.Array, bias: jax.Array, dtype: DTypeLike | None) -> jax.Array:
    """`logits + bias`, rounded to `dtype` where the bias is very negative. None rounds nothing."""
    total = logits + bias
    if dtype is None or jnp.finfo(dtype).bits > 16:
        return total
    narrow = jnp.finfo(dtype)
    # XLA may remove a pair of casts, but never a `reduce_precision`.
    rounded = jax.lax.reduce_precision(total, narrow.nexp, narrow.nmant)
    return jnp.where(bias < LOGIT_ERASING_BIAS, rounded, total)


def _filled(x: jax.Array, operands: Operands, fill: float) -> jax.Array:
    """`x` with `fill` where the operands mask it."""
    keep = keep_mask(x, operands.get("where"), operands.get("positions"))
    return x if keep is None else jnp.where(keep, x, fill)


def _logits(options: FilledOptions, operands: Operands, fill: float) -> jax.Array:
    logits = scaled(options, operands["x"], operands.get("scale"))
    if "bias" in operands:
        logits = add_bias(logits, operands["bias"].astype(logits.dtype), operands["x"].dtype)
    return _filled(logits, operands, fill)


def _xla(options: FilledOptions, **operands: jax.Array) -> Results:
    logits = _logits(options, operands, options.masked_logit)
    return (jax.nn.softmax(logits, options.axes).astype(operands["x"].dtype),)


def _jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    (y,) = bind(call.op, call.options, call.implementation, **operands)
    of_logits = op.tangent_of_logits(call.options, y, operands, tangents)
    of_logits = _filled(of_logits, operands, 0)  # The fill is a constant, whatever weight it gets.
    return (y,), (op.tangent_of_result(call, y, of_logits, masked=False),)


def _kernel_or_xla(
    launch: Callable[..., jax.Array], options: FilledOptions, **operands: jax.Array
) -> Results:
    """The kernel's result if the data has none of the edge cases, and otherwise XLA's.

    The kernel drops masked entries instead of filling them. That gives the same result if every
    row keeps a finite logit far above the fill.
    """
    results = pallas.FORWARD.adapt(launch, options, **operands)
    row_max = _logits(options, operands, -jnp.inf).max(options.axes)
    floor = options.masked_logit
    if "bias" in operands and operands["x"].dtype.itemsize == 2:
        floor = max(floor, LOGIT_ERASING_BIAS)
    kernel_is_exact = ((row_max > floor + _UNDERFLOW_MARGIN) & (row_max < jnp.inf)).all()
    return jax.lax.cond(kernel_is_exact, lambda: results, lambda: _xla(options, **operands))


_FILLED_SOFTMAX = replace(
    op.SOFTMAX, xla=_xla, jvp=_jvp, kernels=(replace(pallas.FORWARD, adapt=_kernel_or_xla),)
)
