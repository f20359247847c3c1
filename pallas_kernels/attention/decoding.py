"""What XLA does around the forward kernel when a few queries attend to a long KV cache.

Such a call is bound by reading the cache, and has too few heads to occupy a GPU. So the query heads
that share a key head are packed into the rows of one tile, and the keys are split among blocks
(Flash-Decoding). With `t` queries, row `r` of a packed tile is query `r % t` of head `r // t`.
"""

import jax
import jax.numpy as jnp

from pallas_kernels.attention.plan import Problem


def pack_query(problem: Problem) -> jax.Array:
    """`[batch, key heads, group * queries, size]`. With one query, no element moves."""
    batch, _, key_heads, size = problem.key.shape
    return problem.query.swapaxes(1, 2).reshape(batch, key_heads, -1, size)


def unpack_output(problem: Problem, output: jax.Array) -> jax.Array:
    """From `[batch, heads or key heads, rows, size]` to `[batch, queries, heads, size]`."""
    batch, queries, heads, _ = problem.query.shape
    return output.reshape(batch, heads, queries, -1).swapaxes(1, 2)


def pack_like_scores(problem: Problem, x: jax.Array) -> jax.Array:
    """`[batch, heads, queries, keys]` to `[batch, key heads, group * queries, keys]`.

    An axis of size 1 broadcasts, before and after.
    """
    batch, heads, queries, keys = x.shape
    if heads == queries == 1:
        return x
    key_heads = max(heads // problem.group, 1)
    x = x.reshape(batch, key_heads, -1, queries, keys)
    x = jnp.broadcast_to(x, (batch, key_heads, problem.group, problem.query.shape[1], keys))
    return x.reshape(batch, key_heads, -1, keys)


def merge_splits(
    sums: jax.Array,
    row_max: jax.Array,
    row_sum: jax.Array,
    logit_unit: float,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp, from each split's online softmax. It takes no atomics.

    The maximum and the sum are kept apart, because a log-sum-exp near -1e9 has lost the sum.

    Args:
        sums: `float32[batch, heads, splits, rows, size]`, the weighted values, not yet normalised.
        row_max: `float32[batch, heads, splits, rows]` in units of `logit_unit`, like `row_sum`.
        sinks: broadcasts to `float32[batch, heads, rows]`. The log-sum-exp leaves them out.
    """
    greatest = row_max.max(axis=2, keepdims=True)
    shift = jnp.where(greatest == -jnp.inf, 0.0, greatest)
    factors = jnp.exp((row_max - shift) * logit_unit)
    total = (row_sum * factors).sum(axis=2)
    max_logit = greatest[:, :, 0] * logit_unit
    denominator = total if sinks is None else total + jnp.exp(sinks - max_logit)
    output = (sums * factors[..., None]).sum(axis=2) / denominator[..., None]
    return jnp.where(total[..., None] == 0, 0.0, output), max_logit + jnp.log(total)
