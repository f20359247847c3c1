"""Reading a `dot_general`: its axes, dtype and precision."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import DotAlgorithmPreset, DotDimensionNumbers, Precision, PrecisionLike

from jaxops.fusion.graph.constants import FLOAT_DTYPES
from jaxops.fusion.graph.dataflow import Node
from jaxops.fusion.graph.views import Axis, Mismatch, View, all_factors, new_layout
from jaxops.ops.arrays import accumulator_dtype

DOT = "dot_general"

# The ops multiply half precision in this way by default.
_DEFAULT_ALGORITHMS = {
    np.dtype(jnp.bfloat16): DotAlgorithmPreset.BF16_BF16_F32,
    np.dtype(jnp.float16): DotAlgorithmPreset.F16_F16_F32,
}


class Matmul(NamedTuple):
    """A `dot_general` of floats, with all its axes labelled."""

    operands: tuple[View, View]
    contracted: Axis
    result: View

    @classmethod
    def from_result(cls, result: View) -> "Matmul":
        """The matmul that produces `result`."""
        node = result.node
        contracting, batch = _dimension_numbers(node)
        contracted = new_layout(node.inputs[0].shape[axis] for axis in contracting[0])
        free = iter(result.layout[len(batch[0]) :])
        operands = []
        for side, value in enumerate(node.inputs):
            shared = dict(zip(batch[side], result.layout, strict=False))
            shared |= zip(contracting[side], contracted, strict=True)
            layout = [shared[a] if a in shared else next(free) for a in range(len(value.shape))]
            operands.append(View(value, tuple(layout)))
        return cls((operands[0], operands[1]), all_factors(contracted), result)

    @classmethod
    def from_operand(cls, operand: View, node: Node) -> "Matmul":
        """The matmul `node`, which reads `operand`. That becomes `operands[0]` on either side."""
        contracting, batch = _dimension_numbers(node)
        side = node.inputs.index(operand.value)
        other = node.inputs[1 - side]
        other_layout = list(new_layout(other.shape))
        for axes in (batch, contracting):
            for axis, other_axis in zip(axes[side], axes[1 - side], strict=True):
                other_layout[other_axis] = operand.layout[axis]
        views = (operand, View(other, tuple(other_layout)))
        result = [operand.layout[axis] for axis in batch[side]]
        for index, view in enumerate(views[::-1] if side else views):
            shared = (*batch[index], *contracting[index])
            result += [factors for axis, factors in enumerate(view.layout) if axis not in shared]
        contracted = all_factors(operand.layout[axis] for axis in contracting[side])
        return cls(views, contracted, View(node.output, tuple(result)))

    @property
    def node(self) -> Node:
        return self.result.node

    @property
    def dtype(self) -> np.dtype:
        """The dtype in which it multiplies."""
        return common_dtype(*(operand.dtype for operand in self.operands))

    @property
    def precision(self) -> PrecisionLike:
        """Its precision, as the ops' `precision` argument."""
        precision = self.node.params["precision"]
        if isinstance(precision, tuple) and len(set(precision)) == 1:
            precision = precision[0]
        if precision is None or isinstance(precision, Precision):
            return precision
        if precision == _DEFAULT_ALGORITHMS.get(self.dtype):
            return None
        is_full_precision = self.result.dtype == self.dtype == accumulator_dtype(self.dtype)
        if is_full_precision and not isinstance(precision, tuple):
            return precision
        raise Mismatch(f"the op has no equivalent of precision={precision} for {self.dtype}")


def common_dtype(*dtypes: np.dtype) -> np.dtype:
    """The narrowest float dtype that holds all of these exactly."""
    size = max(dtype.itemsize for dtype in dtypes)
    first, *others = {dtype for dtype in dtypes if dtype.itemsize == size}
    return np.dtype(np.float32) if others else first


def has_batch_axes(node: Node) -> bool:
    _, (batch, _) = node.params["dimension_numbers"]
    return any(node.inputs[0].shape[axis] != 1 for axis in batch)


def _dimension_numbers(node: Node) -> DotDimensionNumbers:
    """A matmul of integers or of empty arrays is a mismatch."""
    if any(x.dtype not in FLOAT_DTYPES or 0 in x.shape for x in (*node.inputs, node.output)):
        raise Mismatch
    return node.params["dimension_numbers"]
