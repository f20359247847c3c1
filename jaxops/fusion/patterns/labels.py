"""How a loss selects each row's label from the logits: with a gather, or with one-hot targets."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from jaxops.fusion.graph.constants import constant_array, constant_float, round_to
from jaxops.fusion.graph.dataflow import Node
from jaxops.fusion.graph.views import (
    CAST,
    Axis,
    Layout,
    Mismatch,
    View,
    common,
    leaf_factors,
    size_of,
    source,
)

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_OUT_OF_RANGE = {
    GatherScatterMode.CLIP: "clip",
    GatherScatterMode.PROMISE_IN_BOUNDS: "drop",
    GatherScatterMode.FILL_OR_DROP: "nan",
}


class Weighting(NamedTuple):
    """The weights with which a row's logits are summed: `off`, except for `on` at the label.

    Attributes:
        out_of_range: for a label outside the vocabulary, "clip" it, also "drop" its gradient,
            give "nan", or use only "off".
    """

    out_of_range: str
    off: float = 0.0
    on: float = 1.0


class Labels(NamedTuple):
    view: View
    vocabulary: Axis
    weighting: Weighting


def read_gather(node: Node, logits: View) -> tuple[Labels, Layout]:
    """The labels of a gather that takes one logit from each row, and the layout of its result."""
    numbers, indices = node.params["dimension_numbers"], node.inputs[1]
    if logits.value is not node.inputs[0] or set(node.params["slice_sizes"]) != {1}:
        raise Mismatch
    columns = [indices]
    if len(numbers.start_index_map) > 1 and View.of(indices).made_by == "concatenate":
        columns = View.of(indices).node.inputs
    if len(columns) != len(numbers.start_index_map) or any(x.shape[-1] != 1 for x in columns):
        raise Mismatch

    # For each axis of rows, the axis of the indices that runs along it.
    along = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    others = []
    for axis, column in zip(numbers.start_index_map, columns, strict=True):
        view = View.of(column)
        counted = _counted_axis(view) if len(columns) > 1 else None
        if counted in view.layout and size_of(counted) == logits.value.shape[axis]:
            along[axis] = view.layout.index(counted)
        else:
            others.append((axis, column))
    if len(others) != 1:
        raise Mismatch
    ((vocabulary, labels),) = others

    layout: list[Axis] = [()] * len(indices.shape)
    for axis, factors in enumerate(logits.layout):
        if axis != vocabulary and factors:
            if axis not in along or layout[along[axis]]:
                raise Mismatch
            layout[along[axis]] = factors
    if tuple(map(size_of, layout)) != labels.shape:
        raise Mismatch
    rows = iter(layout)
    result = [() if a in numbers.offset_dims else next(rows) for a in range(len(node.output.shape))]

    mode = _OUT_OF_RANGE.get(node.params["mode"])
    if mode is None or (mode == "nan" and not math.isnan(node.params["fill_value"])):
        raise Mismatch
    weighting = Weighting(mode)
    return Labels(View(labels, tuple(layout)), logits.layout[vocabulary], weighting), tuple(result)


def read_one_hot(targets: View) -> Labels:
    """The labels of one-hot targets, which arithmetic with constants may have smoothed."""
    targets = source(targets)
    name = targets.made_by
    operands = targets.operands() if name in (*_ARITHMETIC, "eq", "select_n", CAST) else []
    constants = [constant_float(each.value) for each in operands]
    if name == "eq":
        for labels, positions in (operands, operands[::-1]):
            vocabulary, labels = _counted_axis(positions), source(labels)
            if vocabulary and not common(labels.factors, vocabulary):
                return Labels(labels, vocabulary, Weighting("off"))
    if constants.count(None) != 1 or name == "eq":
        raise Mismatch

    found = read_one_hot(operands[constants.index(None)])
    values = np.array([found.weighting.off, found.weighting.on])
    inputs = [values if each is None else each for each in constants]
    if name == "select_n":
        values = np.where(inputs[0], inputs[2], inputs[1])
    elif name in _ARITHMETIC:
        if not jnp.issubdtype(targets.dtype, jnp.floating):
            raise Mismatch
        with np.errstate(all="ignore"):
            values = _ARITHMETIC[name](*inputs)
    off, on = (float(round_to(each, targets.dtype)) for each in values)
    if not math.isfinite(on - off):
        raise Mismatch
    return found._replace(weighting=Weighting("off", off, on))


def _counted_axis(view: View) -> Axis | None:
    """The axis along which `view` is 0, 1, 2 and so on, if it is constant along the others."""
    view = source(view, through=_is_integer_widening)
    if not jnp.issubdtype(view.dtype, jnp.integer):
        return None
    if view.made_by == "select_n":  # Indexing adds the length to a negative index.
        is_negative, index, _ = map(source, view.operands())
        if (known := constant_array(is_negative.value)) is not None:
            return None if known.any() else _counted_axis(index)
        if is_negative.made_by != "lt" or constant_float(is_negative.node.inputs[1]) != 0:
            return None
        return _counted_axis(index) if source(is_negative.operands()[0]).is_same(index) else None
    if view.made_by == "iota":
        axis = view.layout[view.node.params["dimension"]]
    elif len(view.value.shape) == 1 and (array := constant_array(view.value)) is not None:
        if (array != np.arange(len(array))).any():
            return None
        axis = view.layout[0]
    else:
        return None
    size = size_of(axis)
    fits = (
        size <= jnp.iinfo(view.dtype).max + 1 if isinstance(size, int) else view.dtype.itemsize > 2
    )
    return leaf_factors(axis) if fits else None


def _is_integer_widening(node: Node) -> bool:
    if node.name != CAST:
        return False
    before, after = node.inputs[0].dtype, node.output.dtype
    return before.kind in "iu" and after.kind in "iu" and np.can_cast(before, after)
