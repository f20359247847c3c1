"""`activation(x @ weight + bias) + residual` on the tensor cores."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

from pallas_kernels.matmul.activation import Activation, Gelu
from pallas_kernels.matmul.plan import MatmulConfig, candidate_configs, why_no_config
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.support import Gpu, Shaped

VERSION = 4


def describe(
    x: Shaped,
    weight: Shaped,
    bias: Shaped | None = None,
    residual: Shaped | None = None,
    captured: Sequence[Shaped] = (),
    *,
    activation: Activation | Gelu | None = None,
    transpose_weight: bool = False,
    precision: jax.lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
) -> Problem:
    """The operands and options of this module's other functions.

    Args:
        x: `[..., k]`.
        weight: `[k, n]`, or `[n, k]` with `transpose_weight`, in the dtype of `x`.
        bias: `[n]`. Like `residual` and each of `captured`, it may be anything that broadcasts to
            the output, `[..., n]`.
        activation: gets a float32 tile of the output, then that tile of each of `captured`.
        precision: as in `jax.lax.dot`. Float32 is multiplied as tf32, if this allows it.
        out_dtype: by default that of `x`.
    """
    return Problem(
        x, weight, bias, residual, captured, activation, transpose_weight, precision, out_dtype
    )


def why_unsupported(*operands: Any, gpu: Gpu, **options: Any) -> str | None:
    return why_no_config(describe(*operands, **options), gpu)


def candidates(*operands: Any, gpu: Gpu, **options: Any) -> tuple[MatmulConfig, ...]:
    return candidate_configs(describe(*operands, **options), gpu)


def run(*operands: Any, config: MatmulConfig, interpret: bool = False, **options: Any) -> jax.Array:
    """The `[..., n]` output."""
    from pallas_kernels.matmul.kernel import matmul

    return matmul(describe(*operands, **options), config, interpret)["output"]
