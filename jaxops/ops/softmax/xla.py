"""Softmax and its Jacobian in plain JAX, on arrays that are float32 or wider.

Their shape comes from how XLA fuses on the CPU, where a temporary of the input's size costs more
than all the arithmetic. It can run a whole softmax as one vectorised fusion, but only if there is
no `select` in it. Given a `select` on the row statistics, it runs each pass by itself and in place.
Anything in between needs a temporary, so each form here is wholly one or the other.
"""

import math

import jax
import jax.numpy as jnp

Axes = tuple[int, ...]

# XLA on the CPU keeps an op of fewer elements than this out of a vectorised fusion.
_FEWEST_FUSED_ELEMENTS = 4096

# Lost in rounding when added to a row's total, which is at least 1, even once for each entry.
_NEGLIGIBLE = 1e-30


def softmax(logits: jax.Array, keep: jax.Array | None, axes: Axes, log: bool) -> jax.Array:
    """Softmax or log-softmax over the entries in `keep`. A row with none makes no NaN."""
    rows = math.prod(logits.shape[axis] for axis in range(-logits.ndim, 0) if axis not in axes)
    few_rows = isinstance(rows, int) and rows < _FEWEST_FUSED_ELEMENTS
    if keep is None and not (log and few_rows):  # The logarithm of few totals would split a fusion.
        return _in_one_fusion(logits, axes, log, few_rows)
    return _in_place(logits, keep, axes, log)


def _in_one_fusion(logits: jax.Array, axes: Axes, log: bool, few_rows: bool) -> jax.Array:
    """An empty row is shifted by a finite number and divided by a tiny one."""
    lowest = float(jnp.finfo(logits.dtype).min)
    if few_rows:  # Guard each entry, since guarding each row would be too small an op to fuse.
        shifted = logits - _row_max(jnp.maximum(logits, lowest), axes)
        weights = jnp.exp(shifted)
        total = _row_sum(weights + _NEGLIGIBLE, axes)
    else:
        shifted = logits - jnp.maximum(_row_max(logits, axes), lowest)
        weights = jnp.exp(shifted)
        total = _row_sum(weights, axes) + _NEGLIGIBLE
    return shifted - jnp.log(total) if log else weights / total


def _in_place(logits: jax.Array, keep: jax.Array | None, axes: Axes, log: bool) -> jax.Array:
    """An empty row is shifted by 0 and divided by 1."""
    if keep is None:
        keep = logits != -jnp.inf
        peak = _row_max(logits, axes)
    else:
        peak = _row_max(jnp.where(keep, logits, -jnp.inf), axes)
    shifted = logits - jnp.where(peak == -jnp.inf, 0, peak)
    weights = jnp.where(keep, jnp.exp(shifted), 0)
    total = _row_sum(weights, axes)
    total = jnp.where(total == 0, 1, total)
    # A NaN that is kept spoils its row's total, but must not spoil what is masked.
    if log:
        return jnp.where(keep, shifted - jnp.log(total), -jnp.inf)
    return jnp.where(keep, weights / total, 0)


def is_dropped(y: jax.Array, log: bool) -> jax.Array:
    return y == (-jnp.inf if log else 0)


def jacobian_product(
    y: jax.Array, vector: jax.Array, axes: Axes, *, log: bool, masked: bool, transposed: bool
) -> jax.Array:
    """The Jacobian at the result `y`, or its transpose, times `vector`.

    If `masked`, what `vector` holds at a dropped entry is ignored even if it is NaN.
    """
    if not (masked or log):  # diag(y) - outer(y, y), which is its own transpose.
        return y * (vector - _row_sum(y * vector, axes))

    dropped, probabilities = is_dropped(y, log), jnp.exp(y) if log else y
    terms = vector if log and transposed else probabilities * vector
    total = _row_sum(jnp.where(dropped, 0, terms), axes)
    total = jnp.where(total == 0, 0, total)  # Changes nothing but the fusion: see the top.
    if not log:
        return jnp.where(dropped, 0, y * (vector - total))
    return jnp.where(dropped, 0, vector - (probabilities * total if transposed else total))


def _row_max(x: jax.Array, axes: Axes) -> jax.Array:
    return jnp.max(x, axes, keepdims=True, initial=-jnp.inf)


def _row_sum(x: jax.Array, axes: Axes) -> jax.Array:
    return jnp.sum(x, axes, keepdims=True)
