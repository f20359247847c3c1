"""The steps that turn scores into a softmax's logits: scale, soft cap, bias and mask.

The attention and softmax patterns share these. A model may apply several of each, in many orders,
and an op takes one of each in a fixed order.
"""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from jaxops.fusion.graph.constants import constant_float, round_to
from jaxops.fusion.graph.views import (
    Layout,
    Mismatch,
    View,
    is_exact_cast,
    is_float_cast,
    source,
    without,
)
from jaxops.fusion.patterns.masks import Condition, split_condition
from jaxops.fusion.search import Operand, numbered
from jaxops.ops.arrays import accumulator_dtype

_ARITHMETIC = ("add", "sub", "mul", "div")
_MAX_STEPS = 10  # The scores could be either operand of each step, so this bounds the search.


class Step(NamedTuple):
    """The node that produces `result`, with the scores as its operand number `position`."""

    result: View
    position: int

    @property
    def input(self) -> View:
        return source(self.result.operands()[self.position])


class Path(NamedTuple):
    """`steps`, in program order, lead from `scores` to the logits."""

    scores: View
    steps: tuple[Step, ...]


def paths_to(logits: View, later_steps: tuple[Step, ...] = ()) -> Iterator[Path]:
    """Every path that ends in `logits`. Each comes before the shorter paths that it contains."""
    name = logits.made_by if len(later_steps) < _MAX_STEPS else None
    positions: Sequence[int] = ()
    if name in ("add", "mul"):
        positions = (0, 1)
    elif name in ("sub", "div", "tanh") or (name and is_float_cast(logits.node)):
        positions = (0,)
    elif name == "select_n" and (inputs := logits.node.inputs)[0].dtype == bool:
        # Operands 1 and 2 are the two cases. If one is a constant, the other is the scores.
        positions = [3 - fill for fill in (1, 2) if constant_float(inputs[fill]) is not None]
    for position in positions:
        step = Step(logits, position)
        if not without(logits.factors, step.input.factors):
            yield from paths_to(step.input, (step, *later_steps))
    yield Path(logits, later_steps)


@dataclass(frozen=True)
class Combiner:
    """Combines the arrays of `Logits.operands` into the one scale, bias and mask of an op.

    Attributes:
        scale_divides: for each scale, whether it divides the scores.
        bias_factors: for each bias, the constant that multiplies it.
        mask_negated: for each mask, whether zero means keep.
    """

    scale_divides: tuple[bool, ...]
    bias_factors: tuple[float, ...]
    mask_negated: tuple[bool, ...]

    def scale(self, arrays: Mapping[str, jax.Array], dtype: np.dtype) -> jax.Array | None:
        wide = [scale.astype(accumulator_dtype(dtype)) for scale in numbered("scale", arrays)]
        pairs = zip(wide, self.scale_divides, strict=True)
        scales = [1 / x if divides else x for x, divides in pairs]
        return functools.reduce(operator.mul, scales) if scales else None

    def bias(self, arrays: Mapping[str, jax.Array], dtype: np.dtype) -> jax.Array | None:
        biases = numbered("bias", arrays)
        if self.bias_factors in ((), (1.0,)):
            return biases[0] if biases else None
        wide = (bias.astype(accumulator_dtype(dtype)) for bias in biases)
        return functools.reduce(operator.add, map(operator.mul, wide, self.bias_factors))

    def mask(self, arrays: Mapping[str, jax.Array]) -> jax.Array | None:
        pairs = zip(numbered("mask", arrays), self.mask_negated, strict=True)
        masks = [~x.astype(bool) if negated else x.astype(bool) for x, negated in pairs]
        return functools.reduce(operator.and_, masks) if masks else None


