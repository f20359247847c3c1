"""LayerNorm or RMSNorm, fused with `linear`. The normalised rows never leave the chip."""

import dataclasses
from typing import Any

import jax

from pallas_kernels.matmul import linear
from pallas_kernels.matmul.plan import MatmulConfig, candidate_configs, why_no_config
from pallas_kernels.matmul.problem import Norm, Problem
from pallas_kernels.support import Gpu, Shaped

VERSION = 4


def describe(
    x: Shaped,
    scale: Shaped | None,
    offset: Shaped | None,
    *linear_operands: Any,
    subtract_mean: bool,
    epsilon: float,
    return_statistics: bool = False,
    **linear_options: Any,
) -> Problem:
    """The operands and options of this module's other functions.

    Args:
        x: `[..., k]`.
        scale, offset: `[k]`.
        linear_operands, linear_options: those of `linear.describe`, from `weight` on.
        subtract_mean: true for LayerNorm, false for RMSNorm.
        return_statistics: also return what `norm_backward` needs.
    """
    norm = Norm(scale, offset, subtract_mean, float(epsilon), return_statistics)
    return dataclasses.replace(linear.describe(x, *linear_operands, **linear_options), norm=norm)


def why_unsupported(*operands: Any, gpu: Gpu, **options: Any) -> str | None:
    return why_no_config(describe(*operands, **options), gpu)


def candidates(*operands: Any, gpu: Gpu, **options: Any) -> tuple[MatmulConfig, ...]:
    return candidate_configs(describe(*operands, **options), gpu)


def run(
    *operands: Any, config: MatmulConfig, interpret: bool = False, **options: Any
) -> jax.Array | tuple[jax.Array, jax.Array | None, jax.Array]:
    """The `[..., n]` output, or with `return_statistics` also float32 `[...]` mean and rstd.

    RMSNorm's mean is None.
    """
    from pallas_kernels.matmul.kernel import matmul

    results = matmul(describe(*operands, **options), config, interpret)
    if "rstd" not in results:
        return results["output"]
    return results["output"], results.get("mean"), results["rstd"]
