"""A chain of elementwise ops with no matmul to join. It is reported, and left to XLA."""

from collections.abc import Iterator

from jaxops.fusion.constants import FLOATS, uniform
from jaxops.fusion.graph import Node
from jaxops.fusion.match import Match
from jaxops.fusion.reading import chains
from jaxops.fusion.search import Pattern, Search
from jaxops.fusion.views import CAST, MOVES, View


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    start = View.of(node.output)
    if not start.factors or 0 in node.output.shape or uniform(node.output) is not None:
        return
    if not any(value.dtype in FLOATS and uniform(value) is None for value in node.inputs):
        return
    for rest in chains.chains_after(start, search.is_free, search.pinned):
        chain = chains.Chain(start, (start, *rest.views))
        computing = [view for view in chain.views if view.node.name not in MOVES]
        extras = dict.fromkeys(each.value for view in computing for each in chain.extras(view))
        operands = {f"operand{index}" if index else "x": x for index, x in enumerate(extras)}
        match = Match("elementwise", tuple(chain.parts()), node, chain.nodes, operands)
        if chain.result.dtype in FLOATS and not search.why_beyond_limits(match):
            yield [match]


ELEMENTWISE = Pattern("elementwise", chains.ELEMENTWISE - {CAST}, _propose)
