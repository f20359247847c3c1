"""A softmax: that of `jax.nn` on any version of JAX, or one that is written out."""

import math
from typing import NamedTuple

from jaxops.fusion.axes import Axis, Mismatch, without
from jaxops.fusion.constants import FLOATS, number
from jaxops.fusion.graph import Node
from jaxops.fusion.views import View, is_exact_cast, is_float_cast, reduced, source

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
