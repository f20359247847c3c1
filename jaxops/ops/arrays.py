"""Dtype and rank conversions that the ops share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def with_rank(x: jax.Array, rank: int) -> jax.Array:
    """`x` with leading axes of size 1 up to `rank`, so that it needs no rank promotion."""
    return x if x.ndim == rank else jax.lax.expand_dims(x, range(rank - x.ndim))


def axis_labels(x: jax.Array) -> tuple[str | None, ...]:
    """Labels for `dispatch.align_labelled`, under which axes line up as in broadcasting."""
    return tuple(None if size == 1 else str(axis - x.ndim) for axis, size in enumerate(x.shape))


def cast(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x.astype(dtype)`, skipping the dispatch when there is nothing to do."""
    return x if x.dtype == dtype else x.astype(dtype)


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32 if it is a narrower float, and otherwise as it is."""
    return cast(x, accumulator_dtype(x.dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x


def accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype to sum `dtype` in: itself, or the 32-bit dtype of its kind if it is narrower."""
    if np.dtype(dtype).itemsize >= 4:
        return np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return np.dtype(np.uint32 if jnp.issubdtype(dtype, jnp.unsignedinteger) else np.int32)
