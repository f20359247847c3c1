"""Loops over tiles of the logits, which visit only the rows that are kept."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")
Index = jax.Array | np.int32
Step = Callable[[Index, int, T], T]  # `(a tile's start, its size, carry) -> carry`


@dataclass(frozen=True)
class Tiling:
    """The sizes of a tile of logits.

    Attributes:
        rows: a multiple of `last_rows`.
        last_rows: the height of the tiles that take the kept rows left over by those of `rows`.
        columns: the width of every tile but the last.
        differentiable: visit every row, because reverse mode needs trip counts that are static.
        on_cpu: multiply in the dtype that this machine's processor is fastest in.
    """

    rows: int
    last_rows: int
    columns: int
    differentiable: bool = False
    on_cpu: bool = False


# A CPU's tile stays near its cache. An accelerator's is large enough to hide the launches and the
# loops' waits for the host, and its float32 logits take 67 MB.
CPU = Tiling(rows=1024, last_rows=128, columns=1024, on_cpu=True)
ACCELERATOR = Tiling(rows=4096, last_rows=1024, columns=4096)
DIFFERENTIABLE = Tiling(rows=1024, last_rows=1024, columns=2048, differentiable=True)


def take(array: jax.Array, start: Index, size: int, axis: int = 0) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def put(array: jax.Array, part: jax.Array, start: Index, axis: int = 0) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(
        array, part, start, axis, allow_negative_indices=False
    )


def add(array: jax.Array, part: jax.Array, start: Index) -> jax.Array:
    return put(array, take(array, start, len(part)) + part, start)


def over_columns(tiling: Tiling, columns: int, step: Step[T], carry: T) -> T:
    whole, rest = divmod(columns, tiling.columns)
    if whole:
        carry = _loop(tiling, 0, whole, tiling.columns, step, carry)
    return step(np.int32(columns - rest), rest, carry) if rest else carry


class KeptRows:
    """The rows that `keep` selects, moved to the front of one axis, padded to whole tiles."""

    def __init__(self, tiling: Tiling, keep: jax.Array) -> None:
        self._tiling, self._shape = tiling, keep.shape
        rows = math.prod(keep.shape)
        is_symbolic = jax.export.is_symbolic_dim(rows)
        self._small = tiling.last_rows if is_symbolic else min(tiling.last_rows, max(rows, 1))
        self._tiles = (rows + self._small - 1) // self._small
        self.size = self._tiles * self._small
        self._large = self._small if is_symbolic else min(tiling.rows, self.size)

        keep = keep.reshape(rows)
        self._count = keep.sum(dtype=np.int32)
        # Both maps point past the end where there is no row, so a gather fills those places.
        beyond = np.iinfo(np.int32).max
        self._places = jnp.where(keep, jnp.cumsum(keep, dtype=np.int32) - 1, beyond)
        nowhere = jnp.full(self.size, beyond, np.int32)
        self._sources = nowhere.at[self._places].set(jnp.arange(rows, dtype=np.int32), mode="drop")

    def pack(self, array: jax.Array, fill: float = 0) -> jax.Array:
        """`[..., *rest]` to `[size, *rest]`. Nothing of a row that is left out is copied."""
        flat = array.reshape(math.prod(self._shape), *array.shape[len(self._shape) :])
        return jnp.take(flat, self._sources, axis=0, mode="fill", fill_value=fill)

    def unpack(self, packed: jax.Array) -> jax.Array:
        """The inverse of `pack`, with zeros in the rows that are left out."""
        flat = jnp.take(packed, self._places, axis=0, mode="fill", fill_value=0)
        return flat.reshape(*self._shape, *packed.shape[1:])

    def loop(self, step: Step[T], carry: T) -> T:
        """`step` on tiles that cover the kept rows, and less than one small tile more."""
        tiling, small, large = self._tiling, self._small, self._large
        if not jax.export.is_symbolic_dim(self.size) and self.size == 0:
            return carry
        if tiling.differentiable:
            return _loop(tiling, 0, self._tiles, small, step, carry)
        done: int | jax.Array = 0
        needed = (self._count + (small - 1)) // small
        if large > small:
            count = needed // (large // small)
            carry = _loop(tiling, 0, count, large, step, carry)
            done = count * (large // small)
        return _loop(tiling, done, needed, small, step, carry)


def _loop(
    tiling: Tiling, first: int | jax.Array, end: int | jax.Array, size: int, step: Step[T], carry: T
) -> T:
    def body(index: jax.Array, carry: T) -> T:
        return step(index * size, size, carry)

    if not tiling.differentiable:
        as_index = functools.partial(jnp.asarray, dtype=np.int32)
        return jax.lax.fori_loop(as_index(first), as_index(end), body, carry)
    # Without the checkpoint, reverse mode would save every tile, and so all the logits.
    recomputed = jax.checkpoint(body, prevent_cse=False)
    indices = jnp.arange(first, end, dtype=np.int32)
    return jax.lax.scan(lambda carry, index: (recomputed(index, carry), None), carry, indices)[0]
