"""A user's own derivative is kept, so nothing within it is rewritten. This only reports that."""

from collections.abc import Iterator

from jaxops import _jax_compat
from jaxops.fusion.graph.dataflow import Node, equations_in, opened
from jaxops.fusion.graph.views import Mismatch
from jaxops.fusion.patterns.matmul import DOT
from jaxops.fusion.search import Match, Pattern, Search


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    body = opened(node.params["call_jaxpr"])
    if any(equation.primitive.name in (DOT, "reduce_max") for equation in equations_in(body)):
        name = _jax_compat.function_name(body)
        raise Mismatch(f"`{name}` has a derivative of its own, which is kept")
    return iter(())


CUSTOM_DERIVATIVE = Pattern("custom_derivative", ("custom_jvp_call", "custom_vjp_call"), _propose)
