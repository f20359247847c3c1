"""Indexing, and loops over chunks, in the forms that XLA compiles well."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.struct import Array

State = TypeVar("State")

MARGIN = 32
_on_cpu = ContextVar("on_cpu", default=True)


@contextlib.contextmanager
def schedule_for(platform: str) -> Iterator[None]:
    """Trace in the forms that suit `platform`. Every form is right on every platform."""
    token = _on_cpu.set(platform == "cpu")
    try:
        yield
    finally:
        _on_cpu.reset(token)


def on_cpu() -> bool:
    """Whether loops are cheap and width is dear. On an accelerator it is the other way round."""
    return _on_cpu.get()


def lane_count(size: int, *, share: int, most_on_cpu: int = 256) -> int:
    """How many items a chunk holds, for a stream of `size` bytes.

    A CPU wants chunks that stay in its cache. On an accelerator each round of a loop costs
    launches and a sync, so one chunk holds all that ordinary text needs: an item in `share` bytes.
    """
    wanted = max(size // share, 8)
    return min(most_on_cpu, wanted) if on_cpu() else wanted


def take(table: Array, indices: Any) -> jax.Array:
    """`table[indices]` on the first axis. An index out of range reads some entry, harmlessly."""
    if jnp.ndim(indices) == 0:
        return lax.dynamic_index_in_dim(table, _unsigned(indices), keepdims=False)
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(array: jax.Array, indices: Any, values: Any, where: jax.Array | None = None) -> jax.Array:
    """`array[indices] = values` on the first axis, for the entries that `where` picks.

    Of several indices, those out of range are dropped. A single one writes the last entry instead.
    """
    if jnp.ndim(indices) == 0:
        values = jnp.asarray(values, array.dtype)
        if where is not None:
            values = jnp.where(where, values, once(take(array, indices)))
        return write_chunk(array, indices, values[None])
    if where is not None:
        indices = jnp.where(where, indices, -1)
    return array.at[indices].set(values, mode="drop", wrap_negative_indices=False)


def read_chunk(array: Array, first: jax.Array | int, size: int) -> jax.Array:
    """`array[first : first + size]`, which must lie inside it."""
    return lax.dynamic_slice_in_dim(array, _unsigned(first), size)


def write_chunk(array: jax.Array, first: jax.Array, values: jax.Array) -> jax.Array:
    """`array[first : first + len(values)] = values`, which must lie inside it."""
    return lax.dynamic_update_slice_in_dim(array, values, _unsigned(first), 0)


def _unsigned(index: Any) -> jax.Array:
    """XLA clamps every index. An unsigned one has just one bound to check."""
    return lax.convert_element_type(index, jnp.uint32)


def once(values: State) -> State:
    """Compute `values` here. XLA would otherwise do so again inside each op that uses them."""
    if on_cpu() and jax.__version_info__ < (0, 11):
        # This XLA:CPU drops barriers before it fuses, but it cannot fuse across a conditional.
        opaque = lax.optimization_barrier(True)
        return lax.cond(opaque, lambda same: same, lax.optimization_barrier, values)
    return lax.optimization_barrier(values)


def with_margins(array: jax.Array, fill: Any) -> jax.Array:
    """`array` between two stretches of `MARGIN` entries."""
    # XLA:CPU vectorises neither `pad` nor a margin of odd size.
    margin = jnp.full(MARGIN, fill, array.dtype)
    return once(jnp.concatenate([margin, array, margin]))


def neighbours(array: jax.Array, fill: Any) -> Callable[[int], jax.Array]:
    """A function from a small `k` to `array[i + k]` for all `i`; `fill` outside."""
    padded = with_margins(array, fill)
    return lambda k: lax.slice_in_dim(padded, MARGIN + k, MARGIN + k + array.shape[0])


def fold(combine: Callable[[Any, Any], Any], array: jax.Array) -> jax.Array:
    """Reduce a first axis of 2 ** n entries by halves, which XLA:CPU does without branches."""
    while len(array) > 1:
        array = combine(*jnp.split(array, 2))
    return array[0]


def any_true(mask: jax.Array) -> jax.Array:
    """`mask.any()` over a stream, in a form that XLA:CPU compiles ten times as fast."""
    if not on_cpu():
        return mask.any()
    folded = once(fold(lax.bitwise_or, mask.reshape(math.gcd(mask.size, 16), -1)))
    return folded.astype(jnp.uint8).reshape(-1, math.gcd(folded.size, 1024)).max(axis=0).max() > 0


def indices(size: int) -> jax.Array:
    """`0, 1, ..., size - 1` in int32."""
    return lax.iota(jnp.int32, size)


def for_chunks(
    start: jax.Array | int,
    stop: jax.Array,
    lanes: int,
    body: Callable[[jax.Array, State], State],
    state: State,
) -> State:
    """Run `body(first, state)` for `first` in `range(start, stop, lanes)`.

    Shapes are static, so this is how work follows the number of items that the text really has.
    """
    return lax.while_loop(
        lambda carry: carry[0] < stop,
        lambda carry: (carry[0] + lanes, body(*carry)),
        (jnp.asarray(start, jnp.int32), state),
    )[1]
