"""Running a jaxpr, under a trace, with its groups replaced and all else as it was."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxops import _jax_compat
from jaxops.dispatch import Call
from jaxops.fusion import patterns, report
from jaxops.fusion.config import FusionConfig
from jaxops.fusion.graph.dataflow import Graph, Node, Value, is_rewritten, opened
from jaxops.fusion.notes import Note
from jaxops.fusion.search import Match, fused

# The parameters that hold the jaxprs of each primitive that is searched inside.
_BODIES = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("body_jaxpr",),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "checkpoint": ("jaxpr",),
}
# Of the matmul that each op stands for.
_BATCH_AXES = {"linear": (), "layer_norm_linear": (), "rms_norm_linear": (), "attention": (0,)}


def run(jaxpr: Any, arguments: Sequence[Any], config: FusionConfig) -> list[Any]:
    """The results of `jaxpr`. The equations that this makes carry what `explain` needs."""
    rewriter = _Rewriter(config)
    with jax.named_scope(Note("fuse", rewriter.report)):
        return rewriter.run(jaxpr, *arguments)


class _Rewriter:
    def __init__(self, config: FusionConfig) -> None:
        self.config = config
        self.report = report.Report()
        self._bodies: dict[Any, Any] = {}
        self._groups = 0

    def run(self, jaxpr: Any, *arguments: Any, title: str = "") -> list[Any]:
        graph = Graph.of(jaxpr)
        matches, misses = patterns.search(graph, self.config)
        notes = self.report.add(title, graph, matches, misses)
        self._groups += len(matches)
        note_of = {node: notes[match] for match in matches for node in match.nodes}

        arrays = dict(zip(graph.inputs, arguments, strict=True))

        def read(value: Value) -> Any:
            return arrays[value] if value.known is None else value.known

        for step in _schedule(graph, matches):
            node = step.anchor if isinstance(step, Match) else step
            scope = node.scope
            if isinstance(step, Match):
                scope = scope.extend(notes[step])
            elif node in note_of:
                scope = scope.extend(note_of[node])
            with _jax_compat.tracing_as(node.traceback, scope), node.equation.ctx.manager:
                if isinstance(step, Match):
                    arrays[step.result] = fused(
                        step.replacement, *map(read, step.operands.values())
                    )
                else:
                    outputs = self._bind(node, [read(value) for value in node.inputs])
                    arrays.update(zip(node.outputs, outputs, strict=True))
        return [read(value) for value in graph.results]

    def _bind(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        primitive, params = node.equation.primitive, node.params
        if node.name == "shard_map":
            return self._shard_map(params, inputs)
        for name in _BODIES.get(node.name, ()):
            rewritten = functools.partial(self._body, title=node.name)
            body = params[name]
            params = params | {
                name: tuple(map(rewritten, body)) if isinstance(body, tuple) else rewritten(body)
            }
        if node.name in _BODIES and params.get("policy"):
            params = params | {"policy": functools.partial(_saveable, params["policy"])}
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return outputs if primitive.multiple_results else [outputs]

    def _body(self, jaxpr: Any, title: str) -> Any:
        """An inner jaxpr with its groups replaced, or the same one if it has none."""
        types = [variable.aval for variable in opened(jaxpr).invars]
        if is_rewritten(jaxpr) or not all(isinstance(t, jax.core.ShapedArray) for t in types):
            return jaxpr
        if jaxpr not in self._bodies:
            before = self._groups
            # The `jit` keeps constants to itself: the body of a `checkpoint` may have none.
            body = jax.jit(functools.partial(self.run, jaxpr, title=title), keep_unused=True)
            closed = jax.make_jaxpr(lambda *arguments: body(*arguments))(*types)
            rewritten = closed if isinstance(jaxpr, ClosedJaxpr) else closed.jaxpr
            self._bodies[jaxpr] = rewritten if self._groups > before else jaxpr
        self._groups += self._bodies[jaxpr] is not jaxpr
        return self._bodies[jaxpr]

    def _shard_map(self, params: dict[str, Any], inputs: list[Any]) -> Sequence[Any]:
        """Only `shard_map` itself can set up the context that its body is traced in."""
        return jax.shard_map(
            lambda *shards: tuple(self.run(params["jaxpr"], *shards, title="shard_map")),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*inputs)


def _saveable(policy: Any, primitive: Any, *types: Any, **params: Any) -> Any:
    """A checkpoint policy that saves matmuls goes on saving them, now that they are within ops."""
    call = params.get("call")
    if isinstance(call, Call) and call.op.name in _BATCH_AXES:
        batch = _BATCH_AXES[call.op.name]
        params = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
        params["dimension_numbers"] = (((types[0].ndim - 1,), (len(batch),)), (batch, batch))
        primitive, types = jax.lax.dot_general_p, types[:2]
    return policy(primitive, *types, **params)


def _schedule(graph: Graph, matches: Sequence[Match]) -> list[Node | Match]:
    """What the results and the effects still need, in order. A group runs where it ended."""
    ending_at = {match.nodes[-1]: match for match in matches if match.replacement is not None}
    needed = set(graph.results)
    steps: list[Node | Match] = []
    for node in reversed(graph.nodes):
        if node.equation.effects or not needed.isdisjoint(node.outputs):
            match = ending_at.get(node)
            steps.append(match or node)
            needed.update(match.operands.values() if match else node.inputs)
    return steps[::-1]
