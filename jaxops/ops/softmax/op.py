"""The forward ops of softmax and log-softmax: the XLA form, the derivative and the kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import Call, Op, Operands, Results, Signature, bind, sample_mask
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.mosaic import mosaic_kernel
from jaxops.ops.softmax import derivative, xla
from jaxops.ops.softmax.masked_fill import SWAMPING_BIAS, add_bias
from jaxops.ops.softmax.rows import along_last_axis, signature_over
from pallas_kernels.rows import softmax as softmax_kernel

_MARGIN = 128.0  # This far below its row's peak, a logit has no weight in float32.


@dataclass(frozen=True)
class SoftmaxOptions:
    """The static arguments.

    Attributes:
        axes: the reduced axes, sorted and negative.
        log: whether this is log-softmax.
        scale: the scale, unless that is an operand.
        queries: for a causal call, the number of queries before any sharding. The operand
            `positions`, `int32[..., queries, 1]`, then tells a shard which of them it holds.
    """

    axes: tuple[int, ...]
    log: bool
    scale: float
    queries: Any

    @property
    def fill(self) -> float | None:
        return None


@dataclass(frozen=True)
class FilledOptions(SoftmaxOptions):
    """Softmax as written by hand, `jax.nn.softmax(where(keep, logits, fill))`, for `fuse`.

    A row with nothing to keep is uniform, or NaN for a fill of `-inf`. A NaN spoils its whole row.
    """

    masked_logit: float

    @property
    def fill(self) -> float:
        return self.masked_logit


def _signature(options: SoftmaxOptions) -> Signature:
    return signature_over(options.axes, ("x", "where", "bias", "scale", "positions"))


def _xla(
    options: SoftmaxOptions,
    x: jax.Array,
    where: jax.Array | None = None,
    bias: jax.Array | None = None,
    scale: jax.Array | None = None,
    positions: jax.Array | None = None,
) -> Results:
    keep = _keep(x, where, positions)
    if options.fill is not None:
        logits = _filled(_logits(options, x, bias, scale), keep, options.fill)
        return (jax.nn.softmax(logits, options.axes).astype(x.dtype),)
    if scale is not None or options.scale <= 0:  # Only a positive scale leaves -inf as it is.
        keep = _both(keep, x != -jnp.inf)
    logits = _logits(options, x, bias, scale)
    return (xla.softmax(logits, keep, options.axes, options.log).astype(x.dtype),)


def _logits(
    options: SoftmaxOptions, x: jax.Array, bias: jax.Array | None, scale: jax.Array | None
) -> jax.Array:
    dtype = accumulator_dtype(x.dtype)
    logits = x.astype(dtype)
    if scale is not None:
        logits *= scale.astype(dtype)
    elif options.scale != 1:
        logits *= options.scale
    if bias is None:
        return logits
    return add_bias(logits, bias.astype(dtype), None if options.fill is None else x.dtype)


def _filled(x: jax.Array, keep: jax.Array | None, fill: float) -> jax.Array:
    return x if keep is None else jnp.where(keep, x, fill)


def _keep(x: jax.Array, where: jax.Array | None, positions: jax.Array | None) -> jax.Array | None:
    """`where` and the causal mask as one boolean array that broadcasts to `x`, or None."""
    keep = None if where is None else where.astype(bool)
    if positions is None:
        return keep
    keys = jax.lax.broadcasted_iota(jnp.int32, (*(1,) * (x.ndim - 1), x.shape[-1]), x.ndim - 1)
    return _both(keep, keys <= positions)


def _both(mask: jax.Array | None, other: jax.Array) -> jax.Array:
    return other if mask is None else mask & other


def _jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    options, x = call.options, operands["x"]
    (y,) = bind(call.op, options, call.implementation, **operands)

    dtype = accumulator_dtype(x.dtype)
    terms = []  # Of the tangent of the logits, `x * scale + bias`.
    if "x" in tangents and "scale" in operands:
        terms.append(cast(tangents["x"], dtype) * cast(operands["scale"], dtype))
    elif "x" in tangents:
        terms.append(
            tangents["x"] if options.scale == 1 else cast(tangents["x"], dtype) * options.scale
        )
    if "scale" in tangents:
        kept_x = jnp.where(xla.is_dropped(y, options.log), 0, x)  # It may hold NaN or -inf.
        terms.append(cast(kept_x, dtype) * cast(tangents["scale"], dtype))
    if "bias" in tangents:
        # The product broadcasts it, and makes the sum in its gradient one of float32.
        terms.append(cast(tangents["bias"], dtype) * jnp.ones_like(x, dtype))
    total = functools.reduce(lambda a, b: cast(a, dtype) + cast(b, dtype), terms)
    masked = "where" in operands or "positions" in operands
    if masked and options.fill is not None:  # The fill is a constant, whatever weight it gets.
        keep = _keep(x, operands.get("where"), operands.get("positions"))
        total, masked = _filled(total, keep, 0), False
    jacobian = derivative.JacobianOptions(options.axes, options.log, masked)
    return (y,), (derivative.tangent_of(y, cast(total, y.dtype), jacobian, call.implementation),)


def _adapt(
    launch: Callable[..., jax.Array],
    options: SoftmaxOptions,
    x: jax.Array,
    where: jax.Array | None = None,
    bias: jax.Array | None = None,
    scale: jax.Array | None = None,
    positions: jax.Array | None = None,
) -> Results:
    # The kernel counts queries from zero, which is right only if it has them all, in place.
    is_causal = positions is not None and options.axes == (-1,) and x.shape[-2] == options.queries
    if positions is not None and not is_causal:
        where = _keep(x, where, positions)
    launch = functools.partial(launch, is_causal=is_causal, log=options.log)
    scale_or_number = options.scale if scale is None else scale
    y = along_last_axis(launch, options.axes, x, where, bias, scale_or_number)
    if options.fill is None:
        return (y,)

    # The kernel drops what is masked: the same thing, if each row keeps a logit far above the fill.
    kept = _filled(_logits(options, x, bias, scale), _keep(x, where, positions), -jnp.inf)
    peak = kept.max(options.axes)
    may_swamp = bias is not None and x.dtype.itemsize == 2
    floor = max(options.fill, SWAMPING_BIAS) if may_swamp else options.fill
    agrees = ((peak > floor + _MARGIN) & (peak < jnp.inf)).all()
    return jax.lax.cond(
        agrees, lambda: (y,), lambda: _xla(options, x, where, bias, scale, positions)
    )


def _sample(options: SoftmaxOptions, key: jax.Array, operands: Operands) -> Operands:
    if "where" in operands:
        operands = operands | {"where": sample_mask(key, operands["where"])}
    if "positions" not in operands:
        return operands
    shape = operands["positions"].shape
    return operands | {"positions": jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2)}


_KERNELS = (mosaic_kernel(softmax_kernel, _adapt),)

SOFTMAX = Op("softmax", _signature, _xla, _jvp, kernels=_KERNELS, sample=_sample)
LOG_SOFTMAX = Op("log_softmax", _signature, _xla, _jvp, kernels=_KERNELS, sample=_sample)
