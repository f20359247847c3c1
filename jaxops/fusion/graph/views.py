"""Names for axes that survive reshapes, transposes and broadcasts.

An axis is a product of factors, major first: `[batch, length, heads * size]` may have the layout
`((b,), (t,), (h, d))`. A reshape regroups the factors, and splits one where it must. An axis of
size 1 has none. Two arrays with the same factors in the same order line up element by element.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxops.fusion.graph.constants import FLOATS
from jaxops.fusion.graph.dataflow import Node, Value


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


MOVES = frozenset({"broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "transpose"})
CAST = "convert_element_type"


class View(NamedTuple):
    """A value, with names for its axes. Along a factor that it lacks, it is broadcast."""

    value: Value
    layout: Layout

    @classmethod
    def of(cls, value: Value) -> "View":
        return cls(value, fresh(value.shape))

    @property
    def factors(self) -> Axis:
        return flat(self.layout)

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def node(self) -> Node:
        assert self.value.producer is not None
        return self.value.producer

    @property
    def made_by(self) -> str | None:
        """The name of its node, unless that has an unusual accuracy, dtype or number of cases."""
        node = self.value.producer
        if node is None or node.params.get("accuracy") or node.params.get("out_dtype") is not None:
            return None
        return None if node.name == "select_n" and len(node.inputs) != 3 else node.name

    def operands(self) -> list["View"]:
        """The inputs of its node, which must be elementwise."""
        return [self.operand(value) for value in self.node.inputs]

    def operand(self, value: Value) -> "View":
        """A scalar, or an array of the same rank that broadcasts against this one."""
        sized = zip(self.layout, value.shape, strict=False)
        return View(value, tuple(() if size == 1 else axis for axis, size in sized))

    def is_same(self, other: "View") -> bool:
        return self.value is other.value and self.factors == other.factors


def is_float_cast(node: Node) -> bool:
    return node.name == CAST and node.inputs[0].dtype in FLOATS and node.output.dtype in FLOATS


def is_exact_cast(node: Node) -> bool:
    if not is_float_cast(node):
        return False
    before, after = node.inputs[0].dtype, node.output.dtype
    return before == after or before.itemsize < after.itemsize


def source(view: View, *, through: Callable[[Node], bool] | None = None) -> View:
    """The same elements before any moves, and before the one-input nodes that `through` accepts."""
    while (node := view.value.producer) is not None:
        if node.name in MOVES:
            try:
                view = View(node.inputs[0], _layout_before(node, view.layout))
            except Mismatch:
                break
        elif through is not None and through(node):
            view = View(node.inputs[0], view.layout)
        else:
            break
    return view


def moved(view: View, node: Node) -> View:
    """The result of `node`, a move of `view`. One that repeats elements is a mismatch."""
    if node.name == "transpose":
        return View(node.output, tuple(view.layout[axis] for axis in node.params["permutation"]))
    if node.name == "pvary" or _transposes_too(node):
        raise Mismatch
    return View(node.output, regroup(view.factors, node.output.shape))


def reduced(view: View, over: Axis) -> View:
    """The input of the reduction that made `view`, if the reduced axes are to be called `over`."""
    axes, (operand,) = sorted(map(int, view.node.params["axes"])), view.node.inputs
    if among(over, view.factors) or 0 in operand.shape:
        raise Mismatch
    layout = list(view.layout)
    for axis, factors in zip(axes, regroup(over, [operand.shape[a] for a in axes]), strict=True):
        layout.insert(axis, factors)
    return View(operand, tuple(layout))


def _layout_before(node: Node, layout: Layout) -> Layout:
    shape = node.inputs[0].shape
    if node.name == "transpose":
        return tuple(layout[node.params["permutation"].index(axis)] for axis in range(len(shape)))
    if node.name == "broadcast_in_dim" and len(node.inputs) == 1:
        sized = zip(node.params["broadcast_dimensions"], shape, strict=True)
        return tuple(() if size == 1 else layout[axis] for axis, size in sized)
    if _transposes_too(node):
        raise Mismatch
    return regroup(flat(layout), shape)


def _transposes_too(node: Node) -> bool:
    if node.name == "broadcast_in_dim":
        return list(order := node.params["broadcast_dimensions"]) != sorted(order)
    return node.name == "reshape" and node.params["dimensions"] is not None
