"""The arguments of `attention`, checked and brought to one form. Each error names its argument."""

import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks
from jaxops.ops.arrays import cast, with_rank

_OP = "attention"
_WIDEST_WINDOW = 2**30  # Wider than any sequence, and still safe to add to a position in int32.


def query_key_value(query: Any, key: Any, value: Any) -> list[jax.Array]:
    """Each as `[batch, length, heads, head size]`."""
    given = {"query": query, "key": key, "value": value}
    given = {name: _checks.float_array(_OP, name, each) for name, each in given.items()}
    for name, each in given.items():
        if each.ndim not in (3, 4):
            raise ValueError(
                f"{_OP}: `{name}` has shape {each.shape}, but must be [batch, length, heads, head "
                "size] or [length, heads, head size]. For more batch axes, use jax.vmap."
            )
        if each.dtype != given["query"].dtype:
            raise TypeError(
                f"{_OP}: `{name}` has dtype {each.dtype}, but must have that of `query`, "
                f"{given['query'].dtype}. Cast it, as in {name}.astype(query.dtype)."
            )

    query, key, value = (with_rank(each, 4) for each in given.values())
    shapes = {name: each.shape for name, each in given.items()}
    if (key.shape[0], key.shape[3]) != (query.shape[0], query.shape[3]):
        raise ValueError(
            f"{_OP}: `key` has shape {shapes['key']}, but must have the batch size and head size "
            f"of `query`, whose shape is {shapes['query']}. Both are [batch, length, heads, head "
            "size]."
        )
    if value.shape != key.shape:
        raise ValueError(
            f"{_OP}: `value` has shape {shapes['value']}, but must have the shape of `key`, "
            f"{shapes['key']}."
        )
    heads, key_heads = query.shape[2], key.shape[2]
    if heads != key_heads and (key_heads == 0 or heads % key_heads != 0):
        raise ValueError(
            f"{_OP}: `query` has {heads} heads, which must be a multiple of the {key_heads} heads "
            "of `key` and `value`. The layout is [batch, length, heads, head size]: if yours has "
            "heads before length, swap those axes."
        )
    return [query, key, value]


def bias(value: Any, scores: tuple[Any, ...]) -> jax.Array:
    converted = _checks.array(_OP, "bias", value)
    if converted.dtype == bool or jnp.iscomplexobj(converted):
        raise TypeError(
            f"{_OP}: `bias` has dtype {converted.dtype}, but must hold real numbers. "
            "Pass a boolean mask as `mask`."
        )
    if not jnp.issubdtype(converted.dtype, jnp.floating):
        converted = converted.astype(float)
    return _against_scores("bias", converted, scores)


def mask(value: Any, scores: tuple[Any, ...]) -> jax.Array:
    converted = _checks.array(_OP, "mask", value)
    if jnp.issubdtype(converted.dtype, jnp.inexact):
        raise TypeError(
            f"{_OP}: `mask` has dtype {converted.dtype}, but must be boolean or integer, with true "
            "for keep. Pass an additive mask (0 and -inf) as `bias`."
        )
    batch, _, queries, _ = scores
    if converted.ndim == 2 and converted.shape[0] == batch == queries and batch != 1:
        raise ValueError(
            f"{_OP}: `mask` has shape {converted.shape}, which is ambiguous: it could be [batch, "
            "keys] or [queries, keys]. Pass mask[:, None, None, :] for the first, or "
            "mask[None, None] for the second."
        )
    return _against_scores("mask", cast(converted, bool), scores)


def _against_scores(name: str, x: jax.Array, scores: tuple[Any, ...]) -> jax.Array:
    sizes = zip(x.shape[::-1], scores[::-1], strict=False)
    if x.ndim > 4 or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"{_OP}: `{name}` has shape {x.shape}, but must broadcast to [batch, heads, queries, "
            f"keys], which is {scores}. Axes line up from the right: for [batch, keys], pass "
            f"{name}[:, None, None, :]."
        )
    return with_rank(x, 4)


