"""A matmul call, and whether the kernels support it.

Nothing here imports Mosaic. The terms (panel, slab, run...) are explained in `__init__.py`.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.matmul.activation import Activation, Gelu, why_unsupported_activation
from pallas_kernels.support import MAX_INDEX, Gpu, Operand, Shaped, itemsize, why_no_kernel

SWIZZLE_BYTES = 128  # The width of the shared-memory rows that tensor cores read fastest.
ALIGNMENT = 8  # Elements. TMA and `cp.async` need rows that start on 16-byte boundaries.

_ALLOWS_TF32 = (
    *(None, lax.Precision.DEFAULT, "default", "fastest", "bfloat16"),
    *(lax.Precision.HIGH, "high", "tensorfloat32"),
    *(lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.TF32_TF32_F32, "TF32_TF32_F32"),
)

Instruction = Literal["mma", "wgmma", "tcgen05"]


def native_instruction(gpu: Gpu) -> Instruction:
    """The fastest way to a GPU's tensor cores. RTX 50 is Blackwell too, but has only `mma`."""
    by_major_version: dict[int, Instruction] = {9: "wgmma", 10: "tcgen05"}
    return by_major_version.get(gpu.compute_capability[0], "mma")


class OperandKind(enum.Enum):
    """How an epilogue operand broadcasts against the `[rows, columns]` output."""

    SCALAR = enum.auto()
    PER_ROW = enum.auto()
    PER_COLUMN = enum.auto()
    FULL = enum.auto()

    @classmethod
    def of(cls, operand: Shaped) -> "OperandKind":
        has_columns = math.prod(operand.shape[-1:]) > 1
        if math.prod(operand.shape[:-1]) > 1:
            return cls.FULL if has_columns else cls.PER_ROW
        return cls.PER_COLUMN if has_columns else cls.SCALAR


def stored_dtype(operand: Shaped) -> np.dtype:
    """The dtype in which an epilogue operand reaches the kernel: Mosaic cannot load booleans."""
    return jnp.dtype(jnp.int32 if operand.dtype == jnp.bool_ else operand.dtype)


@dataclass(frozen=True)
class Norm:
    """How to normalise the rows of `x` on their way to the tensor cores."""

    scale: Operand | None
    offset: Operand | None
    subtract_mean: bool
    epsilon: float
    return_statistics: bool


@dataclass(frozen=True)
class Problem:
    """`activation(norm(x) @ weight + bias, *captured) * (x @ up_weight) + residual`.

    The kernel takes `x` as `[m, k]`. A call with an `up_weight` is gated.
    """

    x: Operand
    weight: Operand
    bias: Operand | None
    residual: Operand | None
    captured: Sequence[Operand]
    activation: Activation | Gelu | None
    transpose_weight: bool
    precision: lax.PrecisionLike
    requested_dtype: DTypeLike | None
    norm: Norm | None = None
    up_weight: Operand | None = None
    return_products: bool = False  # Whether a gated call also writes both, in the dtype of `x`.
    is_partial: bool = False  # Whether the kernel writes only the products of a share of K.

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
    def out_dtype(self) -> np.dtype:
        return jnp.dtype(self.x.dtype if self.requested_dtype is None else self.requested_dtype)

    @property
    def weights(self) -> dict[str, Operand]:
        weights = {"weight": self.weight, "up_weight": self.up_weight}
        return {name: weight for name, weight in weights.items() if weight is not None}

    @property
    def product_names(self) -> tuple[str, ...]:
        """For each weight, the name of its product among the `outputs`."""
        return ("output",) if self.up_weight is None else ("gate", "up")

    @property
    def outputs(self) -> dict[str, np.dtype]:
        """The dtype of each `[m, n]` array that the kernel writes."""
        if self.is_partial:
            return dict.fromkeys(self.product_names, np.dtype(np.float32))
        products = self.product_names if self.return_products else ()
        return {"output": self.out_dtype, **dict.fromkeys(products, self.x.dtype)}

    @property
    def weight_is_k_major(self) -> bool:
        """Whether the kernel sees the weight as `[n, k]`: tf32 `wgmma` needs that layout."""
        return self.transpose_weight or self.x.dtype == jnp.float32

    @property
    def norm_operands(self) -> dict[str, Operand]:
        operands = {"scale": self.norm.scale, "offset": self.norm.offset} if self.norm else {}
        return {name: operand for name, operand in operands.items() if operand is not None}

    @property
    def epilogue_operands(self) -> dict[str, Operand]:
        captured = {f"captured_{index}": operand for index, operand in enumerate(self.captured)}
        operands = {"bias": self.bias, "residual": self.residual, **captured}
        return {name: operand for name, operand in operands.items() if operand is not None}

    def epilogue_names(self, kind: OperandKind) -> list[str]:
        return [
            name for name, each in self.epilogue_operands.items() if OperandKind.of(each) is kind
        ]

    @property
    def panel(self) -> int:
        """The number of elements along K in one panel."""
        return SWIZZLE_BYTES // itemsize(self.x)

    @property
    def widest_slab(self) -> int:
        """The most columns for which each output and each full-size operand fits a swizzled row."""
        tiles = [self.epilogue_operands[name] for name in self.epilogue_names(OperandKind.FULL)]
        dtypes = [*self.outputs.values(), *map(stored_dtype, tiles)]
        return SWIZZLE_BYTES // max(dtype.itemsize for dtype in dtypes)


