"""A user's own derivative is kept, so nothing within it is rewritten. This only reports that."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params

from jaxops.fusion.axes import Mismatch
from jaxops.fusion.graph import Node, opened
from jaxops.fusion.match import Match
from jaxops.fusion.reading.products import DOT
from jaxops.fusion.search import Pattern, Search


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    body = opened(node.params["call_jaxpr"])
    if _has_work_for_an_op(body):
        raise Mismatch(f"`{body.debug_info.func_name}` has a derivative of its own, which is kept")
    return iter(())


def _has_work_for_an_op(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name in (DOT, "reduce_max")
        or any(map(_has_work_for_an_op, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


CUSTOM_DERIVATIVE = Pattern("custom_derivative", ("custom_jvp_call", "custom_vjp_call"), _propose)
