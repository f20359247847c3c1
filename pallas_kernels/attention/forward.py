"""FlashAttention's forward pass, on Hopper. `Problem` describes the arguments."""

from typing import Any

import jax

from pallas_kernels.attention.plan import (
    FlashConfig,
    Problem,
    forward_schedules,
    why_no_schedule,
)
from pallas_kernels.support import Gpu

VERSION = 5


def why_unsupported(*operands: Any, gpu: Gpu, residual: bool = False, **options: Any) -> str | None:
    return why_no_schedule(Problem(*operands, **options), gpu)


def candidates(
    *operands: Any, gpu: Gpu, residual: bool = False, **options: Any
) -> tuple[FlashConfig, ...]:
    return forward_schedules(Problem(*operands, **options), gpu)


def run(
    *operands: Any,
    config: FlashConfig,
    interpret: bool = False,
    residual: bool = False,
    **options: Any,
) -> tuple[jax.Array, ...]:
    """The output; and with `residual` the log-sum-exp too, as `float32[batch, heads, queries]`."""
    from pallas_kernels.attention.kernels import forward

    return forward(Problem(*operands, **options), config, residual, interpret)
