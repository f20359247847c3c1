"""Softmax and log-softmax of `x * scale + bias` over the last axis, with a mask."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.rows.plan import RowConfig, RowProgram, Statistics, schedules, why_no_schedule
from pallas_kernels.support import Gpu, Shaped, why_no_kernel

VERSION = 4

if TYPE_CHECKING:
    from pallas_kernels.rows.tile import Tile


def why_unsupported(
    x: Shaped,
    mask: Shaped | None = None,
    bias: Shaped | None = None,
    scale: Shaped | float = 1.0,
    *,
    is_causal: bool = False,
    log: bool = False,
    gpu: Gpu,
) -> str | None:
    scale_array = None if isinstance(scale, int | float) else scale
    return why_no_kernel(x=x, bias=bias, scale=scale_array) or why_no_schedule(x, gpu)


def candidates(
    x: Shaped,
    mask: Shaped | None = None,
    bias: Shaped | None = None,
    scale: Shaped | float = 1.0,
    *,
    is_causal: bool = False,
    log: bool = False,
    gpu: Gpu,
) -> tuple[RowConfig, ...]:
    masks = [] if mask is None else [jax.ShapeDtypeStruct(mask.shape, jnp.int8)]
    operands = list(_operands(x, None, bias, scale, is_causal).values())
    # Every operand that has columns is in registers at the same time as `x`.
    live_values = max(sum(each.shape[-1:] == x.shape[-1:] for each in operands + masks), 2)
    return schedules(operands, gpu, live_values=live_values, folded=masks, may_copy_shared=True)


def run(
    x: jax.Array,
    mask: jax.Array | None = None,
    bias: jax.Array | None = None,
    scale: jax.Array | float = 1.0,
    *,
    is_causal: bool = False,
    log: bool = False,
    config: RowConfig,
    interpret: bool = False,
) -> jax.Array:
    """Softmax over the last axis, computed in float32.

    Entries that are masked or `-inf` give 0, or `-inf` with `log`, even in a fully masked row.

    Args:
        x: `[..., columns]`.
        mask: boolean or integer; true keeps. Like `bias` and `scale`, it broadcasts to `x`.
        is_causal: also mask each column whose index is greater than its row's.
    """
    from pallas_kernels.rows.kernel import map_rows

    if mask is not None and mask.dtype != jnp.int8:  # Mosaic cannot load booleans.
        mask = mask.astype(bool).astype(jnp.int8)
    constants: dict[str, Any] = {"scale": float(scale)} if isinstance(scale, int | float) else {}
    program = RowProgram(
        name="log_softmax" if log else "softmax",
        summarize=functools.partial(_summarize, **constants),
        finish=functools.partial(_finish, log=log, **constants),
        empty=(-np.inf, 0.0),
        merge=_merge,
        fold=_fold_mask,
    )
    return map_rows(program, _operands(x, mask, bias, scale, is_causal), config, interpret)


def _operands(x: Any, mask: Any, bias: Any, scale: Any, is_causal: bool) -> dict[str, Any]:
    operands = {
        "x": x,
        "mask": mask,
        "bias": bias,
        "scale": None if isinstance(scale, int | float) else scale,
        "last_visible": np.arange(x.shape[-2], dtype=np.int32)[:, None] if is_causal else None,
    }
    return {name: operand for name, operand in operands.items() if operand is not None}


def _fold_mask(x: jax.Array, mask: jax.Array | None = None, **others: jax.Array) -> dict[str, Any]:
    if mask is None:
        return others | {"x": x}
    return others | {"x": jnp.where(mask.astype(jnp.int32) != 0, x, -np.inf)}


def _logits(
    tile: "Tile",
    x: jax.Array,
    scale: jax.Array | float,
    bias: jax.Array | None = None,
    last_visible: jax.Array | None = None,
) -> jax.Array:
    x = x.astype(jnp.float32)
    conditions = []
    if isinstance(scale, float):
        logits = x if scale == 1 else x * scale
    else:
        logits = x * scale.astype(jnp.float32)
    # Only a positive scale is sure to leave -inf as it is. A bias may be NaN or +inf there.
    if bias is not None or not (isinstance(scale, float) and scale >= np.finfo(np.float32).tiny):
        conditions.append(x != -np.inf)
    if bias is not None:
        logits += bias.astype(jnp.float32)
    if last_visible is not None:
        conditions.append(tile.column_indices() <= last_visible)
    if not conditions:
        return logits
    return jnp.where(functools.reduce(jnp.bitwise_and, conditions), logits, -np.inf)


def _shift(row_max: jax.Array) -> jax.Array:
    """What to subtract before `exp`: the maximum, unless that would make `-inf - -inf`."""
    return jnp.where(row_max == -np.inf, 0.0, row_max)


def _summarize(tile: "Tile", **operands: Any) -> Statistics:
    logits = _logits(tile, **operands)
    row_max = logits.max(axis=1)
    return row_max, tile.sum(jnp.exp(logits - tile.per_row(_shift(row_max))))


def _merge(left: Statistics, right: Statistics) -> Statistics:
    row_max = jnp.maximum(left[0], right[0])
    shift = _shift(row_max)
    return row_max, left[1] * jnp.exp(left[0] - shift) + right[1] * jnp.exp(right[0] - shift)


def _finish(tile: "Tile", statistics: Statistics, *, log: bool, **operands: Any) -> jax.Array:
    row_max, total = statistics
    logits = _logits(tile, **operands)
    shifted = logits - tile.per_row(_shift(row_max))
    if log:
        return jnp.where(logits == -np.inf, -np.inf, shifted - tile.per_row(jnp.log(total)))
    return jnp.where(logits == -np.inf, 0.0, jnp.exp(shifted) * tile.per_row(1.0 / total))
