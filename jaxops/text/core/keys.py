"""The keys by which pieces of text are hashed and compared.

A *key* is uint32[4]: up to `KEY_BYTES` of a piece, inverted, and then zeros. An inverted byte of
text is never zero, so pieces of different lengths have different keys.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core.arrays import (
    MARGIN,
    State,
    for_range,
    neighbours,
    put,
    read_slice,
    write_slice,
)
from jaxops.text.core.native import WORD, for_each_run, native_loop

KEY_BYTES = 16  # Nearly every word fits, and a longer key would slow the look-up of all of them.
BATCH = 128  # Enough keys to overlap many cache misses, and few enough to waste little.
_SEGMENT = 1 << 13  # Keys are listed for this many bytes at a time, so that they stay in the cache.


@functools.cache
def key_masks(longest: int | None) -> np.ndarray:
    """uint32[length, 4]: ones over a piece's bytes. The last row is for all greater lengths.

    A piece of over `longest` bytes gets a key of all zeros. With None, it gets that of its start.
    """
    masks = np.tril(np.full((KEY_BYTES + 2, KEY_BYTES), 0xFF, np.uint8), -1)
    if longest is not None:
        masks[longest + 1 :] = 0
    return masks.view("<u4")


def read_key(text: jax.Array, at: jax.Array, length: jax.Array, longest: int | None) -> jax.Array:
    """The key of `text[at : at + length]`, where `text` has margins."""
    quarters = lax.bitcast_convert_type(read_slice(text, at, KEY_BYTES).reshape(4, 4), jnp.uint32)
    return ~quarters & read_slice(key_masks(longest).ravel(), 4 * length, 4)


def keys_everywhere(data: jax.Array, lengths: jax.Array) -> list[jax.Array]:
    """Four uint32[size]: the key of the piece of `lengths[i]` bytes that starts at each `i`."""
    word = neighbours(lax.bitcast_convert_type(data.reshape(-1, 4), jnp.uint32), 0)
    shifts = np.arange(0, 32, 8, dtype=np.uint32)[None]
    bits = 8 * jnp.where(lengths > KEY_BYTES, 0, lengths).astype(jnp.int32)

    def quarter(k: int) -> jax.Array:  # In XLA, `x << 32` is 0.
        own = word(k)[:, None] >> shifts | word(k + 1)[:, None] << 32 - shifts
        kept = jnp.clip(bits - 32 * k, 0, 32).astype(jnp.uint32)
        return ~own.reshape(-1) & (jnp.uint32(1) << kept) - 1

    return list(map(quarter, range(4)))


def same_keys(first: Sequence[jax.Array], second: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, map(operator.xor, first, second)) == 0


def for_each_batch_of_keys(
    text: jax.Array,
    firsts: jax.Array,
    lasts: jax.Array,
    longest: int,
    body: Callable[[list[jax.Array], jax.Array, jax.Array, State], State],
    state: State,
) -> State:
    """On a CPU, run `body(keys, starts, count, state)` on the runs of `for_each_run`, in order.

    A table is far larger than the cache. One look-up after another waits for each miss in turn,
    while a gather for a whole batch is a short loop that has many loads under way.

    Args:
        text: the stream's bytes, `with_margins`. They are a multiple of `_SEGMENT`.
        longest: as for `key_masks`.
        body: gets four uint32[BATCH], int32[BATCH], and how many of their entries are in use.
    """
    words = _SEGMENT // WORD

    def list_key(start: jax.Array, length: jax.Array, lists: tuple) -> tuple:
        keys, starts, count = lists
        key = read_key(text, start + MARGIN, length, longest)
        return write_slice(keys, 4 * count, key), put(starts, count, start), count + 1

    def visit_segment(segment: jax.Array, carry: tuple) -> tuple:
        keys, starts, state = carry
        lists, within = (keys, starts, jnp.int32(0)), (segment * words, words)
        keys, starts, count = for_each_run(firsts, lasts, list_key, lists, False, within)

        def visit_batch(first: jax.Array, state: State) -> State:
            batch = list(read_slice(keys, 4 * first, 4 * BATCH).reshape(-1, 4).T)
            used = jnp.minimum(count - first, BATCH)
            return body(batch, read_slice(starts, first, BATCH), used, state)

        return keys, starts, for_range(0, count, BATCH, visit_batch, state)

    size = _SEGMENT + BATCH
    carry = jnp.zeros(4 * size, jnp.uint32), jnp.zeros(size, jnp.int32), state
    return native_loop(firsts.size // words, visit_segment, carry)[2]
