"""One row's draw, in plain JAX.

The row is cut into blocks. A draw picks a block by its weight and then a token in it, so it takes
two random numbers, where the Gumbel trick takes one for every token. Filters compare logits and
never weights, which can round to a tie where the logits differ.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.ops.arrays import accumulator_dtype, widened
from jaxops.ops.sample import cutoffs

_BLOCK_SIZE = 128  # A draw takes running sums over the blocks and over one block.


def sample_row(
    seed: jax.Array,
    logits: jax.Array,
    temperature: jax.Array,
    top_k: jax.Array | None = None,
    top_p: jax.Array | None = None,
    min_p: jax.Array | None = None,
    where: jax.Array | None = None,
) -> jax.Array:
    """`seed` is `uint32[2]`, `logits` and `where` are `[vocabulary]`, and the rest are scalars."""
    (vocabulary,) = logits.shape
    logits = _in_blocks(logits, where)
    dtype, limits = logits.dtype, np.finfo(logits.dtype)
    row_max = logits.max(1).max()
    is_valid = jnp.isfinite(row_max)
    row_max = jnp.where(is_valid, row_max, 0)

    temperature = temperature.astype(dtype)
    is_greedy = ~(temperature >= limits.tiny)
    temperature = jnp.where(is_greedy, 1, jnp.minimum(temperature, limits.max))
    only_largest = is_greedy | (row_max == limits.max)
    is_filtered = is_valid & ~only_largest  # Other rows never prolong a loop.

    cutoff = jnp.where(only_largest, row_max, limits.min)
    if top_k is not None:
        k = top_k.astype(accumulator_dtype(top_k.dtype))
        k = jnp.where(is_filtered & (k > 0) & (k < vocabulary), k, 0).astype(np.int32)
        kth = jax.lax.platform_dependent(
            logits, k, cpu=cutoffs.top_k_on_cpu, default=cutoffs.top_k_on_accelerator
        )
        cutoff = jnp.where(k > 0, jnp.maximum(kth, cutoff), cutoff)

    # Clipped, since the reciprocal of a huge temperature is 0, and 0 times infinity is NaN.
    below_max = jnp.clip(logits - row_max, limits.min, 0)
    weights = jnp.where(logits >= cutoff, jnp.exp(below_max * (1 / temperature)), 0)
    total = weights.sum(1).sum()  # Top-p comes before min-p, so it counts what min-p drops.
    if min_p is not None:
        min_p = min_p.astype(dtype)
        log_min_p = jnp.log(jnp.where(min_p > 0, jnp.minimum(min_p, 1), 0))
        weights = jnp.where(below_max >= temperature * log_min_p, weights, 0)

    if top_p is None:
        token = _draw(_random_numbers(seed, is_greedy, dtype)[1], weights)
    else:
        top_p = top_p.astype(dtype)
        target = jnp.where(is_filtered & (top_p < 1), jnp.clip(top_p, 0, 1) * total, np.inf)
        # The largest logit weighs 1, so any target up to that keeps it alone, with its ties.
        operands = seed, is_greedy, logits, weights, jnp.maximum(target, 0.5)
        token = jax.lax.platform_dependent(
            *operands, cpu=_top_p_by_rejection, default=_top_p_by_cutoff
        )
    return jnp.where(is_valid, token, -1)


def _in_blocks(logits: jax.Array, where: jax.Array | None) -> jax.Array:
    """The row as `[blocks, block size]`, in at least float32, with `-inf` for what is masked.

    NaN becomes `+inf`, and `+inf` the largest finite number. The row's maximum then shows both.
    """
    logits = widened(logits)
    logits = jnp.where(jnp.isnan(logits), np.inf, jnp.minimum(logits, np.finfo(logits.dtype).max))
    if where is not None:
        logits = jnp.where(where.astype(bool), logits, -np.inf)
    length = max(len(logits), 1)
    block_size = min(_BLOCK_SIZE, length)
    padding = length + -length % block_size - len(logits)
    return jnp.pad(logits, (0, padding), constant_values=-np.inf).reshape(-1, block_size)


def _top_p_by_cutoff(
    seed: jax.Array, is_greedy: jax.Array, logits: jax.Array, weights: jax.Array, target: jax.Array
) -> jax.Array:
    """Draw among the tokens for which the weights of all larger logits sum to under `target`."""
    kept = jnp.where(logits >= cutoffs.by_radix(logits, weights, target), weights, 0)
    return _draw(_random_numbers(seed, is_greedy, weights.dtype)[1], kept)


def _top_p_by_rejection(
    seed: jax.Array, is_greedy: jax.Array, logits: jax.Array, weights: jax.Array, target: jax.Array
) -> jax.Array:
    """The same distribution, in `1 + log(1 / top_p)` draws on average.

    A token that fails the test rules out all that are no larger, so the next draw is among the
    rest. Those always include every token that passes, in its right proportion.
    """
    State = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]

    def attempt(state: State) -> State:
        _, _, seed, floor, block_weights = state
        seed, uniform = _random_numbers(seed, is_greedy, weights.dtype)
        block = _pick(uniform[0], block_weights)
        lane = _pick(uniform[1], jnp.where(logits[block] > floor, weights[block], 0))
        floor = logits[block, lane]
        block_weights = jnp.where(logits > floor, weights, 0).sum(1)
        is_rejected = block_weights.sum() >= target
        return is_rejected, block * logits.shape[1] + lane, seed, floor, block_weights

    start = (
        jnp.ones_like(is_greedy),
        jnp.zeros_like(target, np.int32),
        seed,
        jnp.full_like(target, -np.inf),
        weights.sum(1),
    )
    return jax.lax.while_loop(lambda state: state[0], attempt, start)[1]


def _draw(uniform: jax.Array, weights: jax.Array) -> jax.Array:
    block = _pick(uniform[0], weights.sum(1))
    return block * weights.shape[1] + _pick(uniform[1], weights[block])


def _pick(uniform: jax.Array, weights: jax.Array) -> jax.Array:
    """The index at which the running sum of `weights` reaches the fraction `uniform` of the total.

    A parallel running sum can rise by a rounding error at a weight of 0, so those are left out.
    """
    running = jnp.where(weights > 0, jnp.cumsum(weights), -1)
    return jax.lax.argmax(running >= uniform * running.max(), 0, np.int32)


def _random_numbers(
    seed: jax.Array, is_greedy: jax.Array, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """The next seed, and two uniform numbers. Zeros, for a greedy row, pick its first token."""
    bits = jax.random.bits(jax.random.wrap_key_data(seed, impl="threefry2x32"), (4,), np.uint32)
    # The middles of equal steps: 0 or 1 would pick the token at that end however unlikely it is.
    steps = min(np.finfo(dtype).nmant, 32)
    uniform = ((bits[2:] >> (32 - steps)).astype(dtype) + 0.5) * 2.0**-steps
    return bits[:2], jnp.where(is_greedy, 0, uniform)
