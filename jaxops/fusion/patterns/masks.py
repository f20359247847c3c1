"""Taking a mask apart, and telling which parts are causal or a window."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops.fusion.graph.constants import concrete, number
from jaxops.fusion.graph.dataflow import Node, Value
from jaxops.fusion.graph.views import CAST, Axis, View, leaves, size_of, source, without

# `a <comparison> b` as `sign * (a - b) >= least`.
_COMPARISONS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}
_LARGEST_OFFSET = 2**28  # A few of these and a position still add up within int32.
_DEEPEST = 8  # Masks are shallow. The bound keeps the search short in a graph that is not.


class Condition(NamedTuple):
    """Keeps where `view` is not zero; or, if `negated`, where it is."""

    view: View
    negated: bool = False


class Band(NamedTuple):
    """Keeps where `low <= key - query <= high`. None is no bound."""

    low: int | None = None
    high: int | None = None

    def __and__(self, other: "Band") -> "Band":
        lows, highs = ([x for x in pair if x is not None] for pair in zip(self, other, strict=True))
        return Band(max(lows, default=None), min(highs, default=None))


def conjuncts(condition: Condition, depth: int = 0) -> list[Condition]:
    """Simpler conditions that all hold just where this one does."""
    view, negated = source(condition.view, through=_keeps_truth), condition.negated
    if (constant := number(view.value)) is not None and bool(constant) != negated:
        return []
    parts: list[Condition] = []
    name = view.made_by if depth < _DEEPEST else None
    if view.dtype == bool and name == ("or" if negated else "and"):
        parts = [Condition(each, negated) for each in view.operands()]
    elif view.dtype == bool and name == "not":
        parts = [Condition(view.operands()[0], not negated)]
    elif name in ("ne", "eq") and number(view.node.inputs[1]) == 0:
        parts = [Condition(view.operands()[0], negated != (name == "eq"))]
    elif name == "select_n" and view.node.inputs[0].dtype == bool:
        which, *cases = view.operands()
        for kept, zero in ((1, 0), (0, 1)):
            if number(cases[zero].value) != 0:
                continue
            if not negated:
                parts = [Condition(which, not kept), Condition(cases[kept])]
            elif number(cases[kept].value):
                parts = [Condition(which, bool(kept))]
    if not parts:
        return [Condition(view, negated)]
    return [leaf for part in parts for leaf in conjuncts(part, depth + 1)]


def split_band(
    conditions: Sequence[Condition], queries: Axis, keys: Axis
) -> tuple[Band, list[Condition]]:
    """The causal mask or window among `conditions`, and the others."""
    band, others = Band(), []
    for condition in conditions:
        found = _computed_band(condition, queries, keys) or _stored_band(condition, queries, keys)
        if found is None:
            others.append(condition)
        else:
            band &= found
    if band.high is None or (band.low is not None and band.low > band.high):
        return Band(), list(conditions)
    return band, others


def band_of_bias(view: View, queries: Axis, keys: Axis, hiding: float) -> Band | None:
    """The band within which a bias is zero, if outside it the bias is `hiding` or less."""
    if (matrices := _stored(view, queries, keys)) is not None:
        is_zero = matrices == 0
        return _band_in(is_zero) if (is_zero | (matrices <= hiding)).all() else None
    view = source(
        view, through=lambda node: node.name == CAST and node.inputs[0].dtype == node.output.dtype
    )
    if view.made_by != "select_n" or view.node.inputs[0].dtype != bool:
        return None
    which, *cases = view.operands()
    for kept in (0, 1):
        fill = number(cases[1 - kept].value)
        if number(cases[kept].value) == 0 and fill is not None and fill <= hiding:
            band, others = split_band(conjuncts(Condition(which, not kept)), queries, keys)
            return None if others else band
    return None


def _keeps_truth(node: Node) -> bool:
    return node.name == CAST and bool in (node.inputs[0].dtype, node.output.dtype)


def _computed_band(condition: Condition, queries: Axis, keys: Axis) -> Band | None:
    """From a comparison of positions, without building the mask."""
    view = condition.view
    if view.made_by not in _COMPARISONS or not queries:
        return None
    left, right = (_position(each, queries, keys) for each in view.operands())
    if left is None or right is None:
        return None
    sign, least = _COMPARISONS[view.made_by]
    if condition.negated:
        sign, least = -sign, 1 - least
    of_query, of_key, constant = map(int, sign * (left - right))
    if (of_query, of_key) == (1, -1):
        return Band(high=constant - least)
    return Band(low=least - constant) if (of_query, of_key) == (-1, 1) else None


def _position(view: View, queries: Axis, keys: Axis, depth: int = 0) -> np.ndarray | None:
    """`(a, b, c)` such that `view` is `a * query + b * key + c`."""
    view = source(view, through=lambda node: node.name == CAST and _holds_positions(node.output))
    if not _holds_positions(view.value) or depth > _DEEPEST:
        return None
    if (constant := number(view.value)) is not None:
        return np.array([0, 0, int(constant)]) if abs(constant) < _LARGEST_OFFSET else None
    if view.made_by == "iota":
        axis = leaves(view.layout[view.node.params["dimension"]])
        is_axis = [axis == leaves(queries), axis == leaves(keys)]
        return np.array([*is_axis, 0]) if any(is_axis) else None
    if view.made_by not in ("add", "sub"):
        return None
    left, right = (_position(each, queries, keys, depth + 1) for each in view.operands())
    if left is None or right is None:
        return None
    total = left + right if view.made_by == "add" else left - right
    return total if abs(total[2]) < _LARGEST_OFFSET else None


def _holds_positions(value: Value) -> bool:
    return value.dtype in (jnp.int32, jnp.int64)


def _stored_band(condition: Condition, queries: Axis, keys: Axis) -> Band | None:
    matrices = _stored(condition.view, queries, keys)
    return None if matrices is None else _band_in((matrices != 0) != condition.negated)


def _stored(view: View, queries: Axis, keys: Axis) -> np.ndarray | None:
    """An array that the function closes over, or a slice of one, as `[copies, queries, keys]`."""
    present, matrix = view.factors, leaves(queries + keys)
    if not queries or without(matrix, present) or not isinstance(size_of(present), int):
        return None
    array: Any = concrete(view.node.inputs[0] if view.made_by == "slice" else view.value)
    if array is None:
        return None
    if view.made_by == "slice":
        params = view.node.params
        strides = params["strides"] or [1] * array.ndim
        array = array[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
    order = [present.index(factor) for factor in without(present, matrix) + matrix]
    array = array.reshape([factor.size for factor in present]).transpose(order)
    return array.reshape(-1, size_of(queries), size_of(keys))


def _band_in(kept: np.ndarray) -> Band | None:
    """The first row gives the upper bound and the last the lower. The rest must bear them out."""
    _, queries, keys = kept.shape
    first, last = kept[0, 0].nonzero()[0], kept[0, -1].nonzero()[0]
    if not (first.size and last.size):
        return None
    high, low = int(first[-1]), int(last[0]) - (queries - 1)
    band = np.tri(queries, keys, high, bool) & ~np.tri(queries, keys, low - 1, bool)
    return Band(low if last[0] else None, high) if (kept == band).all() else None
