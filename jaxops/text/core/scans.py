"""Prefix sums and stream compaction over 1-D arrays.

On a CPU each is a scalar loop, which XLA compiles to one kernel. That is as fast as `cumsum`, far
faster than `nonzero`, and much quicker to compile. Accelerators use `lax.cumsum` and the like.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import indices, materialize, on_cpu, put, take
from jaxops.text.core.native import WORD, for_each_bit


def _serial_scan(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    identity: int,
    values: jax.Array,
    reverse: bool = False,
) -> jax.Array:
    last = values.shape[0] - 1

    def step(count: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index = last - count if reverse else count
        total = combine(carry[0], take(values, index))
        return total, put(carry[1], index, total)

    start = jnp.asarray(identity, values.dtype), jnp.zeros_like(values)
    return lax.fori_loop(0, last + 1, step, start)[1]


def running_sum(values: jax.Array) -> jax.Array:
    """`values[: i + 1].sum()` for all `i`."""
    return _serial_scan(lax.add, 0, values) if on_cpu() else lax.cumsum(values)


def running_max(values: jax.Array) -> jax.Array:
    """`values[: i + 1].max()` for all `i`, where no value is below -1."""
    return _serial_scan(lax.max, -1, values) if on_cpu() else lax.cummax(values)


def last_marked(mask: jax.Array) -> jax.Array:
    """int32[size]: the nearest true position at or before each position, or -1."""
    return running_max(jnp.where(mask, indices(mask.size), -1))


def next_marked(mask: jax.Array) -> jax.Array:
    """int32[size]: the nearest true position at or after each position, or `size`."""
    marked = jnp.where(mask, indices(mask.size), mask.size)
    if on_cpu():
        return _serial_scan(lax.min, mask.size, marked, reverse=True)
    return lax.cummin(marked, reverse=True)


def pack_bits(mask: jax.Array) -> jax.Array:
    """Pack bool[32 * n] into uint32[n], with position 0 in the lowest bit."""
    quads = lax.bitcast_convert_type(
        materialize(mask.astype(jnp.uint8)).reshape(-1, 8, 4), jnp.uint32
    )
    # The multiplication moves the lowest bit of each of the four bytes into the top four bits.
    nibbles = (quads * jnp.uint32(0x10204080)) >> 28
    return materialize(sum((nibbles[:, k] << 4 * k for k in range(1, 8)), nibbles[:, 0]))


def running_count(mask: jax.Array) -> jax.Array:
    """`mask[: i + 1].sum()` for all `i`: a scan over packed words, plus a popcount within each."""
    words = pack_bits(mask)
    counts = lax.population_count(words).astype(jnp.int32)
    before = running_sum(counts) - counts
    within = lax.population_count(words[:, None] << (31 - lax.iota(jnp.uint32, WORD))[None])
    return (before[:, None] + within.astype(jnp.int32)).reshape(-1)


def positions_of(mask: jax.Array, spare: int = 0) -> tuple[jax.Array, jax.Array]:
    """The true positions of bool[size] `mask` in order, and their count.

    The result is int32[size + max(spare, 1)], so that `spare` entries can be read from any index
    below the count. Entries past the count are arbitrary.
    """
    positions = jnp.zeros(mask.size + max(spare, 1), jnp.int32)
    if not on_cpu():
        counts = running_count(mask)
        return put(positions, counts - 1, indices(mask.size), where=mask), counts[-1]

    def append(position: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple:
        return put(carry[0], carry[1], position), carry[1] + 1

    return for_each_bit(pack_bits(mask), append, (positions, jnp.int32(0)))


def compact(values: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`values[mask]`, padded to the size of `values` with arbitrary entries, and its length."""
    if not on_cpu():
        counts = running_count(mask)
        return put(jnp.zeros_like(values), counts - 1, values, where=mask), counts[-1]

    def move(position: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple:
        values, count = carry
        return put(values, count, materialize(take(values, position))), count + 1

    return for_each_bit(pack_bits(mask), move, (values, jnp.int32(0)))
