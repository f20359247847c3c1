"""Indexing and looping, written so that XLA compiles them well.

Many steps of the tokenizer have two implementations, and `on_cpu` picks one while tracing. A *lane*
is one position of a vectorised loop body, which works on one item, such as one word.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxops.text.core.struct import Array

State = TypeVar("State")

MARGIN = 32  # How far outside an array `with_margins` and `neighbours` allow reading.
_on_cpu = ContextVar("on_cpu", default=True)


@contextlib.contextmanager
def schedule_for(platform: str) -> Iterator[None]:
    """Trace the implementations that are fast on `platform`. Both are correct on any platform."""
    token = _on_cpu.set(platform == "cpu")
    try:
        yield
    finally:
        _on_cpu.reset(token)


def on_cpu() -> bool:
    """True when tracing for a CPU, where scalar loops beat wide array operations."""
    return _on_cpu.get()


def lane_count(size: int, *, bytes_per_lane: int, max_on_cpu: int = 256) -> int:
    """How many items one iteration of a loop handles, for a stream of `size` bytes.

    On a CPU they should fit in the cache. On an accelerator each iteration costs kernel launches
    and a wait for the host, so one should cover ordinary text, which has at most one item in every
    `bytes_per_lane` bytes.
    """
    wanted = max(size // bytes_per_lane, 8)
    return min(max_on_cpu, wanted) if on_cpu() else wanted


def take(table: Array, indices: ArrayLike) -> jax.Array:
    """`table[indices]` on the first axis. An index out of range gives an arbitrary entry."""
    if jnp.ndim(indices) == 0:
        return lax.dynamic_index_in_dim(table, _unsigned(indices), keepdims=False)
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(
    array: jax.Array, indices: ArrayLike, values: ArrayLike, where: jax.Array | None = None
) -> jax.Array:
    """`array[indices] = values` on the first axis, only where `where` is true.

    An array of indices drops those that are out of range. A scalar index that is out of range
    writes to the last entry instead.
    """
    if jnp.ndim(indices) == 0:
        values = jnp.asarray(values, array.dtype)
        if where is not None:
            values = jnp.where(where, values, materialize(take(array, indices)))
        return write_slice(array, indices, values[None])
    if where is not None:
        indices = jnp.where(where, indices, -1)
    return array.at[indices].set(values, mode="drop", wrap_negative_indices=False)


def read_slice(array: Array, first: ArrayLike, size: int) -> jax.Array:
    """`array[first : first + size]`, which must be in range."""
    return lax.dynamic_slice_in_dim(array, _unsigned(first), size)


def write_slice(array: jax.Array, first: ArrayLike, values: jax.Array) -> jax.Array:
    """`array[first : first + len(values)] = values`, which must be in range."""
    return lax.dynamic_update_slice_in_dim(array, values, _unsigned(first), 0)


def _unsigned(index: ArrayLike) -> jax.Array:
    """XLA clamps every index, and an unsigned one needs only the upper bound checked."""
    return lax.convert_element_type(index, jnp.uint32)


def materialize(values: State) -> State:
    """Compute `values` once, here. XLA would otherwise fuse a copy of that work into each use."""
    if on_cpu() and jax.__version_info__ < (0, 11):
        # Older XLA:CPU removes barriers before fusion, but cannot fuse across a conditional.
        opaque = lax.optimization_barrier(True)
        return lax.cond(opaque, lambda same: same, lax.optimization_barrier, values)
    return lax.optimization_barrier(values)


def with_margins(array: jax.Array, fill: int, size: int = MARGIN) -> jax.Array:
    """`array` with `size` entries of `fill` added at each end."""
    if not on_cpu():  # XLA:GPU decides well whether to fuse the array into what reads it.
        return jnp.pad(array, size, constant_values=array.dtype.type(fill))
    # XLA:CPU would not vectorise `jnp.pad`, or a margin of an odd size.
    margin = jnp.full(size, fill, array.dtype)
    return materialize(jnp.concatenate([margin, array, margin]))


def neighbours(array: jax.Array, fill: int) -> Callable[[int], jax.Array]:
    """Shifted views of a 1-D array: `neighbours(array, fill)(k)[i] == array[i + k]`.

    `k` is from `-MARGIN` to `MARGIN`. Positions outside the array give `fill`.
    """
    padded = with_margins(array, fill)
    return lambda k: lax.slice_in_dim(padded, MARGIN + k, MARGIN + k + array.shape[0])


def reduce_by_halves(
    combine: Callable[[jax.Array, jax.Array], jax.Array], array: jax.Array
) -> jax.Array:
    """Reduce the first axis, whose size is a power of two. XLA:CPU does this without branches."""
    while len(array) > 1:
        array = combine(*jnp.split(array, 2))
    return array[0]


def any_true(mask: jax.Array) -> jax.Array:
    """`mask.any()` of a 1-D mask, written so that it runs ten times as fast on a CPU."""
    if not on_cpu() or mask.size <= 1 << 12:  # For a small one, fewer kernels compile sooner.
        return mask.any()
    folded = materialize(
        reduce_by_halves(lax.bitwise_or, mask.reshape(math.gcd(mask.size, 16), -1))
    )
    return folded.astype(jnp.uint8).reshape(-1, math.gcd(folded.size, 1024)).max(axis=0).max() > 0


def indices(size: int) -> jax.Array:
    """`0, 1, ..., size - 1` in int32."""
    return lax.iota(jnp.int32, size)


def for_range(
    start: jax.Array | int,
    stop: jax.Array,
    step: int,
    body: Callable[[jax.Array, State], State],
    state: State,
) -> State:
    """Run `state = body(first, state)` for `first` in `range(start, stop, step)`.

    `stop` is traced, so the work depends on how many items the text has, though shapes are static.
    """
    return lax.while_loop(
        lambda carry: carry[0] < stop,
        lambda carry: (carry[0] + step, body(*carry)),
        (jnp.asarray(start, jnp.int32), state),
    )[1]
