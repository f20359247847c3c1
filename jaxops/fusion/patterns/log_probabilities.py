"""What the code after some logits computes, in terms of two numbers for each row.

Those are the log-sum-exp and the label's logit. Losses combine them in many orders, so this follows
the algebra instead of listing the formulas. The row's maximum may appear too, but has to cancel.
"""

import heapq
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from jaxops.fusion.graph.constants import constant_float
from jaxops.fusion.graph.dataflow import Node, Value
from jaxops.fusion.graph.views import (
    SHAPE_OPS,
    Axis,
    Layout,
    Mismatch,
    View,
    after_shape_op,
    all_factors,
    is_float_cast,
    leaf_factors,
    size_of,
    without,
)
from jaxops.fusion.patterns.labels import Labels, read_gather, read_one_hot
from jaxops.fusion.patterns.matmul import DOT, Matmul


class Sum(NamedTuple):
    """The coefficients of a sum of a logit and of its row's statistics."""

    logit: int = 0
    log_sum_exp: int = 0
    total: int = 0  # The sum of the row's logits.
    row_max: int = 0
    constant_max: int = 0  # The maximum behind `stop_gradient`.

    def plus(self, other: "Sum", times: int = 1) -> "Sum":
        return Sum(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def has_max(self) -> bool:
        return bool(self.row_max or self.constant_max)

    @property
    def is_max(self) -> bool:
        return self in (Sum(row_max=1), Sum(constant_max=1))


class Term(NamedTuple):
    """A value as a function of `sum`.

    Attributes:
        kind: "logits" is the sum itself, "exp" its exponential, and "weighted" its product with
            one-hot targets. The rest have one number a row: "row" is the sum, in which `logit`
            stands for what the labels select, "sum_exp" is its exponential, and "is_finite" is
            whether it is finite.
    """

    view: View
    kind: Literal["logits", "exp", "weighted", "row", "sum_exp", "is_finite"]
    sum: Sum


class LogProbabilities:
    """The nodes after `logits` that this algebra can follow, in program order.

    Attributes:
        labels: None if no node selects a label. Only one may.
        label_shift: how many log-sum-exps were added to the logits before that selection.
    """

    def __init__(self, logits: View, is_free: Callable[[Node], bool]) -> None:
        self.terms = {logits.value: Term(logits, "logits", Sum(logit=1))}
        self.nodes: list[Node] = []
        self.vocabulary: Axis = ()
        self.labels: Labels | None = None
        self.label_shift = 0
        self._factors = logits.factors

        pending = sorted((user.index, user) for user in logits.value.users)
        while pending:
            _, node = heapq.heappop(pending)
            if not is_free(node) or len(node.outputs) != 1:
                continue
            try:
                self.terms[node.output] = self._follow(node)
            except Mismatch:
                continue
            self.nodes.append(node)
            for user in node.output.users:
                if (user.index, user) not in pending:
                    heapq.heappush(pending, (user.index, user))

    @property
    def is_loss(self) -> bool:
        return self.labels is not None and any(t.sum.log_sum_exp for t in self.terms.values())

    def results(self) -> list[Term]:
        """The values that other code needs, and that the two numbers can supply."""
        inside = set(self.nodes)
        return [
            term
            for value, term in self.terms.items()
            if term.kind == "row" and not term.sum.has_max
            if value.is_result or not inside.issuperset(value.users)
        ]

    def _follow(self, node: Node) -> Term:
        known = [self.terms[each] for each in node.inputs if each in self.terms]
        if not known or node.equation.effects:
            raise Mismatch
        first, name = known[0], View.of(node.output).made_by
        is_whole_slice = name == "slice" and node.output.shape == node.inputs[0].shape
        if name in SHAPE_OPS or is_whole_slice:
            return first._replace(view=after_shape_op(first.view, node))
        if name in ("reduce_max", "reduce_sum"):
            return self._reduce(node, first)
        if name == DOT and len(known) == 1 and first.kind == "logits":
            return self._contract(Matmul.from_operand(first.view, node), first.sum)
        if name == "gather" and first.kind == "logits":
            labels, layout = read_gather(node, first.view)
            return Term(View(node.output, layout), "row", self._select(labels, first.sum))
        if node.inner_result is not None and len(node.inputs) == 1:
            term = self._follow_body(node.inner_result)
            return term._replace(view=View(node.output, term.view.layout))
        return self._elementwise(node, known)

    def _follow_body(self, value: Value) -> Term:
        """Through one of JAX's own `custom_jvp` functions, such as `logsumexp`."""
        if value not in self.terms:
            if value.producer is None or value.producer.index >= 0:
                raise Mismatch
            for each in value.producer.inputs:
                if constant_float(each) is None:
                    self._follow_body(each)
            self.terms[value] = self._follow(value.producer)
        return self.terms[value]

    def _elementwise(self, node: Node, known: list[Term]) -> Term:
        name, first = View.of(node.output).made_by, known[0]
        view = View(node.output, _common_layout(node, known))
        kinds = tuple(term.kind for term in known)
        constants = [constant_float(each) for each in node.inputs if each not in self.terms]
        is_max = first.kind == "row" and first.sum.is_max

        if is_float_cast(node) or (name, kinds) == ("abs", ("sum_exp",)):
            return first._replace(view=view)
        if name == "max" and constants == [-math.inf]:
            return first._replace(view=view)
        if name == "neg" and first.kind in ("logits", "weighted", "row"):
            return Term(view, first.kind, Sum().plus(first.sum, -1))
        if name in ("add", "sub") and len(known) == 2 and "row" in kinds:
            return self._add(view, known[0], known[1], 1 if name == "add" else -1)
        if name == "stop_gradient" and is_max:
            return Term(view, "row", Sum(constant_max=1))
        if name == "is_finite" and is_max:
            return Term(view, "is_finite", first.sum)
        # `logsumexp` replaces an infinite maximum by 0.
        if name == "select_n" and kinds == ("is_finite", "row") and known[1].sum.is_max:
            if node.inputs[2] is known[1].view.value and constants == [0]:
                return known[1]._replace(view=view)
        # Without the maximum, the original overflows where the op would not.
        elif name == "exp" and first.kind == "logits" and Sum(logit=1).plus(first.sum, -1).is_max:
            return Term(view, "exp", first.sum)
        elif name == "log" and first.kind == "sum_exp":
            return Term(view, "row", first.sum)
        elif name == "mul" and kinds == ("logits",) and not first.sum.has_max:
            (targets,) = (view.operand(each) for each in node.inputs if each not in self.terms)
            return Term(view, "weighted", self._select(read_one_hot(targets), first.sum))
        raise Mismatch

    def _add(self, view: View, left: Term, right: Term, sign: int) -> Term:
        row, other = (right, left) if right.kind == "row" else (left, right)
        is_for_each_row = not without(self._factors, row.view.factors + self.vocabulary)
        if other.kind == "logits" and is_for_each_row and not (row.sum.logit or row.sum.total):
            return Term(view, "logits", left.sum.plus(right.sum, sign))
        if other.kind == "row" and row.view.factors == other.view.factors:
            return Term(view, "row", left.sum.plus(right.sum, sign))
        raise Mismatch

    def _contract(self, matmul: Matmul, logits: Sum) -> Term:
        """An einsum with one-hot targets."""
        labels = read_one_hot(matmul.operands[1])
        is_by_row = not without(matmul.result.factors, self._factors)
        if logits.has_max or not is_by_row or without(labels.vocabulary, matmul.contracted):
            raise Mismatch
        return Term(matmul.result, "row", self._select(labels, logits))

    def _reduce(self, node: Node, term: Term) -> Term:
        axes, layout = set(map(int, node.params["axes"])), term.view.layout
        reduced = all_factors(layout[axis] for axis in sorted(axes))
        view = View(node.output, tuple(each for at, each in enumerate(layout) if at not in axes))
        is_sum = node.name == "reduce_sum"
        if term.kind == "weighted" and is_sum and not without(self.vocabulary, reduced):
            return Term(view, "row", term.sum)  # It may add up rows as well.
        if term.kind == "logits" and is_sum:  # As for label smoothing.
            size = size_of(self.vocabulary)
            if (
                not self.vocabulary
                or without(self.vocabulary, reduced)
                or not isinstance(size, int)
            ):
                raise Mismatch
            return Term(
                view, "row", Sum(total=term.sum.logit).plus(term.sum._replace(logit=0), size)
            )
        if term.kind != ("exp" if is_sum else "logits") or term.sum.logit != 1:
            raise Mismatch
        self._require_vocabulary(reduced)
        statistic = Sum(logit=-1, log_sum_exp=1) if is_sum else Sum(logit=-1, row_max=1)
        return Term(view, "sum_exp" if is_sum else "row", term.sum.plus(statistic))

    def _select(self, labels: Labels, logits: Sum) -> Sum:
        if self.labels is not None:
            raise Mismatch
        self._require_vocabulary(labels.vocabulary)
        self.labels, self.label_shift = labels, logits.logit * logits.log_sum_exp
        return logits._replace(log_sum_exp=0)

    def _require_vocabulary(self, axis: Axis) -> None:
        if not axis or leaf_factors(self.vocabulary or axis) != leaf_factors(axis):
            raise Mismatch
        self.vocabulary = axis


def _common_layout(node: Node, terms: list[Term]) -> Layout:
    """The layout of an elementwise node's result, if its operands line up and none is repeated."""
    layout: list[Axis] = [()] * len(node.output.shape)
    for term in terms:
        if term.view.factors and len(term.view.layout) != len(layout):
            raise Mismatch
        for axis, factors in enumerate(term.view.layout[: len(layout)]):
            if factors and layout[axis] and leaf_factors(factors) != leaf_factors(layout[axis]):
                raise Mismatch
            layout[axis] = layout[axis] or factors
    factors = all_factors(layout)
    if tuple(map(size_of, layout)) != node.output.shape or len(set(factors)) < len(factors):
        raise Mismatch
    return tuple(layout)
