"""A matmul call, described without its data, and whether the kernel can take it."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_kernels.matmul.activation import Activation, why_not_elementwise
from pallas_kernels.support import MAX_INDEX, Gpu, Shaped, itemsize, why_no_kernel

SWIZZLE_BYTES = 128  # The width of the shared-memory rows that `wgmma` reads fastest.

_ALLOWS_TF32 = (
    *(None, lax.Precision.DEFAULT, "default", "fastest", "bfloat16"),
    *(lax.Precision.HIGH, "high", "tensorfloat32"),
    *(lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.TF32_TF32_F32, "TF32_TF32_F32"),
)


class Extent(enum.Enum):
    """The axes of the `[rows, columns]` output along which an epilogue operand varies."""

    SCALAR = enum.auto()
    ROWS = enum.auto()
    COLUMNS = enum.auto()
    BOTH = enum.auto()

    @classmethod
    def of(cls, operand: Shaped) -> "Extent":
        has_columns = math.prod(operand.shape[-1:]) > 1
        if math.prod(operand.shape[:-1]) > 1:
            return cls.BOTH if has_columns else cls.ROWS
        return cls.COLUMNS if has_columns else cls.SCALAR


def stored_dtype(operand: Shaped) -> Any:
    """The dtype in which an epilogue operand reaches the kernel: Mosaic cannot load booleans."""
    return jnp.dtype(jnp.int32 if operand.dtype == jnp.bool_ else operand.dtype)


@dataclass(frozen=True)
class Norm:
    """How to normalise the rows of `x` on their way to the tensor cores."""

    scale: Any
    offset: Any
    subtract_mean: bool
    epsilon: float
    return_statistics: bool


@dataclass(frozen=True)
class Problem:
    """`activation(norm(x) @ weight + bias, *captured) + residual`, with `x` as `[m, k]`.

    The operands are arrays when the kernel runs, and anything `Shaped` before.
    """

    x: Any
    weight: Any
    bias: Any
    residual: Any
    captured: Sequence[Any]
    activation: Activation | None
    transpose_weight: bool
    precision: Any
    requested_dtype: Any
    norm: Norm | None = None

    @property
    def m(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def k(self) -> int:
        return self.x.shape[-1]

    @property
    def n(self) -> int:
        return self.weight.shape[0 if self.transpose_weight else 1]

    @property
    def out_dtype(self) -> Any:
        return jnp.dtype(self.x.dtype if self.requested_dtype is None else self.requested_dtype)

    @property
    def weight_is_k_major(self) -> bool:
        """Whether the kernel sees the weight as `[n, k]`: tf32 `wgmma` reads nothing else."""
        return self.transpose_weight or self.x.dtype == jnp.float32

    @property
    def norm_operands(self) -> dict[str, Any]:
        operands = {"scale": self.norm.scale, "offset": self.norm.offset} if self.norm else {}
        return {name: operand for name, operand in operands.items() if operand is not None}

    @property
    def epilogue_operands(self) -> dict[str, Any]:
        captured = {f"captured_{index}": operand for index, operand in enumerate(self.captured)}
        operands = {"bias": self.bias, "residual": self.residual, **captured}
        return {name: operand for name, operand in operands.items() if operand is not None}

    def epilogue_names(self, extent: Extent) -> list[str]:
        return [name for name, each in self.epilogue_operands.items() if Extent.of(each) is extent]

    @property
    def panel(self) -> int:
        """The elements of K in one swizzled row."""
        return SWIZZLE_BYTES // itemsize(self.x)

    @property
    def widest_slab(self) -> int:
        """The most columns that the epilogue can take at once: a swizzled row of each tile."""
        tiles = [self.epilogue_operands[name] for name in self.epilogue_names(Extent.BOTH)]
        return SWIZZLE_BYTES // max(
            [self.out_dtype.itemsize, *(stored_dtype(a).itemsize for a in tiles)]
        )


def why_no_matmul(problem: Problem, gpu: Gpu) -> str | None:
    x, weight = problem.x, problem.weight
    if reason := why_no_kernel(
        x=x, weight=weight, bias=problem.bias, residual=problem.residual, **problem.norm_operands
    ):
        return reason
    if gpu.compute_capability != (9, 0):
        return f"the matmul kernels have a schedule only for Hopper (9.0), and this card has {gpu}"
    if x.dtype != weight.dtype:
        return f"x is {x.dtype} and the weight is {weight.dtype}, and the kernel needs one dtype"
    if problem.out_dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"out_dtype is {problem.out_dtype}, not float32, bfloat16 or float16"
    if reason := _why_not_precise_enough(x.dtype, problem.precision):
        return reason
    for name, size in (("K", problem.k), ("N", problem.n)):
        if size % 8:
            return f"{name} is {size}, and TMA needs a multiple of 8 to keep rows 16-byte aligned"
    # TMA takes one coordinate an axis, so the number of elements has no limit of its own.
    tiles = problem.m * problem.n // 64**2
    if max(problem.m, problem.k, problem.n, tiles) > MAX_INDEX // 2:
        return f"{problem.m} x {problem.k} x {problem.n} is past the kernel's 32-bit tile indices"
    if problem.activation is None:
        return None
    return why_not_elementwise(problem.activation, [a.dtype for a in problem.captured])


def _why_not_precise_enough(dtype: Any, precision: Any) -> str | None:
    for wanted in precision if isinstance(precision, tuple | list) else (precision,):
        if wanted in _ALLOWS_TF32:
            continue
        if wanted not in (lax.Precision.HIGHEST, "highest", "float32"):
            return f"the kernel does not implement precision={wanted}"
        if dtype == jnp.float32:  # Products of half-precision values are exact already.
            return f"the tensor cores take float32 as tf32, which precision={wanted} rules out"
    return None
