"""A jaxpr as a dataflow graph: each value knows what makes it and what uses it.

Plain `jit` calls are dissolved, because patterns cross them all the time: `jnp.where` is one.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

from jaxops import _jax_compat
from jaxops.fusion.notes import notes_on

# A jitted function of more equations than this that is called repeatedly is taken for a layer. It
# is rewritten once, not once a call, at the price that no pattern crosses its edge.
_LARGEST_HELPER = 64


@dataclass(eq=False, slots=True)
class Value:
    """An array. `known` is its value if that is a literal or a constant of the jaxpr."""

    aval: Any
    producer: "Node | None" = None
    known: Any = None
    users: list["Node"] = field(default_factory=list)
    is_result: bool = False
    folded: Any = ...  # What `constants.uniform` found, once it has looked.

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype


@dataclass(eq=False, slots=True)
class Node:
    """One equation.

    Attributes:
        name: of its primitive; or, for one of JAX's own custom derivatives, of that function.
        traceback: where the user's code asked for it.
        scope: its name stack, with those of the dissolved calls around it.
        within: the function of `jax.nn` that it is part of, if that was a dissolved call.
        index: its place in program order.
        body: for one of JAX's own custom derivatives, its result as computed from `inputs` by nodes
            that are not part of the graph.
    """

    name: str
    equation: Any
    inputs: list[Value]
    traceback: Any
    scope: Any
    within: str | None = None
    outputs: list[Value] = field(default_factory=list)
    index: int = -1
    body: Value | None = None

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def output(self) -> Value:
        return self.outputs[0]


@dataclass(frozen=True)
class Graph:
    """The nodes that a result or an effect needs, in program order."""

    inputs: list[Value]
    nodes: list[Node]
    results: list[Value]

    @classmethod
    def of(cls, jaxpr: Any) -> "Graph":
        inputs = [Value(variable.aval) for variable in opened(jaxpr).invars]
        nodes: list[Node] = []
        results = _expand(jaxpr, inputs, nodes, None)

        for result in results:
            result.is_result = True
        live = []
        for node in reversed(nodes):
            if node.equation.effects or any(out.users or out.is_result for out in node.outputs):
                live.append(node)
                for value in dict.fromkeys(node.inputs):
                    value.users.append(node)
        live.reverse()
        for index, node in enumerate(live):
            node.index = index
        return cls(inputs, live, results)


def opened(jaxpr: Any) -> Any:
    """The jaxpr inside a closed one. Later versions of JAX have only one kind."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """Its own, and those of every jaxpr within it."""
    for equation in opened(jaxpr).eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def is_rewritten(jaxpr: Any) -> bool:
    """Whether this is the body of a function that is fused already."""
    return any(notes_on(equation) for equation in opened(jaxpr).eqns[:1])


def _expand(jaxpr: Any, inputs: Sequence[Value], nodes: list[Node], call: Node | None) -> Any:
    """Append the nodes of `jaxpr` applied to `inputs`, and return its results."""
    inner = opened(jaxpr)
    values = dict(zip(inner.invars, inputs, strict=True))
    for variable, constant in zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True):
        values[variable] = Value(variable.aval, known=constant)

    def read(atom: Any) -> Value:
        return Value(atom.aval, known=atom.val) if isinstance(atom, Literal) else values[atom]

    # JAX traces its own functions once, so their equations point at whoever called them first.
    borrowed = call.traceback if call is not None and _jax_compat.is_defined_by_jax(inner) else None
    within = None if call is None else call.within
    if call is not None and within is None and _jax_compat.is_defined_by_jax_nn(inner):
        within = _jax_compat.function_name(inner)
    calls = collections.Counter(id(equation.params.get("jaxpr")) for equation in inner.eqns)
    for equation in inner.eqns:
        scope = _jax_compat.name_stack(equation)
        node = Node(
            equation.primitive.name,
            equation,
            [read(atom) for atom in equation.invars],
            borrowed or _jax_compat.traceback_of(equation),
            scope if call is None else call.scope + scope,
            within,
        )
        if node.name == "jit" and _dissolves(equation, calls[id(equation.params["jaxpr"])]):
            outputs = _expand(equation.params["jaxpr"], node.inputs, nodes, node)
        else:
            outputs = node.outputs = [Value(variable.aval, node) for variable in equation.outvars]
            nodes.append(node)
            if node.name == "custom_jvp_call":
                _look_inside(node)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in inner.outvars]


def _dissolves(equation: Any, calls: int) -> bool:
    """Whether a `jit` says nothing that its equations do not."""
    params, body = equation.params, opened(equation.params["jaxpr"])
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any((*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"]))
        or any(inner.ctx != equation.ctx for inner in body.eqns[:1])
        or is_rewritten(body)
        or (calls > 1 and _is_large(body))
    )


def _is_large(jaxpr: Any) -> bool:
    return any(itertools.islice(equations_in(jaxpr), _LARGEST_HELPER, None))


def _look_inside(node: Node) -> None:
    """Name a custom derivative that JAX itself defines. One that a user defined stays opaque."""
    function = node.params["call_jaxpr"]
    if len(node.outputs) != 1 or not all(
        map(_jax_compat.is_defined_by_jax, (opened(function), node.params["jvp_jaxpr_fun"]))
    ):
        return
    inside: list[Node] = []
    (body,) = _expand(function, node.inputs, inside, node)
    # A user's rule around one of JAX's functions takes that function's name and address.
    if all(each.equation.primitive is not node.equation.primitive for each in inside):
        node.name, node.body = f"jax.{_jax_compat.function_name(opened(function))}", body
