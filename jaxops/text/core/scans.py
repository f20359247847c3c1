"""Prefix sums over 1-D arrays, and the positions of a mask.

On a CPU each is a scalar loop, which XLA compiles to one kernel. That is as fast as `cumsum`, far
faster than `nonzero`, and much quicker to compile. Accelerators use `lax.cumsum` and the like.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.batching.padding import round_up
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
    if not on_cpu():
        bits = mask.reshape(-1, WORD).astype(jnp.uint32) << lax.iota(jnp.uint32, WORD)[None]
        return materialize(bits.sum(axis=1, dtype=jnp.uint32))
    quads = lax.bitcast_convert_type(
        materialize(mask.astype(jnp.uint8)).reshape(-1, 8, 4), jnp.uint32
    )
    # The multiplication moves the lowest bit of each of the four bytes into the top four bits.
    nibbles = (quads * jnp.uint32(0x10204080)) >> 28
    return materialize(sum((nibbles[:, k] << 4 * k for k in range(1, 8)), nibbles[:, 0]))


def _bit_counts(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)


def _running_sums(values: jax.Array) -> jax.Array:
    """`values.cumsum(axis=1)` of int32[rows, n], for an accelerator.

    The values are laid out as a square. Each entry sums its own line so far and the totals of the
    lines before. That wastes additions, which an accelerator has to spare, and takes two launches
    where `lax.cumsum` takes six.
    """
    rows, size = values.shape
    side = round_up(math.isqrt(size - 1) + 1, 8)
    square = jnp.pad(values, ((0, 0), (0, side * side - size))).reshape(rows, side, side)
    totals = materialize(square.sum(axis=-1, dtype=jnp.int32))
    shape = rows, side, side, side
    line, column, term = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (1, 2, 3))
    terms = jnp.where(term <= column, square[:, :, None], 0)
    terms += jnp.where(term < line, totals[:, None, None], 0)
    return materialize(terms.sum(axis=-1, dtype=jnp.int32)).reshape(rows, -1)[:, :size]


def running_count_of_bits(words: jax.Array) -> jax.Array:
    """`running_count` of a `pack_bits` mask, or of a stack of them."""
    counts = _bit_counts(words.reshape(-1, words.shape[-1]))
    sums = jnp.stack(list(map(running_sum, counts))) if on_cpu() else _running_sums(counts)
    later = _bit_counts(words.reshape(-1, 1) >> lax.iota(jnp.uint32, WORD)[None] >> 1)
    return (sums.reshape(-1, 1) - later).reshape(*words.shape[:-1], -1)


def running_count(mask: jax.Array) -> jax.Array:
    """`mask[: i + 1].sum()` for all `i`: a scan over packed words, less a popcount within each."""
    return running_count_of_bits(pack_bits(mask))


def running_counts(first: jax.Array, second: jax.Array) -> jax.Array:
    """int32[2, size]: `running_count` of two masks, in the launches that one takes."""
    # Unlike `jnp.stack`, this fuses into the packing.
    both = jnp.where(np.array([[True], [False]]), first[None], second[None])
    return running_count_of_bits(pack_bits(both.reshape(-1)).reshape(2, -1))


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
