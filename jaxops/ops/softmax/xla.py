"""Softmax, log-softmax and their Jacobians in plain JAX.

The code is written for XLA's CPU backend, where a temporary of the input's size costs more than all
the arithmetic. XLA avoids that temporary in two cases. With no `select` at all, it compiles the
whole softmax to one vectorised fusion. With a `select` on the row statistics, it runs each pass
separately and in place. Each function here keeps to one of those two cases.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxops.dispatch import Results
from jaxops.ops.arrays import accumulator_dtype

Axes = tuple[int, ...]

# XLA on the CPU keeps an op of fewer elements than this out of a vectorised fusion.
_MIN_FUSED_ELEMENTS = 4096

# Keeps an empty row's sum above zero. Any other row sums to at least 1, so this is rounded away.
_TINY = 1e-30


@dataclass(frozen=True)
class SoftmaxOptions:
    """The static arguments.

    Attributes:
        axes: the reduced axes, sorted and negative.
        log: whether this is log-softmax.
        scale: the scale, or 1 if that is an operand.
        queries: for a causal call, the number of queries before any sharding. The operand
            `positions`, `int32[..., queries, 1]`, then tells a shard which of them it holds.
    """

    axes: Axes
    log: bool
    scale: float
    queries: int | None


@dataclass(frozen=True)
class JacobianOptions:
    """`masked` makes the product ignore the vector's dropped entries, even if they are NaN."""

    axes: Axes
    log: bool
    masked: bool


def forward(
    options: SoftmaxOptions,
    x: jax.Array,
    where: jax.Array | None = None,
    bias: jax.Array | None = None,
    scale: jax.Array | None = None,
    positions: jax.Array | None = None,
) -> Results:
    """The other operands have `x`'s rank and broadcast to it. An empty row makes no NaN."""
    keep = keep_mask(x, where, positions)
    if scale is not None or options.scale <= 0:  # Only a positive scale leaves -inf as it is.
        keep = _and(keep, x != -jnp.inf)
    logits = scaled(options, x, scale)
    if bias is not None:
        logits += bias.astype(logits.dtype)

    axes, log = options.axes, options.log
    rows = math.prod(x.shape[axis] for axis in range(-x.ndim, 0) if axis not in axes)
    few_rows = isinstance(rows, int) and rows < _MIN_FUSED_ELEMENTS
    # With few rows, the logarithm of their sums is too small to fuse, and would split the fusion.
    if keep is None and not (log and few_rows):
        return (_in_one_fusion(logits, axes, log, few_rows).astype(x.dtype),)
    return (_in_place(logits, keep, axes, log).astype(x.dtype),)


def scaled(options: SoftmaxOptions, x: jax.Array, scale: jax.Array | None) -> jax.Array:
    """`x * scale` in float32 or wider, whether the scale is an operand or an option."""
    x = x.astype(accumulator_dtype(x.dtype))
    if scale is not None:
        return x * scale.astype(x.dtype)
    return x if options.scale == 1 else x * options.scale


def keep_mask(
    x: jax.Array, where: jax.Array | None, positions: jax.Array | None
) -> jax.Array | None:
    """`where` and the causal mask as one boolean array that broadcasts to `x`, or None."""
    keep = None if where is None else where.astype(bool)
    if positions is None:
        return keep
    keys = jax.lax.broadcasted_iota(jnp.int32, (*(1,) * (x.ndim - 1), x.shape[-1]), x.ndim - 1)
    return _and(keep, keys <= positions)


def _and(mask: jax.Array | None, other: jax.Array) -> jax.Array:
    return other if mask is None else mask & other


def _in_one_fusion(logits: jax.Array, axes: Axes, log: bool, few_rows: bool) -> jax.Array:
    """No `select`: a row of -inf is shifted by a finite number and divided by `_TINY`."""
    lowest = float(jnp.finfo(logits.dtype).min)
    if few_rows:  # Guard each entry, since guarding each row would be too small an op to fuse.
        shifted = logits - _row_max(jnp.maximum(logits, lowest), axes)
        weights = jnp.exp(shifted)
        total = _row_sum(weights + _TINY, axes)
    else:
        shifted = logits - jnp.maximum(_row_max(logits, axes), lowest)
        weights = jnp.exp(shifted)
        total = _row_sum(weights, axes) + _TINY
    return shifted - jnp.log(total) if log else weights / total


def _in_place(logits: jax.Array, keep: jax.Array | None, axes: Axes, log: bool) -> jax.Array:
    """Softmax over the entries in `keep`: a row with none is shifted by 0 and divided by 1."""
    if keep is None:
        keep = logits != -jnp.inf
        row_max = _row_max(logits, axes)
    else:
        row_max = _row_max(jnp.where(keep, logits, -jnp.inf), axes)
    shifted = logits - jnp.where(row_max == -jnp.inf, 0, row_max)
    weights = jnp.where(keep, jnp.exp(shifted), 0)
    total = _row_sum(weights, axes)
    total = jnp.where(total == 0, 1, total)
    # A kept NaN makes its row's sum NaN, which must not reach the row's masked entries.
    if log:
        return jnp.where(keep, shifted - jnp.log(total), -jnp.inf)
    return jnp.where(keep, weights / total, 0)


def is_dropped(y: jax.Array, log: bool) -> jax.Array:
    """Which entries of the result `y` were masked or had a logit of -inf."""
    return y == (-jnp.inf if log else 0)


def jacobian_product(
    options: JacobianOptions, tangent: jax.Array, y: jax.Array, *, backward: bool
) -> Results:
    """The Jacobian at the result `y`, or with `backward` its transpose, times `tangent`."""
    dtype = accumulator_dtype(y.dtype)
    product = _jacobian_product(options, y.astype(dtype), tangent.astype(dtype), backward)
    return (product.astype(y.dtype),)


def _jacobian_product(
    options: JacobianOptions, y: jax.Array, vector: jax.Array, transposed: bool
) -> jax.Array:
    axes, log = options.axes, options.log
    if not (options.masked or log):  # diag(y) - outer(y, y), which is its own transpose.
        return y * (vector - _row_sum(y * vector, axes))

    dropped, probabilities = is_dropped(y, log), jnp.exp(y) if log else y
    terms = vector if log and transposed else probabilities * vector
    total = _row_sum(jnp.where(dropped, 0, terms), axes)
    total = jnp.where(total == 0, 0, total)  # Changes no value, but makes XLA work in place.
    if not log:
        return jnp.where(dropped, 0, y * (vector - total))
    return jnp.where(dropped, 0, vector - (probabilities * total if transposed else total))


def _row_max(x: jax.Array, axes: Axes) -> jax.Array:
    return jnp.max(x, axes, keepdims=True, initial=-jnp.inf)


def _row_sum(x: jax.Array, axes: Axes) -> jax.Array:
    return jnp.sum(x, axes, keepdims=True)
