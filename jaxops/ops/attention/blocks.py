"""Cutting a sequence into blocks of one size, without padding it.

The last block is moved back to end where the sequence does. What it then shares with the block
before it counts as hidden.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Carry = TypeVar("Carry")

# The side of a square tile. On a CPU a dozen heads of it stay in the cache, and a small one lets a
# causal mask skip more. On an accelerator each tile costs several launches.
_SIDE_ON_CPU, _SIDE_ELSEWHERE = 256, 1024
_ALIGNMENT = 16  # Blocks are whole vectors long.


@dataclass(frozen=True)
class Block:
    """`size` positions from `start`. A `start` of None means the whole sequence.

    Attributes:
        first_new: where the block before this one ended, if blocks can overlap.
    """

    size: Any
    start: jax.Array | None = None
    first_new: jax.Array | None = None

    def indices(self) -> jax.Array:
        indices = lax.iota(jnp.int32, self.size)
        return indices if self.start is None else indices + self.start

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        """This block of `x`, unless `x` broadcasts along `axis`."""
        if self.start is None or x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(
            x, self.start, self.size, axis, allow_negative_indices=False
        )

    def put(self, x: jax.Array, part: jax.Array, axis: int) -> jax.Array:
        """The inverse of `of`: `x` with `part` in this block's place."""
        if self.start is None or x.shape[axis] == 1:
            return part
        return lax.dynamic_update_slice_in_dim(
            x, part, self.start, axis, allow_negative_indices=False
        )


@dataclass(frozen=True)
class Blocks:
    """A sequence of `length` as `count` blocks of `size`."""

    length: Any
    size: Any
    count: int

    @classmethod
    def of_at_most(cls, size: int, length: int) -> "Blocks":
        """As few blocks as `size` allows, and as small as that many can be."""
        if length <= size:
            return cls(length, length, 1)
        count = -(-length // size)
        even = -(-length // (count * _ALIGNMENT)) * _ALIGNMENT
        return cls(length, even, -(-length // even))

    def __getitem__(self, index: jax.Array) -> Block:
        start = index * self.size
        if self.length % self.size == 0:
            return Block(self.size, start)
        return Block(self.size, jnp.minimum(start, self.length - self.size), first_new=start)

    def ends(self) -> tuple[jax.Array, jax.Array]:
        """The first and the last new position of each block."""
        first = lax.iota(jnp.int32, self.count) * self.size
        return first, jnp.minimum(first + self.size, self.length) - 1

    def stacked(self, x: jax.Array, fill: int) -> jax.Array:
        """`[batch, length]` as `[batch, count, size]`."""
        padding = ((0, 0), (0, self.count * self.size - self.length))
        return jnp.pad(x, padding, constant_values=fill).reshape(-1, self.count, self.size)

    def fold(
        self,
        step: Callable[[Carry, Block, Any], Carry],
        carry: Carry,
        per_block: jax.Array | None,
    ) -> Carry:
        """Thread `carry` through `step(carry, block, per_block[index])`.

        The last block goes first, so that its neighbour overwrites what the two share.
        """
        if self.count == 1:
            return step(carry, Block(self.size), None if per_block is None else per_block[0])

        def body(carry: Carry, numbered: Any) -> tuple[Carry, None]:
            index, entry = numbered
            return step(carry, self[index], entry), None

        return lax.scan(body, carry, (lax.iota(jnp.int32, self.count), per_block), reverse=True)[0]


def cut(queries: Any, keys: Any) -> tuple[Blocks, Blocks]:
    """Blocks of queries and of keys. Short, empty or symbolic sequences make a single tile."""
    side = _SIDE_ON_CPU if jax.default_backend() == "cpu" else _SIDE_ELSEWHERE
    if not (isinstance(queries, int) and isinstance(keys, int)) or queries * keys <= side * side:
        return Blocks(queries, queries, 1), Blocks(keys, keys, 1)
    # Where one sequence is shorter than a side, the other's blocks grow to keep the tile's area.
    return (
        Blocks.of_at_most(side * max(side // keys, 1), queries),
        Blocks.of_at_most(side * max(side // queries, 1), keys),
    )
