"""The gradient of LayerNorm and RMSNorm with respect to `x`, from `x` and its row statistics."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from pallas_kernels.rows.plan import RowConfig, RowProgram, Statistics, schedules, why_no_schedule
from pallas_kernels.support import Gpu, Shaped, why_no_kernel

VERSION = 4

if TYPE_CHECKING:
    from pallas_kernels.rows.tile import Tile


def why_unsupported(
    x: Shaped,
    mean: Shaped | None,
    rstd: Shaped,
    scale: Shaped | None,
    cotangent: Shaped,
    *,
    gpu: Gpu,
) -> str | None:
    reason = why_no_kernel(x=x, mean=mean, rstd=rstd, scale=scale, cotangent=cotangent)
    return reason or why_no_schedule(x, gpu)


def candidates(
    x: Shaped,
    mean: Shaped | None,
    rstd: Shaped,
    scale: Shaped | None,
    cotangent: Shaped,
    *,
    gpu: Gpu,
) -> tuple[RowConfig, ...]:
    operands = [x, cotangent] if scale is None else [x, cotangent, scale]
    return schedules(operands, gpu, live_values=3)


def run(
    x: jax.Array,
    mean: jax.Array | None,
    rstd: jax.Array,
    scale: jax.Array | None,
    cotangent: jax.Array,
    *,
    config: RowConfig,
    interpret: bool = False,
) -> jax.Array:
    """Pull `cotangent` back through `(x - mean) * rstd * scale + offset` to `x`.

    Without `scale` the Jacobian is symmetric, so this also pushes a tangent forward.

    Args:
        x, cotangent: `[..., features]`.
        mean, rstd: `[...]`, the statistics of `x`. RMSNorm has no mean.
        scale: `[features]`.
    """
    from pallas_kernels.rows.kernel import map_rows

    operands = {"x": x, "cotangent": cotangent, "rstd": rstd[..., None]}
    if mean is not None:
        operands["mean"] = mean[..., None]
    if scale is not None:
        operands["scale"] = scale
    program = RowProgram(
        name="rms_norm_backward" if mean is None else "layer_norm_backward",
        summarize=_summarize,
        finish=functools.partial(_finish, features=x.shape[-1]),
        empty=(0.0,) if mean is None else (0.0, 0.0),
    )
    return map_rows(program, operands, config, interpret)


def _normalized(
    x: jax.Array, rstd: jax.Array, mean: jax.Array | None = None, **_: jax.Array
) -> jax.Array:
    x = x.astype(jnp.float32)
    return (x if mean is None else x - mean.astype(jnp.float32)) * rstd.astype(jnp.float32)


def _scaled(cotangent: jax.Array, scale: jax.Array | None = None, **_: jax.Array) -> jax.Array:
    """The cotangent of the normalised row."""
    cotangent = cotangent.astype(jnp.float32)
    return cotangent if scale is None else cotangent * scale.astype(jnp.float32)


def _summarize(tile: "Tile", **operands: jax.Array) -> Statistics:
    """The sums of `scaled * normalized` and, for LayerNorm, of `scaled`."""
    scaled = _scaled(**operands)
    projection = tile.sum(scaled * _normalized(**operands))
    return (projection, tile.sum(scaled)) if "mean" in operands else (projection,)


def _finish(
    tile: "Tile", statistics: Statistics, *, features: int, **operands: jax.Array
) -> jax.Array:
    projection, *mean = (tile.per_row(total * (1 / features)) for total in statistics)
    projected = _scaled(**operands) - _normalized(**operands) * projection
    if mean:
        projected -= mean[0]
    return projected * operands["rstd"].astype(jnp.float32)
