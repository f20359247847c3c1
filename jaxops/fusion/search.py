"""What a pattern is, and the search that tries patterns on a graph and keeps the safe matches."""

import collections
import functools
import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from jaxops.fusion.config import FusionConfig
from jaxops.fusion.graph.constants import constant_scalar
from jaxops.fusion.graph.dataflow import Aval, Graph, Node, Value
from jaxops.fusion.graph.views import CAST, SHAPE_OPS, Layout, Mismatch, Rearrange, View

_NOT_ARITHMETIC = SHAPE_OPS | {CAST, "stop_gradient"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Pattern:
    """Everything that `fuse` knows about one kind of group.

    Attributes:
        name: what its near misses are called in `explain`.
        anchors: the names of the nodes at which to look for it.
        propose: called at each anchor that is not yet in a group. It yields proposals, best first,
            or raises `Mismatch`. A proposal is a list of matches to accept or reject together.
        main_operands: the operands that do not count towards `max_extra_operands`.
        is_enabled: reads its switch in `FusionConfig`, if it has one.
        op_counts: by name, the nodes that count as several ops towards `min_ops` and `max_ops`.
        matmul_ops: by name, the ops that it emits in place of a matmul, each with that matmul's
            batch axes. Checkpoint policies such as `dots_saveable` then treat them as matmuls.
    """

    name: str
    anchors: Container[str]
    propose: Callable[[Node, "Search"], Iterator[list["Match"]]]
    main_operands: Collection[str] = ("x",)
    is_enabled: Callable[[FusionConfig], bool] = lambda config: True
    op_counts: Mapping[str, int] = field(default_factory=dict)
    matmul_ops: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def count_ops(self, nodes: Iterable[Node]) -> int:
        return sum(self.op_counts.get(node.name, 1) for node in nodes if _is_arithmetic(node))


def _is_arithmetic(node: Node) -> bool:
    if node.name == "max":  # `x.max(initial=-inf)` ends in one that does nothing.
        return all(constant_scalar(each) != -math.inf for each in node.inputs)
    return node.name not in _NOT_ARITHMETIC


@dataclass(frozen=True)
class Operand:
    """An array that a group reads, and the layout in which the replacement takes it.

    Attributes:
        broadcasts: whether the replacement accepts size 1 for an axis that the array lacks.
    """

    view: View
    layout: Layout
    broadcasts: bool = False


def numbered(prefix: str, arrays: Mapping[str, jax.Array]) -> list[jax.Array]:
    """The operands whose names are `prefix` and a number, such as "bias0" and "bias1"."""
    return [array for name, array in arrays.items() if name.rstrip("0123456789") == prefix]


@dataclass(frozen=True)
class Replacement:
    """A group as a function of its operands. Equal replacements are traced only once."""

    compute: Callable[..., jax.Array | Sequence[jax.Array]]
    rearrange_operands: tuple[tuple[str, Rearrange], ...]
    rearrange_results: tuple[Rearrange, ...]

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        pairs = zip(self.rearrange_operands, operands, strict=True)
        named = {name: rearrange(x) for (name, rearrange), x in pairs}
        results = zip(self.rearrange_results, jax.tree.leaves(self.compute(**named)), strict=True)
        return [rearrange(result) for rearrange, result in results]


@functools.partial(jax.jit, static_argnums=0)
def fused(replacement: Replacement, *operands: jax.Array) -> list[jax.Array]:
    """Call `replacement` through `jit`'s cache. Profiles show this function's name."""
    return replacement(*operands)


@dataclass(frozen=True, eq=False)
class Match:
    """A group of nodes, and what replaces them.

    Attributes:
        op: the name of the op that replaces them.
        parts: what they do, in words, for `explain`.
        anchor: the node whose source line `explain` shows.
        nodes: in program order. The last one produces one of the `results`.
        replacement: None if the group is only reported, and its nodes are left to XLA.
    """

    op: str
    parts: tuple[str, ...]
    anchor: Node
    nodes: list[Node]
    operands: Mapping[str, Value]
    results: tuple[Value, ...]
    replacement: Replacement | None = None

    @classmethod
    def of(
        cls,
        *,
        op: str,
        parts: Iterable[str],
        anchor: Node,
        nodes: Iterable[Node],
        operands: Mapping[str, Operand],
        compute: Callable[..., jax.Array],
        compute_layout: Layout,
        result: View,
    ) -> "Match":
        """A match that replaces `nodes` with `compute(**operands)`.

        Args:
            compute: must be hashable.
            compute_layout: the layout of the array that `compute` returns.
            result: the value that this array replaces.
        """
        return cls.of_several(
            op=op,
            parts=parts,
            anchor=anchor,
            nodes=nodes,
            operands=operands,
            compute=compute,
            results=[(compute_layout, result)],
        )

    @classmethod
    def of_several(
        cls,
        *,
        op: str,
        parts: Iterable[str],
        anchor: Node,
        nodes: Iterable[Node],
        operands: Mapping[str, Operand],
        compute: Callable[..., jax.Array | Sequence[jax.Array]],
        results: Sequence[tuple[Layout, View]],
    ) -> "Match":
        """Like `of`, with a `(compute_layout, result)` for each array that `compute` returns."""
        of_results = tuple(Rearrange.between(layout, view.layout) for layout, view in results)
        of_operands = tuple(
            (name, Rearrange.between(each.view.layout, each.layout, broadcasts=each.broadcasts))
            for name, each in operands.items()
        )
        return cls(
            op,
            tuple(parts),
            anchor,
            sorted(set(nodes), key=lambda node: node.index),
            {name: each.view.value for name, each in operands.items()},
            tuple(view.value for _, view in results),
            Replacement(compute, of_operands, of_results),
        )


class Miss(NamedTuple):
    """A near miss: `pattern` almost matched at `anchor`."""

    pattern: str
    anchor: Node
    reason: str


def find_matches(
    graph: Graph, patterns: Iterable[Pattern], config: FusionConfig
) -> tuple[list[Match], list[Miss]]:
    """The matches and the near misses in a graph, each in program order."""
    search, misses = Search(config), []
    for pattern in patterns:
        if not pattern.is_enabled(config):
            continue
        for node in graph.nodes:
            is_candidate = node.name in pattern.anchors and search.is_free(node)
            if is_candidate and (reason := search.try_pattern(pattern, node)):
                misses.append(Miss(pattern.name, node, reason))
    matches = sorted(search.matches, key=lambda match: match.nodes[-1].index)
    return matches, sorted(misses, key=lambda miss: miss.anchor.index)


class Search:
    """The state of the search in one graph.

    Attributes:
        claimed: the nodes that are in an accepted match.
        operands: the values that accepted matches read. A later match must not remove them.
        visited: the nodes that each pattern has marked as handled, to avoid a second report.
    """

    def __init__(self, config: FusionConfig) -> None:
        self.config = config
        self.matches: list[Match] = []
        self.claimed: set[Node] = set()
        self.operands: set[Value] = set()
        self.visited: dict[Pattern, set[Node]] = collections.defaultdict(set)
        self._result_types: dict[tuple[Replacement | Aval, ...], Sequence[Aval]] = {}

    def is_free(self, node: Node) -> bool:
        return node not in self.claimed

    def try_pattern(self, pattern: Pattern, node: Node) -> str:
        """Accept the first safe proposal at `node`. If there is none, return the last reason."""
        reason = ""
        try:
            for proposal in pattern.propose(node, self):
                try:
                    self._accept(pattern, proposal)
                except Mismatch as mismatch:
                    reason = str(mismatch) or reason
                else:
                    return ""
        except Mismatch as mismatch:
            return str(mismatch) or reason
        return reason

    def why_outside_limits(self, pattern: Pattern, match: Match) -> str | None:
        """Which limit of the `FusionConfig` this match breaks, if any."""
        config, ops = self.config, pattern.count_ops(match.nodes)
        extra = len(match.operands.keys() - pattern.main_operands)
        if ops < config.min_ops:
            return f"it has {ops} ops, and min_ops is {config.min_ops}"
        if ops > config.max_ops:
            return f"it has {ops} ops, and max_ops is {config.max_ops}"
        if extra > (most := config.max_extra_operands):
            return f"it has {extra} extra operands, and max_extra_operands is {most}"
        return None

    def _accept(self, pattern: Pattern, matches: Sequence[Match]) -> None:
        """Accept all of `matches`, which may share nodes, or raise `Mismatch` and accept none."""
        inside = {node for match in matches for node in match.nodes}
        results = {result for match in matches for result in match.results}
        if not self.claimed.isdisjoint(inside):
            raise Mismatch("part of it belongs to another group")
        for match in matches:
            if reason := self.why_outside_limits(pattern, match):
                # A single op, such as a bare matmul, is not worth reporting as a near miss.
                raise Mismatch(reason if pattern.count_ops(match.nodes) > 1 else "")
            for node in match.nodes:
                if node.equation.ctx != match.anchor.equation.ctx:
                    raise Mismatch("its ops differ in their mesh, metadata or place of execution")
                if node.output not in results and (why := why_needed_outside(node.output, inside)):
                    raise Mismatch(why)
            for value in match.operands.values():
                if value.producer in inside and value not in results:
                    what = f"an intermediate value, {_describe(value)}"
                    raise Mismatch(f"{what}, is needed elsewhere: as an operand of the op")
            _check_results_can_wait(match)
            self._check_result_types(match)
        self.matches += matches
        self.claimed |= inside
        self.operands.update(value for match in matches for value in match.operands.values())

    def _check_result_types(self, match: Match) -> None:
        """Later nodes depend on the result's sharding and weak type, besides shape and dtype."""
        if match.replacement is None:
            return
        computed = (node.output for node in match.nodes)
        for dtype in {value.dtype for value in (*match.operands.values(), *computed)}:
            if jax.dtypes.canonicalize_dtype(dtype) != dtype:
                raise Mismatch(f"it uses {dtype}, but x64 is enabled only within the function")
        types = [value.aval for value in match.operands.values()]
        call = (match.replacement, *types)
        if call not in self._result_types:
            try:
                with match.anchor.equation.ctx.manager:
                    self._result_types[call] = fused.trace(*call).jaxpr.out_avals
            except NotImplementedError:  # The implementation that the user asked for refuses it.
                raise
            except Exception as error:  # JAX's errors about shardings have no public class.
                if all(aval.sharding.mesh.empty for aval in types):
                    raise
                reason = str(error).strip().partition("\n")[0]
                raise Mismatch(
                    f"the op cannot take operands sharded like these: {reason}"
                ) from None
        for new, original in zip(self._result_types[call], match.results, strict=True):
            if _comparable_type(new) != _comparable_type(original.aval):
                raise Mismatch(f"its result is {original.aval!r}, and the op's would be {new!r}")


def _check_results_can_wait(match: Match) -> None:
    """All results arrive at the group's last node, so code that read one sooner must run later."""
    delayed, pending, inside = set(match.results), list(match.results), set(match.nodes)
    while pending:
        for user in pending.pop().users:
            if user.index < match.nodes[-1].index and user not in inside:
                if user.equation.effects:
                    raise Mismatch(f"`{user.name}`, which has an effect, needs one result early")
                pending += (each for each in user.outputs if each not in delayed)
                delayed.update(user.outputs)
    if not delayed.isdisjoint(match.operands.values()):
        raise Mismatch("one of its operands is computed from one of its results")


def why_needed_outside(
    value: Value, inside: Container[Node], what: str = "an intermediate value"
) -> str | None:
    """Why `value` is still needed once the nodes `inside` are replaced, or None if it is not."""
    if value.is_result:
        return f"{what}, {_describe(value)}, is needed elsewhere: it is a result"
    for user in value.users:
        if user not in inside:
            by = f"`{user.name}`" + (", which has an effect" if user.equation.effects else "")
            return f"{what}, {_describe(value)}, is needed elsewhere: by {by}"
    return None


def _describe(value: Value) -> str:
    return f"{value.dtype.name}[{','.join(map(str, value.shape))}]"


def _comparable_type(aval: Aval) -> tuple[object, ...]:
    """Unlike `aval` itself, this ignores a mesh that the sharding names but does not use."""
    return aval.str_short(), aval.weak_type, aval.manual_axis_type
