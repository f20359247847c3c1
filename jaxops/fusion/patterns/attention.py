"""`softmax(mask(query @ key.T * scale + bias)) @ value`, rewritten as the `attention` op.

The op returns zeros for a fully masked row, and ignores NaN in masked keys and values. Hand-written
attention does neither, so the replacement restores its behaviour.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision, PrecisionLike

from jaxops import dispatch
from jaxops.dispatch.sharding import mesh_axes_by_axis
from jaxops.fusion.graph.constants import FLOAT_DTYPES
from jaxops.fusion.graph.dataflow import Node, Size, Value
from jaxops.fusion.graph.views import (
    SHAPE_OPS,
    Axis,
    Mismatch,
    View,
    after_shape_op,
    common,
    is_float_cast,
    leaf_factors,
    nodes_between,
    size_of,
    source,
    without,
)
from jaxops.fusion.patterns import masks
from jaxops.fusion.patterns.elementwise import ELEMENTWISE_OPS
from jaxops.fusion.patterns.logits import Combiner, Logits, Path, paths_to
from jaxops.fusion.patterns.matmul import DOT, Matmul, common_dtype
from jaxops.fusion.patterns.softmax import SOFTMAX_ANCHORS, SOFTMAX_OP_COUNTS, Softmax, read_softmax
from jaxops.fusion.search import Match, Operand, Pattern, Search, why_needed_outside
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.attention import api as attention
from jaxops.ops.attention.masked_fill import FilledOptions
from jaxops.ops.attention.op import ATTENTION
from jaxops.ops.attention.options import AttentionOptions

# A softmax that reaches a matmul through only these is attention, or a near miss of it.
_PASS_THROUGH_OPS = ELEMENTWISE_OPS | SHAPE_OPS | {"name", "sharding_constraint", "stop_gradient"}
_MAX_PADDING = 2  # The op needs one head size, so keys or values are padded by up to this factor.


def _masking_threshold(dtype: np.dtype) -> float:
    """A logit at or below this gets a weight of zero beside any realistic score."""
    # -2**29 takes in the usual fill of -1e9, which float16 cannot hold.
    return -(2.0**15) if dtype == jnp.float16 else -(2.0**29)


@dataclass(frozen=True)
class _ComputeAttention:
    """The replacement. See `Logits` for the attributes that are not listed here.

    `query` and the result are `[batch, queries, heads, size]`, and `key` and `value` are
    `[batch, keys, key_heads, size]`. Biases and masks broadcast to `[batch, heads, queries, keys]`.

    Attributes:
        dtype: the dtype in which the op multiplies.
        zeroes_masked: whether the mask is the `where` of `jax.nn.softmax`.
    """

    dtype: np.dtype
    out_dtype: np.dtype
    precision: PrecisionLike
    scale: float
    soft_cap: float | None
    combiner: Combiner
    bias_sum_dtype: np.dtype | None
    band: masks.Band
    fill: float | None
    zeroes_masked: bool

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, **others: jax.Array
    ) -> jax.Array:
        if (scale := self.combiner.scale(others, self.dtype)) is not None:
            query = cast(query, scale.dtype) * scale
        value_size, head_size = value.shape[-1], max(value.shape[-1], key.shape[-1])
        operands = {"query": query, "key": key, "value": value}
        operands = {name: _pad_head(cast(x, self.dtype), head_size) for name, x in operands.items()}
        if (bias := self.combiner.bias(others, self.dtype)) is not None:
            operands["bias"] = bias
        if (mask := self.combiner.mask(others)) is not None:
            operands["mask"] = mask
        if self.band.high:
            operands["query_offset"] = jnp.full(1, self.band.high, jnp.int32)

        may_mask = self.band.high is not None or bias is not None or mask is not None
        options, implementation = self._options(may_mask), dispatch.requested(ATTENTION, None)
        output, *residual = attention.apply(options, implementation, operands)
        if may_mask:
            key, value = operands["key"], operands["value"]
            output = self._restore_empty_rows_and_nans(output, residual[0], key, value)
        return cast(output[..., :value_size], self.out_dtype)

    @property
    def _masked_keys_may_have_weight(self) -> bool:
        """True if the fill is mild, or if a bias could lower the visible logits to it."""
        if self.fill is None:
            return False
        return bool(self.combiner.bias_factors) or self.fill > _masking_threshold(self.dtype)

    def _options(self, returns_log_sum_exp: bool) -> AttentionOptions:
        low, high = self.band
        before = None if low is None or high is None else high - low
        after = None if high is None else 0
        shared = (self.scale, self.soft_cap, before, after, self.precision, returns_log_sum_exp)
        if self._masked_keys_may_have_weight or self.bias_sum_dtype is not None:
            fill = -math.inf if self.fill is None else self.fill
            return FilledOptions(*shared, masked_logit=fill, bias_sum_dtype=self.bias_sum_dtype)
        return AttentionOptions(*shared)

    def _restore_empty_rows_and_nans(
        self, output: jax.Array, log_sum_exp: jax.Array, key: jax.Array, value: jax.Array
    ) -> jax.Array:
        """Add `weight * mean(value)` to each row of `output`, where `weight` is usually zero.

        A fully masked row, whose `log_sum_exp` (`[batch, queries, heads]`) is `-inf`, gets the
        weight that the original code gives it. In other rows, zero times a masked NaN is NaN, as it
        is in the original matmul.
        """
        if self.zeroes_masked:
            if_empty = 0.0
        elif self.fill in (None, -math.inf) or self._masked_keys_may_have_weight:
            if_empty = math.nan
        else:
            if_empty = 1.0
        dtype, heads = accumulator_dtype(self.dtype), output.shape[2]
        is_empty = log_sum_exp == -jnp.inf
        weight = jnp.where(is_empty, if_empty, jnp.zeros_like(log_sum_exp))[..., None]
        # Half the mean, divided before it is summed: values such as `finfo.min` must not overflow.
        half_mean = (cast(value, dtype) / jnp.asarray(2 * value.shape[1], dtype)).sum(
            1, keepdims=True
        )
        if self.fill is None and not self.zeroes_masked:  # An additive mask lets a NaN key through.
            has_nan = jnp.isnan(key).any((1, 3), keepdims=True)
            half_mean += jnp.where(has_nan, jnp.nan, 0).astype(dtype)
        batch, _, key_heads, size = half_mean.shape
        grouped = (batch, 1, key_heads, heads // key_heads, size)
        by_head = jnp.broadcast_to(half_mean[:, :, :, None], grouped)
        output = cast(output, dtype)
        restored = output + 2 * weight * by_head.reshape(batch, 1, heads, size)
        return jnp.where(jnp.isinf(output), output, restored)  # 0 * inf would make it NaN.


def _pad_head(x: jax.Array, size: int) -> jax.Array:
    """Zero features change no score, and the output columns that they add are sliced off."""
    return x if x.shape[-1] == size else jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[-1])])


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    try:
        softmax = read_softmax(node)
    except Mismatch:  # The softmax pattern reports the near miss.
        return
    paths = [path for path in paths_to(softmax.logits) if path.scores.made_by == DOT]
    if not paths or not _reaches_a_matmul(node.output):
        return
    search.visited[PATTERN].update(path.scores.node for path in paths)
    value_matmul = _value_matmul(softmax.result)
    for path in paths:
        yield [_match(softmax, path, value_matmul)]


def _reaches_a_matmul(value: Value, max_steps: int = 8) -> bool:
    return max_steps > 0 and any(_leads_to_a_matmul(user, max_steps - 1) for user in value.users)


def _leads_to_a_matmul(node: Node, max_steps: int = 8) -> bool:
    if node.name in _PASS_THROUGH_OPS:
        return _reaches_a_matmul(node.output, max_steps)
    return node.name == DOT


def _value_matmul(weights: View) -> Matmul:
    """`weights @ value`. Only shape ops and casts may come between the softmax and this."""
    while True:
        user = next(filter(_leads_to_a_matmul, weights.value.users))
        if reason := why_needed_outside(weights.value, [user], "the array of weights"):
            raise Mismatch(reason)
        if user.name == DOT:
            return Matmul.from_operand(weights, user)
        if user.name in SHAPE_OPS:
            weights = after_shape_op(weights, user)
        elif is_float_cast(user):
            weights = View(user.output, weights.layout)
        else:
            hint = ", as dropout does" if user.name in ("mul", "div", "select_n") else ""
            raise Mismatch(f"`{user.name}` comes between the weights and the values{hint}")


def _match(softmax: Softmax, path: Path, value_matmul: Matmul) -> Match:
    """Work out the role of each axis. Below, `queries` and `keys` are the two sequence axes."""
    score_matmul, logits, keys = Matmul.from_result(path.scores), Logits.of(path), softmax.axes
    if set(leaf_factors(value_matmul.contracted)) != set(leaf_factors(keys)):
        raise Mismatch(
            "the softmax is over another axis than the one that the values are summed over"
        )
    query, key = sorted(score_matmul.operands, key=lambda view: bool(common(keys, view.factors)))
    if common(keys, query.factors) or not score_matmul.contracted:
        raise Mismatch("the axis of the softmax is not the length of one operand of the scores")
    if any(common(keys, scale.factors) for scale, _ in logits.array_scales):
        raise Mismatch("an array that varies by key multiplies the scores")
    value, score_factors = value_matmul.operands[1], softmax.result.factors
    key_features, value_features = score_matmul.contracted, without(value.factors, score_factors)
    _check_head_sizes(size_of(key_features), size_of(value_features))
    query, key, value = source(query), source(key), source(value)

    # An axis that only the query has is its sequence, or else the heads that share one key head.
    shared = without(common(score_factors, key.factors + value.factors), keys)
    query_only = without(score_factors, shared + keys)
    queries, band = _extract_queries_and_band(softmax, logits, query_only, path.scores.dtype)
    _check_sharding(softmax.result, queries + keys)
    batch, key_heads = _batch_and_heads(shared, query, queries)
    heads = key_heads + without(query_only, queries)

    operands = {
        "query": Operand(query, (batch, queries, heads, key_features)),
        "key": Operand(key, (batch, keys, key_heads, key_features)),
        "value": Operand(value, (batch, keys, key_heads, value_features)),
        **logits.operands((batch, heads, queries, keys), scale_layout=(batch, queries, heads, ())),
    }
    result = value_matmul.result
    later_nodes = nodes_between(path.scores.value, result.value, with_leading_shape_ops=True)
    nodes = [score_matmul.node, *later_nodes]
    compute = _ComputeAttention(
        dtype=_compute_dtype(score_matmul, value_matmul, nodes, logits),
        out_dtype=result.dtype,
        precision=_common_precision(score_matmul, value_matmul),
        scale=logits.scale * (logits.cap_scale or 1),
        soft_cap=None if logits.cap_scale is None else logits.scale,
        combiner=logits.combiner(),
        bias_sum_dtype=logits.bias_sum_dtype if logits.biases else None,
        band=band,
        fill=logits.fill,
        zeroes_masked=softmax.where is not None,
    )
    return Match.of(
        op=ATTENTION.name,
        parts=["matmul", *logits.parts(is_causal=band.high is not None), "softmax", "matmul"],
        anchor=softmax.result.node,
        nodes=nodes,
        operands=operands,
        compute=compute,
        compute_layout=(batch, queries, heads, value_features),
        result=result,
    )


def _check_head_sizes(key_size: Size, value_size: Size) -> None:
    sizes = (key_size, value_size)
    is_static = isinstance(key_size * value_size, int)
    if key_size != value_size and not (is_static and max(sizes) <= _MAX_PADDING * min(sizes)):
        raise Mismatch(
            f"keys have {key_size} features and values {value_size}, and the op needs one size"
        )


def _check_sharding(weights: View, sequences: Axis) -> None:
    mesh_axes = mesh_axes_by_axis(weights.value.aval.sharding.spec)
    for split_over, axis in zip(mesh_axes, weights.layout, strict=True):
        if split_over and common(axis, sequences):
            raise Mismatch("a sequence is sharded, and the op would gather it")


def _extract_queries_and_band(
    softmax: Softmax, logits: Logits, query_only: Axis, dtype: np.dtype
) -> tuple[Axis, masks.Band]:
    """The query's sequence axis, and the causal mask or sliding window along it.

    That mask, whether boolean or additive, is removed from `logits`. Without one, the longest axis
    in `query_only` is taken for the sequence.
    """
    if softmax.where is not None:
        if logits.conditions or logits.biases:
            raise Mismatch("the softmax has `where`, beside another mask or a bias")
        logits.conditions = masks.split_condition(masks.Condition(softmax.where))
    candidates = [
        part for axis in softmax.result.layout[::-1] if (part := common(axis, query_only))
    ]
    for queries in candidates:
        band, others = masks.extract_band(logits.conditions, queries, softmax.axes)
        if band.high is not None:
            logits.conditions = others
            return queries, band
        if not logits.conditions and [factor for _, factor in logits.biases] == [1]:
            bias = logits.biases[0][0]
            found = masks.band_of_bias(bias, queries, softmax.axes, _masking_threshold(dtype))
            if found and found.low is None and found.high is not None and found.high >= 0:
                logits.biases.clear()
                return queries, found

    def length(axis: Axis) -> float:
        return size_of(axis) if isinstance(size_of(axis), int) else math.inf

    return max(candidates, key=length, default=()), masks.Band()


def _batch_and_heads(shared: Axis, query: View, queries: Axis) -> tuple[Axis, Axis]:
    """Split the axes that the query shares with the key or value into a batch and heads.

    Any split gives the right result. Splitting where the query's sequence axis lies seldom needs a
    transpose or a repeated mask.
    """
    order = common(query.factors, shared + queries) + without(shared, query.factors)
    split = min(map(order.index, common(queries, order)), default=len(order))
    batch, heads = without(order[:split], queries), without(order[split:], queries)
    return (batch[:-1], batch[-1:]) if len(batch) > 1 and not heads else (batch, heads)


def _compute_dtype(
    score_matmul: Matmul, value_matmul: Matmul, nodes: Sequence[Node], logits: Logits
) -> np.dtype:
    """The dtype in which the op multiplies.

    The op may skip a rounding to the matmuls' own dtypes. Any other rounding that it would skip or
    add is a mismatch.
    """
    dtype = common_dtype(score_matmul.dtype, value_matmul.dtype, value_matmul.result.dtype)
    allowed = {dtype, accumulator_dtype(dtype), score_matmul.dtype}
    allowed.update(view.dtype for view in value_matmul.operands)
    for other in (value.dtype for node in nodes for value in node.outputs):
        if other in FLOAT_DTYPES and other not in allowed:
            raise Mismatch(f"attention in {dtype} passes through {other}, as the op would not")
    if logits.array_scales and dtype == jnp.float16:
        raise Mismatch("its scale is an array, with which float16 queries might overflow")
    if logits.array_scales and score_matmul.result.dtype.itemsize > dtype.itemsize:
        raise Mismatch(f"its scale is an array, and scaled queries would be rounded to {dtype}")
    return dtype


def _common_precision(*matmuls: Matmul) -> PrecisionLike:
    """Half-precision matmuls are ignored, since their products are exact at any precision."""
    pairs = [(matmul.precision, matmul.dtype) for matmul in matmuls]
    precisions = [precision for precision, dtype in pairs if dtype.itemsize > 2]
    if len({precision or Precision.DEFAULT for precision in precisions}) > 1:
        raise Mismatch(f"its matmuls differ in precision: {precisions[0]} and {precisions[1]}")
    return next(filter(None, precisions), None)


PATTERN = Pattern(
    name="attention",
    anchors=SOFTMAX_ANCHORS,
    propose=_propose,
    main_operands=("query", "key", "value"),
    is_enabled=lambda config: config.attention,
    op_counts=SOFTMAX_OP_COUNTS,
    matmul_ops={ATTENTION.name: (0,)},
)
