"""LayerNorm, RMSNorm and their Jacobians in plain JAX. Norm + linear uses them too.

A row's statistics are `(mean, rstd)` for LayerNorm and `(rstd,)` for RMSNorm, where `rstd` is the
reciprocal of the standard deviation. Each has the shape `x.shape[:-1]`, in float32 or wider.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxops.dispatch import Results
from jaxops.ops.arrays import accumulator_dtype, with_rank


@dataclass(frozen=True)
class Norm:
    """LayerNorm if `subtract_mean`, and RMSNorm if not."""

    subtract_mean: bool
    epsilon: float

    @property
    def statistics_count(self) -> int:
        return 2 if self.subtract_mean else 1

    def statistics(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """Those of each row of `x`, which is `[..., features]`."""
        x = x.astype(accumulator_dtype(x.dtype))
        if not self.subtract_mean:
            return (jax.lax.rsqrt(row_mean(x * x) + self.epsilon),)
        mean = row_mean(x)
        centred = x - mean[..., None]  # A second pass: E[x²] - E[x]² cancels under a large mean.
        return mean, jax.lax.rsqrt(row_mean(centred * centred) + self.epsilon)


@dataclass(frozen=True)
class NormOptions:
    norm: Norm
    statistics: bool = False  # Whether to return the row statistics too, for the derivative.


def forward(
    options: NormOptions,
    x: jax.Array,
    scale: jax.Array | None = None,
    offset: jax.Array | None = None,
) -> Results:
    statistics = options.norm.statistics(x)
    y = normalize(x, statistics, scale, offset).astype(x.dtype)
    return (y, *statistics) if options.statistics else (y,)


def jacobian_product(
    options: tuple[()],
    tangent: jax.Array,
    x: jax.Array,
    rstd: jax.Array,
    mean: jax.Array | None = None,
    scale: jax.Array | None = None,
    *,
    backward: bool,
) -> Results:
    """The Jacobian for `x`, or with `backward` its transpose, times `tangent`, `[..., features]`.

    The Jacobian is `scale` times a symmetric matrix, so its transpose just applies `scale` first.
    """
    normalized = normalize(x, (rstd,) if mean is None else (mean, rstd))
    vector = tangent.astype(rstd.dtype)
    if scale is not None and backward:
        vector *= per_feature(scale, vector)
    result = vector - normalized * row_mean(normalized * vector)[..., None]
    if mean is not None:
        result -= row_mean(vector)[..., None]
    result *= rstd[..., None]
    if scale is not None and not backward:
        result *= per_feature(scale, result)
    return (result.astype(x.dtype),)


def normalize(
    x: jax.Array,
    statistics: Sequence[jax.Array],
    scale: jax.Array | None = None,
    offset: jax.Array | None = None,
) -> jax.Array:
    """`(x - mean) * rstd * scale + offset`, in the dtype of the statistics."""
    *mean, rstd = statistics
    y = x.astype(rstd.dtype)
    if mean:
        y -= mean[0][..., None]
    y *= rstd[..., None]
    if scale is not None:
        y *= per_feature(scale, y)
    if offset is not None:
        y += per_feature(offset, y)
    return y


def per_feature(parameter: jax.Array, rows: jax.Array) -> jax.Array:
    """A `[features]` vector, in the rank and dtype of `rows`."""
    return with_rank(parameter.astype(rows.dtype), rows.ndim)


def row_mean(x: jax.Array) -> jax.Array:
    """The mean over the last axis; zero, not NaN, for rows of no features."""
    return jnp.sum(x, -1) if x.shape[-1] == 0 else jnp.mean(x, -1)
