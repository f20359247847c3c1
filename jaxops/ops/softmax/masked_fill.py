"""A bias that is added in half precision, as the hand-written code that `fuse` replaces may do.

A large one rounds the logit away, which makes a row of such biases uniform. The ops add in float32,
where it would not.
"""

from typing import Any

import jax
import jax.numpy as jnp

SWAMPING_BIAS = -256.0  # From here on, bfloat16 has no room for even the units of a logit.


def add_bias(logits: jax.Array, bias: jax.Array, dtype: Any) -> jax.Array:
    """Their sum, rounded as in `dtype` where the bias swamps the logit. None rounds nothing."""
    total = logits + bias
    if dtype is None or jnp.finfo(dtype).bits > 16:
        return total
    narrow = jnp.finfo(dtype)  # XLA may drop a pair of casts, but never this.
    rounded = jax.lax.reduce_precision(total, narrow.nexp, narrow.nmant)
    return jnp.where(bias < SWAMPING_BIAS, rounded, total)
