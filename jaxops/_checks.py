"""Checks and conversions that the ops share. Each error names the op and the argument."""

import contextlib
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def array(op: str, name: str, value: Any) -> jax.Array:
    """`value` as a JAX array of numbers or booleans."""
    if isinstance(value, jax.Array):
        if not jnp.issubdtype(value.dtype, jax.dtypes.extended):
            return value
    elif (
        isinstance(value, numbers.Number)
        or hasattr(value, "__array__")
        or hasattr(value, "__jax_array__")
    ):
        with contextlib.suppress(TypeError):
            return jnp.asarray(value)
    came = f"an array of {value.dtype}" if hasattr(value, "dtype") else type(value).__name__
    fix = " Convert it with jnp.asarray." if isinstance(value, list | tuple) else ""
    raise TypeError(
        f"{op}: `{name}` is {'None' if value is None else came}, "
        f"but must be an array of numbers.{fix}"
    )


def float_array(op: str, name: str, value: Any) -> jax.Array:
    converted = array(op, name, value)
    if not jnp.issubdtype(converted.dtype, jnp.floating):
        raise TypeError(
            f"{op}: `{name}` has dtype {converted.dtype}, but must be floating point. "
            f"Cast it, as in {name}.astype(jnp.float32)."
        )
    return converted


def rows(op: str, x: Any) -> jax.Array:
    """The input of a layer: `[..., features]`."""
    converted = float_array(op, "x", x)
    if converted.ndim == 0:
        raise ValueError(f"{op}: `x` is a scalar, but must have shape [..., features].")
    return converted


def vector(op: str, name: str, value: Any, size: Any, per: str) -> jax.Array | None:
    """An optional parameter of shape `[size]`."""
    if value is None:
        return None
    converted = float_array(op, name, value)
    if converted.shape != (size,):
        raise ValueError(
            f"{op}: `{name}` has shape {converted.shape}, but must have shape ({size},): "
            f"one value for each {per}."
        )
    return converted


def mask_for(op: str, where: Any, x: jax.Array) -> jax.Array | None:
    """An optional mask that broadcasts to `x`: boolean, and of its rank."""
    if where is None:
        return None
    mask = array(op, "where", where)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(
            f"{op}: `where` has dtype {mask.dtype}, but must be boolean or integer, with true for "
            "keep. Compare it, as in where > 0; only softmax and attention take an additive `bias`."
        )
    if not broadcasts_to(mask.shape, x.shape):
        raise ValueError(
            f"{op}: `where` has shape {mask.shape}, but must broadcast to {x.shape}, the shape of "
            "`x`. Axes line up from the right: add any that are missing, as in where[..., None]."
        )
    return with_rank(cast(mask, bool), x.ndim)


def broadcasts_to(shape: Sequence[Any], full: Sequence[Any]) -> bool:
    sizes = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(size in (1, whole) for size, whole in sizes)


def axes(op: str, axis: Any, shape: tuple[Any, ...]) -> tuple[int, ...]:
    """Sorted and counted from the end, so that they survive new leading axes."""
    rank = len(shape)
    if axis is None:
        return tuple(range(-rank, 0))
    try:
        given = [operator.index(each) for each in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        fix = "Pass a mask as `where=`." if getattr(axis, "ndim", 0) else "It cannot be traced."
        came = f"an array of shape {axis.shape}" if hasattr(axis, "shape") else repr(axis)
        raise TypeError(
            f"{op}: `axis` is {came}, but must be an integer, a tuple of integers or None. {fix}"
        ) from None
    if not all(-rank <= each < rank for each in given):
        raise ValueError(f"{op}: `axis` is {axis}, but `x` has {rank} axes: its shape is {shape}.")
    from_the_end = sorted({each % rank - rank for each in given})
    if len(from_the_end) < len(given):
        raise ValueError(f"{op}: `axis` is {axis}, which names an axis of `x` twice.")
    return tuple(from_the_end)


def float_dtype(op: str, name: str, value: Any, default: np.dtype) -> np.dtype:
    if value is None:
        return default
    try:
        if jnp.issubdtype(jnp.dtype(value), jnp.floating):
            return jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    except TypeError:
        pass
    raise TypeError(
        f"{op}: `{name}` is {value!r}, but must be a floating-point dtype, such as jnp.bfloat16."
    )


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"{op}: `{name}` is {value!r}, but must be True or False. "
            "Under jax.jit, make it a static argument."
        )
    return bool(value)


def epsilon(op: str, value: Any) -> float:
    if isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer):
        value = value.item() if value.ndim == 0 else value
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"{op}: `epsilon` is {value!r}, but must be a Python number. "
            "Under jax.jit, make it a static argument."
        )
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{op}: `epsilon` is {value}, but must be finite and not negative.")
    return float(value)


def precision(op: str, value: Any) -> Any:
    """Hashable, and with the default filled in: a trial's thread and a kernel cannot see that."""
    if value is None:
        return jax.default_matmul_precision.value
    value = tuple(value) if isinstance(value, list) else value
    try:
        one = jax.ShapeDtypeStruct((1,), "float32")
        _dot.trace(one, one, precision=value)
    except (ValueError, TypeError):
        raise ValueError(
            f"{op}: `precision` is {value!r}, but must be one that jax.lax.dot takes, such as "
            '"highest" or jax.lax.Precision.DEFAULT. It does not take a dtype.'
        ) from None
    return value


_dot = jax.jit(jax.lax.dot, static_argnames="precision")


def with_rank(x: jax.Array, rank: int) -> jax.Array:
    """`x` with leading axes of size 1 up to `rank`: broadcasting that strict JAX accepts."""
    return x if x.ndim == rank else jax.lax.expand_dims(x, range(rank - x.ndim))


def axis_labels(x: jax.Array) -> tuple[str | None, ...]:
    """For `dispatch.align_labelled`: axes that line up from the right share a label."""
    return tuple(None if size == 1 else str(axis - x.ndim) for axis, size in enumerate(x.shape))


def cast(x: jax.Array, dtype: Any) -> jax.Array:
    """`x.astype(dtype)`, skipping the dispatch when there is nothing to do."""
    return x if x.dtype == dtype else x.astype(dtype)


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32 if it is a narrower float, and otherwise as it is."""
    return cast(x, accumulator_dtype(x.dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x


def accumulator_dtype(dtype: Any) -> np.dtype:
    """What sums of `dtype` are taken in: 32 bits of its kind, or `dtype` if that is as wide."""
    if np.dtype(dtype).itemsize >= 4:
        return np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return np.dtype(np.uint32 if jnp.issubdtype(dtype, jnp.unsignedinteger) else np.int32)
