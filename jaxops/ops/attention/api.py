"""`attention`: the public function."""

import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.ops.arrays import accumulator_dtype
from jaxops.ops.attention import checks, heads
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
    query, key, value = checks.query_key_value(given_query, key, value)
    (batch, queries, query_heads, head_size), keys = query.shape, key.shape[1]
    scores = (batch, query_heads, queries, keys)

    before, after = checks.window(local_window_size)
    if _checks.flag("attention", "is_causal", is_causal):
        after = 0
    scale = checks.scale(scale, head_size)
    if isinstance(scale, jax.Array):
        wide = accumulator_dtype(query.dtype)
        query, scale = (query.astype(wide) * scale.astype(wide)).astype(query.dtype), 1.0

    operands = {"query": query, "key": key, "value": value}
    if bias is not None:
        operands["bias"] = checks.bias(bias, scores)
    if mask is not None:
        operands["mask"] = checks.mask(mask, scores)
    if query_seq_lengths is not None:
        operands["query_lengths"] = checks.per_row("query_seq_lengths", query_seq_lengths, batch)
    if key_value_seq_lengths is not None:
        operands["key_lengths"] = checks.per_row(
            "key_value_seq_lengths", key_value_seq_lengths, batch
        )
    if segment_ids is not None:
        ids = checks.segment_ids(segment_ids, batch, queries, keys)
        operands["query_segments"], operands["key_segments"] = ids
    if not (isinstance(query_offset, int) and query_offset == 0):
        offset = checks.per_row("query_offset", query_offset, batch)
        if after is not None:  # Nothing else depends on positions.
            operands["query_offset"] = offset

    options = AttentionOptions(
        scale,
        checks.soft_cap(soft_cap),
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
    aligned = dispatch.align(ATTENTION, options, **heads.grouped(operands))
    check_interpreter(options, implementation, aligned)
    output, *residual = dispatch.bind(ATTENTION, options, implementation, **aligned)
    by_query = (jnp.moveaxis(each, 3, 1).reshape(query.shape[:3]) for each in residual)
    return [heads.ungrouped(output, query), *map(jax.lax.stop_gradient, by_query)]
