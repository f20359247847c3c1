"""The smallest logit that top-k or top-p keeps, found without sorting.

Both ask for the largest cutoff at which the logits that reach it still add up to a target: a count
for top-k, and a probability for top-p. That sum only falls as the cutoff rises, so the cutoff's
bits can be fixed from the top, by radix selection.

`logits` is one row, `[blocks, block size]`, with no NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np

# A pass tries 2**4 - 1 cutoffs. More bits would mean fewer launches, but more work in each.
_BITS_A_PASS = 4
_SMALL_K = 64  # Covers the usual settings. Every row with a `top_k` pays for this many blocks.


def by_radix(logits: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """The largest cutoff with `sum(weights[logits >= cutoff]) >= target`, or else `-inf`.

    It takes a fixed number of passes, so an accelerator never waits for the host.
    """
    zero = _zero_rank(logits)
    bits = 8 * zero.dtype.itemsize

    def fix_digit(step: jax.Array, rank: jax.Array) -> jax.Array:
        unit = 1 << (bits - _BITS_A_PASS * (step + 1)).astype(rank.dtype)
        cutoffs = [_float_at(rank + digit * unit) for digit in range(1, 2**_BITS_A_PASS)]
        # One reduction with many results reads the row once.
        sums = jax.lax.reduce(
            [jnp.where(logits >= cutoff, weights, 0) for cutoff in cutoffs],
            [np.zeros((), weights.dtype)] * len(cutoffs),
            lambda a, b: list(map(jax.lax.add, a, b)),
            (0, 1),
        )
        return rank + unit * jnp.sum(jnp.stack(sums) >= target, dtype=rank.dtype)

    return _float_at(jax.lax.fori_loop(0, bits // _BITS_A_PASS, fix_digit, zero))


def top_k_on_accelerator(logits: jax.Array, k: jax.Array) -> jax.Array:
    """The `k`th largest logit. If `k` is 0, the result means nothing."""
    return by_radix(logits, jnp.ones_like(logits, np.int32), k)


def top_k_on_cpu(logits: jax.Array, k: jax.Array) -> jax.Array:
    """A cutoff that keeps what the `k`th largest logit keeps, in only the passes that `k` needs."""
    if logits.dtype != np.float32:  # XLA's `top_k` would sort.
        return _top_k_by_bisection(logits, k)
    is_small = k <= _SMALL_K
    large = _top_k_by_bisection(logits, jnp.where(is_small, 0, k))
    return jnp.where(is_small, _small_top_k(logits, k), large)


def _small_top_k(logits: jax.Array, k: jax.Array) -> jax.Array:
    """The `k` largest logits lie in the `k` blocks with the largest maxima."""
    if len(logits) > _SMALL_K:
        # Without the barrier XLA may fold what follows into `top_k`, which makes it a full sort.
        logits = logits[jax.lax.optimization_barrier(jax.lax.top_k(logits.max(1), _SMALL_K)[1])]
    candidates = logits.ravel()
    largest = jax.lax.top_k(candidates, min(_SMALL_K, len(candidates)))[0]
    return jax.lax.dynamic_index_in_dim(jax.lax.optimization_barrier(largest), k - 1, 0, False)


def _top_k_by_bisection(logits: jax.Array, k: jax.Array) -> jax.Array:
    """Fix one bit in each pass, until exactly `k` logits reach the cutoff or no bit is left."""

    def fix_bit(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rank, bit = state
        # Floats add up faster than integers, and are exact within a block.
        reached = (logits >= _float_at(rank | bit)).astype(np.float32)
        count = reached.sum(1).astype(np.int32).sum(dtype=np.int32)
        return jnp.where(count >= k, rank | bit, rank), jnp.where(count == k, 0, bit >> 1)

    zero = _zero_rank(logits)
    top_bit = (k > 0).astype(zero.dtype) << (8 * zero.dtype.itemsize - 1)
    return _float_at(jax.lax.while_loop(lambda state: state[1] > 0, fix_bit, (zero, top_bit))[0])


def _zero_rank(logits: jax.Array) -> jax.Array:
    return jnp.zeros_like(logits, f"uint{8 * logits.dtype.itemsize}", shape=())


def _float_at(rank: jax.Array) -> jax.Array:
    """The float with this rank among all bit patterns, in ascending order.

    The NaNs, which lie at both ends, give the infinity next to them.
    """
    bits = 8 * rank.dtype.itemsize
    dtype, sign = np.dtype(f"float{bits}"), rank.dtype.type(1 << (bits - 1))
    infinity = dtype.type(np.inf).view(rank.dtype) | sign
    rank = jnp.clip(rank, ~infinity, infinity)
    return jax.lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), dtype)
