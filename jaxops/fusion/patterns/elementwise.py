"""A chain of elementwise ops with no matmul to join. It is reported, and left to XLA."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _jax_compat
from jaxops.fusion.graph.constants import FLOATS, uniform
from jaxops.fusion.graph.dataflow import Node, Value, equations_in
from jaxops.fusion.graph.views import CAST, MOVES, Mismatch, View, moved, source
from jaxops.fusion.search import Match, Pattern, Search

# JAX's own custom derivatives are bound to a shape, so they are called again by name.
WITH_OWN_DERIVATIVE: dict[str, Callable[..., jax.Array]] = {
    "jax.relu": jax.nn.relu,
    "jax.relu6": jax.nn.relu6,
    "jax.logaddexp": jnp.logaddexp,
}
ELEMENTWISE = frozenset(
    {
        *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
        *("square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p"),
        *("logistic", "tanh", "erf", "erfc", "sin", "cos"),
        *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
        *(CAST, *WITH_OWN_DERIVATIVE),
    }
)
_MOST_NODES = 256  # Bounds the work for one chain, whatever the configuration allows.


class Chain(NamedTuple):
    """What follows `start`. Nothing outside needs any of its values but `result`.

    Attributes:
        views: of the result of each node, in program order.
    """

    start: View
    views: tuple[View, ...] = ()

    @property
    def nodes(self) -> list[Node]:
        return [view.node for view in self.views]

    @property
    def result(self) -> View:
        return self.views[-1] if self.views else self.start

    def extras(self, view: View) -> list[View]:
        """The arrays that one of its nodes reads from outside."""
        own = {self.start.value, *(each.value for each in self.views)}
        outside = [each for each in view.node.inputs if each not in own and uniform(each) is None]
        return [source(view.operand(each)) for each in outside]

    def parts(self) -> list[str]:
        """Its ops by name, with those of one function of `jax.nn` as that function."""
        computing = (node for node in self.nodes if node.name not in MOVES and node.name != CAST)
        parts: list[str] = []
        for function, nodes in itertools.groupby(computing, _function_of):
            parts += [function] if function else (node.name.removeprefix("jax.") for node in nodes)
        return ["sigmoid" if part == "logistic" else part for part in parts]


def _function_of(node: Node) -> str | None:
    return _jax_compat.jax_nn_function_in(node.traceback) or node.within


def chains_after(
    start: View, is_free: Callable[[Node], bool], pinned: set[Value], widest: Any = np.float64
) -> list[Chain]:
    """Each chain of nodes that are free and compute in at most `widest`, longest first."""
    chains, views = [Chain(start)], []
    for view, is_the_only_one in _grow(start, is_free, pinned, np.dtype(widest).itemsize):
        views.append(view)
        if is_the_only_one and view.dtype in FLOATS and view.node.name not in MOVES:
            chains.append(Chain(start, tuple(views)))
    return chains[::-1]


def _grow(
    start: View, is_free: Callable[[Node], bool], pinned: set[Value], itemsize: int
) -> Iterator[tuple[View, bool]]:
    """Take users in program order. Once one cannot be taken, its input is needed for good."""
    views: dict[Value, View] = {}
    waiting: list[tuple[int, Node]] = []
    uses_left, view = 0, start
    for _ in range(_MOST_NODES):
        if view.value.is_result or view.value in pinned or not view.value.users:
            return
        views[view.value] = view
        uses_left += len(view.value.users)
        for user in view.value.users:
            if (user.index, user) not in waiting:
                heapq.heappush(waiting, (user.index, user))
        _, node = heapq.heappop(waiting)
        inputs = [views[value] for value in dict.fromkeys(node.inputs) if value in views]
        following = _following(node, inputs, itemsize) if is_free(node) else None
        if following is None:
            return
        view, uses_left = following, uses_left - len(inputs)
        yield view, uses_left == 0


def _following(node: Node, inputs: list[View], itemsize: int) -> View | None:
    if node.name in MOVES:
        try:
            return moved(inputs[0], node)
        except Mismatch:
            return None
    if node.name not in ELEMENTWISE or not all(
        _fits(x, itemsize) for x in (*node.inputs, node.output)
    ):
        return None
    if node.body is not None and not _takes_operands_as_they_lie(node):
        return None
    lined_up = all(
        each.value.shape == node.output.shape and each.factors == inputs[0].factors
        for each in inputs
    )
    return View(node.output, inputs[0].layout) if lined_up else None


def _takes_operands_as_they_lie(node: Node) -> bool:
    """Under `vmap`, a custom derivative lines up its operands' axes only within its body."""
    if any(len(each.shape) not in (0, len(node.output.shape)) for each in node.inputs):
        return False
    inside = equations_in(node.params["call_jaxpr"])
    return all(equation.primitive.name != "transpose" for equation in inside)


def _fits(value: Value, itemsize: int) -> bool:
    if value.dtype in FLOATS:
        return value.dtype.itemsize <= itemsize
    return value.dtype in (jnp.bool_, jnp.int32)


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    start = View.of(node.output)
    if not start.factors or 0 in node.output.shape or uniform(node.output) is not None:
        return
    if not any(value.dtype in FLOATS and uniform(value) is None for value in node.inputs):
        return
    for rest in chains_after(start, search.is_free, search.pinned):
        chain = Chain(start, (start, *rest.views))
        computing = [view for view in chain.views if view.node.name not in MOVES]
        extras = dict.fromkeys(each.value for view in computing for each in chain.extras(view))
        operands = {f"operand{index}" if index else "x": x for index, x in enumerate(extras)}
        match = Match("elementwise", tuple(chain.parts()), node, chain.nodes, operands)
        if chain.result.dtype in FLOATS and not search.why_beyond_limits(match):
            yield [match]


PATTERN = Pattern("elementwise", ELEMENTWISE - {CAST}, _propose)
