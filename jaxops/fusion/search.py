"""The checks that every match must pass, whichever pattern proposes it."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxops.fusion.config import FusionConfig
from jaxops.fusion.graph.constants import uniform
from jaxops.fusion.graph.dataflow import Node, Value
from jaxops.fusion.graph.views import CAST, MOVES, Layout, Mismatch, Move, View, is_exact_cast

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


_MAIN_OPERANDS = frozenset({"x", "weight", "query", "key", "value"})


def _describe(value: Value) -> str:
    return f"{value.dtype.name}[{','.join(map(str, value.shape))}]"


def needed_elsewhere(
    value: Value, inside: Container[Node], what: str = "an intermediate value"
) -> str | None:
    """Why `value` must exist even if the nodes `inside` are replaced, or None if it need not."""
    if value.is_result:
        return f"{what}, {_describe(value)}, is needed elsewhere: it is a result"
    for user in value.users:
        if user not in inside:
            by = f"`{user.name}`" + (", which has an effect" if user.equation.effects else "")
            return f"{what}, {_describe(value)}, is needed elsewhere: by {by}"
    return None


@dataclass
class Search:
    """The state of the search in one graph.

    Attributes:
        claimed: the nodes that are in a group.
        pinned: values that a group reads, which no other may swallow.
        seen: nodes that a pattern has dealt with, by the pattern's name.
    """

    config: FusionConfig
    matches: list[Match] = field(default_factory=list)
    claimed: set[Node] = field(default_factory=set)
    pinned: set[Value] = field(default_factory=set)
    seen: set[tuple[str, Node]] = field(default_factory=set)
    _types: dict[Any, Any] = field(default_factory=dict)

    def accept(self, matches: Sequence[Match]) -> None:
        """Take all of these matches, which may share nodes, or raise why none is safe."""
        inside = {node for match in matches for node in match.nodes}
        results = {match.result for match in matches}
        if not self.claimed.isdisjoint(inside):
            raise Mismatch("part of it belongs to another group")
        for match in matches:
            if reason := self.why_beyond_limits(match):
                # One op is no group, nor nearly one.
                raise Mismatch(reason if count_ops(match.nodes) > 1 else "")
            for node in match.nodes:
                if node.equation.ctx != match.anchor.equation.ctx:
                    raise Mismatch("its ops differ in their mesh, metadata or place of execution")
                if node.output not in results and (why := needed_elsewhere(node.output, inside)):
                    raise Mismatch(why)
            for value in match.operands.values():
                if value.producer in inside and value not in results:
                    what = f"an intermediate value, {_describe(value)}"
                    raise Mismatch(f"{what}, is needed elsewhere: as an operand of the op")
            self._check_type(match)
        self.matches += matches
        self.claimed |= inside
        self.pinned.update(value for match in matches for value in match.operands.values())

    def is_free(self, node: Node) -> bool:
        return node not in self.claimed

    def why_beyond_limits(self, match: Match) -> str | None:
        config, ops = self.config, count_ops(match.nodes)
        extra = len(match.operands.keys() - _MAIN_OPERANDS)
        if ops < config.min_ops:
            return f"it has {ops} ops, and min_ops is {config.min_ops}"
        if ops > config.max_ops:
            return f"it has {ops} ops, and max_ops is {config.max_ops}"
        if extra > (most := config.max_extra_operands):
            return f"it has {extra} extra operands, and max_extra_operands is {most}"
        return None

    def _check_type(self, match: Match) -> None:
        """A type holds a sharding and weakness too, and later nodes depend on both."""
        if match.replacement is None:
            return
        computed = (node.output for node in match.nodes)
        for dtype in {value.dtype for value in (*match.operands.values(), *computed)}:
            if jax.dtypes.canonicalize_dtype(dtype) != dtype:
                raise Mismatch(f"it uses {dtype}, but x64 is enabled only within the function")
        types = [value.aval for value in match.operands.values()]
        call = (match.replacement, *types)
        if call not in self._types:
            try:
                with match.anchor.equation.ctx.manager:
                    (self._types[call],) = fused.trace(*call).jaxpr.out_avals
            except NotImplementedError:  # From an implementation that the caller named.
                raise
            except Exception as error:  # JAX's errors about shardings have no public class.
                if all(aval.sharding.mesh.empty for aval in types):
                    raise
                reason = str(error).strip().partition("\n")[0]
                raise Mismatch(
                    f"the op cannot take operands sharded like these: {reason}"
                ) from None
        ours, theirs = self._types[call], match.result.aval
        if _essence(ours) != _essence(theirs):
            raise Mismatch(f"its result is {theirs!r}, and the op's would be {ours!r}")


def _essence(aval: Any) -> Any:
    """A type, whether or not its sharding names a mesh that it makes no use of."""
    return aval.str_short(), aval.weak_type, aval.manual_axis_type


@dataclass(frozen=True)
class Pattern:
    """A kind of group.

    Attributes:
        name: of its switch in `FusionConfig`, and of its near misses.
        anchors: the names of the nodes at which to look for it.
        propose: yields ways to rewrite at a node, best first; or raises `Mismatch`. Each way is a
            list of matches that stand or fall together.
    """

    name: str
    anchors: Container[str]
    propose: Callable[[Node, Search], Iterator[list[Match]]]
