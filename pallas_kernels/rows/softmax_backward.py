"""The derivatives of softmax and log-softmax, from their output."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.rows.plan import RowConfig, RowProgram, Statistics, schedules, why_no_schedule
from pallas_kernels.support import Gpu, Shaped, why_no_kernel

VERSION = 4

if TYPE_CHECKING:
    from pallas_kernels.rows.tile import Tile


def why_unsupported(
    y: Shaped, cotangent: Shaped, *, log: bool = False, tangent: bool = False, gpu: Gpu
) -> str | None:
    return why_no_kernel(y=y, cotangent=cotangent) or why_no_schedule(cotangent, gpu)


def candidates(
    y: Shaped, cotangent: Shaped, *, log: bool = False, tangent: bool = False, gpu: Gpu
) -> tuple[RowConfig, ...]:
    return schedules([cotangent, y], gpu, live_values=3)


def run(
    y: jax.Array,
    cotangent: jax.Array,
    *,
    log: bool = False,
    tangent: bool = False,
    config: RowConfig,
    interpret: bool = False,
) -> jax.Array:
    """The gradient with respect to the logits, in the cotangent's dtype.

    Where the forward pass masked an entry, the cotangent is ignored and the gradient is 0.

    Args:
        y: `[..., columns]`, the output of softmax, or of log-softmax if `log`.
        cotangent: `[..., columns]`.
        tangent: push a tangent of the logits forward instead. Softmax's Jacobian is symmetric, so
            this matters only under `log`.
    """
    from pallas_kernels.rows.kernel import map_rows

    program = RowProgram(
        name="log_softmax_backward" if log else "softmax_backward",
        summarize=functools.partial(_summarize, log=log, tangent=tangent),
        finish=functools.partial(_finish, log=log, tangent=tangent),
        empty=(0.0,),
    )
    return map_rows(program, {"cotangent": cotangent, "y": y}, config, interpret)


def _unpack(y: jax.Array, cotangent: jax.Array, log: bool) -> tuple[jax.Array, ...]:
    """Whether each entry was kept, its probability, and its cotangent if it was."""
    y = y.astype(jnp.float32)
    is_kept = y != (-np.inf if log else 0.0)
    kept_cotangent = jnp.where(is_kept, cotangent.astype(jnp.float32), 0.0)
    return is_kept, jnp.exp(y) if log else y, kept_cotangent


def _summarize(tile: "Tile", *, log: bool, tangent: bool, **operands: jax.Array) -> Statistics:
    _, probability, cotangent = _unpack(log=log, **operands)
    return (tile.sum(cotangent if log and not tangent else probability * cotangent),)


def _finish(
    tile: "Tile", statistics: Statistics, *, log: bool, tangent: bool, **operands: jax.Array
) -> jax.Array:
    is_kept, probability, cotangent = _unpack(log=log, **operands)
    total = tile.per_row(statistics[0])
    if not log:
        gradient = probability * (cotangent - total)
    elif tangent:
        gradient = cotangent - total
    else:
        gradient = cotangent - probability * total
    return jnp.where(is_kept, gradient, 0.0)
