"""The patterns, and the search that tries them."""

from jaxops.fusion.config import FusionConfig
from jaxops.fusion.graph.dataflow import Graph, Node
from jaxops.fusion.graph.views import Mismatch
from jaxops.fusion.patterns.attention import PATTERN as ATTENTION
from jaxops.fusion.patterns.custom_derivative import CUSTOM_DERIVATIVE
from jaxops.fusion.patterns.elementwise import PATTERN as ELEMENTWISE
from jaxops.fusion.patterns.linear import LINEAR
from jaxops.fusion.patterns.norm_linear import NORM_LINEAR
from jaxops.fusion.patterns.softmax import SOFTMAX
from jaxops.fusion.report import Miss
from jaxops.fusion.search import Match, Pattern, Search

# An earlier pattern has the first pick of the nodes.
PATTERNS = (ATTENTION, NORM_LINEAR, LINEAR, SOFTMAX, ELEMENTWISE, CUSTOM_DERIVATIVE)


def search(graph: Graph, config: FusionConfig) -> tuple[list[Match], list[Miss]]:
    """The groups and the near misses of a graph, each in program order."""
    state, misses = Search(config), []
    for pattern in PATTERNS:
        if not getattr(config, pattern.name, True):
            continue
        for node in graph.nodes:
            is_candidate = node.name in pattern.anchors and state.is_free(node)
            if is_candidate and (reason := _try(pattern, node, state)):
                misses.append(Miss(pattern.name, node, reason))
    matches = sorted(state.matches, key=lambda match: match.nodes[-1].index)
    return matches, sorted(misses, key=lambda miss: miss.anchor.index)


def _try(pattern: Pattern, node: Node, state: Search) -> str:
    """Accept the first proposal that is safe. If none is, return the last reason given."""
    reason = ""
    try:
        for proposal in pattern.propose(node, state):
            try:
                state.accept(proposal)
            except Mismatch as mismatch:
                reason = str(mismatch) or reason
            else:
                return ""
    except Mismatch as mismatch:
        return str(mismatch) or reason
    return reason
