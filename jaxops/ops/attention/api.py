"""`attention`: the public function."""

import functools
import math
import numbers
import operator
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.ops.arrays import accumulator_dtype, cast, with_rank
from jaxops.ops.attention import layouts
from jaxops.ops.attention.op import ATTENTION, check_interpreter
from jaxops.ops.attention.options import AttentionOptions


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Any,
) -> jax.Array: ...


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


def attention(  # type: ignore[misc]  # The overloads leave the keywords to be listed once, here.
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: ArrayLike = 0,
    soft_cap: float | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    implementation: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`softmax(query @ key.T * scale + bias) @ value` for each head, in linear memory.

    A query sees a key only if every argument that hides keys allows it. One that sees nothing gives
    zeros. What a key or value that no query sees holds, even NaN, reaches no result or gradient.

    >>> value = jnp.array([2.0, 4.0, 9.0]).reshape(3, 1, 1)
    >>> same = jnp.ones_like(value)
    >>> attention(same, same, value, is_causal=True, segment_ids=jnp.array([1, 1, 2])).ravel()
    Array([2., 3., 9.], dtype=float32)

    Args:
        query: `[batch, queries, heads, head size]`. All arguments may leave out the batch axis.
        key: `[batch, keys, key heads, head size]`. Consecutive query heads share a key head.
        value: shaped like `key`.
        bias: added to the logits; broadcasts to `[batch, heads, queries, keys]`. `-inf` hides.
        mask: boolean or integer, and broadcasts like `bias`. True means keep.
        scale: a scalar; by default `head size ** -0.5`.
        is_causal: a query sees no key past its own position.
        query_seq_lengths: `[batch]`. Queries from there on are padding, and see nothing.
        key_value_seq_lengths: `[batch]`. Keys from there on are padding.
        local_window_size: `(left, right)`, or one integer for both: how many keys a query sees on
            each side of its own position.
        segment_ids: `[batch, length]`, or a `(query, key)` pair. Positions attend within equal ids.
            A negative id sees nothing and is seen by none.
        query_offset: the position of the first query among the keys, for `is_causal` and
            `local_window_size`. A scalar or `[batch]`, which may be traced.
        soft_cap: turns each scaled product `x` into `soft_cap * tanh(x / soft_cap)`, before the
            bias.
        precision: of the matrix products, as in `jax.lax.dot`.
        return_residual: also return the log-sum-exp of each query's logits.
        implementation: "xla", "pallas", "interpret", "cudnn", or None for the fastest.

    Returns:
        An array like `query`. With `return_residual`, that and `[batch, queries, heads]` in at
        least float32, which is `-inf` for a query that sees nothing and has no gradient.
    """
    implementation = dispatch.requested(ATTENTION, implementation)
    given_query = _checks.float_array("attention", "query", query)
    query, key, value = _query_key_value(given_query, key, value)
    (batch, queries, query_heads, head_size), keys = query.shape, key.shape[1]
    scores = (batch, query_heads, queries, keys)

    before, after = _window(local_window_size)
    if _checks.flag("attention", "is_causal", is_causal):
        after = 0
    scale = _scale(scale, head_size)
    if isinstance(scale, jax.Array):
        wide = accumulator_dtype(query.dtype)
        query, scale = (query.astype(wide) * scale.astype(wide)).astype(query.dtype), 1.0

    operands = {"query": query, "key": key, "value": value}
    if bias is not None:
        operands["bias"] = _bias(bias, scores)
    if mask is not None:
        operands["mask"] = _mask(mask, scores)
    if query_seq_lengths is not None:
        operands["query_lengths"] = _per_row("query_seq_lengths", query_seq_lengths, batch)
    if key_value_seq_lengths is not None:
        operands["key_lengths"] = _per_row("key_value_seq_lengths", key_value_seq_lengths, batch)
    if segment_ids is not None:
        ids = _segment_ids(segment_ids, batch, queries, keys)
        operands["query_segments"], operands["key_segments"] = ids
    if not (isinstance(query_offset, int) and query_offset == 0):
        offset = _per_row("query_offset", query_offset, batch)
        if after is not None:  # Nothing else depends on positions.
            operands["query_offset"] = offset

    options = AttentionOptions(
        scale,
        _soft_cap(soft_cap),
        before,
        after,
        _checks.precision("attention", precision),
        residual=_checks.flag("attention", "return_residual", return_residual),
    )
    results = apply(options, implementation, operands)
    if given_query.ndim == 3:
        results = [result[0] for result in results]
    return (results[0], results[1]) if return_residual else results[0]


# An eager call is then one dispatch, in which the reshapes cost nothing.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def apply(
    options: AttentionOptions, implementation: str | None, operands: dispatch.Operands
) -> list[jax.Array]:
    """The output, and the residual if asked for, from checked operands of full rank."""
    query = operands["query"]
    aligned = dispatch.align(ATTENTION, options, **layouts.grouped(operands))
    check_interpreter(options, implementation, aligned)
    output, *residual = dispatch.bind(ATTENTION, options, implementation, **aligned)
    by_query = (jnp.moveaxis(each, 3, 1).reshape(query.shape[:3]) for each in residual)
    return [layouts.ungrouped(output, query), *map(jax.lax.stop_gradient, by_query)]


# The arguments of `attention`, checked and brought to one form. Each error names its argument.

_OP = "attention"
_WIDEST_WINDOW = 2**30  # Wider than any sequence, and still safe to add to a position in int32.


def _query_key_value(query: Any, key: Any, value: Any) -> list[jax.Array]:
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


def _bias(value: Any, scores: tuple[Any, ...]) -> jax.Array:
    converted = _checks.array(_OP, "bias", value)
    if converted.dtype == bool or jnp.iscomplexobj(converted):
        raise TypeError(
            f"{_OP}: `bias` has dtype {converted.dtype}, but must hold real numbers. "
            "Pass a boolean mask as `mask`."
        )
    if not jnp.issubdtype(converted.dtype, jnp.floating):
        converted = converted.astype(float)
    return _against_scores("bias", converted, scores)


def _mask(value: Any, scores: tuple[Any, ...]) -> jax.Array:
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


def _per_row(name: str, value: Any, batch: Any) -> jax.Array:
    """A scalar or `[batch]` of integers, as `int32[1]` or `int32[batch]`."""
    converted = _integers(name, value)
    if converted.shape not in ((), (batch,)):
        raise ValueError(
            f"{_OP}: `{name}` has shape {converted.shape}, but must be a scalar or have shape "
            f"({batch},): one value for each row of the batch."
        )
    return with_rank(converted, 1)


def _segment_ids(value: Any, batch: Any, queries: Any, keys: Any) -> list[jax.Array]:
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


def _window(value: Any) -> tuple[int, int] | tuple[None, None]:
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


def _scale(value: Any, head_size: Any) -> float | jax.Array:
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


def _soft_cap(value: Any) -> float | None:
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
