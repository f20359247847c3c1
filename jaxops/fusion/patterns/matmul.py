"""Matrix products: their axes, dtypes and precision."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import DotAlgorithmPreset, Precision

from jaxops.fusion.graph.constants import FLOATS
from jaxops.fusion.graph.dataflow import Node
from jaxops.fusion.graph.views import Axis, Mismatch, View, flat, fresh
from jaxops.ops.arrays import accumulator_dtype

DOT = "dot_general"

# What every op does with half precision anyway.
_PLAIN_ALGORITHMS = {
    np.dtype(jnp.bfloat16): DotAlgorithmPreset.BF16_BF16_F32,
    np.dtype(jnp.float16): DotAlgorithmPreset.F16_F16_F32,
}


class Product(NamedTuple):
    """A `dot_general` with all its axes named."""

    operands: tuple[View, View]
    contracted: Axis
    result: View

    @classmethod
    def behind(cls, result: View) -> "Product":
        node = result.node
        contracting, batch = _checked(node)
        inner = fresh(node.inputs[0].shape[axis] for axis in contracting[0])
        free = iter(result.layout[len(batch[0]) :])
        operands = []
        for side, value in enumerate(node.inputs):
            named = dict(zip(batch[side], result.layout, strict=False))
            named |= zip(contracting[side], inner, strict=True)
            layout = [named[a] if a in named else next(free) for a in range(len(value.shape))]
            operands.append(View(value, tuple(layout)))
        return cls((operands[0], operands[1]), flat(inner), result)

    @classmethod
    def ahead(cls, given: View, node: Node) -> "Product":
        """The product `node`, of which `given` is an operand and becomes the first."""
        contracting, batch = _checked(node)
        side = node.inputs.index(given.value)
        other = node.inputs[1 - side]
        layout = list(fresh(other.shape))
        for axes in (batch, contracting):
            for ours, theirs in zip(axes[side], axes[1 - side], strict=True):
                layout[theirs] = given.layout[ours]
        views = (given, View(other, tuple(layout)))
        result = [given.layout[axis] for axis in batch[side]]
        for index, view in enumerate(views[::-1] if side else views):
            taken = (*batch[index], *contracting[index])
            result += [axis for place, axis in enumerate(view.layout) if place not in taken]
        contracted = flat(given.layout[axis] for axis in contracting[side])
        return cls(views, contracted, View(node.output, tuple(result)))

    @property
    def node(self) -> Node:
        return self.result.node

    @property
    def dtype(self) -> np.dtype:
        """What it multiplies in."""
        return widest(*(operand.dtype for operand in self.operands))

    @property
    def precision(self) -> Any:
        """As the ops take it."""
        precision = self.node.params["precision"]
        if isinstance(precision, tuple) and len(set(precision)) == 1:
            precision = precision[0]
        if precision is None or isinstance(precision, Precision):
            return precision
        if precision == _PLAIN_ALGORITHMS.get(self.dtype):
            return None
        in_full = self.result.dtype == self.dtype == accumulator_dtype(self.dtype)
        if in_full and not isinstance(precision, tuple):
            return precision
        raise Mismatch(f"the op has no equal of precision={precision} for {self.dtype}")


def widest(*dtypes: Any) -> np.dtype:
    """The narrowest float that holds them all."""
    size = max(dtype.itemsize for dtype in dtypes)
    first, *others = {dtype for dtype in dtypes if dtype.itemsize == size}
    return np.dtype(np.float32) if others else first


def _checked(node: Node) -> Any:
    if any(each.dtype not in FLOATS or 0 in each.shape for each in (*node.inputs, node.output)):
        raise Mismatch
    return node.params["dimension_numbers"]
