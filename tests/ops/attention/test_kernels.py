"""The Mosaic GPU kernels: their values (on Hopper, emulated or interpreted) and compiled code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from pallas_kernels import Gpu
from pallas_kernels.attention import forward
from tests import absent_gpu
from tests.kernels.harness import SPILL_AT_THE_LIMIT, on_hopper, run_compiled, shaped, uses_emulator
from tests.ops.attention import reference
from tests.ops.attention.reference import (
    assert_matches,
    needs_attention_interpreter,
    operands,
    results_and_gradients,
)
from tests.ops.reference import assert_close, float64

IS_COMPILED = on_hopper() or uses_emulator()
needs_kernels = absent_gpu.needs_interpreter if IS_COMPILED else needs_attention_interpreter


def through_kernels(function, *args, **keywords):
    if not IS_COMPILED:
        return function(*args, **keywords, implementation="interpret")
    return run_compiled(functools.partial(function, **keywords, implementation="pallas"), *args)


@needs_kernels
def test_a_window_and_lengths_with_nan_in_masked_positions():
    arrays = operands(2, 140, 300, heads=2, key_heads=1, size=72, dtype=jnp.float16)
    keywords = {
        "is_causal": True,
        "local_window_size": (200, 7),
        "query_offset": np.int32([230, -9]),
        "query_seq_lengths": np.int32([140, 100]),
        "key_value_seq_lengths": np.int32([290, 70]),
    }
    dirty = reference.poisoned(arrays, keywords)
    actual = through_kernels(results_and_gradients, *dirty, **keywords)
    assert_matches(actual, arrays, **keywords)


@needs_kernels
def test_segments_bias_mask_and_soft_cap():
    arrays = operands(1, 200, heads=2, key_heads=2, size=64, dtype=jnp.float16)
    bias = reference.normal(4, (2, 200, 200))
    keywords = {
        "segment_ids": np.repeat(np.int32([1, -1, 2, 0]), [70, 5, 90, 35]),
        "mask": np.arange(200) % 7 > 0,
        "soft_cap": 2.0,
        "scale": -0.2,
    }
    dirty = reference.poisoned(arrays, keywords)
    keywords["bias"] = np.where(bias < -2, -np.inf, bias)
    actual = through_kernels(results_and_gradients, *dirty, **keywords)
    assert_matches(actual, arrays, **keywords)


@needs_kernels
def test_sinks_a_traced_window_and_deepseeks_head_sizes():
    arrays = operands(1, 70, heads=3, key_heads=1, size=192, dtype=jnp.float16, value_size=128)
    arrays["sinks"] = reference.sinks_for(3)
    keywords = {"local_window_size": np.int32([20, 3]), "query_seq_lengths": np.int32([66])}
    actual = through_kernels(results_and_gradients, arrays, **keywords)
    assert_matches(actual, arrays, **keywords)


@needs_kernels
def test_one_query_of_the_widest_head_under_vmap():
    arrays = operands(1, 1, 130, heads=1, key_heads=1, size=256, dtype=jnp.bfloat16)

    def at_each(offsets, **keywords):
        op = functools.partial(jaxops.attention, **arrays, is_causal=True, **keywords)
        return jax.vmap(lambda offset: op(query_offset=offset))(offsets)

    actual = through_kernels(at_each, np.int32([3, 129]))
    expected = [
        reference.attention(**float64(arrays), is_causal=True, query_offset=offset)[0]
        for offset in (3, 129)
    ]
    assert_close(actual, np.stack(expected))


@absent_gpu.needs_interpreter
def test_segment_spans_are_tight_on_packed_rows():
    from pallas_kernels.attention.sweep import segment_spans

    ids = np.repeat(np.int32([[1, 2, 3, 0]]), [5, 9, 4, 5], axis=1)
    expected = []
    for start in range(0, 23, 4):
        matching = np.flatnonzero(np.isin(ids[0], ids[0, start : start + 4]))
        expected.append([matching[0], matching[-1] + 1])
    np.testing.assert_array_equal(jax.jit(segment_spans, static_argnums=2)(ids, ids, 4), [expected])


def causal(query, key, value, **keywords):
    return jaxops.attention(query, key, value, is_causal=True, implementation="pallas", **keywords)


def grouped_heads(size):
    return shaped(2, 4001, 16, size), shaped(2, 4001, 4, size), shaped(2, 4001, 4, size)


def assert_products_overlap(report):
    assert "serialized" not in report.mosaic_log  # What ptxas says when it adds waits of its own.


@absent_gpu.needs_cross_compiler
@pytest.mark.parametrize("size", [128, 256])
def test_the_forward_is_one_launch_with_no_spills(size):
    report = absent_gpu.report("h100", causal, *grouped_heads(size))
    assert (len(report.launches), report.mosaic_launches, len(report.registers)) == (1, 1, 1)
    assert report.temp_bytes == 0
    assert report.spill_bytes == 0
    assert_products_overlap(report)


@absent_gpu.needs_cross_compiler
def test_the_gradient_compiles_with_every_mask_in_linear_memory():
    rules = {
        "segment_ids": shaped(2, 4001, dtype=jnp.int32),
        "mask": shaped(2, 1, 1, 4001, dtype=bool),
        "bias": shaped(16, 1, 4001),
        "query_offset": shaped(2, dtype=jnp.int32),
    }

    def gradients(arrays, rules):
        return jax.vjp(functools.partial(causal, **rules, soft_cap=30.0), *arrays)[1](arrays[0])

    report = absent_gpu.report("h100", gradients, grouped_heads(128), rules)
    assert report.mosaic_launches == 4
    assert report.spill_bytes <= SPILL_AT_THE_LIMIT
    assert report.temp_bytes < 4 * 2 * 4001 * 16 * 128 * 2  # A few copies of the query.
    assert_products_overlap(report)


@absent_gpu.needs_interpreter
@pytest.mark.parametrize(
    ("query", "capability", "reason"),
    [
        (shaped(1, 8, 2, 64, dtype=jnp.float32), (9, 0), "take bfloat16 and float16"),
        (shaped(1, 8, 2, 20), (9, 0), "head size is 20"),
        (shaped(1, 8, 2, 264), (9, 0), "head size is 264"),
        (shaped(1, 8, 2, 64), (8, 0), "need Hopper"),
        (shaped(64, 2**16, 8, 64), (9, 0), "too large"),
    ],
)
def test_unsupported_calls_give_a_reason(query, capability, reason):
    assert reason in forward.why_unsupported(query, query, query, gpu=Gpu(capability, 100))


@absent_gpu.needs_interpreter
def test_unsupported_values_give_a_reason():
    query = shaped(1, 8, 2, 64)
    for value, reason in [
        (shaped(1, 8, 2, 20), "value head size is 20"),
        (shaped(1, 8, 2, 64, dtype=jnp.float8_e4m3fn), "value is float8_e4m3fn"),
    ]:
        assert reason in forward.why_unsupported(query, query, value, gpu=Gpu((9, 0), 100))


@absent_gpu.needs_interpreter
def test_derivatives_that_the_kernels_lack_are_refused():
    x = jnp.ones((4, 1, 8), jnp.bfloat16)

    def loss(x, bias=None):
        return jaxops.attention(x, x, x, bias, implementation="pallas").sum()

    def lower(function, *args):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",))

    for transformed in (jax.jacfwd(loss), jax.hessian(loss)):
        with pytest.raises(NotImplementedError, match='implementation="xla"'):
            lower(transformed, x)
    with pytest.raises(NotImplementedError, match="no gradient for `bias`"):
        lower(jax.grad(loss, 1), x, jnp.ones((4, 4)))
