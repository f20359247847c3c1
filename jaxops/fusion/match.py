"""What a pattern finds: some nodes, and what computes the same in their place."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import jax

from jaxops.fusion.axes import Layout, Move
from jaxops.fusion.constants import uniform
from jaxops.fusion.graph import Node, Value
from jaxops.fusion.views import CAST, MOVES, View, is_exact_cast

_FREE = MOVES | {CAST, "stop_gradient"}
_OPS_IN_A_SOFTMAX = 5  # As when it is written out, so that no count depends on JAX's version.


@dataclass(frozen=True)
class Operand:
    """An array that a group reads, and the layout in which its op wants it."""

    view: View
    layout: Layout
    broadcasts: bool = False


@dataclass(frozen=True)
class Replacement:
    """A group as a function of its operands. Layers that are alike share one, and so one trace."""

    compute: Callable[..., jax.Array]
    moves: tuple[tuple[str, Move], ...]
    restore: Move

    def __call__(self, *operands: jax.Array) -> jax.Array:
        named = {name: move(x) for (name, move), x in zip(self.moves, operands, strict=True)}
        return self.restore(self.compute(**named))


@functools.partial(jax.jit, static_argnums=0)
def fused(replacement: Replacement, *operands: jax.Array) -> jax.Array:
    return replacement(*operands)


@dataclass(frozen=True, eq=False)
class Match:
    """A group of nodes.

    Attributes:
        op: the name of the op that replaces them.
        parts: what they do, in words.
        anchor: the node whose source line stands for the group.
        nodes: in program order. The last one makes the group's only result.
        replacement: None if they are left to XLA.
    """

    op: str
    parts: tuple[str, ...]
    anchor: Node
    nodes: list[Node]
    operands: Mapping[str, Value]
    replacement: Replacement | None = None

    @classmethod
    def of(
        cls,
        op: str,
        parts: Iterable[str],
        anchor: Node,
        nodes: Iterable[Node],
        operands: Mapping[str, Operand],
        compute: Callable[..., jax.Array],
        computed: Layout,
        result: View,
    ) -> "Match":
        """`compute`, which must be hashable, takes `operands` and gives `result` as `computed`."""
        moves = tuple(
            (name, Move.between(each.view.layout, each.layout, broadcasts=each.broadcasts))
            for name, each in operands.items()
        )
        return cls(
            op,
            tuple(parts),
            anchor,
            sorted(set(nodes), key=lambda node: node.index),
            {name: each.view.value for name, each in operands.items()},
            Replacement(compute, moves, Move.between(computed, result.layout)),
        )

    @property
    def result(self) -> Value:
        return self.nodes[-1].output


def count_ops(nodes: Iterable[Node]) -> int:
    return sum(
        _OPS_IN_A_SOFTMAX if node.name == "jax._softmax" else node.name not in _FREE
        for node in nodes
        if node.name != "max" or all(uniform(each) != -math.inf for each in node.inputs)
    )


def between(
    start: Value, end: Value, others: Iterable[View] = (), *, keep_moves: bool = False
) -> list[Node]:
    """The nodes on the paths from `start` to `end` that avoid `others`, in program order.

    Those that only move or widen `start` itself are left out, since others may share them.
    """
    first = min(user.index for user in start.users)
    behind, pending, stops = set(), [end], {start, *(other.value for other in others)}
    while pending:
        value = pending.pop()
        node = value.producer
        if value not in stops and node is not None and node.index >= first and node not in behind:
            behind.add(node)
            pending += node.inputs
    nodes, reached, aliases = [], {start}, set() if keep_moves else {start}
    for node in sorted(behind, key=lambda node: node.index):
        if reached.isdisjoint(node.inputs):
            continue
        reached.update(node.outputs)
        if node.inputs[0] in aliases and (node.name in MOVES or is_exact_cast(node)):
            aliases.add(node.output)
        else:
            nodes.append(node)
    return nodes