def per_row(name: str, value: Any, batch: Any) -> jax.Array:
    """A scalar or `[batch]` of integers, as `int32[1]` or `int32[batch]`."""
    converted = _integers(name, value)
    if converted.shape not in ((), (batch,)):
        raise ValueError(
            f"{_OP}: `{name}` has shape {converted.shape}, but must be a scalar or have shape "
            f"({batch},): one value for each row of the batch."
        )
    return with_rank(converted, 1)


def segment_ids(value: Any, batch: Any, queries: Any, keys: Any) -> list[jax.Array]:
    """The ids of the queries and of the keys, as `int32[batch or 1, length]`."""
    is_pair = isinstance(value, tuple | list)
    if is_pair and len(value) != 2:
        raise ValueError(
            f"{_OP}: `segment_ids` is a {type(value).__name__} of {len(value)}, but must be one "
            "array or a (query, key) pair of arrays."
        )
    pair = [_integers("segment_ids", each) for each in (value if is_pair else (value, value))]
    for ids, length, side in zip(pair, (queries, keys), ("queries", "keys"), strict=True):
        if ids.shape not in ((length,), (1, length), (batch, length)):
            fix = "" if is_pair or queries == keys else " Pass a (query, key) pair of arrays."
            raise ValueError(
                f"{_OP}: `segment_ids` has shape {ids.shape}, but for the {side} must have shape "
                f"({batch}, {length}) or ({length},).{fix}"
            )
    return [with_rank(ids, 2) for ids in pair]


def _integers(name: str, value: Any) -> jax.Array:
    if isinstance(value, list | tuple):  # `jax.nn` takes lengths as a list.
        value = jnp.asarray(value)
    converted = _checks.array(_OP, name, value)
    if not jnp.issubdtype(converted.dtype, jnp.integer):
        raise TypeError(
            f"{_OP}: `{name}` has dtype {converted.dtype}, but must hold integers. "
            "Cast it with .astype(jnp.int32)."
        )
    return cast(converted, jnp.int32)


def window(value: Any) -> tuple[int, int] | tuple[None, None]:
    """How many keys a query sees before and after its own position."""
    if value is None:
        return None, None
    try:
        is_pair = isinstance(value, tuple | list) or np.ndim(value) == 1
        before, after = map(operator.index, value if is_pair else (value, value))
    except (TypeError, ValueError):
        raise TypeError(
            f"{_OP}: `local_window_size` is {value!r}, but must be an integer or a (left, right) "
            "pair of integers. Under jax.jit, make it a static argument."
        ) from None
    if before < 0 or after < 0:
        raise ValueError(
            f"{_OP}: `local_window_size` is {value!r}, but must not be negative. For no limit on "
            "one side, give the length of the sequence."
        )
    return min(before, _WIDEST_WINDOW), min(after, _WIDEST_WINDOW)


def scale(value: Any, head_size: Any) -> float | jax.Array:
    """A number if it is known while tracing, and otherwise a scalar array."""
    if value is None:
        is_static = isinstance(head_size, int)
        return max(head_size, 1) ** -0.5 if is_static else jnp.asarray(head_size, float) ** -0.5
    value = _unwrapped(value)
    if isinstance(value, numbers.Real):
        if not math.isfinite(value):
            raise ValueError(f"{_OP}: `scale` is {value}, but must be finite.")
        return float(value)
    converted = _checks.array(_OP, "scale", value)
    if converted.size != 1 or jnp.iscomplexobj(converted):
        raise ValueError(
            f"{_OP}: `scale` is {converted.dtype}{list(converted.shape)}, but must be a real "
            "scalar. For a scale that varies by head, multiply `query` by it."
        )
    return converted.reshape(())


def soft_cap(value: Any) -> float | None:
    if value is None:
        return None
    value = _unwrapped(value)
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"{_OP}: `soft_cap` is {value!r}, but must be a Python number or None. "
            "Under jax.jit, make it a static argument."
        )
    if not 0 < float(value) < math.inf:
        raise ValueError(
            f"{_OP}: `soft_cap` is {value}, but must be positive and finite. For no cap, pass None."
        )
    return float(value)


def _unwrapped(value: Any) -> Any:
    """A scalar array whose value is known, as a Python number."""
    is_known = isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer)
    return value.item() if is_known and value.ndim == 0 else value
