"""Scores, scale, bias, mask, softmax and the product with the values, as `attention`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jaxops import dispatch
from jaxops.dispatch.sharding import mesh_axes_by_axis
from jaxops.fusion.graph.constants import FLOATS
from jaxops.fusion.graph.dataflow import Node, Value
from jaxops.fusion.graph.views import (
    MOVES,
    Axis,
    Mismatch,
    View,
    among,
    is_float_cast,
    leaves,
    moved,
    size_of,
    source,
    without,
)
from jaxops.fusion.patterns import masks
from jaxops.fusion.patterns.elementwise import ELEMENTWISE
from jaxops.fusion.patterns.logits import (
    Logits,
    Step,
    numbered,
    paths_behind,
    total_bias,
    total_mask,
    total_scale,
)
from jaxops.fusion.patterns.matmul import DOT, Product, widest
from jaxops.fusion.patterns.softmax import ANCHORS, Softmax, read_softmax
from jaxops.fusion.search import Match, Operand, Pattern, Search, between, needed_elsewhere
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.attention import api as attention
from jaxops.ops.attention.op import ATTENTION
from jaxops.ops.attention.options import AttentionOptions, FilledOptions


def surely_hiding(dtype: Any) -> float:
    """A logit of this or less gets no weight beside any score of a model that works."""
    return -(2.0**15) if dtype == jnp.float16 else -(2.0**29)  # The latter is near -1e9 / 2.


@dataclass(frozen=True)
class Attend:
    """See `Logits`. Its operands have the layouts of `jaxops.attention`, and are of rank 4.

    Attributes:
        fill_hides: whether `fill` is far below any score.
        zeroes_the_masked: whether the masks are the `where` of `jax.nn.softmax`.
    """

    dtype: np.dtype
    out_dtype: np.dtype
    precision: Any
    scale: float
    soft_cap: float | None
    divides: tuple[bool, ...]
    bias_factors: tuple[float, ...]
    bias_sum_dtype: Any
    negated: tuple[bool, ...]
    band: masks.Band
    fill: float | None
    fill_hides: bool
    zeroes_the_masked: bool

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, **others: jax.Array
    ) -> jax.Array:
        if scales := numbered("scale", others):
            scale = total_scale(scales, self.divides, self.dtype)
            query = cast(query, scale.dtype) * scale
        width, widest = value.shape[-1], max(value.shape[-1], key.shape[-1])
        operands = {"query": query, "key": key, "value": value}
        operands = {name: _padded(cast(x, self.dtype), widest) for name, x in operands.items()}
        if self.bias_factors:
            operands["bias"] = total_bias(numbered("bias", others), self.bias_factors, self.dtype)
        if (mask := total_mask(numbered("mask", others), self.negated)) is not None:
            operands["mask"] = mask
        if self.band.high:
            operands["query_offset"] = jnp.full(1, self.band.high, jnp.int32)

        hides = self.band.high is not None or bool(self.bias_factors or self.negated)
        implementation = dispatch.requested(ATTENTION, None)
        output, *residual = attention.apply(self._options(hides), implementation, operands)
        if hides:
            output = self._as_by_hand(output, residual[0], operands["key"], operands["value"])
        return cast(output[..., :width], self.out_dtype)

    @property
    def _needs_the_fill(self) -> bool:
        """A bias can bring what a query sees down to any fill."""
        return self.fill is not None and bool(self.bias_factors or not self.fill_hides)

    def _options(self, residual: bool) -> AttentionOptions:
        low, high = self.band
        before = None if low is None or high is None else high - low
        after = None if high is None else 0
        static = (self.scale, self.soft_cap, before, after, self.precision, residual)
        if self._needs_the_fill or self.bias_sum_dtype is not None:
            fill = -math.inf if self.fill is None else self.fill
            return FilledOptions(*static, hidden_logit=fill, bias_sum_dtype=self.bias_sum_dtype)
        return AttentionOptions(*static)

    def _as_by_hand(
        self, output: jax.Array, residual: jax.Array, key: jax.Array, value: jax.Array
    ) -> jax.Array:
        """Add the mean of the values, with a weight for each query that is nearly always zero.

        A query that sees nothing weighs all values alike, or with NaN. For the others, zero times
        a NaN among the values is NaN, as in the product that this replaces.
        """
        if self.zeroes_the_masked:
            if_blind = 0.0
        elif self.fill in (None, -math.inf) or self._needs_the_fill:
            if_blind = math.nan
        else:
            if_blind = 1.0
        dtype, heads = accumulator_dtype(self.dtype), output.shape[2]
        weight = jnp.where(residual == -jnp.inf, if_blind, jnp.zeros_like(residual))[..., None]
        mean = cast(value, dtype).mean(1, keepdims=True)
        if self.fill is None and not self.zeroes_the_masked:  # No bias can hide a NaN.
            mean += jnp.where(jnp.isnan(key).any((1, 3), keepdims=True), jnp.nan, 0).astype(dtype)
        batch, _, key_heads, size = mean.shape
        grouped = (batch, 1, key_heads, heads // key_heads, size)
        by_head = jnp.broadcast_to(mean[:, :, :, None], grouped)
        output = cast(output, dtype)
        added = output + weight * by_head.reshape(batch, 1, heads, size)
        return jnp.where(jnp.isinf(output), output, added)  # An infinity that is seen stays one.


def _padded(x: jax.Array, size: int) -> jax.Array:
    """Features of zero change no score, and add only columns that are cut off again."""
    return x if x.shape[-1] == size else jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[-1])])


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


PATTERN = Pattern("attention", ANCHORS, _propose)
