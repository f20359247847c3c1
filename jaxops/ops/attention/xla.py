"""Attention and its derivatives in plain JAX, in memory that is linear in the sequence.

Each is a loop over strips of queries around a loop over their tiles. A short sequence is a single
tile, which leaves the textbook formula and no loop. The loops have static lengths, so that JAX can
differentiate these forms in turn.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import Operands, Results
from jaxops.ops.arrays import accumulator_dtype
from jaxops.ops.attention.options import AttentionOptions
from jaxops.ops.attention.tiles import Strip, Tile, Visibility, for_each_strip


def forward(options: AttentionOptions, **operands: jax.Array) -> Results:
    """The output, and the log-sum-exp of each query's logits if `options.residual`."""
    dtype = accumulator_dtype(operands["query"].dtype)
    lowest = float(jnp.finfo(dtype).min)  # Unlike -inf, it can be subtracted from -inf.
    may_be_blind = Visibility(options, operands).may_blind_queries or 0 in operands["key"].shape

    def softmax_of(tile: Tile, least_peak: jax.Array | None) -> Results:
        """The peak logit; and relative to it the total weight and the weighted sum of values."""
        logits = tile.logits()
        peak = logits.max(-1, keepdims=True, initial=lowest)
        if least_peak is not None:
            peak = jnp.maximum(peak, least_peak)
        weights = jnp.exp(logits - peak)
        return peak, weights.sum(-1, keepdims=True), tile.sum_over_keys(weights, tile.take("value"))

    def absorb(so_far: Results, tile: Tile) -> Results:
        if tile.keys.start is None:  # The strip's only tile.
            return softmax_of(tile, None)
        old_peak, old_total, old_sum = so_far
        peak, total, weighted_sum = softmax_of(tile, old_peak)
        decay = jnp.exp(old_peak - peak)
        return peak, old_total * decay + total, old_sum * decay + weighted_sum

    def attend(results: Results, strip: Strip) -> Results:
        query = strip.take("query")
        zeros = _zero_column(query)
        nothing: Results = (zeros + lowest, zeros, _zeros_like(query, dtype))
        peak, total, weighted_sum = strip.for_each_tile(query, absorb, nothing)
        output = weighted_sum / total
        if may_be_blind:
            output = jnp.where(total == 0, 0, output)
        return strip.put(results[0], output), strip.put_column(results[1], peak + jnp.log(total))

    results = for_each_strip(options, operands, attend, _zero_results(operands))
    return results if options.residual else results[:1]


def tangent(options: AttentionOptions, **operands: jax.Array) -> Results:
    """The tangents of the output and of the log-sum-exp, given those of some of the inputs."""

    def push(results: Results, strip: Strip) -> Results:
        query, weights_of, unless_blind = _replay(strip)

        def absorb(so_far: Results, tile: Tile) -> Results:
            output_tangent, residual_tangent = so_far
            weights = weights_of(tile)
            change = _zeros_like(weights)  # Of the logits.
            if "query_tangent" in operands:
                change += tile.match(strip.take("query_tangent"), tile.take("key"))
            if "key_tangent" in operands:
                change += tile.match(query, tile.take("key_tangent"))
            change = tile.through_cap(change * options.scale)
            if "bias_tangent" in operands:
                change += tile.take_scores(operands["bias_tangent"]).astype(change.dtype)
            change = weights * tile.where_visible(change, 0)

            output_tangent += tile.sum_over_keys(change, tile.take("value"))
            if "value_tangent" in operands:
                output_tangent += tile.sum_over_keys(weights, tile.take("value_tangent"))
            return output_tangent, residual_tangent + change.sum(-1, keepdims=True)

        zeros = _zero_column(query)
        nothing: Results = (_zeros_like(query, zeros.dtype), zeros)
        output_tangent, residual_tangent = strip.for_each_tile(query, absorb, nothing)
        output_tangent -= residual_tangent * strip.take("output").astype(zeros.dtype)
        return (
            strip.put(results[0], unless_blind(output_tangent)),
            strip.put_column(results[1], residual_tangent),
        )

    return for_each_strip(options, operands, push, _zero_results(operands))


