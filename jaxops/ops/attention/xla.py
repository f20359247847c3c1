"""Attention and its derivatives in plain JAX, by FlashAttention's algorithm.

Each is a loop over strips of queries around a loop over their tiles, so memory is linear in the
sequence length. A short sequence is a single tile, which leaves the textbook formula and no loop.
The loops have static lengths, so that JAX can differentiate these functions in turn.

Queries are `[batch, t, k, g, d]`, keys `[batch, s, k, d]`, values `[batch, s, k, e]`, and the
log-sum-exp is `[batch, k, g, t]`. Only `forward` reads `sinks`: `sinks.py` has their derivatives.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops.dispatch import Operands, Results
from jaxops.ops.arrays import accumulator_dtype
from jaxops.ops.attention.options import AttentionOptions
from jaxops.ops.attention.tiles import Strip, Tile, Visibility, for_each_strip


def forward(options: AttentionOptions, **operands: jax.Array) -> Results:
    """The output, and the log-sum-exp of each query's logits if `options.residual`."""
    has_no_keys = 0 in operands["key"].shape
    may_have_empty_rows = Visibility(options, operands).may_have_empty_rows or has_no_keys

    def forward_strip(results: Results, strip: Strip) -> Results:
        query = strip.take("query")
        softmax = strip.for_each_tile(query, accumulate_tile, no_keys_yet(query, operands))
        return put_results(results, strip, softmax, may_have_empty_rows)

    results = for_each_strip(options, operands, forward_strip, zero_results(operands))
    return results if options.residual else results[:1]


def no_keys_yet(query: jax.Array, operands: Operands) -> Results:
    """The start of a strip's online softmax.

    That is each row's maximum, and the sums of `exp(logits - maximum)` and of that times values.
    """
    zeros = _zero_column(query)
    return zeros + _lowest(zeros), zeros, _zero_output(query, operands)


def accumulate_tile(softmax: Results, tile: Tile) -> Results:
    """The online softmax with the keys of one more tile."""
    old_max, old_row_sum, old_weighted_sum = softmax
    is_only_tile = tile.keys.start is None
    logits = tile.logits()
    row_max = logits.max(-1, keepdims=True, initial=_lowest(logits))
    if not is_only_tile:
        row_max = jnp.maximum(row_max, old_max)
    weights = jnp.exp(logits - row_max)
    row_sum = weights.sum(-1, keepdims=True)
    weighted_sum = tile.sum_over_keys(weights, tile.take("value"))
    if is_only_tile:
        return row_max, row_sum, weighted_sum
    rescale = jnp.exp(old_max - row_max)
    return row_max, old_row_sum * rescale + row_sum, old_weighted_sum * rescale + weighted_sum


def put_results(
    results: Results, strip: Strip, softmax: Results, may_have_empty_rows: bool
) -> Results:
    """The output and the log-sum-exp, with the rows of `strip` taken from its online softmax."""
    row_max, row_sum, weighted_sum = softmax
    denominator = row_sum
    if "sinks" in strip.operands:
        denominator += jnp.exp(strip.take_column("sinks") - row_max)
    output = weighted_sum / denominator
    if may_have_empty_rows:
        output = jnp.where(row_sum == 0, 0, output)
    return strip.put(results[0], output), strip.put_column(results[1], row_max + jnp.log(row_sum))


def _lowest(like: jax.Array) -> float:
    """Unlike `-inf`, it can be subtracted from `-inf`."""
    return float(jnp.finfo(like.dtype).min)


def tangent(options: AttentionOptions, **operands: jax.Array) -> Results:
    """The tangents of the output and of the log-sum-exp, given those of some of the inputs."""

    def tangent_strip(results: Results, strip: Strip) -> Results:
        query, weights_of, zero_empty_rows = _recompute_weights(strip)

        def add_tile(carry: Results, tile: Tile) -> Results:
            output_tangent, residual_tangent = carry
            weights = weights_of(tile)
            logits_tangent = _zeros_like(weights)
            if "query_tangent" in operands:
                logits_tangent += tile.dot(strip.take("query_tangent"), tile.take("key"))
            if "key_tangent" in operands:
                logits_tangent += tile.dot(query, tile.take("key_tangent"))
            logits_tangent = tile.times_cap_slope(logits_tangent * options.scale)
            if "bias_tangent" in operands:
                bias_tangent = tile.take_scores(operands["bias_tangent"])
                logits_tangent += bias_tangent.astype(logits_tangent.dtype)
            weighted = weights * tile.where_visible(logits_tangent, 0)

            output_tangent += tile.sum_over_keys(weighted, tile.take("value"))
            if "value_tangent" in operands:
                output_tangent += tile.sum_over_keys(weights, tile.take("value_tangent"))
            return output_tangent, residual_tangent + weighted.sum(-1, keepdims=True)

        zeros = _zero_column(query)
        initial: Results = (_zero_output(query, operands), zeros)
        output_tangent, residual_tangent = strip.for_each_tile(query, add_tile, initial)
        output_tangent -= residual_tangent * strip.take("output").astype(zeros.dtype)
        return (
            strip.put(results[0], zero_empty_rows(output_tangent)),
            strip.put_column(results[1], residual_tangent),
        )

    return for_each_strip(options, operands, tangent_strip, zero_results(operands))


