"""`attention`: the public function and its checks."""

import functools
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks, dispatch
from jaxops.ops.arrays import accumulator_dtype, cast, with_rank
from jaxops.ops.attention import integers, layouts
from jaxops.ops.attention.op import ATTENTION, check_interpreter
from jaxops.ops.attention.options import AttentionOptions, WindowSide
from jaxops.ops.attention.sinks import residual_with_sinks

_OP = "attention"
_message = functools.partial(_checks.message, _OP)


class AttentionKeywords(TypedDict, total=False):
    """The keywords that the overloads of `attention` share with `jaxops.flax.attention_fn`."""

    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: ArrayLike | Sequence[int] | None
    key_value_seq_lengths: ArrayLike | Sequence[int] | None
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    query_offset: ArrayLike | Sequence[int]
    soft_cap: float | None
    sinks: ArrayLike | None
    implementation: dispatch.Implementation | None


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    precision: jax.lax.PrecisionLike = None,
    return_residual: Literal[False] = False,
    **keywords: Unpack[AttentionKeywords],
) -> jax.Array: ...


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    precision: jax.lax.PrecisionLike = None,
    return_residual: Literal[True],
    **keywords: Unpack[AttentionKeywords],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool,
    **keywords: Unpack[AttentionKeywords],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | Sequence[int] | None = None,
    key_value_seq_lengths: ArrayLike | Sequence[int] | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: ArrayLike | Sequence[int] = 0,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    implementation: dispatch.Implementation | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`softmax(query @ key.T * scale + bias) @ value` for each head, in linear memory.

    A query attends to a key only if every masking argument allows it. A fully masked query gives
    zeros. Keys and values that are masked for every query affect no result or gradient, even if
    they hold NaN.

    >>> value = jnp.array([2.0, 4.0, 9.0]).reshape(3, 1, 1)
    >>> same = jnp.ones_like(value)
    >>> attention(same, same, value, is_causal=True, segment_ids=jnp.array([1, 1, 2])).ravel()
    Array([2., 3., 9.], dtype=float32)

    Args:
        query: `[batch, queries, heads, head size]`. All arguments may leave out the batch axis.
        key: `[batch, keys, key heads, head size]`. With fewer key heads (GQA or MQA), consecutive
            query heads share one. Its dtype may be narrower than `query`'s, as may `value`'s.
        value: `[batch, keys, key heads, value head size]`.
        bias: added to the logits; broadcasts to `[batch, heads, queries, keys]`. `-inf` masks.
        mask: boolean or integer, and broadcasts like `bias`. True means keep.
        scale: a scalar; by default `head size ** -0.5`. A traced scale is multiplied into `query`,
            in `query`'s dtype.
        is_causal: a query attends to no key after its own position.
        query_seq_lengths: `[batch]`. Queries from that index on are padding, and give zeros.
        key_value_seq_lengths: `[batch]`. Keys from that index on are padding.
        local_window_size: `(left, right)`, or one integer for both: a sliding window of that many
            keys on each side of a query's position. A side may be traced, and then has no limit if
            it is negative.
        segment_ids: `[batch, length]`, or a `(query, key)` pair. A query attends only to keys
            with the same id. Positions with a negative id are masked.
        query_offset: the position of the first query among the keys, for `is_causal` and
            `local_window_size`. A scalar or `[batch]`, which may be traced or negative.
        soft_cap: turns each scaled product `x` into `soft_cap * tanh(x / soft_cap)`, before the
            bias.
        sinks: `[heads]`. A logit for each query head that joins the softmax's denominator and has
            no value. It is not scaled, capped or masked. `-inf` means no sink.
        precision: of the matrix products, as in `jax.lax.dot`.
        return_residual: also return the log-sum-exp of each query's logits.
        implementation: "xla", "pallas", "interpret", "cudnn", or None for the fastest.

    Returns:
        `[batch, queries, heads, value head size]`, in `query`'s dtype. With `return_residual`, also
        the log-sum-exp: `[batch, queries, heads]` in at least float32. It includes the sink, is
        otherwise `-inf` for a fully masked query, and has no gradient.
    """
    requested = dispatch.requested(ATTENTION, implementation)
    given_query = _checks.float_array(_OP, "query", query)
    query, key, value = _query_key_value(given_query, key, value)
    (batch, queries, query_heads, head_size), keys = query.shape, key.shape[1]
    scores_shape = (batch, query_heads, queries, keys)

    before, after = _window(local_window_size)
    if _checks.flag(_OP, "is_causal", is_causal):
        after = 0
    scale = _scale(scale, head_size)
    if isinstance(scale, jax.Array):
        wide = accumulator_dtype(query.dtype)
        query, scale = (query.astype(wide) * scale.astype(wide)).astype(query.dtype), 1.0

    operands = {"query": query, "key": key, "value": value}
    if bias is not None:
        operands["bias"] = _bias(bias, scores_shape)
    if mask is not None:
        operands["mask"] = _mask(mask, scores_shape)
    if sinks is not None:
        logits = _checks.vector(_OP, "sinks", sinks, query_heads, "head of `query`")
        operands["sinks"] = cast(logits, accumulator_dtype(query.dtype))
    if query_seq_lengths is not None:
        operands["query_lengths"] = _per_row("query_seq_lengths", query_seq_lengths, batch)
    if key_value_seq_lengths is not None:
        operands["key_lengths"] = _per_row("key_value_seq_lengths", key_value_seq_lengths, batch)
    if segment_ids is not None:
        ids = _segment_ids(segment_ids, batch, queries, keys)
        operands["query_segments"], operands["key_segments"] = ids
    if not (isinstance(query_offset, int) and query_offset == 0):
        offset = _per_row("query_offset", query_offset, batch)
        if after is not None:  # Only a causal mask or a window depends on positions.
            operands["query_offset"] = offset
    if isinstance(before, jax.Array):
        operands["before"], before = before, None
    if isinstance(after, jax.Array):
        operands["after"], after = after, None

    options = AttentionOptions(
        scale,
        _soft_cap(soft_cap),
        before,
        after,
        _checks.precision(_OP, precision),
        residual=_checks.flag(_OP, "return_residual", return_residual),
    )
    results = apply(options, requested, operands)
    if given_query.ndim == 3:
        results = [result[0] for result in results]
    return (results[0], results[1]) if return_residual else results[0]


# An eager call is then one dispatch. Unlike `eager.as_one_program`, `jit` also caches the trace
# under transformations, so a model's layers share one trace of attention and of its gradient.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def apply(
    options: AttentionOptions, implementation: str | None, operands: dispatch.Operands
) -> list[jax.Array]:
    """The output, and the log-sum-exp if `options.residual`, from checked operands of full rank."""
    query, operands = operands["query"], integers.as_int32(options, operands)
    if "sinks" in operands:
        operands["sinks"] = operands["sinks"][None, :, None]
    aligned = dispatch.align(ATTENTION, options, **layouts.group_heads(operands))
    check_interpreter(options, implementation, aligned)
    results = dispatch.bind(ATTENTION, options, implementation, **aligned)
    output = layouts.ungroup_heads(results[0], query)
    if not options.residual:
        return [output]
    residual = jax.lax.stop_gradient(results[1])
    if "sinks" in aligned:  # The op's own is that of the keys alone.
        residual = residual_with_sinks(residual, jax.lax.stop_gradient(aligned["sinks"]))
    return [output, jnp.moveaxis(residual, 3, 1).reshape(query.shape[:3])]


def _query_key_value(query: object, key: object, value: object) -> list[jax.Array]:
    """Each as `[batch, length, heads, head size]`."""
    layout = "[batch, length, heads, head size]"
    given = {"query": query, "key": key, "value": value}
    arrays = {name: _checks.float_array(_OP, name, each) for name, each in given.items()}
    for name, each in arrays.items():
        if each.ndim not in (3, 4):
            found, rule = f"has shape {each.shape}", f"be {layout} or [length, heads, head size]"
            raise ValueError(_message(name, found, rule, "For more batch axes, use jax.vmap."))
        if each.dtype != (dtype := arrays["query"].dtype) and not is_narrower(each.dtype, dtype):
            found = f"has dtype {each.dtype}"
            rule = f"have that of `query`, {dtype}, or a narrower one"
            fix = f"Cast it, as in {name}.astype(query.dtype)."
            raise TypeError(_message(name, found, rule, fix))

    q, k, v = (with_rank(each, 4) for each in arrays.values())
    shapes = {name: each.shape for name, each in arrays.items()}
    if (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]):
        rule = f"have the batch size and head size of `query`, whose shape is {shapes['query']}"
        raise ValueError(_message("key", f"has shape {shapes['key']}", rule, f"Both are {layout}."))
    if v.shape[:3] != k.shape[:3]:
        rule = f"have the shape of `key`, {shapes['key']}, on every axis but the last"
        raise ValueError(_message("value", f"has shape {shapes['value']}", rule))
    heads, key_heads = q.shape[2], k.shape[2]
    if heads != key_heads and (key_heads == 0 or heads % key_heads != 0):
        rule = f"have a multiple of the {key_heads} heads of `key` and `value`"
        fix = f"The layout is {layout}: if yours has heads before length, swap those axes."
        raise ValueError(_message("query", f"has {heads} heads", rule, fix))
    return [q, k, v]


def is_narrower(dtype: DTypeLike, than: DTypeLike) -> bool:
    """Whether keys or values of `dtype` may go with queries of dtype `than`, without a cast."""
    return (
        jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < np.dtype(than).itemsize
    )


def _bias(value: object, scores_shape: tuple[int, ...]) -> jax.Array:
    bias = _checks.array(_OP, "bias", value)
    if bias.dtype == bool or jnp.iscomplexobj(bias):
        fix = "Pass a boolean mask as `mask`."
        raise TypeError(_message("bias", f"has dtype {bias.dtype}", "hold real numbers", fix))
    if not jnp.issubdtype(bias.dtype, jnp.floating):
        bias = bias.astype(float)
    return _broadcastable_to_scores("bias", bias, scores_shape)


def _mask(value: object, scores_shape: tuple[int, ...]) -> jax.Array:
    mask = _checks.mask(_OP, "mask", value, "Pass an additive mask (0 and -inf) as `bias`.")
    batch, _, queries, _ = scores_shape
    if mask.ndim == 2 and mask.shape[0] == batch == queries and batch != 1:
        rule = "not be ambiguous: it could be [batch, keys] or [queries, keys]"
        fix = "Pass mask[:, None, None, :] for the first, or mask[None, None] for the second."
        raise ValueError(_message("mask", f"has shape {mask.shape}", rule, fix))
    return _broadcastable_to_scores("mask", cast(mask, bool), scores_shape)


def _broadcastable_to_scores(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    fix = f"For [batch, keys], pass {name}[:, None, None, :]."
    return _checks.broadcastable(_OP, name, x, shape, "which is [batch, heads, queries, keys]", fix)


def _per_row(name: str, value: object, batch: int) -> jax.Array:
    """A scalar or `[batch]` of integers, as `[1]` or `[batch]`."""
    values = _integer_array(name, value)
    if values.shape not in ((), (batch,)):
        rule = f"be a scalar or have shape ({batch},): one value for each row of the batch"
        raise ValueError(_message(name, f"has shape {values.shape}", rule))
    return with_rank(values, 1)


def _segment_ids(value: object, batch: int, queries: int, keys: int) -> list[jax.Array]:
    """The ids of the queries and of the keys, as `[batch or 1, length]`."""
    given = value if isinstance(value, tuple | list) else (value, value)
    if len(given) != 2:
        found = f"is a {type(value).__name__} of {len(given)}"
        rule = "be one array or a (query, key) pair of arrays"
        raise ValueError(_message("segment_ids", found, rule))
    pair = [_integer_array("segment_ids", each) for each in given]
    for ids, length, side in zip(pair, (queries, keys), ("queries", "keys"), strict=True):
        if ids.shape not in ((length,), (1, length), (batch, length)):
            rule = f"have shape ({batch}, {length}) or ({length},) for the {side}"
            needs_pair = queries != keys and not isinstance(value, tuple | list)
            fix = "Pass a (query, key) pair of arrays." if needs_pair else ""
            raise ValueError(_message("segment_ids", f"has shape {ids.shape}", rule, fix))
    return [with_rank(ids, 2) for ids in pair]


def _integer_array(name: str, value: object) -> jax.Array:
    if isinstance(value, list | tuple):  # `jax.nn` takes lengths as a list.
        for each in jax.tree.leaves(value):
            _checks.integers_fit(_OP, name, each)
        value = jnp.asarray(value)
    values = _checks.array(_OP, name, value)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        fix = "Cast it with .astype(jnp.int32)."
        raise TypeError(_message(name, f"has dtype {values.dtype}", "hold integers", fix))
    return values


def _window(value: Any) -> tuple[WindowSide, WindowSide]:
    """How many keys a query attends to before and after its own position, if traced as scalars."""
    if value is None:
        return None, None
    name = "local_window_size"
    try:
        is_pair = isinstance(value, tuple | list) or np.ndim(value) == 1
        before, after = map(_window_side, value if is_pair else (value, value))
    except (TypeError, ValueError):
        rule = "be an integer or a (left, right) pair of integers"
        raise TypeError(_message(name, f"is {value!r}", rule)) from None
    if any(isinstance(side, int) and side < 0 for side in (before, after)):
        fix = "For no limit on one side, give the length of the sequence."
        raise ValueError(_message(name, f"is {value!r}", "not be negative", fix))
    return before, after


def _window_side(value: Any) -> int | jax.Array:
    """Raises `TypeError` for anything but an integer, whether it is traced or not."""
    if jax.export.is_symbolic_dim(value):
        return jnp.asarray(value)
    is_traced = isinstance(value, jax.core.Tracer)
    if is_traced and value.ndim == 0 and jnp.issubdtype(value.dtype, jnp.integer):
        return value
    return min(operator.index(value), integers.UNLIMITED_WINDOW)


def _scale(value: object, head_size: int) -> float | jax.Array:
    """A number if it is known while tracing, and otherwise a scalar array."""
    if value is None:
        is_static = isinstance(head_size, int)  # An export can make it symbolic.
        return max(head_size, 1) ** -0.5 if is_static else jnp.asarray(head_size, float) ** -0.5
    value = _checks.known_scalar(value)
    if isinstance(value, numbers.Real):
        return _checks.number(_OP, "scale", float(value))
    scale = _checks.array(_OP, "scale", value)
    if scale.size != 1 or jnp.iscomplexobj(scale):
        found = f"is {scale.dtype}{list(scale.shape)}"
        fix = "For a scale that varies by head, multiply `query` by it."
        raise ValueError(_message("scale", found, "be a real scalar", fix))
    return scale.reshape(())


def _soft_cap(value: object) -> float | None:
    if value is None:
        return None
    fix = _checks.MAKE_STATIC if isinstance(value, jax.core.Tracer) else "For no cap, pass None."
    return _checks.number(_OP, "soft_cap", value, above=0, fix=fix)
