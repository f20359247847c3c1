"""`activation(x @ gate_weight) * (x @ up_weight)`. Each stage of `x` feeds both products."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels.matmul import linear
from pallas_kernels.matmul.plan import MatmulConfig, candidate_configs, why_no_config
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.support import Gpu, Shaped

VERSION = 1


def describe(
    x: Shaped,
    gate_weight: Shaped,
    up_weight: Shaped,
    captured: Sequence[Shaped] = (),
    *,
    return_products: bool = False,
    **linear_options: Any,
) -> Problem:
    """The operands and options of this module's other functions.

    Args:
        x, captured, linear_options: as in `linear.describe`.
        gate_weight, up_weight: of one shape, each as `linear.describe`'s `weight`.
        return_products: also return what the backward pass needs.
    """
    gate = linear.describe(x, gate_weight, captured=captured, **linear_options)
    return dataclasses.replace(gate, up_weight=up_weight, return_products=return_products)


def why_unsupported(*operands: Any, gpu: Gpu, **options: Any) -> str | None:
    return why_no_config(describe(*operands, **options), gpu)


def candidates(*operands: Any, gpu: Gpu, **options: Any) -> tuple[MatmulConfig, ...]:
    return candidate_configs(describe(*operands, **options), gpu)


def run(
    *operands: Any, config: MatmulConfig, interpret: bool = False, **options: Any
) -> tuple[jax.Array, ...]:
    """The `[..., n]` output, and with `return_products` both products, in the dtype of `x`."""
    from pallas_kernels.matmul.kernel import matmul

    return tuple(matmul(describe(*operands, **options), config, interpret).values())
