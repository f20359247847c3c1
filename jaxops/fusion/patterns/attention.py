"""Scores, scale, bias, mask, softmax and the product with the values, as `attention`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.lax import Precision

from jaxops.dispatch.sharding import mesh_axes_by_axis
from jaxops.fusion.attend import Attend, surely_hiding
from jaxops.fusion.axes import Axis, Mismatch, among, leaves, size_of, without
from jaxops.fusion.constants import FLOATS
from jaxops.fusion.graph import Node, Value
from jaxops.fusion.match import Match, Operand, between
from jaxops.fusion.reading import masks
from jaxops.fusion.reading.chains import ELEMENTWISE
from jaxops.fusion.reading.logits import Logits, Step, paths_behind
from jaxops.fusion.reading.products import DOT, Product, widest
from jaxops.fusion.reading.softmax import ANCHORS, Softmax, read_softmax
from jaxops.fusion.search import Pattern, Search, needed_elsewhere
from jaxops.fusion.views import MOVES, View, is_float_cast, moved, source
from jaxops.ops.arrays import accumulator_dtype

_ON_THE_WAY = ELEMENTWISE | MOVES | {"name", "sharding_constraint", "stop_gradient"}
_MOST_PADDING = 2  # Keys and values of different widths are padded to one, up to this factor.


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    try:
        softmax = read_softmax(node)
    except Mismatch:  # The softmax pattern says why.
        return
    paths = [p for p in paths_behind(softmax.logits) if _start(softmax, p).made_by == DOT]
    if not paths or not _leads_to_a_matmul(node.output):
        return
    search.seen.update(("attention", _start(softmax, path).node) for path in paths)
    mixing = _mixing(softmax.result)
    for path in paths:
        yield [_match(softmax, path, mixing)]


def _start(softmax: Softmax, path: Sequence[Step]) -> View:
    return path[0].input if path else softmax.logits


def _leads_to_a_matmul(value: Value, steps: int = 8) -> bool:
    return steps > 0 and any(
        user.name == DOT
        or (user.name in _ON_THE_WAY and _leads_to_a_matmul(user.output, steps - 1))
        for user in value.users
    )


def _mixing(weights: View) -> Product:
    """The product of the weights and the values."""
    while True:
        user = next(u for u in weights.value.users if u.name == DOT or _may_lead_on(u))
        if reason := needed_elsewhere(weights.value, [user], "the array of weights"):
            raise Mismatch(reason)
        if user.name == DOT:
            return Product.ahead(weights, user)
        if user.name in MOVES:
            weights = moved(weights, user)
        elif is_float_cast(user):
            weights = View(user.output, weights.layout)
        else:
            like = ", as dropout does" if user.name in ("mul", "div", "select_n") else ""
            raise Mismatch(f"`{user.name}` comes between the weights and the values{like}")


def _may_lead_on(node: Node) -> bool:
    return node.name in _ON_THE_WAY and _leads_to_a_matmul(node.output)


def _match(softmax: Softmax, path: Sequence[Step], mixing: Product) -> Match:
    scores, logits, keys = Product.behind(_start(softmax, path)), Logits.of(path), softmax.axes
    if set(leaves(mixing.contracted)) != set(leaves(keys)):
        raise Mismatch(
            "the softmax is over another axis than the one that the values are summed over"
        )
    query, key = sorted(scores.operands, key=lambda view: bool(among(keys, view.factors)))
    if among(keys, query.factors) or not scores.contracted:
        raise Mismatch("the axis of the softmax is not the length of one operand of the scores")
    if any(among(keys, scale.factors) for scale, _ in logits.scales):
        raise Mismatch("an array that varies by key multiplies the scores")
    value = mixing.operands[1]
    depth, width = scores.contracted, without(value.factors, softmax.result.factors)
    _check_widths(size_of(depth), size_of(width))
    query, key, value = source(query), source(key), source(value)

    # Whatever only the queries vary along is their length, or else a group of heads.
    shared = without(among(softmax.result.factors, key.factors + value.factors), keys)
    alone = without(softmax.result.factors, shared + keys)
    length, band, conditions = _length_and_band(softmax, logits, alone, scores.result.dtype)
    _check_sharding(softmax.result, length + keys)
    group = without(alone, length)
    batch, heads = _batch_and_heads(shared, query, length)

    by_query, by_score = (batch, length, heads + group), (batch, heads + group, length, keys)
    operands = {
        "query": Operand(query, (*by_query, depth)),
        "key": Operand(key, (batch, keys, heads, depth)),
        "value": Operand(value, (batch, keys, heads, width)),
    }
    for stem, pairs in (("scale", logits.scales), ("bias", logits.biases), ("mask", conditions)):
        for index, (view, _) in enumerate(pairs):
            layout = (*by_query, ()) if stem == "scale" else by_score
            operands[f"{stem}{index}"] = Operand(view, layout, broadcasts=True)

    nodes = [scores.node, *between(scores.result.value, mixing.result.value, keep_moves=True)]
    dtype = _dtype(scores, mixing, nodes, logits)
    cap = None if logits.inner_scale is None else logits.scale
    compute = Attend(
        dtype=dtype,
        out_dtype=mixing.result.dtype,
        precision=_precision(scores, mixing),
        scale=logits.scale * (logits.inner_scale or 1),
        soft_cap=cap,
        divides=tuple(divides for _, divides in logits.scales),
        bias_factors=tuple(factor for _, factor in logits.biases),
        bias_sum_dtype=logits.bias_sum_dtype if logits.biases else None,
        negated=tuple(condition.negated for condition in conditions),
        band=band,
        fill=logits.fill,
        fill_hides=logits.fill is not None and logits.fill <= surely_hiding(dtype),
        zeroes_the_masked=softmax.where is not None,
    )
    parts = ["matmul", *logits.parts(band.high is not None, bool(conditions)), "softmax", "matmul"]
    anchor, result = softmax.result.node, mixing.result
    return Match.of(
        "attention", parts, anchor, nodes, operands, compute, (*by_query, width), result
    )


def _check_widths(depth: Any, width: Any) -> None:
    if depth != width and not (
        isinstance(depth * width, int) and max(depth, width) <= _MOST_PADDING * min(depth, width)
    ):
        raise Mismatch(f"keys have {depth} features and values {width}, and the op needs one size")


def _check_sharding(weights: View, sequences: Axis) -> None:
    splits = mesh_axes_by_axis(weights.value.aval.sharding.spec)
    if any(
        split and among(axis, sequences) for split, axis in zip(splits, weights.layout, strict=True)
    ):
        raise Mismatch("a sequence is sharded, and the op would gather it")


def _length_and_band(
    softmax: Softmax, logits: Logits, alone: Axis, dtype: Any
) -> tuple[Axis, masks.Band, list[masks.Condition]]:
    """The queries' axis, the causal part of the mask and its other parts.

    A bias that is only a causal mask is taken out of `logits`.
    """
    conditions = logits.conditions
    if softmax.where is not None:
        if conditions or logits.biases:
            raise Mismatch("the softmax has `where`, beside another mask or a bias")
        conditions = masks.conjuncts(masks.Condition(softmax.where))
    candidates = [part for axis in softmax.result.layout[::-1] if (part := among(axis, alone))]
    for length in candidates:
        band, others = masks.split_band(conditions, length, softmax.axes)
        if band.high is not None:
            return length, band, others
        if not conditions and [factor for _, factor in logits.biases] == [1]:
            bias = logits.biases[0][0]
            found = masks.band_of_bias(bias, length, softmax.axes, surely_hiding(dtype))
            if found and found.low is None and found.high is not None and found.high >= 0:
                logits.biases.clear()
                return length, found, []

    def size(axis: Axis) -> float:
        return size_of(axis) if isinstance(size_of(axis), int) else math.inf

    return max(candidates, key=size, default=()), masks.Band(), conditions


def _batch_and_heads(shared: Axis, query: View, length: Axis) -> tuple[Axis, Axis]:
    """Any split is right. This one seldom needs a transpose, or a mask to be repeated."""
    order = among(query.factors, shared + length) + without(shared, query.factors)
    place = min(map(order.index, among(length, order)), default=len(order))
    batch, heads = without(order[:place], length), without(order[place:], length)
    return (batch[:-1], batch[-1:]) if len(batch) > 1 and not heads else (batch, heads)


def _dtype(scores: Product, mixing: Product, nodes: Sequence[Node], logits: Logits) -> Any:
    """What the op multiplies in. It skips roundings to that, and may make no others."""
    dtype = widest(scores.dtype, mixing.dtype, mixing.result.dtype)
    allowed = (scores.dtype, *(view.dtype for view in mixing.operands), accumulator_dtype(dtype))
    for other in (value.dtype for node in nodes for value in node.outputs):
        if other in FLOATS and other not in (dtype, *allowed):
            raise Mismatch(f"attention in {dtype} passes through {other}, as the op would not")
    if logits.scales and dtype == jnp.float16:
        raise Mismatch("its scale is an array, with which float16 queries might overflow")
    if logits.scales and scores.result.dtype.itemsize > dtype.itemsize:
        raise Mismatch(f"its scale is an array, and scaled queries would be rounded to {dtype}")
    return dtype


def _precision(*products: Product) -> Any:
    """Products of half precision are exact under any."""
    asked = [each.precision for each in products]
    asked = [p for p, each in zip(asked, products, strict=True) if each.dtype.itemsize > 2]
    if len({precision or Precision.DEFAULT for precision in asked}) > 1:
        raise Mismatch(f"its matmuls differ in precision: {asked[0]} and {asked[1]}")
    return next(filter(None, asked), None)


ATTENTION = Pattern("attention", ANCHORS, _propose)
