"""What happens to scores on their way into a softmax: scale, soft cap, bias and mask."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.fusion.graph.constants import number, rounded
from jaxops.fusion.graph.views import Mismatch, View, is_exact_cast, is_float_cast, source, without
from jaxops.fusion.patterns.masks import Condition, conjuncts
from jaxops.ops.arrays import accumulator_dtype

_ARITHMETIC = ("add", "sub", "mul", "div")
_MOST_STEPS = 10  # Each may branch two ways, so this bounds the search.


class Step(NamedTuple):
    """The node of `result`, applied to its operand of the number `position`."""

    result: View
    position: int

    @property
    def input(self) -> View:
        return source(self.result.operands()[self.position])


def paths_behind(logits: View, path: tuple[Step, ...] = ()) -> Iterator[tuple[Step, ...]]:
    """Each run of steps that ends in `logits`, in program order. A run precedes its own tails."""
    name = logits.made_by if len(path) < _MOST_STEPS else None
    positions: Sequence[int] = ()
    if name in ("add", "mul"):
        positions = (0, 1)
    elif name in ("sub", "div", "tanh") or (name and is_float_cast(logits.node)):
        positions = (0,)
    elif name == "select_n" and logits.node.inputs[0].dtype == bool:
        positions = [3 - fill for fill in (1, 2) if number(logits.node.inputs[fill]) is not None]
    for position in positions:
        step = Step(logits, position)
        if not without(logits.factors, step.input.factors):
            yield from paths_behind(step.input, (step, *path))
    yield path


@dataclass
class Logits:
    """`where(conditions, scale * capped(scores * scales) + biases, fill)`.

    Attributes:
        scales: arrays, each with whether it divides.
        inner_scale: if there is a cap, `capped(x)` is `tanh(inner_scale * x)`.
        biases: arrays, each with a factor.
        bias_sum_dtype: the half-precision dtype in which a bias is added, if one is.
        fill: None if nothing is masked.
    """

    scales: list[tuple[View, bool]] = field(default_factory=list)
    inner_scale: float | None = None
    scale: float = 1.0
    biases: list[tuple[View, float]] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    bias_sum_dtype: Any = None
    fill: float | None = None

    @classmethod
    def of(cls, path: Sequence[Step]) -> "Logits":
        logits = cls()
        for step in path:
            logits._take(step)
        if logits.inner_scale is not None and logits.scale <= 0:
            raise Mismatch("its soft cap is not positive")
        if not logits.conditions:
            logits.fill = None
        return logits

    def _take(self, step: Step) -> None:
        node, operands = step.result.node, step.result.operands()
        is_plain = not self.biases and self.fill is None and self.inner_scale is None
        # The op sums all biases, scaled, and only then rounds as `bias_sum_dtype` would.
        half = self.bias_sum_dtype
        if half is not None and node.name in _ARITHMETIC and node.output.dtype != half:
            raise Mismatch(f"a bias is added in {half}, but `{node.name}` follows in another dtype")
        if node.name in ("mul", "div"):
            other, divides = source(operands[1 - step.position]), node.name == "div"
            if constant := number(other.value):
                self._scale_by(1 / constant if divides else constant, node.output.dtype)
            elif is_plain:
                self.scales.append((other, divides))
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
            fill = number(operands[3 - step.position].value)
            if fill is None or not fill < math.inf:
                raise Mismatch(f"its mask fills with {fill}")
            if self.fill not in (None, fill):
                raise Mismatch(f"its masks fill with different numbers, {self.fill:g} and {fill:g}")
            self.fill = fill
            self.conditions += conjuncts(Condition(operands[0], negated=step.position == 1))
        elif node.name == "tanh":
            if not is_plain:
                raise Mismatch("tanh is applied after a bias, a mask or another tanh")
            self.inner_scale, self.scale = self.scale, 1.0
        else:
            if self.biases and not is_exact_cast(node):
                raise Mismatch(f"the biased scores are rounded to {node.output.dtype}")
            if self.fill is not None:
                self.fill = float(rounded(self.fill, node.output.dtype))

    def _scale_by(self, factor: float, dtype: Any) -> None:
        self.scale *= factor
        if not 1e-30 < abs(self.scale) < 1e30 or not 1e-30 < abs(factor) < 1e30:
            raise Mismatch(f"its scale is {self.scale:g}")
        if self.fill is not None:
            if factor < 0:
                raise Mismatch("a negative scale is applied after the mask")
            self.fill = float(rounded(self.fill * factor, dtype))
        self.biases = [(bias, earlier * factor) for bias, earlier in self.biases]

    def parts(self, is_causal: bool, has_mask: bool) -> list[str]:
        present = {
            "scale": self.scales or self.scale != 1,
            "soft cap": self.inner_scale is not None,
            "bias": self.biases,
            "causal mask": is_causal,
            "mask": has_mask,
        }
        return [name for name, there in present.items() if there]


def numbered(stem: str, arrays: dict[str, jax.Array]) -> list[jax.Array]:
    """Those named `stem0`, `stem1` and so on."""
    return [array for name, array in arrays.items() if name.rstrip("0123456789") == stem]


def total_scale(scales: Sequence[jax.Array], divides: Sequence[bool], dtype: np.dtype) -> Any:
    wide = [scale.astype(accumulator_dtype(dtype)) for scale in scales]
    return math.prod(1 / x if invert else x for x, invert in zip(wide, divides, strict=True))


def total_bias(biases: Sequence[jax.Array], factors: Sequence[float], dtype: np.dtype) -> Any:
    if tuple(factors) in ((), (1.0,)):
        return biases[0] if biases else None
    wide = (bias.astype(accumulator_dtype(dtype)) for bias in biases)
    return functools.reduce(operator.add, map(operator.mul, wide, factors))


def total_mask(arrays: Sequence[jax.Array], negated: Sequence[bool]) -> jax.Array | None:
    """The mask that the arrays of some conditions make."""
    masks = [
        ~x.astype(bool) if flip else x.astype(bool) for x, flip in zip(arrays, negated, strict=True)
    ]
    return functools.reduce(operator.and_, masks) if masks else None
