"""FlashAttention's backward pass, on Hopper.

Each function takes the operands and options that `Problem` describes, and as `saved`:

- the cotangent of the output;
- the forward kernel's log-sum-exp;
- delta: `sum(cotangent * output)` for each query, minus the cotangent of its log-sum-exp.

The last two are `float32[batch, heads, queries]`.
"""

from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels.attention.plan import (
    FlashConfig,
    Problem,
    backward_schedules,
    why_no_schedule,
)
from pallas_kernels.support import Gpu, Shaped

VERSION = 5


def why_unsupported(
    *operands: Any, saved: Sequence[Shaped], gpu: Gpu, **options: Any
) -> str | None:
    return why_no_schedule(Problem(*operands, **options), gpu)


def candidates(
    *operands: Any, saved: Sequence[Shaped], gpu: Gpu, **options: Any
) -> tuple[FlashConfig, ...]:
    return backward_schedules(Problem(*operands, **options), gpu)


def run(
    *operands: Any,
    saved: Sequence[jax.Array],
    config: FlashConfig,
    interpret: bool = False,
    **options: Any,
) -> tuple[jax.Array, ...]:
    """The gradients of query, key and value."""
    from pallas_kernels.attention.kernels import backward

    cotangent, residual, delta = saved
    return backward(Problem(*operands, **options), config, cotangent, residual, delta, interpret)
