"""Chains of elementwise ops, which may fork and rejoin as GELU does.

`linear` takes a chain that follows a matmul as its epilogue. The pattern here reports any other
chain and leaves it to XLA, which already fuses it.
"""

import heapq
import itertools
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops import _jax_compat
from jaxops.fusion.graph.constants import FLOAT_DTYPES, constant_scalar
from jaxops.fusion.graph.dataflow import Node, Value, all_equations
from jaxops.fusion.graph.views import CAST, SHAPE_OPS, Mismatch, View, after_shape_op, source
from jaxops.fusion.search import Match, Pattern, Search

# The equation of a `custom_jvp` is specific to one shape, so an epilogue calls the function again.
CUSTOM_JVP_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "jax.relu": jax.nn.relu,
    "jax.relu6": jax.nn.relu6,
    "jax.logaddexp": jnp.logaddexp,
}
# The usual ones among those that `ops.epilogue` accepts. A chain ends at any other primitive.
ELEMENTWISE_OPS = frozenset(
    {
        *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
        *("square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p"),
        *("logistic", "tanh", "erf", "erfc", "sin", "cos"),
        *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
        *(CAST, *CUSTOM_JVP_FUNCTIONS),
    }
)
_MAX_CHAIN_NODES = 256  # Bounds the search for one chain, however large `max_ops` is.


class Chain(NamedTuple):
    """Elementwise and shape ops that follow `start`. Only `result` is used outside the chain.

    Attributes:
        views: the result of each node, in program order.
    """

    start: View
    views: tuple[View, ...] = ()

    @property
    def nodes(self) -> list[Node]:
        return [view.node for view in self.views]

    @property
    def result(self) -> View:
        return self.views[-1] if self.views else self.start

    @property
    def elementwise_views(self) -> list[View]:
        return [view for view in self.views if view.node.name not in SHAPE_OPS]

    def outside_operands(self, view: View) -> list[View]:
        """The arrays from outside the chain that the node of `view` reads, other than constants."""
        inside = {self.start.value, *(each.value for each in self.views)}
        return [
            source(view.operand(each))
            for each in view.node.inputs
            if each not in inside and constant_scalar(each) is None
        ]

    def parts(self) -> list[str]:
        """The names of its ops. The ops of one `jax.nn` function are listed as that function."""
        arithmetic = (view.node for view in self.elementwise_views if view.node.name != CAST)
        parts: list[str] = []
        for function, nodes in itertools.groupby(arithmetic, _nn_function_of):
            parts += [function] if function else (node.name.removeprefix("jax.") for node in nodes)
        return ["sigmoid" if part == "logistic" else part for part in parts]


def _nn_function_of(node: Node) -> str | None:
    return _jax_compat.jax_nn_function_in(node.traceback) or node.nn_function


def chains_after(
    start: View,
    is_free: Callable[[Node], bool],
    must_keep: Container[Value],
    widest_dtype: DTypeLike = np.float64,
) -> list[Chain]:
    """Every chain that follows `start`, from the longest to the empty one.

    Args:
        is_free: whether a node may be part of a chain.
        must_keep: values that a chain may end at, but not pass through.
        widest_dtype: the widest float that a chain may compute in.
    """
    chains, views = [Chain(start)], []
    for view, can_end_here in _grow(start, is_free, must_keep, np.dtype(widest_dtype).itemsize):
        views.append(view)
        if can_end_here and view.dtype in FLOAT_DTYPES and view.node.name not in SHAPE_OPS:
            chains.append(Chain(start, tuple(views)))
    return chains[::-1]


def _grow(
    start: View, is_free: Callable[[Node], bool], must_keep: Container[Value], max_itemsize: int
) -> Iterator[tuple[View, bool]]:
    """Add the users of the chain's values in program order, until one cannot be added.

    Yields each new result, and whether all the users of the earlier values are now in the chain.
    """
    views: dict[Value, View] = {}
    users: list[tuple[int, Node]] = []
    uses_left, view = 0, start
    for _ in range(_MAX_CHAIN_NODES):
        if view.value.is_result or view.value in must_keep or not view.value.users:
            return
        views[view.value] = view
        uses_left += len(view.value.users)
        for user in view.value.users:
            if (user.index, user) not in users:
                heapq.heappush(users, (user.index, user))
        _, node = heapq.heappop(users)
        inputs = [views[value] for value in dict.fromkeys(node.inputs) if value in views]
        output = _output_view(node, inputs, max_itemsize) if is_free(node) else None
        if output is None:
            return
        view, uses_left = output, uses_left - len(inputs)
        yield view, uses_left == 0


def _output_view(node: Node, inputs: list[View], max_itemsize: int) -> View | None:
    """The result of `node`, given its inputs from the chain, or None if it cannot join."""
    if node.name in SHAPE_OPS:
        try:
            return after_shape_op(inputs[0], node)
        except Mismatch:
            return None
    if node.name not in ELEMENTWISE_OPS:
        return None
    if not all(_has_supported_dtype(x, max_itemsize) for x in (*node.inputs, node.output)):
        return None
    if node.inner_result is not None and _rearranges_its_operands(node):
        return None
    line_up = all(
        each.value.shape == node.output.shape and each.factors == inputs[0].factors
        for each in inputs
    )
    return View(node.output, inputs[0].layout) if line_up else None


def _rearranges_its_operands(custom_jvp: Node) -> bool:
    """Under `vmap`, the body of a `custom_jvp` may transpose or broadcast its operands."""
    if any(len(x.shape) not in (0, len(custom_jvp.output.shape)) for x in custom_jvp.inputs):
        return True
    body = all_equations(custom_jvp.params["call_jaxpr"])
    return any(equation.primitive.name == "transpose" for equation in body)


def _has_supported_dtype(value: Value, max_itemsize: int) -> bool:
    if value.dtype in FLOAT_DTYPES:
        return value.dtype.itemsize <= max_itemsize
    return value.dtype in (jnp.bool_, jnp.int32)


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    start = View.of(node.output)
    if not start.factors or 0 in node.output.shape or constant_scalar(node.output) is not None:
        return
    if not any(x.dtype in FLOAT_DTYPES and constant_scalar(x) is None for x in node.inputs):
        return
    for rest in chains_after(start, search.is_free, search.operands):
        chain = Chain(start, (start, *rest.views))
        inputs = dict.fromkeys(
            each.value for view in chain.elementwise_views for each in chain.outside_operands(view)
        )
        operands = {f"operand{index}" if index else "x": x for index, x in enumerate(inputs)}
        match = Match(
            "elementwise", tuple(chain.parts()), node, chain.nodes, operands, (chain.result.value,)
        )
        if chain.result.dtype in FLOAT_DTYPES and not search.why_outside_limits(PATTERN, match):
            yield [match]


PATTERN = Pattern(
    name="elementwise",
    anchors=ELEMENTWISE_OPS - {CAST},
    propose=_propose,
    is_enabled=lambda config: config.elementwise,
)
