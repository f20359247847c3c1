"""Scale, bias, mask and softmax, rewritten as the `softmax` op.

`read_softmax` recognises `jax.nn.softmax` on any version of JAX, and a softmax written by hand.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops.fusion.graph.constants import FLOAT_DTYPES, constant_float
from jaxops.fusion.graph.dataflow import Node
from jaxops.fusion.graph.views import (
    CAST,
    Axis,
    Mismatch,
    View,
    all_factors,
    common,
    is_exact_cast,
    is_float_cast,
    nodes_between,
    reduction_input,
    source,
    without,
)
from jaxops.fusion.patterns import masks
from jaxops.fusion.patterns.logits import Combiner, Logits, Path, paths_to
from jaxops.fusion.search import Match, Operand, Pattern, Search
from jaxops.ops.softmax.masked_fill import filled_softmax

# Some versions of JAX trace `jax.nn.softmax` to this one `custom_jvp` node, and others to five ops.
_JAX_SOFTMAX = "jax._softmax"
SOFTMAX_OP_COUNTS = {_JAX_SOFTMAX: 5}
SOFTMAX_ANCHORS = (_JAX_SOFTMAX, "div", "select_n")


class Softmax(NamedTuple):
    """`result` is `jax.nn.softmax(logits, axes, where)`."""

    logits: View
    axes: Axis
    where: View | None
    result: View


def read_softmax(node: Node) -> Softmax:
    """The softmax whose last node is `node`. Raises `Mismatch` if there is none."""
    if node.output.dtype not in FLOAT_DTYPES or 0 in node.output.shape:
        raise Mismatch
    result = View.of(node.output)
    quotient, where = source(View(node.inner_result or node.output, result.layout)), None
    if quotient.made_by == "select_n":
        where = source(quotient.operands()[0])
        quotient = _before_mask(quotient, where, 0)
    if quotient.made_by != "div":
        raise Mismatch

    exponentials, row_sum = quotient.operands()
    exponentials, row_sum = source(exponentials), source(row_sum, through=_is_downcast)
    if exponentials.made_by != "exp" or row_sum.made_by != "reduce_sum":
        raise Mismatch
    axes = without(result.factors, row_sum.factors)
    summed = _before_mask(source(reduction_input(row_sum, axes), through=is_exact_cast), where, 0)
    if not axes or summed.value is not exponentials.value:
        raise Mismatch
    if not summed.is_same(exponentials):
        raise Mismatch("the sums are not laid along the axis that they were taken over")

    shifted = source(exponentials.operands()[0])
    if shifted.made_by != "sub" or (row_max := _row_max(shifted.operands()[1])) is None:
        raise Mismatch("it does not subtract the maximum, so it overflows where the op would not")
    logits = _before_mask(shifted.operands()[0], where, -math.inf)
    if without(result.factors, row_max.factors) != axes:
        raise Mismatch("the maximum and the sum are over different axes")
    if not _before_mask(reduction_input(row_max, axes), where, -math.inf).is_same(logits):
        raise Mismatch("what it subtracts is not the maximum of each row")
    return Softmax(logits, axes, where, result)


def _is_downcast(node: Node) -> bool:
    """`jnp.sum` adds half precision in float32, and then casts the sum back."""
    return is_float_cast(node) and node.inputs[0].dtype.itemsize >= node.output.dtype.itemsize


def _row_max(view: View) -> View | None:
    """The `reduce_max` behind `view`, looking through `stop_gradient` and `initial=-inf`."""
    view = source(view, through=lambda node: node.name == "stop_gradient")
    if view.made_by == "max":
        others = [each for each in view.operands() if constant_float(each.value) != -math.inf]
        view = source(others[0]) if len(others) == 1 else view
    return view if view.made_by == "reduce_max" else None


def _before_mask(view: View, where: View | None, fill: float) -> View:
    """`x`, where `view` must be `jnp.where(where, x, fill)`; or `view` if `where` is None."""
    view = source(view)
    if where is None:
        return view
    if view.made_by != "select_n" or where.dtype != bool:
        raise Mismatch
    predicate, if_false, if_true = view.operands()
    if constant_float(if_false.value) != fill or not source(predicate).is_same(where):
        raise Mismatch
    return source(if_true)


@dataclass(frozen=True)
class _ComputeSoftmax:
    """See `Logits`. With `zeroes_masked`, the mask is the `where` of `jax.nn.softmax`."""

    axes: tuple[int, ...]
    scale: float
    combiner: Combiner
    is_causal: bool
    fill: float
    zeroes_masked: bool

    def __call__(self, x: jax.Array, **others: jax.Array) -> jax.Array:
        array_scale = self.combiner.scale(others, x.dtype)
        scale = self.scale if array_scale is None else self.scale * array_scale
        bias, keep = self.combiner.bias(others, x.dtype), self.combiner.mask(others)
        y = filled_softmax(x, self.axes, keep, self.fill, scale, bias, self.is_causal)
        return jnp.where(keep, y, 0) if self.zeroes_masked and keep is not None else y


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    softmax = read_softmax(node)
    for path in paths_to(softmax.logits):
        names = {step.result.node.name for step in path.steps}
        if names & {CAST, "tanh"} or (softmax.where and "select_n" in names):
            continue
        try:
            yield [_match(softmax, path)]
        except Mismatch:  # Try a shorter path. The steps that it omits run before the op.
            continue


def _match(softmax: Softmax, path: Path) -> Match:
    layout, logits = softmax.result.layout, Logits.of(path)
    axes = tuple(index for index, axis in enumerate(layout) if common(axis, softmax.axes))
    if all_factors(layout[axis] for axis in axes) != all_factors([softmax.axes]):
        raise Mismatch

    is_causal = False
    if softmax.where:
        logits.conditions = masks.split_condition(masks.Condition(softmax.where))
    elif axes == (len(layout) - 1,) and len(layout) > 1:
        band, others = masks.extract_band(logits.conditions, *layout[-2:])
        if band == masks.Band(high=0):
            logits.conditions, is_causal = others, True

    operands = {"x": Operand(path.scores, layout), **logits.operands(layout, layout)}
    views = [each.view for each in operands.values()]
    nodes = nodes_between(path.scores.value, softmax.result.value, stop_at=views)
    if not nodes:
        raise Mismatch  # A later step reads an earlier one's result twice, as in `y + y.T`.
    compute = _ComputeSoftmax(
        axes=axes,
        scale=logits.scale,
        combiner=logits.combiner(),
        is_causal=is_causal,
        fill=-math.inf if logits.fill is None else logits.fill,
        zeroes_masked=softmax.where is not None,
    )
    return Match.of(
        op="softmax",
        parts=[*logits.parts(is_causal), "softmax"],
        anchor=softmax.result.node,
        nodes=nodes,
        operands=operands,
        compute=compute,
        compute_layout=layout,
        result=softmax.result,
    )


PATTERN = Pattern(
    name="softmax",
    anchors=SOFTMAX_ANCHORS,
    propose=_propose,
    is_enabled=lambda config: config.softmax,
    op_counts=SOFTMAX_OP_COUNTS,
)
