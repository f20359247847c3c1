"""Textbook attention and its gradients in NumPy float64, and random calls to compare with it."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

import jaxops
from tests.ops.reference import TOLERANCE, assert_close, float64

needs_attention_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 1), reason="interpreting attention needs JAX 0.12.1 or later"
)


def visible(
    batch,
    queries,
    keys,
    *,
    mask=True,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    segment_ids=None,
    query_offset=0,
):
    """`bool[batch, 1 or heads, queries, keys]`."""

    def per_row(values):
        return np.reshape(values, (-1, 1, 1, 1))

    row, column = np.arange(queries)[:, None], np.arange(keys)
    distance = column - row - per_row(query_offset)
    keep = np.ones((batch, 1, queries, keys), bool) & np.asarray(mask, bool)
    if is_causal:
        keep = keep & (distance <= 0)
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        keep = keep & (-left <= distance) & (distance <= right)
    if query_seq_lengths is not None:
        keep = keep & (row < per_row(query_seq_lengths))
    if key_value_seq_lengths is not None:
        keep = keep & (column < per_row(key_value_seq_lengths))
    if segment_ids is not None:
        of_query, of_key = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        of_query, of_key = np.reshape(of_query, (-1, 1, queries, 1)), np.asarray(of_key)
        keep = keep & (of_query == of_key.reshape(-1, 1, 1, keys)) & (of_query >= 0)
    return keep


def attention(query, key, value, bias=None, *, sinks=None, scale=None, soft_cap=None, **rules):
    """The output and the log-sum-exp. On JAX arrays, JAX can differentiate it."""
    xp = query.__array_namespace__()
    weights, residual, _ = _weights(query, key, bias, sinks, scale, soft_cap, rules)
    value = xp.repeat(value, query.shape[2] // value.shape[2], axis=2)
    return xp.einsum("bnts,bsnd->btnd", weights[..., : key.shape[1]], value), residual


def _weights(query, key, bias, sinks, scale, soft_cap, rules):
    """With sinks, the weights have one more column than there are keys."""
    xp = query.__array_namespace__()
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    key = xp.repeat(key, query.shape[2] // key.shape[2], axis=2)
    logits = xp.einsum("btnd,bsnd->bnts", query, key) * scale
    slope = scale
    if soft_cap is not None:
        logits = soft_cap * xp.tanh(logits / soft_cap)
        slope = scale * (1 - (logits / soft_cap) ** 2)
    if bias is not None:
        logits = logits + bias
    keep = visible(len(query), query.shape[1], key.shape[1], **rules) & (logits != -np.inf)
    if sinks is not None:
        column = xp.broadcast_to(sinks[None, :, None, None], (*logits.shape[:3], 1))
        logits, keep = (
            xp.concat([logits, column], axis=3),
            xp.concat([keep, column != -np.inf], axis=3),
        )
    row_max = xp.max(xp.where(keep, logits, -1e300), axis=-1, keepdims=True)
    weights = xp.where(keep, xp.exp(xp.where(keep, logits - row_max, 0)), 0)
    total = weights.sum(-1, keepdims=True)
    divisor = xp.where(total > 0, total, 1)
    residual = xp.where(total > 0, row_max + xp.log(divisor), -np.inf)
    return weights / divisor, residual[..., 0].transpose(0, 2, 1), slope


def gradients(
    cotangent, query, key, value, bias=None, *, sinks=None, scale=None, soft_cap=None, **rules
):
    weights, _, slope = _weights(query, key, bias, sinks, scale, soft_cap, rules)
    weights, of_sink = np.split(weights, [key.shape[1]], axis=3)
    group = query.shape[2] // key.shape[2]

    def over_group(x):
        return x.reshape(*key.shape[:3], group, -1).sum(3)

    of_weights = np.einsum("btnd,bsnd->bnts", cotangent, np.repeat(value, group, 2))
    mean = (weights * of_weights).sum(-1, keepdims=True)
    of_logits = weights * (of_weights - mean)
    result = {
        "query": np.einsum("bnts,bsnd->btnd", of_logits * slope, np.repeat(key, group, 2)),
        "key": over_group(np.einsum("bnts,btnd->bsnd", of_logits * slope, query)),
        "value": over_group(np.einsum("bnts,btnd->bsnd", weights, cotangent)),
    }
    if sinks is not None:
        result["sinks"] = -(of_sink * mean).sum((0, 2, 3))
    if bias is not None:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        broadcast = tuple(axis for axis in range(4) if shape[axis] == 1)
        result["bias"] = of_logits.sum(broadcast).reshape(bias.shape)
    return result


def normal(seed, shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32).astype(dtype)


def operands(
    batch=2, queries=37, keys=None, heads=4, key_heads=2, size=8, dtype=np.float32, value_size=None
):
    key_shape = (batch, queries if keys is None else keys, key_heads, size)
    return {
        "query": normal(0, (batch, queries, heads, size), dtype),
        "key": normal(1, key_shape, dtype),
        "value": normal(2, (*key_shape[:3], value_size or size), dtype),
    }


def sinks_for(heads):
    """Heavy enough to matter beside a few hundred keys, and absent from the last of many heads."""
    sinks = normal(5, heads) + 3
    sinks[2:][-1:] = -np.inf
    return sinks


def random_call(seed, *, longest, size, dtype, value_size=None, cache_dtype=None):
    """Operands and keywords, with each optional argument present about a third of the time."""
    random = np.random.default_rng(seed)
    batch, key_heads, group = (int(n) for n in random.integers(1, 3, 3))
    queries, keys = (int(n) for n in random.integers(longest // 8, longest, 2))
    keys = queries if random.random() < 0.4 else keys
    heads = key_heads * group

    def broadcast_shape():
        return (*(n if random.random() < 0.6 else 1 for n in (batch, heads, queries)), keys)

    def segments(length):
        return np.sort(random.integers(-1, 3, (batch, length), np.int32))

    bias = normal(seed, broadcast_shape())
    choices = {
        "bias": np.where(bias < -1.5, -np.inf, bias),
        "mask": random.random(broadcast_shape()) < 0.8,
        "scale": float(random.choice([-0.5, 0.3, 1])) * size**-0.5,
        "is_causal": True,
        "query_seq_lengths": random.integers(queries // 2, queries + 1, batch, np.int32),
        "key_value_seq_lengths": random.integers(keys // 2, keys + 1, batch, np.int32),
        "local_window_size": tuple(int(n) for n in random.integers(2, longest // 2, 2)),
        "segment_ids": segments(keys) if queries == keys else (segments(queries), segments(keys)),
        "query_offset": random.integers(-3, keys // 2, batch, np.int32),
        "soft_cap": 1.5,
    }
    chosen = {name: value for name, value in choices.items() if random.random() < 0.4}
    arrays = operands(batch, queries, keys, heads, key_heads, size, dtype, value_size)
    if "bias" in chosen:
        arrays["bias"] = chosen.pop("bias")
    if random.random() < 0.5:
        arrays["sinks"] = sinks_for(heads)
    if "local_window_size" in chosen and random.random() < 0.5:
        chosen["local_window_size"] = np.int32(chosen["local_window_size"])  # Arrays get traced.
    arrays |= {name: arrays[name].astype(cache_dtype or dtype) for name in ("key", "value")}
    return arrays, chosen


def results_and_gradients(arrays, cotangent=None, **keywords):
    """`jaxops.attention`'s output, log-sum-exp and gradients, with array keywords traced."""
    traced = {k: v for k, v in keywords.items() if isinstance(jax.tree.leaves(v)[0], np.ndarray)}
    op = functools.partial(jaxops.attention, return_residual=True, **keywords)

    @jax.jit
    def run(arrays, traced, cotangent):
        output, pull, residual = jax.vjp(lambda a: op(**a, **traced), arrays, has_aux=True)
        return output, residual, pull(cotangent)[0]

    return run(arrays, traced, cotangent_for(arrays) if cotangent is None else cotangent)


