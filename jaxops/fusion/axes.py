"""Names for axes that survive reshapes, transposes and broadcasts.

An axis is a product of factors, major first: `[batch, length, heads * size]` may have the layout
`((b,), (t,), (h, d))`. A reshape regroups the factors, and splits one where it must. An axis of
size 1 has none. Two arrays with the same factors in the same order line up element by element.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax


class Mismatch(Exception):
    """The graph is not the pattern. With a reason it is a near miss, which is reported."""


@dataclass(eq=False, slots=True)
class Factor:
    """Part of an axis. Once split, it stands for its `parts` in every layout that has it."""

    size: Any
    parts: tuple["Factor", ...] = ()


Axis = tuple[Factor, ...]
Layout = tuple[Axis, ...]


def fresh(shape: Iterable[Any]) -> Layout:
    return tuple(() if size == 1 else (Factor(size),) for size in shape)


def leaves(factors: Iterable[Factor]) -> Axis:
    """The factors as they are now, after any splits."""
    found: list[Factor] = []
    for factor in factors:
        if factor.parts:
            found += leaves(factor.parts)
        else:
            found.append(factor)
    return tuple(found)


def flat(layout: Iterable[Axis]) -> Axis:
    return leaves(sum(layout, ()))


def among(factors: Iterable[Factor], others: Iterable[Factor]) -> Axis:
    wanted = leaves(others)
    return tuple(factor for factor in leaves(factors) if factor in wanted)


def without(factors: Iterable[Factor], others: Iterable[Factor]) -> Axis:
    unwanted = leaves(others)
    return tuple(factor for factor in leaves(factors) if factor not in unwanted)


def size_of(factors: Iterable[Factor]) -> Any:
    return math.prod(factor.size for factor in factors)


def regroup(factors: Iterable[Factor], shape: Sequence[Any]) -> Layout:
    """The layout after a reshape. From `[6, 4]` to `[4, 6]` there is none, which is a mismatch."""
    pending, layout = list(reversed(leaves(factors))), []
    for size in shape:
        axis = []
        while size != 1:
            if not pending:
                raise Mismatch
            factor = pending.pop()
            if size % factor.size != 0:
                if factor.size % size != 0:
                    raise Mismatch
                factor.parts = Factor(size), Factor(factor.size // size)
                factor, minor = factor.parts
                pending.append(minor)
            size //= factor.size
            axis.append(factor)
        layout.append(tuple(axis))
    if pending:
        raise Mismatch
    return tuple(layout)


@dataclass(frozen=True)
class Move:
    """Takes an array from one layout to another: split, transpose, broadcast, merge."""

    split: tuple[Any, ...]
    permutation: tuple[int, ...]
    positions: tuple[int, ...]
    broadcast: tuple[Any, ...]
    shape: tuple[Any, ...]

    @classmethod
    def between(cls, source: Layout, target: Layout, *, broadcasts: bool = False) -> "Move":
        """If the result `broadcasts`, an axis along which it does not vary gets size 1."""
        present = flat(source)
        if broadcasts:
            target = tuple(axis if among(axis, present) else () for axis in target)
        wanted = flat(target)
        if without(present, wanted):
            raise Mismatch
        return cls(
            split=tuple(factor.size for factor in present),
            permutation=tuple(present.index(each) for each in wanted if each in present),
            positions=tuple(index for index, each in enumerate(wanted) if each in present),
            broadcast=tuple(factor.size for factor in wanted),
            shape=tuple(map(size_of, target)),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.permutation != tuple(range(len(self.broadcast))):
            x = lax.transpose(lax.reshape(x, self.split), self.permutation)
            x = lax.broadcast_in_dim(x, self.broadcast, self.positions)
        return lax.reshape(x, self.shape)