def backward(options: AttentionOptions, **operands: jax.Array) -> Results:
    """The gradients of query, key and value, and of the bias if `options.bias_gradient`."""
    dtype = accumulator_dtype(operands["query"].dtype)
    names = ("query", "key", "value", "bias")[: 4 if options.bias_gradient else 3]

    def pull(gradients: Operands, strip: Strip) -> Operands:
        query, weights_of, unless_blind = _replay(strip)
        cotangent = unless_blind(strip.take("cotangent"))
        # The weighted mean of the weights' cotangents, which needs no pass over the keys.
        mean = (cotangent.astype(dtype) * strip.take("output").astype(dtype)).sum(-1, keepdims=True)
        if "residual_cotangent" in operands:
            mean -= strip.take_column("residual_cotangent")

        def absorb(sums: Operands, tile: Tile) -> Operands:
            weights = weights_of(tile)
            of_logits = weights * (tile.match(cotangent, tile.take("value")) - mean)
            of_products = tile.where_visible(tile.through_cap(of_logits) * options.scale, 0)
            updated = {
                "query": sums["query"] + tile.sum_over_keys(of_products, tile.take("key")),
                "key": tile.add_sum_over_queries(sums["key"], of_products, query),
                "value": tile.add_sum_over_queries(sums["value"], weights, cotangent),
            }
            if options.bias_gradient:
                updated["bias"] = tile.add_scores(sums["bias"], tile.where_visible(of_logits, 0))
            return updated

        sums = strip.for_each_tile(query, absorb, gradients | {"query": _zeros_like(query, dtype)})
        return sums | {"query": strip.put(gradients["query"], unless_blind(sums["query"]))}

    # A strip finishes its queries' gradient, so only the others need room to accumulate.
    zeros = {name: _zeros_like(operands[name], dtype) for name in names}
    zeros["query"] = _zeros_like(operands["query"])
    gradients = for_each_strip(options, operands, pull, zeros)
    return tuple(gradients[name].astype(operands[name].dtype) for name in names)


def _replay(
    strip: Strip,
) -> tuple[jax.Array, Callable[[Tile], jax.Array], Callable[[jax.Array], jax.Array]]:
    """What a derivative recovers from the log-sum-exp.

    Returns:
        The strip's queries; a function from a tile to its attention weights; and one that zeroes
        the rows of queries that see nothing.
    """
    residual = strip.take_column("residual")
    may_be_blind = Visibility(strip.options, strip.operands).may_blind_queries

    def unless_blind(rows: jax.Array) -> jax.Array:
        return jnp.where(residual == -jnp.inf, 0, rows) if may_be_blind else rows

    query, shift = unless_blind(strip.take("query")), unless_blind(residual)

    def weights_of(tile: Tile) -> jax.Array:
        return jnp.exp(tile.logits() - shift)

    if "bias" not in strip.operands and strip.options.fill is None:
        return query, weights_of, unless_blind

    # Under a bias or a fill such as -1e9 on a whole row, the log of the sum is lost in rounding
    # beside the peak, and these weights add up to the number of keys.
    def add_up(total: jax.Array, tile: Tile) -> jax.Array:
        return total + weights_of(tile).sum(-1, keepdims=True)

    total = strip.for_each_tile(query, add_up, _zero_column(query))
    total = jnp.where(total == 0, 1, total)
    return query, lambda tile: weights_of(tile) / total, unless_blind


def _zeros_like(x: jax.Array, dtype: Any = None) -> jax.Array:
    """Zeros of `x`'s sharding, as a loop demands. Outside a mesh, `jnp.zeros_like` drops that."""
    return jnp.where(False, x, 0).astype(dtype or x.dtype)


def _zero_column(rows: jax.Array) -> jax.Array:
    return _zeros_like(rows.sum(-1, keepdims=True), accumulator_dtype(rows.dtype))


def _zero_results(operands: Operands) -> Results:
    query = operands["query"]
    return _zeros_like(query), _zero_column(query)[..., 0].transpose(0, 2, 3, 1)
