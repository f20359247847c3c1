"""A matmul and a cross-entropy of its result, rewritten as the op behind `linear_cross_entropy`.

That op gives two numbers for each row. The group's results are the sums of them that other code
reads, so masks, weights, a z-loss and the final mean run as they were written.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import dispatch
from jaxops.fusion.graph.constants import FLOAT_DTYPES
from jaxops.fusion.graph.dataflow import Node
from jaxops.fusion.graph.views import (
    SHAPE_OPS,
    Layout,
    Mismatch,
    View,
    after_shape_op,
    common,
    is_float_cast,
    leaf_factors,
    new_layout,
    source,
    without,
)
from jaxops.fusion.patterns.labels import Weighting
from jaxops.fusion.patterns.log_probabilities import LogProbabilities
from jaxops.fusion.patterns.logits import Combiner, Logits, Path, Step
from jaxops.fusion.patterns.matmul import DOT, Matmul, has_batch_axes
from jaxops.fusion.search import Match, Operand, Pattern, Search
from jaxops.ops.arrays import accumulator_dtype, cast, with_rank
from jaxops.ops.cross_entropy.api import aligned
from jaxops.ops.cross_entropy.op import STATISTICS
from jaxops.ops.cross_entropy.xla import LossOptions

_Range = tuple[int, int, int]  # A slice's start, limit and stride.


class _Result(NamedTuple):
    """The coefficients of what the labels select, the log-sum-exp and the sum of the logits."""

    selected: int
    log_sum_exp: int
    total: int
    summed_axes: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class _ComputeLoss:
    """`x` is `[..., features]`, and `labels` and each result are `[...]` once that is sliced.

    Attributes:
        scale: multiplies the product. It and the `combiner`'s scales are moved to `x`.
        ranges: the slice of the logits, if there is one: each axis of rows, then the vocabulary.
    """

    options: LossOptions
    scale: float
    combiner: Combiner
    ranges: tuple[_Range, ...] | None
    weighting: Weighting
    label_shift: int
    results: tuple[_Result, ...]

    def __call__(self, labels: jax.Array, **factors: jax.Array) -> list[jax.Array]:
        options, operands = self.options, self._factors(factors)
        size = operands["weight"].shape[options.vocabulary_axis]
        labels = cast(labels, np.int32) if labels.dtype.itemsize < 4 else labels
        is_valid, out_of_range = (labels >= 0) & (labels < size), self.weighting.out_of_range
        labels = cast(jnp.clip(labels, 0, size - 1), np.int32)
        is_clipped = out_of_range in ("clip", "drop")
        operands["labels"] = labels if is_clipped else jnp.where(is_valid, labels, -1)
        operands["keep"] = is_valid | True
        operands = dispatch.vary_alike(aligned(options, operands))
        requested = dispatch.requested(STATISTICS, None)
        log_sum_exp, selected = dispatch.bind(STATISTICS, options, requested, **operands)

        if self.label_shift:
            total_weight = options.label_share * cast(operands["labels"] >= 0, selected.dtype)
            total_weight += options.uniform_share * jnp.asarray(size, selected.dtype)
            selected += self.label_shift * total_weight * log_sum_exp
        if out_of_range in ("nan", "drop"):
            otherwise = np.nan if out_of_range == "nan" else jax.lax.stop_gradient(selected)
            selected = jnp.where(is_valid, selected, otherwise)

        def evaluate(result: _Result) -> jax.Array:
            terms = (result.selected, selected), (result.log_sum_exp, log_sum_exp)
            value = sum((n * term for n, term in terms if n), jnp.zeros_like(selected))
            if result.total:
                value += result.total * self._sum_of_logits(operands, value.dtype)
            return cast(value.sum(result.summed_axes, keepdims=True), result.dtype)

        return list(map(evaluate, self.results))

    def _sum_of_logits(self, operands: dispatch.Operands, dtype: np.dtype) -> jax.Array:
        weight = cast(cast(operands["weight"], self.options.compute_dtype), dtype)
        summed = with_rank(weight.sum(self.options.vocabulary_axis), operands["x"].ndim)
        total = (cast(operands["x"], dtype) * summed).sum(-1)
        return total + cast(operands["bias"], dtype).sum() if "bias" in operands else total

    def _factors(self, arrays: dispatch.Operands) -> dispatch.Operands:
        dtype = self.options.compute_dtype
        x, weight, bias = arrays["x"], arrays["weight"], self.combiner.bias(arrays, dtype)
        if self.ranges is not None:
            *rows, columns = self.ranges
            for axis, each in enumerate(rows):
                x = jax.lax.slice_in_dim(x, *each, axis)
            weight = jax.lax.slice_in_dim(weight, *columns, self.options.vocabulary_axis)
            bias = None if bias is None else jax.lax.slice_in_dim(bias, *columns)
        x = cast(x, dtype)
        if self.scale != 1:
            x *= self.scale
        if (scale := self.combiner.scale(arrays, dtype)) is not None:
            x *= cast(scale, dtype)
        return {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})


class _Head:
    """The nodes from a product to its logits, which are the first value with several users.

    Attributes:
        steps: the arithmetic among them.
        slice: the node that slices the logits, as a language model's does to drop the last token.
        before, after: the layouts on each side of it, or else both that of the product.
        obstacle: the first node that the op has no place for.
    """

    def __init__(self, product: View, search: Search) -> None:
        self.nodes: list[Node] = []
        self.steps: list[Step] = []
        self.slice: Node | None = None
        self.obstacle: Node | None = None
        self.before: Layout = product.layout
        self.after: Layout = product.layout
        self.logits = product
        while len(users := self.logits.value.users) == 1 and not self.logits.value.is_result:
            if not search.is_free(users[0]) or len(users[0].outputs) != 1:
                raise Mismatch
            self.logits = self._follow(users[0], self.logits)
            self.nodes.append(users[0])

    def _follow(self, node: Node, view: View) -> View:
        if node.name in SHAPE_OPS:
            return after_shape_op(view, node)
        if node.name == "slice" and self.slice is None:
            pairs = zip(view.layout, view.value.shape, node.output.shape, strict=True)
            after = tuple(axis if old == new else new_layout([new])[0] for axis, old, new in pairs)
            self.slice, self.before, self.after = node, view.layout, after
            return View(node.output, after)
        if node.name == DOT or getattr(node.output.aval, "shape", None) != view.value.shape:
            raise Mismatch
        result, position = View(node.output, view.layout), node.inputs.index(view.value)
        names = ("add", "mul") if position else ("add", "sub", "mul", "div", "tanh")
        is_step = is_float_cast(node) or result.made_by in names
        if is_step and node.inputs.count(view.value) == 1:
            self.steps.append(Step(result, position))
        else:
            self.obstacle = self.obstacle or node
        return result

    def ranges(self, vocabulary_axis: int) -> tuple[_Range, ...] | None:
        if self.slice is None:
            return None
        params = self.slice.params
        strides = params["strides"] or [1] * len(self.before)
        ranges = list(zip(params["start_indices"], params["limit_indices"], strides, strict=True))
        ranges.append(ranges.pop(vocabulary_axis))
        return tuple(ranges)


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    matmul = Matmul.from_result(View.of(node.output))
    head = _Head(matmul.result, search)
    loss = LogProbabilities(head.logits, search.is_free)
    if not loss.is_loss or not matmul.contracted:
        return
    if has_batch_axes(node):
        raise Mismatch("the matmul has batch axes, so there is no one weight")
    if head.obstacle is not None:
        raise Mismatch(f"`{head.obstacle.name}` comes between the matmul and the loss")
    wide = accumulator_dtype(matmul.dtype)
    for dtype in {each.output.dtype for each in (node, *head.nodes, *loss.nodes)} & FLOAT_DTYPES:
        if dtype.itemsize > wide.itemsize:
            raise Mismatch(f"logits of {matmul.dtype} pass through {dtype}, as the op's would not")
    yield [_match(matmul, head, loss)]


def _match(matmul: Matmul, head: _Head, loss: LogProbabilities) -> Match:
    assert loss.labels is not None
    at = next(at for at, axis in enumerate(head.after) if common(axis, loss.vocabulary))
    columns, features = head.before[at], matmul.contracted
    rows_of_x, rows = (layout[:at] + layout[at + 1 :] for layout in (head.before, head.after))
    x, weight = matmul.operands[:: -1 if common(matmul.operands[0].factors, columns) else 1]
    is_one_axis = leaf_factors(head.after[at]) == leaf_factors(loss.vocabulary)
    if not is_one_axis or without(weight.factors, columns + features) or common(x.factors, columns):
        raise Mismatch("the classes are not the columns of one weight")

    logits = Logits.of(Path(matmul.result, tuple(head.steps)))
    cap, scale = _cap_and_scale(logits, matmul.dtype)
    if any(without(bias.factors, columns) for bias, _ in logits.biases):
        raise Mismatch("its bias differs from row to row")
    if any(
        common(each.factors, head.before[at] + head.after[at]) for each, _ in logits.array_scales
    ):
        raise Mismatch("its scale differs from class to class")
    weight = source(weight)
    transposed = bool(common(weight.factors[:1], columns))
    operands = {
        "x": Operand(x, (*rows_of_x, features)),
        "weight": Operand(weight, (columns, features) if transposed else (features, columns)),
        "labels": Operand(loss.labels.view, rows),
    }
    for name, operand in logits.operands((columns,), (*rows, ())).items():
        operands[name] = Operand(operand.view, operand.layout, name.startswith("scale"))

    results, views = [], []
    for term in loss.results():
        summed = tuple(at for at, axis in enumerate(rows) if without(axis, term.view.factors))
        if term.sum.total and cap is not None:
            raise Mismatch("it sums logits that have a soft cap")
        coefficients = term.sum.logit, term.sum.log_sum_exp, term.sum.total
        results.append(_Result(*coefficients, summed, term.view.dtype))
        views.append(
            (tuple(() if at in summed else axis for at, axis in enumerate(rows)), term.view)
        )

    weighting = loss.labels.weighting
    label_share = weighting.on - weighting.off
    options = LossOptions(
        label_share, weighting.off, cap, transposed, matmul.precision, matmul.dtype
    )
    return Match.of_several(
        op=STATISTICS.name,
        parts=["matmul", *logits.parts(False), *["slice"] * bool(head.slice), "cross-entropy"],
        anchor=matmul.node,
        nodes=[matmul.node, *head.nodes, *loss.nodes],
        operands=operands,
        compute=_ComputeLoss(
            options,
            scale,
            logits.combiner(),
            head.ranges(at),
            weighting,
            loss.label_shift,
            tuple(results),
        ),
        results=views,
    )


def _cap_and_scale(logits: Logits, dtype: np.dtype) -> tuple[float | None, float]:
    """The op's soft cap, and the constant that multiplies the product before it."""
    cap, scale = None, logits.scale
    if logits.cap_scale is not None:
        if logits.biases:
            raise Mismatch("its bias is added after its soft cap")
        cap, scale = logits.scale, logits.scale * logits.cap_scale
        scale = 1.0 if math.isclose(scale, 1, rel_tol=2**-22) else scale
    is_exact = (
        not logits.array_scales and abs(math.frexp(scale)[0]) == 0.5 and dtype == jnp.bfloat16
    )
    if dtype.itemsize < 4 and (scale != 1 or logits.array_scales) and not is_exact:
        raise Mismatch(f"the op would round `x` to {dtype} after the logits' scale")
    return cap, scale


PATTERN = Pattern(
    name="cross_entropy",
    anchors=(DOT,),
    propose=_propose,
    main_operands=("x", "weight", "labels"),
    is_enabled=lambda config: config.cross_entropy,
)
