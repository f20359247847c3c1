"""Reports a near miss for a matmul or a softmax inside a user's `custom_jvp` or `custom_vjp`.

`fuse` keeps such a function as it is, so this pattern never matches.
"""

from collections.abc import Iterator

from jaxops import _jax_compat
from jaxops.fusion.graph.dataflow import Node, all_equations, open_jaxpr
from jaxops.fusion.graph.views import Mismatch
from jaxops.fusion.patterns.matmul import DOT
from jaxops.fusion.search import Match, Pattern, Search


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    body = open_jaxpr(node.params["call_jaxpr"])
    if any(equation.primitive.name in (DOT, "reduce_max") for equation in all_equations(body)):
        name = _jax_compat.function_name(body)
        raise Mismatch(f"`{name}` has a derivative of its own, which is kept")
    return iter(())


PATTERN = Pattern(
    name="custom_derivative", anchors=("custom_jvp_call", "custom_vjp_call"), propose=_propose
)
