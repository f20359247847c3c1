"""The checked shapes and options of a convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

LAYOUTS, KERNEL_LAYOUTS = ("NHWC", "NCHW"), ("HWIO", "OIHW")
PADDING_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}  # As `jnp.pad` names them.
_PADDINGS = ("SAME", "SAME_LOWER", "VALID", *PADDING_MODES)

Pair = tuple[int, int]


@dataclass(frozen=True)
class Geometry:
    """Pairs are for height and width, and explicit padding is `(before, after)` for each."""

    stride: Pair
    padding: str | tuple[Pair, Pair]
    dilation: Pair
    groups: int
    layout: str
    kernel_layout: str

    @classmethod
    def of(
        cls, stride: Any, padding: Any, dilation: Any, groups: Any, layout: Any, kernel_layout: Any
    ) -> "Geometry":
        if not _is_integer(groups) or groups < 1:
            raise _error("groups", groups, "a positive integer")
        if not isinstance(layout, str) or layout not in LAYOUTS:
            raise _error("layout", layout, f"one of {LAYOUTS}")
        if not isinstance(kernel_layout, str) or kernel_layout not in KERNEL_LAYOUTS:
            raise _error("kernel_layout", kernel_layout, f"one of {KERNEL_LAYOUTS}")
        strides, dilations = _steps("stride", stride), _steps("dilation", dilation)
        return cls(strides, _padding(padding), dilations, int(groups), layout, kernel_layout)

    def check(self, x: jax.Array, kernel: jax.Array) -> None:
        if x.ndim < 3:
            raise ValueError(
                f"conv2d: `x` has shape {x.shape}, but must be "
                f"[..., {', '.join(self.layout[1:])}]. Give a grey image an axis of one channel."
            )
        channels = x.shape[self.layout.index("C") - 4]
        if channels % self.groups:
            raise ValueError(
                f"conv2d: `groups` is {self.groups}, but must divide the {channels} channels of "
                f"`x`, which is {self.layout} with shape {x.shape}."
            )
        inputs = channels // self.groups
        fitting = [
            each
            for each in KERNEL_LAYOUTS
            if kernel.ndim == 4 and kernel.shape[each.index("I")] == inputs
        ]
        if self.kernel_layout not in fitting:
            raise ValueError(
                f"conv2d: `kernel` has shape {kernel.shape}, but must be {self.kernel_layout} with "
                f"I = {inputs}, since `x` is {self.layout} with shape {x.shape} and `groups` is "
                f"{self.groups}." + "".join(f' Did you mean kernel_layout="{k}"?' for k in fitting)
            )
        sizes = dict(zip(self.kernel_layout, kernel.shape, strict=True))
        if sizes["O"] % self.groups:
            raise ValueError(
                f"conv2d: `groups` is {self.groups}, but must divide the {sizes['O']} outputs of "
                f"`kernel`, which is {self.kernel_layout} with shape {kernel.shape}."
            )
        if 0 in (sizes["H"], sizes["W"]):
            raise ValueError(
                f"conv2d: `kernel` has shape {kernel.shape}, but a window is at least 1 by 1."
            )


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _twice(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else (value, value)


def _pair(value: Any, least: int) -> Pair | None:
    both = _twice(value)
    if len(both) == 2 and all(_is_integer(each) and each >= least for each in both):
        return int(both[0]), int(both[1])
    return None


def _steps(name: str, value: Any) -> Pair:
    if pair := _pair(value, 1):
        return pair
    raise _error(name, value, "a positive integer, or a pair of them for height and width")


def _padding(value: Any) -> str | tuple[Pair, Pair]:
    if isinstance(value, str) and value.upper() in _PADDINGS:
        return value.upper()
    if len(both := _twice(value)) == 2:
        height, width = (_pair(each, 0) for each in both)
        if height and width:
            return height, width
    explicit = "a size that is not negative, (height, width) or ((top, bottom), (left, right))"
    raise _error("padding", value, f"one of {_PADDINGS}, {explicit}")


def _error(name: str, value: Any, expected: str) -> Exception:
    if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(value)):
        return TypeError(f"conv2d: `{name}` is traced, but must be {expected}. Make it static.")
    return ValueError(f"conv2d: `{name}` is {value!r}, but must be {expected}.")
