"""A jaxpr as a dataflow graph: each value knows its producer and its users.

Plain `jit` calls are inlined, because patterns cross them all the time: `jnp.where` is one.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxops import _jax_compat
from jaxops.fusion.graph.parameters import recognised_name
from jaxops.fusion.notes import notes_on

# JAX has no public types for these.
Aval: TypeAlias = Any  # The type of an array, a `jax.Ref` or a token.
Size: TypeAlias = Any  # An integer, or a symbolic dimension under `jax.export`.
Traceback: TypeAlias = Any
NameStack: TypeAlias = Any

# A jitted function that has more equations than this and is called several times is probably a
# layer, and is not inlined. It is then rewritten only once, but no pattern crosses its boundary.
_MAX_INLINED_EQUATIONS = 64


@dataclass(eq=False, slots=True)
class Value:
    """An array in the graph.

    Attributes:
        producer: None for an input or a constant.
        constant: the contents of a literal or of a constant of the jaxpr, and otherwise None.
        is_result: whether the graph returns it.
        cached_scalar: the result of `constants.constant_scalar`, or `...` until that is called.
    """

    aval: Aval
    producer: "Node | None" = None
    constant: Any = None
    users: list["Node"] = field(default_factory=list)
    is_result: bool = False
    cached_scalar: np.generic | EllipsisType | None = ...

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype


@dataclass(eq=False, slots=True)
class Node:
    """One equation.

    Attributes:
        name: the name of its primitive. A `custom_jvp` function that JAX itself defines is named
            after the function instead, as in "jax.relu".
        traceback: where the user's code called it.
        scope: its name stack, including those of the inlined calls around it.
        nn_function: the name of the inlined `jax.nn` function that it came from, if any.
        index: its position in program order.
        inner_result: for one of JAX's `custom_jvp` functions, the result of the function's body.
            Patterns can walk back from it to `inputs`, through nodes that are not in the graph.
    """

    name: str
    equation: JaxprEqn
    inputs: list[Value]
    traceback: Traceback
    scope: NameStack
    nn_function: str | None = None
    outputs: list[Value] = field(default_factory=list)
    index: int = -1
    inner_result: Value | None = None

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def output(self) -> Value:
        return self.outputs[0]


@dataclass(frozen=True)
class Graph:
    """The nodes of a jaxpr in program order, without dead code."""

    inputs: list[Value]
    nodes: list[Node]
    results: list[Value]

    @classmethod
    def of(cls, jaxpr: Jaxpr | ClosedJaxpr) -> "Graph":
        inputs = [Value(variable.aval) for variable in open_jaxpr(jaxpr).invars]
        nodes: list[Node] = []
        results = _inline(jaxpr, inputs, nodes, None)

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


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """The `Jaxpr` inside a `ClosedJaxpr`. In later versions of JAX the two are one class."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def all_equations(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """The equations of `jaxpr` and of every jaxpr nested in it."""
    for equation in open_jaxpr(jaxpr).eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from all_equations(inner)


def is_already_fused(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    return any(notes_on(equation) for equation in open_jaxpr(jaxpr).eqns[:1])


def _inline(
    jaxpr: Jaxpr | ClosedJaxpr, inputs: Sequence[Value], nodes: list[Node], call: Node | None
) -> list[Value]:
    """Append the nodes of `jaxpr` applied to `inputs`, and return its results.

    `call` is the node whose body `jaxpr` is, or None for the whole function.
    """
    body = open_jaxpr(jaxpr)
    values = dict(zip(body.invars, inputs, strict=True))
    for variable, constant in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
        values[variable] = Value(variable.aval, constant=constant)

    def read(atom: Var | Literal) -> Value:
        return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else values[atom]

    call_site = nn_function = None
    if call is not None:
        # JAX caches the traces of its own functions, so their equations point at the first caller.
        call_site = call.traceback if _jax_compat.is_defined_by_jax(body) else None
        nn_function = call.nn_function
        if nn_function is None and _jax_compat.is_defined_by_jax_nn(body):
            nn_function = _jax_compat.function_name(body)
    call_counts = collections.Counter(id(equation.params.get("jaxpr")) for equation in body.eqns)
    for equation in body.eqns:
        scope = _jax_compat.name_stack(equation)
        node = Node(
            recognised_name(equation),
            equation,
            [read(atom) for atom in equation.invars],
            call_site or _jax_compat.traceback_of(equation),
            scope if call is None else call.scope + scope,
            nn_function,
        )
        if node.name == "jit" and _should_inline(equation, call_counts[id(node.params["jaxpr"])]):
            outputs = _inline(node.params["jaxpr"], node.inputs, nodes, node)
        else:
            outputs = node.outputs = [Value(variable.aval, node) for variable in equation.outvars]
            nodes.append(node)
            if node.name == "custom_jvp_call":
                _identify_custom_jvp(node)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in body.outvars]


def _should_inline(jit: JaxprEqn, call_count: int) -> bool:
    """False for a `jit` with settings that inlining would lose, and for a repeated layer."""
    params, body = jit.params, open_jaxpr(jit.params["jaxpr"])
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any((*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"]))
        or any(first.ctx != jit.ctx for first in body.eqns[:1])
        or is_already_fused(body)
        or (call_count > 1 and _is_large(body))
    )


def _is_large(jaxpr: Jaxpr) -> bool:
    return any(itertools.islice(all_equations(jaxpr), _MAX_INLINED_EQUATIONS, None))


def _identify_custom_jvp(node: Node) -> None:
    """Set `name` and `inner_result` if JAX defines this `custom_jvp`. A user's stays opaque."""
    jaxpr, rule = node.params["call_jaxpr"], node.params["jvp_jaxpr_fun"]
    function = open_jaxpr(jaxpr)
    if len(node.outputs) != 1 or not all(map(_jax_compat.is_defined_by_jax, (function, rule))):
        return
    inner_nodes: list[Node] = []
    (result,) = _inline(jaxpr, node.inputs, inner_nodes, node)
    # A user's `custom_jvp(jax.nn.relu)` inherits relu's name and file, but has relu's own inside.
    if all(inner.equation.primitive is not node.equation.primitive for inner in inner_nodes):
        node.name, node.inner_result = f"jax.{_jax_compat.function_name(function)}", result