def cotangent_for(arrays):
    shape = (*arrays["query"].shape[:-1], arrays["value"].shape[-1])
    return normal(3, shape, arrays["query"].dtype)


def assert_matches(actual, arrays, **keywords):
    """`actual` is what `results_and_gradients` returned."""
    output, residual, actual_gradients = actual
    dtype, wide = arrays["query"].dtype, float64(arrays)
    assert (output.dtype, residual.dtype) == (dtype, dtype if dtype == np.float64 else np.float32)
    assert {n: g.dtype for n, g in actual_gradients.items()} == {
        n: arrays[n].dtype for n in actual_gradients
    }
    assert_close((output, residual), attention(**wide, **keywords))
    expected = gradients(float64(cotangent_for(arrays)), **wide, **keywords)
    # A gradient passes through more roundings: the output's, and those of both factors.
    with mock.patch.dict(TOLERANCE, float16=2 * TOLERANCE["float16"]):
        for name, gradient in actual_gradients.items():
            coarsest = min(dtype, gradient.dtype, key=lambda each: each.itemsize)
            assert_close({name: gradient}, {name: expected[name]}, coarsest)


def poisoned(arrays, keywords):
    """The arrays and a cotangent, with NaN in each key and each query that is fully masked."""
    (batch, queries), keys = arrays["query"].shape[:2], arrays["key"].shape[1]
    rules = {name: value for name, value in keywords.items() if name not in ("soft_cap", "scale")}
    keep = visible(batch, queries, keys, **rules)
    with_nans = jax.tree.map(np.copy, arrays)
    cotangent, unused_keys, empty_rows = (
        cotangent_for(arrays),
        *(~keep.any(axes) for axes in ((1, 2), (1, 3))),
    )
    assert unused_keys.any()
    with_nans["key"][unused_keys] = with_nans["value"][unused_keys] = with_nans["query"][
        empty_rows
    ] = np.nan
    cotangent[empty_rows] = np.nan
    return with_nans, cotangent
