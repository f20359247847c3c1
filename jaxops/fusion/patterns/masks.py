"""Splitting a mask into simpler conditions, and recognising causal and sliding-window ones."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops.fusion.graph.constants import constant_array, constant_float
from jaxops.fusion.graph.dataflow import Node, Value
from jaxops.fusion.graph.views import CAST, Axis, View, leaf_factors, size_of, source, without

# Each comparison of integers `a` and `b`, as the `(sign, least)` of `sign * (a - b) >= least`.
_COMPARISONS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}
_MAX_OFFSET = 2**28  # A position plus a few offsets of this size cannot overflow int32.
_MAX_DEPTH = 8  # A real mask takes only a few ops. This bounds the search in other graphs.


class Condition(NamedTuple):
    """A mask that keeps the entries where `view` is nonzero or, if `negated`, where it is zero."""

    view: View
    negated: bool = False


class Band(NamedTuple):
    """A mask that keeps `low <= key - query <= high`, with None for no bound.

    A causal mask is `Band(high=0)`, and a sliding window has a `low` too.
    """

    low: int | None = None
    high: int | None = None

    def __and__(self, other: "Band") -> "Band":
        lows, highs = ([x for x in pair if x is not None] for pair in zip(self, other, strict=True))
        return Band(max(lows, default=None), min(highs, default=None))


def split_condition(condition: Condition, depth: int = 0) -> list[Condition]:
    """Simpler conditions whose logical AND is `condition`. It is empty if that is always true."""
    view, negated = source(condition.view, through=_is_boolean_cast), condition.negated
    if (constant := constant_float(view.value)) is not None and bool(constant) != negated:
        return []
    parts: list[Condition] = []
    name = view.made_by if depth < _MAX_DEPTH else None
    if view.dtype == bool and name == ("or" if negated else "and"):
        parts = [Condition(each, negated) for each in view.operands()]
    elif view.dtype == bool and name == "not":
        parts = [Condition(view.operands()[0], not negated)]
    elif name in ("ne", "eq") and constant_float(view.node.inputs[1]) == 0:
        parts = [Condition(view.operands()[0], negated != (name == "eq"))]
    elif name == "select_n" and view.node.inputs[0].dtype == bool:  # As in `jnp.tril`.
        predicate, *cases = view.operands()
        for kept, zero in ((1, 0), (0, 1)):
            if constant_float(cases[zero].value) != 0:
                continue
            if not negated:
                parts = [Condition(predicate, not kept), Condition(cases[kept])]
            elif constant_float(cases[kept].value):
                parts = [Condition(predicate, bool(kept))]
    if not parts:
        return [Condition(view, negated)]
    return [leaf for part in parts for leaf in split_condition(part, depth + 1)]


def extract_band(
    conditions: Sequence[Condition], queries: Axis, keys: Axis
) -> tuple[Band, list[Condition]]:
    """The causal mask or sliding window among `conditions`, and the remaining conditions."""
    band, others = Band(), []
    for condition in conditions:
        found = _computed_band(condition, queries, keys) or _constant_band(condition, queries, keys)
        if found is None:
            others.append(condition)
        else:
            band &= found
    if band.high is None or (band.low is not None and band.low > band.high):
        return Band(), list(conditions)
    return band, others


def band_of_bias(bias: View, queries: Axis, keys: Axis, threshold: float) -> Band | None:
    """The band of an additive mask: a bias that is 0 inside and at most `threshold` outside."""
    if (matrices := _constant_matrices(bias, queries, keys)) is not None:
        is_zero = matrices == 0
        return _band_of_array(is_zero) if (is_zero | (matrices <= threshold)).all() else None
    bias = source(
        bias, through=lambda node: node.name == CAST and node.inputs[0].dtype == node.output.dtype
    )
    if bias.made_by != "select_n" or bias.node.inputs[0].dtype != bool:
        return None
    predicate, *cases = bias.operands()
    for kept in (0, 1):
        fill = constant_float(cases[1 - kept].value)
        if constant_float(cases[kept].value) == 0 and fill is not None and fill <= threshold:
            conditions = split_condition(Condition(predicate, not kept))
            band, others = extract_band(conditions, queries, keys)
            return None if others else band
    return None


def _is_boolean_cast(node: Node) -> bool:
    return node.name == CAST and bool in (node.inputs[0].dtype, node.output.dtype)


def _computed_band(condition: Condition, queries: Axis, keys: Axis) -> Band | None:
    """The band of a comparison of positions, found without building the mask."""
    view = condition.view
    if view.made_by not in _COMPARISONS or not queries:
        return None
    left, right = (_coefficients(each, queries, keys) for each in view.operands())
    if left is None or right is None:
        return None
    sign, least = _COMPARISONS[view.made_by]
    if condition.negated:
        sign, least = -sign, 1 - least
    per_query, per_key, constant = map(int, sign * (left - right))
    if (per_query, per_key) == (1, -1):
        return Band(high=constant - least)
    return Band(low=least - constant) if (per_query, per_key) == (-1, 1) else None


def _coefficients(view: View, queries: Axis, keys: Axis, depth: int = 0) -> np.ndarray | None:
    """`[a, b, c]` such that `view` is `a * query + b * key + c`, or None if it is not."""
    view = source(view, through=lambda node: node.name == CAST and _is_wide_integer(node.output))
    if not _is_wide_integer(view.value) or depth > _MAX_DEPTH:
        return None
    if (constant := constant_float(view.value)) is not None:
        return np.array([0, 0, int(constant)]) if abs(constant) < _MAX_OFFSET else None
    if view.made_by == "iota":
        axis = leaf_factors(view.layout[view.node.params["dimension"]])
        is_axis = [axis == leaf_factors(queries), axis == leaf_factors(keys)]
        return np.array([*is_axis, 0]) if any(is_axis) else None
    if view.made_by not in ("add", "sub"):
        return None
    left, right = (_coefficients(each, queries, keys, depth + 1) for each in view.operands())
    if left is None or right is None:
        return None
    total = left + right if view.made_by == "add" else left - right
    return total if abs(total[2]) < _MAX_OFFSET else None


def _is_wide_integer(value: Value) -> bool:
    """Positions in any other dtype could wrap around or be rounded."""
    return value.dtype in (jnp.int32, jnp.int64)


def _constant_band(condition: Condition, queries: Axis, keys: Axis) -> Band | None:
    matrices = _constant_matrices(condition.view, queries, keys)
    return None if matrices is None else _band_of_array((matrices != 0) != condition.negated)


def _constant_matrices(view: View, queries: Axis, keys: Axis) -> np.ndarray | None:
    """A closed-over array, or a slice of one, in the shape `[other axes, queries, keys]`."""
    present, matrix = view.factors, leaf_factors(queries + keys)
    if not queries or without(matrix, present) or not isinstance(size_of(present), int):
        return None
    array = constant_array(view.node.inputs[0] if view.made_by == "slice" else view.value)
    if array is None:
        return None
    if view.made_by == "slice":
        params = view.node.params
        strides = params["strides"] or [1] * array.ndim
        array = array[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
    order = [present.index(factor) for factor in without(present, matrix) + matrix]
    by_factor = np.reshape(array, [factor.size for factor in present])
    return by_factor.transpose(order).reshape(-1, size_of(queries), size_of(keys))


def _band_of_array(keep: np.ndarray) -> Band | None:
    """The band that every matrix of `keep`, `bool[matrices, queries, keys]`, equals, if any.

    The upper bound is read from the first row and the lower bound from the last.
    """
    _, queries, keys = keep.shape
    first, last = keep[0, 0].nonzero()[0], keep[0, -1].nonzero()[0]
    if not (first.size and last.size):
        return None
    high, low = int(first[-1]), int(last[0]) - (queries - 1)
    band = np.tri(queries, keys, high, bool) & ~np.tri(queries, keys, low - 1, bool)
    return Band(low if last[0] else None, high) if (keep == band).all() else None
