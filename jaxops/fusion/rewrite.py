"""Evaluating a jaxpr under a trace, with each match replaced by its op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive

from jaxops import _jax_compat
from jaxops.dispatch import Call, show_to_checkify
from jaxops.fusion import patterns
from jaxops.fusion.config import FusionConfig
from jaxops.fusion.graph.dataflow import Aval, Graph, Node, Value, is_already_fused, open_jaxpr
from jaxops.fusion.graph.parameters import BODIES
from jaxops.fusion.notes import Note
from jaxops.fusion.report import Report
from jaxops.fusion.search import Match, find_matches, fused


def evaluate_fused(
    jaxpr: ClosedJaxpr, arguments: Sequence[jax.Array], config: FusionConfig
) -> list[jax.Array]:
    """The results of `jaxpr`. The equations that this traces carry notes for `explain`."""
    rewriter = _Rewriter(config)
    with jax.named_scope(Note("fuse", rewriter.report)):
        return rewriter.run(jaxpr, *arguments)


class _Rewriter:
    def __init__(self, config: FusionConfig) -> None:
        self.config = config
        self.report = Report()
        self._rewritten_bodies: dict[Jaxpr | ClosedJaxpr, Jaxpr | ClosedJaxpr] = {}
        self._match_count = 0

    def run(
        self, jaxpr: Jaxpr | ClosedJaxpr, *arguments: jax.Array, title: str = ""
    ) -> list[jax.Array]:
        graph = Graph.of(jaxpr)
        matches, misses = find_matches(graph, patterns.PATTERNS, self.config)
        notes = self.report.add(title, graph, matches, misses)
        self._match_count += len(matches)
        note_of = {node: notes[match] for match in matches for node in match.nodes}

        arrays = dict(zip(graph.inputs, arguments, strict=True))

        def read(value: Value) -> jax.Array:
            return arrays[value] if value.constant is None else value.constant

        for step in _schedule(graph, matches):
            node = step.anchor if isinstance(step, Match) else step
            scope = node.scope
            if isinstance(step, Match):
                scope = scope.extend(notes[step])
            elif node in note_of:
                scope = scope.extend(note_of[node])
            with _jax_compat.tracing_as(node.traceback, scope), node.equation.ctx.manager:
                if isinstance(step, Match):
                    outputs = fused(step.replacement, *map(read, _inputs_of(step)))
                else:
                    outputs = self._bind(node, [read(value) for value in node.inputs])
                arrays.update(zip(_outputs_of(step), outputs, strict=True))
        return [read(value) for value in graph.results]

    def _bind(self, node: Node, inputs: list[jax.Array]) -> Sequence[jax.Array]:
        primitive, params = node.equation.primitive, node.params
        if node.name == "shard_map":
            return self._shard_map(params, inputs)
        if name := BODIES.get(node.name):
            body, rewrite = params[name], functools.partial(self._rewrite_body, title=node.name)
            rewritten = tuple(map(rewrite, body)) if isinstance(body, tuple) else rewrite(body)
            params = params | {name: rewritten}
            if params.get("policy"):
                params["policy"] = functools.partial(_apply_checkpoint_policy, params["policy"])
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
        if isinstance(params.get("call"), Call):  # The graph has dropped the dead code for this.
            return show_to_checkify(tuple(outputs))
        return outputs if primitive.multiple_results else [outputs]

    def _rewrite_body(self, jaxpr: Jaxpr | ClosedJaxpr, title: str) -> Jaxpr | ClosedJaxpr:
        """A nested jaxpr with its matches replaced, or the same object if it has none."""
        types = [variable.aval for variable in open_jaxpr(jaxpr).invars]
        if is_already_fused(jaxpr) or not all(isinstance(t, jax.core.ShapedArray) for t in types):
            return jaxpr
        if jaxpr not in self._rewritten_bodies:
            before = self._match_count
            # The body of a `checkpoint` cannot have constants, so an inner `jit` holds them.
            body = jax.jit(functools.partial(self.run, jaxpr, title=title), keep_unused=True)
            closed = jax.make_jaxpr(lambda *arguments: body(*arguments))(*types)
            rewritten = closed if isinstance(jaxpr, ClosedJaxpr) else closed.jaxpr
            self._rewritten_bodies[jaxpr] = rewritten if self._match_count > before else jaxpr
        self._match_count += self._rewritten_bodies[jaxpr] is not jaxpr
        return self._rewritten_bodies[jaxpr]

    def _shard_map(self, params: dict[str, Any], inputs: list[jax.Array]) -> Sequence[jax.Array]:
        """Calls `jax.shard_map` again, since its body must be traced with the manual mesh axes."""
        return jax.shard_map(
            lambda *shards: tuple(self.run(params["jaxpr"], *shards, title="shard_map")),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*inputs)


def _apply_checkpoint_policy(
    policy: Callable[..., object], primitive: Primitive, *types: Aval, **params: Any
) -> object:
    """Call `policy`, showing it a `dot_general` in place of an op that replaced a matmul."""
    call = params.get("call")
    batch_axes = {op: axes for each in patterns.PATTERNS for op, axes in each.matmul_ops.items()}
    if isinstance(call, Call) and call.op.name in batch_axes:
        batch = batch_axes[call.op.name]
        params = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
        params["dimension_numbers"] = (((types[0].ndim - 1,), (len(batch),)), (batch, batch))
        primitive, types = jax.lax.dot_general_p, types[:2]
    return policy(primitive, *types, **params)


def _schedule(graph: Graph, matches: Sequence[Match]) -> list[Node | Match]:
    """The nodes and matches to evaluate, in order. A match takes the place of its last node."""
    ending_at = {match.nodes[-1]: match for match in matches if match.replacement is not None}
    replaced = {result.producer for match in ending_at.values() for result in match.results}
    needed = set(graph.results)
    steps: list[Node | Match] = []
    for node in reversed(graph.nodes):
        if node in replaced and node not in ending_at:
            continue
        if node.equation.effects or not needed.isdisjoint(node.outputs):
            steps.append(ending_at.get(node, node))
            needed.update(_inputs_of(steps[-1]))
    return _after_their_inputs(steps[::-1])


def _after_their_inputs(steps: Sequence[Node | Match]) -> list[Node | Match]:
    """`steps`, with those delayed that read a result of a match before its last node."""
    missing = {value for step in steps for value in _outputs_of(step)}
    ordered: list[Node | Match] = []
    waiting: list[Node | Match] = []
    for step in steps:
        waiting.append(step)
        while ready := next((s for s in waiting if missing.isdisjoint(_inputs_of(s))), None):
            waiting.remove(ready)
            ordered.append(ready)
            missing.difference_update(_outputs_of(ready))
    return ordered


def _inputs_of(step: Node | Match) -> Sequence[Value]:
    return list(step.operands.values()) if isinstance(step, Match) else step.inputs


def _outputs_of(step: Node | Match) -> Sequence[Value]:
    return step.results if isinstance(step, Match) else step.outputs