@dataclass
class Logits:
    """`where(conditions, scale * cap(scores * array_scales) + biases, fill)`.

    Attributes:
        array_scales: the scales that are not constants, each with whether it divides.
        cap_scale: with a soft cap, `cap(x)` is `tanh(cap_scale * x)`. With None it is `x`.
        biases: arrays, each with the constant that multiplies it.
        bias_sum_dtype: the dtype in which a bias is added, if that is half precision.
        fill: the value of the masked logits, or None if there is no mask.
    """

    array_scales: list[tuple[View, bool]] = field(default_factory=list)
    cap_scale: float | None = None
    scale: float = 1.0
    biases: list[tuple[View, float]] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    bias_sum_dtype: np.dtype | None = None
    fill: float | None = None

    @classmethod
    def of(cls, path: Path) -> "Logits":
        """The steps of `path` in this form, or a `Mismatch` if they cannot be put in it."""
        logits = cls()
        for step in path.steps:
            logits._apply(step)
        if logits.cap_scale is not None and logits.scale <= 0:
            raise Mismatch("its soft cap is not positive")
        if not logits.conditions:
            logits.fill = None
        return logits

    def operands(self, layout: Layout, scale_layout: Layout) -> dict[str, Operand]:
        """Its arrays, named "scale0", "bias0", "mask0" and so on."""
        kinds = (
            ("scale", self.array_scales, scale_layout),
            ("bias", self.biases, layout),
            ("mask", self.conditions, layout),
        )
        return {
            f"{prefix}{index}": Operand(view, wanted_layout, broadcasts=True)
            for prefix, pairs, wanted_layout in kinds
            for index, (view, _) in enumerate(pairs)
        }

    def combiner(self) -> Combiner:
        return Combiner(
            tuple(divides for _, divides in self.array_scales),
            tuple(factor for _, factor in self.biases),
            tuple(condition.negated for condition in self.conditions),
        )

    def parts(self, is_causal: bool) -> list[str]:
        is_present = {
            "scale": self.array_scales or self.scale != 1,
            "soft cap": self.cap_scale is not None,
            "bias": self.biases,
            "causal mask": is_causal,
            "mask": self.conditions,
        }
        return [name for name in is_present if is_present[name]]

    def _apply(self, step: Step) -> None:
        node, operands = step.result.node, step.result.operands()
        is_only_scaled = not self.biases and self.fill is None and self.cap_scale is None
        # The op rounds to `bias_sum_dtype` last, so it would round any wider arithmetic too.
        half = self.bias_sum_dtype
        if half is not None and node.name in _ARITHMETIC and node.output.dtype != half:
            raise Mismatch(f"a bias is added in {half}, but `{node.name}` follows in another dtype")
        if node.name in ("mul", "div"):
            other, divides = source(operands[1 - step.position]), node.name == "div"
            if constant := constant_float(other.value):
                self._scale_by(1 / constant if divides else constant, node.output.dtype)
            elif is_only_scaled:
                self.array_scales.append((other, divides))
            else:
                raise Mismatch("an array multiplies the scores after their bias, mask or cap")
        elif node.name in ("add", "sub"):
            if self.fill is not None:
                raise Mismatch("a bias is added after the mask, and so to what is masked too")
            if node.output.dtype.itemsize == 2:
                self.bias_sum_dtype = node.output.dtype
            sign = 1.0 if node.name == "add" else -1.0
            self.biases.append((source(operands[1 - step.position]), sign))
        elif node.name == "select_n":
            fill = constant_float(operands[3 - step.position].value)
            if fill is None or not fill < math.inf:
                raise Mismatch(f"its mask fills with {fill}")
            if self.fill not in (None, fill):
                raise Mismatch(f"its masks fill with different numbers, {self.fill:g} and {fill:g}")
            self.fill = fill
            self.conditions += split_condition(Condition(operands[0], negated=step.position == 1))
        elif node.name == "tanh":
            if not is_only_scaled:
                raise Mismatch("tanh is applied after a bias, a mask or another tanh")
            self.cap_scale, self.scale = self.scale, 1.0
        else:  # A cast.
            if self.biases and not is_exact_cast(node):
                raise Mismatch(f"the biased scores are rounded to {node.output.dtype}")
            if self.fill is not None:
                self.fill = float(round_to(self.fill, node.output.dtype))

    def _scale_by(self, factor: float, dtype: np.dtype) -> None:
        self.scale *= factor
        if not 1e-30 < abs(self.scale) < 1e30 or not 1e-30 < abs(factor) < 1e30:
            raise Mismatch(f"its scale is {self.scale:g}")
        if self.fill is not None:
            if factor < 0:
                raise Mismatch("a negative scale is applied after the mask")
            self.fill = float(round_to(self.fill * factor, dtype))
        self.biases = [(bias, earlier * factor) for bias, earlier in self.biases]
