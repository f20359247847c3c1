"""Scale, bias, mask and softmax, as `softmax`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxops.fusion.axes import Mismatch, among, flat
from jaxops.fusion.graph import Node
from jaxops.fusion.match import Match, Operand, between
from jaxops.fusion.reading import masks
from jaxops.fusion.reading.logits import Logits, Step, paths_behind
from jaxops.fusion.reading.softmax import ANCHORS, Softmax, read_softmax
from jaxops.fusion.search import Pattern, Search
from jaxops.fusion.totals import numbered, total_bias, total_mask, total_scale
from jaxops.fusion.views import CAST
from jaxops.ops.softmax.api import filled_softmax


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
