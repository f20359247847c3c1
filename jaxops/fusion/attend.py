"""Attention as a model writes it by hand, computed with the op.

The op gives zeros for a query that sees nothing, and keeps hidden NaNs out. Hand-written attention
does neither, and a rewrite may not change that.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import dispatch
from jaxops.fusion.reading import masks
from jaxops.fusion.totals import numbered, total_bias, total_mask, total_scale
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.attention import api as attention
from jaxops.ops.attention.op import ATTENTION
from jaxops.ops.attention.options import AttentionOptions, FilledOptions


def surely_hiding(dtype: Any) -> float:
    """A logit of this or less gets no weight beside any score of a model that works."""
    return -(2.0**15) if dtype == jnp.float16 else -(2.0**29)  # The latter is near -1e9 / 2.


@dataclass(frozen=True)
class Attend:
    """See `Logits`. Its operands have the layouts of `jaxops.attention`, and are of rank 4.

    Attributes:
        fill_hides: whether `fill` is far below any score.
        zeroes_the_masked: whether the masks are the `where` of `jax.nn.softmax`.
    """

    dtype: np.dtype
    out_dtype: np.dtype
    precision: Any
    scale: float
    soft_cap: float | None
    divides: tuple[bool, ...]
    bias_factors: tuple[float, ...]
    bias_sum_dtype: Any
    negated: tuple[bool, ...]
    band: masks.Band
    fill: float | None
    fill_hides: bool
    zeroes_the_masked: bool

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, **others: jax.Array
    ) -> jax.Array:
        if scales := numbered("scale", others):
            scale = total_scale(scales, self.divides, self.dtype)
            query = cast(query, scale.dtype) * scale
        width, widest = value.shape[-1], max(value.shape[-1], key.shape[-1])
        operands = {"query": query, "key": key, "value": value}
        operands = {name: _padded(cast(x, self.dtype), widest) for name, x in operands.items()}
        if self.bias_factors:
            operands["bias"] = total_bias(numbered("bias", others), self.bias_factors, self.dtype)
        if (mask := total_mask(numbered("mask", others), self.negated)) is not None:
            operands["mask"] = mask
        if self.band.high:
            operands["query_offset"] = jnp.full(1, self.band.high, jnp.int32)

        hides = self.band.high is not None or bool(self.bias_factors or self.negated)
        implementation = dispatch.requested(ATTENTION, None)
        output, *residual = attention.apply(self._options(hides), implementation, operands)
        if hides:
            output = self._as_by_hand(output, residual[0], operands["key"], operands["value"])
        return cast(output[..., :width], self.out_dtype)

    @property
    def _needs_the_fill(self) -> bool:
        """A bias can bring what a query sees down to any fill."""
        return self.fill is not None and bool(self.bias_factors or not self.fill_hides)

    def _options(self, residual: bool) -> AttentionOptions:
        low, high = self.band
        before = None if low is None or high is None else high - low
        after = None if high is None else 0
        static = (self.scale, self.soft_cap, before, after, self.precision, residual)
        if self._needs_the_fill or self.bias_sum_dtype is not None:
            fill = -math.inf if self.fill is None else self.fill
            return FilledOptions(*static, hidden_logit=fill, bias_sum_dtype=self.bias_sum_dtype)
        return AttentionOptions(*static)

    def _as_by_hand(
        self, output: jax.Array, residual: jax.Array, key: jax.Array, value: jax.Array
    ) -> jax.Array:
        """Add the mean of the values, with a weight for each query that is nearly always zero.

        A query that sees nothing weighs all values alike, or with NaN. For the others, zero times
        a NaN among the values is NaN, as in the product that this replaces.
        """
        if self.zeroes_the_masked:
            if_blind = 0.0
        elif self.fill in (None, -math.inf) or self._needs_the_fill:
            if_blind = math.nan
        else:
            if_blind = 1.0
        dtype, heads = accumulator_dtype(self.dtype), output.shape[2]
        weight = jnp.where(residual == -jnp.inf, if_blind, jnp.zeros_like(residual))[..., None]
        mean = cast(value, dtype).mean(1, keepdims=True)
        if self.fill is None and not self.zeroes_the_masked:  # No bias can hide a NaN.
            mean += jnp.where(jnp.isnan(key).any((1, 3), keepdims=True), jnp.nan, 0).astype(dtype)
        batch, _, key_heads, size = mean.shape
        grouped = (batch, 1, key_heads, heads // key_heads, size)
        by_head = jnp.broadcast_to(mean[:, :, :, None], grouped)
        output = cast(output, dtype)
        added = output + weight * by_head.reshape(batch, 1, heads, size)
        return jnp.where(jnp.isinf(output), output, added)  # An infinity that is seen stays one.


def _padded(x: jax.Array, size: int) -> jax.Array:
    """Features of zero change no score, and add only columns that are cut off again."""
    return x if x.shape[-1] == size else jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[-1])])
