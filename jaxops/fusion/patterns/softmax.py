"""Scale, bias, mask and softmax, as `softmax`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops.fusion.graph.constants import FLOATS, number
from jaxops.fusion.graph.dataflow import Node
from jaxops.fusion.graph.views import (
    CAST,
    Axis,
    Mismatch,
    View,
    among,
    flat,
    is_exact_cast,
    is_float_cast,
    reduced,
    source,
    without,
)
from jaxops.fusion.patterns import masks
from jaxops.fusion.patterns.logits import (
    Logits,
    Step,
    numbered,
    paths_behind,
    total_bias,
    total_mask,
    total_scale,
)
from jaxops.fusion.search import Match, Operand, Pattern, Search, between
from jaxops.ops.softmax.api import filled_softmax

ANCHORS = ("jax._softmax", "div", "select_n")


class Softmax(NamedTuple):
    """`result` is the softmax of `logits` over `axes`, and zero where `where` is false."""

    logits: View
    axes: Axis
    where: View | None
    result: View


def read_softmax(node: Node) -> Softmax:
    """The softmax that ends at `node`."""
    if node.output.dtype not in FLOATS or 0 in node.output.shape:
        raise Mismatch
    result = View.of(node.output)
    quotient, where = source(View(node.body or node.output, result.layout)), None
    if quotient.made_by == "select_n":
        where = source(quotient.operands()[0])
        quotient = _unmasked(quotient, where, 0)
    if quotient.made_by != "div":
        raise Mismatch

    weights, total = quotient.operands()
    weights, total = source(weights), source(total, through=_is_cast_back)
    if weights.made_by != "exp" or total.made_by != "reduce_sum":
        raise Mismatch
    axes = without(result.factors, total.factors)
    summed = _unmasked(source(reduced(total, axes), through=is_exact_cast), where, 0)
    if not axes or summed.value is not weights.value:
        raise Mismatch
    if not summed.is_same(weights):
        raise Mismatch("the sums are not laid along the axis that they were taken over")

    shifted = source(weights.operands()[0])
    if shifted.made_by != "sub" or (peak := _peak(shifted.operands()[1])) is None:
        raise Mismatch("it does not subtract the maximum, so it overflows where the op would not")
    logits = _unmasked(shifted.operands()[0], where, -math.inf)
    if without(result.factors, peak.factors) != axes:
        raise Mismatch("the maximum and the sum are over different axes")
    if not _unmasked(reduced(peak, axes), where, -math.inf).is_same(logits):
        raise Mismatch("what it subtracts is not the maximum of each row")
    return Softmax(logits, axes, where, result)


def _is_cast_back(node: Node) -> bool:
    """A sum of half precision is taken in float32, and then rounded."""
    return is_float_cast(node) and node.inputs[0].dtype.itemsize >= node.output.dtype.itemsize


def _peak(view: View) -> View | None:
    view = source(view, through=lambda node: node.name == "stop_gradient")
    if view.made_by == "max":
        others = [each for each in view.operands() if number(each.value) != -math.inf]
        view = source(others[0]) if len(others) == 1 else view
    return view if view.made_by == "reduce_max" else None


def _unmasked(view: View, where: View | None, fill: float) -> View:
    """The `x` of `jnp.where(where, x, fill)`, or with no `where` the view itself."""
    view = source(view)
    if where is None:
        return view
    if view.made_by != "select_n" or where.dtype != bool:
        raise Mismatch
    which, otherwise, kept = view.operands()
    if number(otherwise.value) != fill or not source(which).is_same(where):
        raise Mismatch
    return source(kept)


@dataclass(frozen=True)
class _Softmax:
    axes: tuple[int, ...]
    scale: float
    divides: tuple[bool, ...]
    bias_factors: tuple[float, ...]
    negated: tuple[bool, ...]
    is_causal: bool
    fill: float
    zeroes_the_masked: bool

    def __call__(self, x: jax.Array, **others: jax.Array) -> jax.Array:
        scale = self.scale * total_scale(numbered("scale", others), self.divides, x.dtype)
        bias = total_bias(numbered("bias", others), self.bias_factors, x.dtype)
        keep = total_mask(numbered("mask", others), self.negated)
        y = filled_softmax(x, self.axes, keep, self.fill, scale, bias, self.is_causal)
        return jnp.where(keep, y, 0) if self.zeroes_the_masked and keep is not None else y


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    softmax = read_softmax(node)
    for path in paths_behind(softmax.logits):
        names = {step.result.node.name for step in path}
        if names & {CAST, "tanh"} or (softmax.where and "select_n" in names):
            continue
        try:
            yield [_match(softmax, path)]
        except Mismatch:  # The op takes fewer of the steps, and the others run before it.
            continue


def _match(softmax: Softmax, path: tuple[Step, ...]) -> Match:
    layout, logits = softmax.result.layout, Logits.of(path)
    axes = tuple(index for index, axis in enumerate(layout) if among(axis, softmax.axes))
    if flat(layout[axis] for axis in axes) != flat([softmax.axes]):
        raise Mismatch

    conditions, is_causal = logits.conditions, False
    if softmax.where:
        conditions = masks.conjuncts(masks.Condition(softmax.where))
    elif axes == (len(layout) - 1,) and len(layout) > 1:
        band, others = masks.split_band(conditions, *layout[-2:])
        if band == masks.Band(high=0):
            conditions, is_causal = others, True

    x = path[0].input if path else softmax.logits
    operands = {"x": Operand(x, layout)}
    for stem, pairs in (("scale", logits.scales), ("bias", logits.biases), ("mask", conditions)):
        for index, (view, _) in enumerate(pairs):
            operands[f"{stem}{index}"] = Operand(view, layout, broadcasts=True)
    compute = _Softmax(
        axes,
        logits.scale,
        tuple(divides for _, divides in logits.scales),
        tuple(factor for _, factor in logits.biases),
        tuple(condition.negated for condition in conditions),
        is_causal,
        -math.inf if logits.fill is None else logits.fill,
        zeroes_the_masked=softmax.where is not None,
    )
    parts = [*logits.parts(is_causal, bool(conditions)), "softmax"]
    nodes = between(x.value, softmax.result.value, [each.view for each in operands.values()])
    if not nodes:
        raise Mismatch  # A later step reads an earlier one's result twice, as in `y + y.T`.
    result = softmax.result
    return Match.of("softmax", parts, result.node, nodes, operands, compute, layout, result)


SOFTMAX = Pattern("softmax", ANCHORS, _propose)
