"""Attention sinks: one logit a head that joins the softmax's denominator and has no value.

A sink scales a query's output by the keys' share of the denominator, `sigmoid(residual - sink)`.
Inside the ops the output includes that factor, but the residual is the log-sum-exp of the keys
alone. So `-inf` still marks a fully masked query, and the recomputed weights still add up to 1.

Given that output, a derivative with sinks is the one without them, times the share. Only forward
implementations have to know about sinks.

`sinks` is `[..., k, g, 1]`, which broadcasts to the residual's `[..., k, g, t]`.
"""

import jax
import jax.numpy as jnp

from jaxops.dispatch import Operands


def _shares(residual: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys' and the sink's shares of the weight, each as `[..., t, k, g, 1]`."""
    margin = _by_query(jnp.where(residual == -jnp.inf, 0, residual) - sinks)
    return jax.nn.sigmoid(margin), jax.nn.sigmoid(-margin)


def _by_query(by_row: jax.Array) -> jax.Array:
    """`[..., k, g, t]` to `[..., t, k, g, 1]`."""
    return jnp.moveaxis(by_row, -1, -3)[..., None]


def _without_empty_rows(rows: jax.Array, residual: jax.Array) -> jax.Array:
    """`[..., t, k, g, e]` in the residual's dtype, with zeros at fully masked queries."""
    return jnp.where(_by_query(residual) == -jnp.inf, 0, rows.astype(residual.dtype))


def residual_with_sinks(residual: jax.Array, sinks: jax.Array) -> jax.Array:
    """The log-sum-exp of the keys and the sink, with no NaN on the way if both are `-inf`."""
    is_empty = residual == -jnp.inf
    return jnp.where(is_empty, sinks, jnp.logaddexp(jnp.where(is_empty, 0, residual), sinks))


def times_share_of_keys(rows: jax.Array, residual: jax.Array, sinks: jax.Array) -> jax.Array:
    """The output from one that was computed without sinks, or the cotangent for such an output."""
    of_keys, _ = _shares(residual, sinks)
    return _without_empty_rows(rows.astype(of_keys.dtype) * of_keys, residual).astype(rows.dtype)


def output_tangent(without_sinks: jax.Array, operands: Operands) -> jax.Array:
    """The output's tangent, from what the tangent op gives if it ignores the sinks."""
    residual = operands["residual"]
    of_keys, of_sink = _shares(residual, operands["sinks"])
    tangent = without_sinks.astype(residual.dtype) * of_keys
    if "sinks_tangent" in operands:
        output = operands["output"].astype(residual.dtype)
        tangent -= _by_query(operands["sinks_tangent"]) * of_sink * output
    return _without_empty_rows(tangent, residual).astype(without_sinks.dtype)


def gradient(cotangent: jax.Array, operands: Operands) -> jax.Array:
    """The gradient of `sinks`, which is `[1, k, g, 1]`, from the output's cotangent."""
    residual = operands["residual"]
    _, of_sink = _shares(residual, operands["sinks"])
    products = cotangent.astype(residual.dtype) * operands["output"].astype(residual.dtype)
    terms = _without_empty_rows(products.sum(-1, keepdims=True) * of_sink, residual)
    return -terms.sum((0, 1))[None]