def backward(options: AttentionOptions, **operands: jax.Array) -> Results:
    """The gradients of query, key and value, and of the bias if `options.bias_gradient`."""
    dtype = accumulator_dtype(operands["query"].dtype)
    names = ("query", "key", "value", "bias")[: 4 if options.bias_gradient else 3]

    def backward_strip(gradients: Operands, strip: Strip) -> Operands:
        query, weights_of, zero_empty_rows = _recompute_weights(strip)
        cotangent = zero_empty_rows(strip.take("cotangent"))
        # FlashAttention's delta: sum(weights * their cotangents), with no pass over the keys.
        products = cotangent.astype(dtype) * strip.take("output").astype(dtype)
        delta = products.sum(-1, keepdims=True)
        if "residual_cotangent" in operands:
            delta -= strip.take_column("residual_cotangent")

        def add_tile(sums: Operands, tile: Tile) -> Operands:
            weights = weights_of(tile)
            logits_gradient = weights * (tile.dot(cotangent, tile.take("value")) - delta)
            products_gradient = tile.times_cap_slope(logits_gradient) * options.scale
            products_gradient = tile.where_visible(products_gradient, 0)
            updated = {
                "query": sums["query"] + tile.sum_over_keys(products_gradient, tile.take("key")),
                "key": tile.add_sum_over_queries(sums["key"], products_gradient, query),
                "value": tile.add_sum_over_queries(sums["value"], weights, cotangent),
            }
            if options.bias_gradient:
                bias_gradient = tile.where_visible(logits_gradient, 0)
                updated["bias"] = tile.add_scores(sums["bias"], bias_gradient)
            return updated

        initial = gradients | {"query": _zeros_like(query, dtype)}
        sums = strip.for_each_tile(query, add_tile, initial)
        return sums | {"query": strip.put(gradients["query"], zero_empty_rows(sums["query"]))}

    # One strip completes its queries' gradient. Only the others accumulate, in the wider dtype.
    zeros = {name: _zeros_like(operands[name], dtype) for name in names}
    zeros["query"] = _zeros_like(operands["query"])
    gradients = for_each_strip(options, operands, backward_strip, zeros)
    return tuple(gradients[name].astype(operands[name].dtype) for name in names)


def _recompute_weights(
    strip: Strip,
) -> tuple[jax.Array, Callable[[Tile], jax.Array], Callable[[jax.Array], jax.Array]]:
    """Prepare to recompute a strip's attention weights from the saved log-sum-exp.

    Returns:
        The strip's queries; a function from a tile to its attention weights; and one that zeroes
        the rows of fully masked queries.
    """
    residual = strip.take_column("residual")
    may_have_empty_rows = Visibility(strip.options, strip.operands).may_have_empty_rows

    def zero_empty_rows(rows: jax.Array) -> jax.Array:
        return jnp.where(residual == -jnp.inf, 0, rows) if may_have_empty_rows else rows

    query, shift = zero_empty_rows(strip.take("query")), zero_empty_rows(residual)

    def weights_of(tile: Tile) -> jax.Array:
        return jnp.exp(tile.logits() - shift)

    if strip.keys.count > 1 and "bias" not in strip.operands and strip.options.fill is None:
        return query, weights_of, zero_empty_rows

    # For large logits, as with a bias or a fill of -1e9 on a whole row, `row_max + log(row_sum)`
    # rounds to `row_max`, and the weights add up to more than 1. An extra pass renormalises them.
    # With a single tile it shares the logits with the main pass, and so is always worth taking.
    def add_up(row_sum: jax.Array, tile: Tile) -> jax.Array:
        return row_sum + weights_of(tile).sum(-1, keepdims=True)

    row_sum = strip.for_each_tile(query, add_up, _zero_column(query))
    row_sum = jnp.where(row_sum == 0, 1, row_sum)
    return query, lambda tile: weights_of(tile) / row_sum, zero_empty_rows


def _zeros_like(x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Zeros with `x`'s sharding, for a loop's carry. `jnp.zeros_like` drops it outside a mesh."""
    return jnp.where(False, x, 0).astype(dtype or x.dtype)


def _zero_column(rows: jax.Array) -> jax.Array:
    """Zeros of shape `[..., 1]` for `rows` of shape `[..., d]`, in the accumulator's dtype."""
    return _zeros_like(rows.sum(-1, keepdims=True), accumulator_dtype(rows.dtype))


def _zero_output(query: jax.Array, operands: Operands) -> jax.Array:
    """Like `_zero_column`, but as wide as a value."""
    shape = (*query.shape[:-1], operands["value"].shape[-1])
    return jax.lax.broadcast_in_dim(_zero_column(query), shape, range(query.ndim))


def zero_results(operands: Operands) -> Results:
    """Zeros for the output and the log-sum-exp."""
    query = operands["query"]
    output = _zero_output(query, operands).astype(query.dtype)
    return output, _zero_column(query)[..., 0].transpose(0, 2, 3, 1)