def why_unsupported_problem(problem: Problem, gpu: Gpu) -> str | None:
    x, weights = problem.x, problem.weights
    if reason := why_no_kernel(
        x=x, **weights, bias=problem.bias, residual=problem.residual, **problem.norm_operands
    ):
        return reason
    if gpu.compute_capability < (8, 0):
        return f"the matmul kernels need compute capability 8.0 or later, and this GPU has {gpu}"
    if x.dtype == jnp.float32 and native_instruction(gpu) != "wgmma":
        return f"Mosaic multiplies float32 only on Hopper (9.0), and this GPU has {gpu}"
    if other := {weight.dtype.name for weight in weights.values() if weight.dtype != x.dtype}:
        return f"x is {x.dtype} and the weight is {min(other)}, and the kernel needs one dtype"
    if problem.out_dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"out_dtype is {problem.out_dtype}, not float32, bfloat16 or float16"
    if reason := _why_not_precise_enough(x.dtype, problem.precision):
        return reason
    if problem.k % ALIGNMENT:
        return f"K is {problem.k}, and only a multiple of 8 keeps the rows of x 16-byte aligned"
    if problem.n % ALIGNMENT and not problem.weight_is_k_major:
        return (
            f"N is {problem.n}, and only a multiple of 8 keeps the rows of an [in, out] weight "
            "16-byte aligned; an [out, in] weight, with transpose_weight=True, may have any N"
        )
    # Copies take a coordinate for each axis, so the number of elements has no limit of its own.
    tiles = problem.m * problem.n // 64**2
    if max(problem.m, problem.k, problem.n, tiles) > MAX_INDEX // 2:
        return f"{problem.m} x {problem.k} x {problem.n} is past the kernel's 32-bit tile indices"
    if problem.activation is None:
        return None
    return why_unsupported_activation(problem.activation, [a.dtype for a in problem.captured])


def _why_not_precise_enough(dtype: DTypeLike, precision: lax.PrecisionLike) -> str | None:
    for wanted in precision if isinstance(precision, tuple | list) else (precision,):
        if wanted in _ALLOWS_TF32:
            continue
        if wanted not in (lax.Precision.HIGHEST, "highest", "float32"):
            return f"the kernel does not implement precision={wanted}"
        if dtype == jnp.float32:  # Products of half-precision values are exact already.
            return f"the tensor cores take float32 as tf32, which precision={wanted} rules out"
    return None
