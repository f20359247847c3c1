"""Walking the graph while keeping track of axes through reshapes, transposes and broadcasts.

A `View` is a value with a layout, which labels its axes. Each axis is a tuple of `Factor`s, major
first: an array of shape `[batch, length, heads * size]` may have the layout `((b,), (t,), (h, d))`.
An axis of size 1 has no factors. A reshape regroups the factors, and splits one if it has to. Two
arrays that have the same factors in the same order line up element by element.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxops.fusion.graph.constants import FLOAT_DTYPES
from jaxops.fusion.graph.dataflow import Node, Size, Value

# The primitives that rearrange or repeat elements without computing anything.
SHAPE_OPS = frozenset({"broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "transpose"})
CAST = "convert_element_type"


class Mismatch(Exception):
    """The graph does not match a pattern. If there is a message, it is reported as a near miss."""


# Layouts


@dataclass(eq=False, slots=True)
class Factor:
    """An axis, or a part of one. Factors are compared by identity.

    Attributes:
        parts: set when a reshape splits it. Every layout that holds it then means these instead.
    """

    size: Size
    parts: tuple["Factor", ...] = ()


Axis = tuple[Factor, ...]
Layout = tuple[Axis, ...]


def new_layout(shape: Iterable[Size]) -> Layout:
    return tuple(() if size == 1 else (Factor(size),) for size in shape)


def leaf_factors(factors: Iterable[Factor]) -> Axis:
    """`factors`, with each one that has been split replaced by its parts."""
    leaves: list[Factor] = []
    for factor in factors:
        if factor.parts:
            leaves += leaf_factors(factor.parts)
        else:
            leaves.append(factor)
    return tuple(leaves)


def all_factors(layout: Iterable[Axis]) -> Axis:
    return leaf_factors(sum(layout, ()))


def common(factors: Iterable[Factor], others: Iterable[Factor]) -> Axis:
    """The `factors` that are also in `others`, in their own order."""
    wanted = leaf_factors(others)
    return tuple(factor for factor in leaf_factors(factors) if factor in wanted)


def without(factors: Iterable[Factor], others: Iterable[Factor]) -> Axis:
    """The `factors` that are not in `others`, in their own order."""
    unwanted = leaf_factors(others)
    return tuple(factor for factor in leaf_factors(factors) if factor not in unwanted)


def size_of(factors: Iterable[Factor]) -> Size:
    return math.prod(factor.size for factor in factors)


def _reshaped_layout(factors: Iterable[Factor], shape: Sequence[Size]) -> Layout:
    """Group `factors` into axes of `shape`. Some reshapes, like `[6, 4]` to `[4, 6]`, mismatch."""
    pending, layout = list(reversed(leaf_factors(factors))), []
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
class Rearrange:
    """A function that takes an array from one layout to another.

    It reshapes to one axis per factor, transposes, broadcasts, and reshapes to the target.
    """

    split_shape: tuple[Size, ...]
    permutation: tuple[int, ...]
    broadcast_dimensions: tuple[int, ...]
    broadcast_shape: tuple[Size, ...]
    shape: tuple[Size, ...]

    @classmethod
    def between(cls, source: Layout, target: Layout, *, broadcasts: bool = False) -> "Rearrange":
        """With `broadcasts`, an axis of `target` that `source` does not vary along gets size 1."""
        present = all_factors(source)
        if broadcasts:
            target = tuple(axis if common(axis, present) else () for axis in target)
        wanted = all_factors(target)
        if without(present, wanted):
            raise Mismatch
        return cls(
            split_shape=tuple(factor.size for factor in present),
            permutation=tuple(present.index(each) for each in wanted if each in present),
            broadcast_dimensions=tuple(i for i, each in enumerate(wanted) if each in present),
            broadcast_shape=tuple(factor.size for factor in wanted),
            shape=tuple(map(size_of, target)),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.permutation != tuple(range(len(self.broadcast_shape))):
            x = lax.transpose(lax.reshape(x, self.split_shape), self.permutation)
            x = lax.broadcast_in_dim(x, self.broadcast_shape, self.broadcast_dimensions)
        return lax.reshape(x, self.shape)


# Views


class View(NamedTuple):
    """A value with labelled axes. It counts as broadcast along any factor that it lacks."""

    value: Value
    layout: Layout

    @classmethod
    def of(cls, value: Value) -> "View":
        return cls(value, new_layout(value.shape))

    @property
    def factors(self) -> Axis:
        return all_factors(self.layout)

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def node(self) -> Node:
        assert self.value.producer is not None
        return self.value.producer

    @property
    def made_by(self) -> str | None:
        """The name of the node that produces it, or None for an input or a constant.

        It is also None for variants that no pattern handles: a node with an `accuracy` or an
        `out_dtype`, and a `select_n` that does not have two cases.
        """
        node = self.value.producer
        if node is None or node.params.get("accuracy") or node.params.get("out_dtype") is not None:
            return None
        return None if node.name == "select_n" and len(node.inputs) != 3 else node.name

    def operands(self) -> list["View"]:
        """The inputs of its node, which must be elementwise."""
        return [self.operand(value) for value in self.node.inputs]

    def operand(self, value: Value) -> "View":
        """A view of `value`, a scalar or an array of the same rank that broadcasts to this one."""
        axes = zip(self.layout, value.shape, strict=False)
        return View(value, tuple(() if size == 1 else axis for axis, size in axes))

    def is_same(self, other: "View") -> bool:
        """Whether both are the same value, lined up in the same way."""
        return self.value is other.value and self.factors == other.factors


def is_float_cast(node: Node) -> bool:
    return node.name == CAST and {node.inputs[0].dtype, node.output.dtype} <= FLOAT_DTYPES


def is_exact_cast(node: Node) -> bool:
    if not is_float_cast(node):
        return False
    before, after = node.inputs[0].dtype, node.output.dtype
    return before == after or before.itemsize < after.itemsize


def source(view: View, *, through: Callable[[Node], bool] | None = None) -> View:
    """Walk back from `view` through shape ops, and through unary nodes that `through` accepts."""
    while (node := view.value.producer) is not None:
        if node.name in SHAPE_OPS:
            try:
                view = View(node.inputs[0], _input_layout(node, view.layout))
            except Mismatch:
                break
        elif through is not None and through(node):
            view = View(node.inputs[0], view.layout)
        else:
            break
    return view


def after_shape_op(view: View, node: Node) -> View:
    """Walk forward from `view` through a shape op. One that repeats elements is a mismatch."""
    if node.name == "transpose":
        return View(node.output, tuple(view.layout[axis] for axis in node.params["permutation"]))
    if node.name == "pvary" or _also_transposes(node):
        raise Mismatch
    return View(node.output, _reshaped_layout(view.factors, node.output.shape))


def reduction_input(view: View, over: Axis) -> View:
    """The input of the reduction that produced `view`, with `over` labelling the reduced axes."""
    axes, (operand,) = sorted(map(int, view.node.params["axes"])), view.node.inputs
    if common(over, view.factors) or 0 in operand.shape:
        raise Mismatch
    layout = list(view.layout)
    reduced = _reshaped_layout(over, [operand.shape[axis] for axis in axes])
    for axis, factors in zip(axes, reduced, strict=True):
        layout.insert(axis, factors)
    return View(operand, tuple(layout))


def nodes_between(
    start: Value, end: Value, stop_at: Iterable[View] = (), *, with_leading_shape_ops: bool = False
) -> list[Node]:
    """The nodes on the paths from `start` to `end` that avoid `stop_at`, in program order.

    By default this leaves out the shape ops and exact casts of `start` itself, because code
    outside the match may use those too.
    """
    first = min(user.index for user in start.users)
    ancestors, pending, stops = set[Node](), [end], {start, *(view.value for view in stop_at)}
    while pending:
        value = pending.pop()
        node = value.producer
        if value in stops or node is None or node.index < first or node in ancestors:
            continue
        ancestors.add(node)
        pending += node.inputs
    nodes, reached, aliases = [], {start}, set() if with_leading_shape_ops else {start}
    for node in sorted(ancestors, key=lambda node: node.index):
        if reached.isdisjoint(node.inputs):
            continue
        reached.update(node.outputs)
        if node.inputs[0] in aliases and (node.name in SHAPE_OPS or is_exact_cast(node)):
            aliases.add(node.output)
        else:
            nodes.append(node)
    return nodes


def _input_layout(node: Node, layout: Layout) -> Layout:
    """The layout of a shape op's input, given that of its output."""
    shape = node.inputs[0].shape
    if node.name == "transpose":
        return tuple(layout[node.params["permutation"].index(axis)] for axis in range(len(shape)))
    if node.name == "broadcast_in_dim" and len(node.inputs) == 1:
        axes = zip(node.params["broadcast_dimensions"], shape, strict=True)
        return tuple(() if size == 1 else layout[axis] for axis, size in axes)
    if _also_transposes(node):
        raise Mismatch
    return _reshaped_layout(all_factors(layout), shape)


def _also_transposes(node: Node) -> bool:
    if node.name == "broadcast_in_dim":
        return list(order := node.params["broadcast_dimensions"]) != sorted(order)
    return node.name == "reshape" and node.params["dimensions"] is not None
