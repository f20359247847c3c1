"""Attention from a few queries to a KV cache: its plan, its traffic and its memory."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from pallas_kernels import H100
from pallas_kernels.attention import forward
from tests import absent_gpu
from tests.emulator import emulate
from tests.kernels.harness import BF16, F16, F32, shaped
from tests.ops.attention import reference
from tests.ops.reference import assert_close, float64

attend = functools.partial(jaxops.attention, implementation="pallas")


def first_candidate(batch, queries, keys, heads, key_heads, **operands):
    cache = shaped(batch, keys, key_heads, 128)
    return forward.candidates(
        shaped(batch, queries, heads, 128), cache, cache, **operands, gpu=H100
    )[0]


@pytest.mark.parametrize(
    ("batch", "key_heads"), [(1, 8), (1, 32), (3, 8), (12, 8), (9, 8), (64, 8)]
)
def test_the_blocks_fill_an_h100(batch, key_heads):
    config = first_candidate(batch, 1, 8192, 32, key_heads)
    blocks = batch * key_heads * config.splits
    assert blocks / (-(-blocks // 132) * 132) >= 0.85
    assert config.packs_heads == (key_heads < 32)


def test_a_short_cache_or_a_large_batch_is_not_split():
    assert (
        first_candidate(1, 1, 300, 32, 8).splits == first_candidate(64, 1, 8192, 32, 8).splits == 1
    )


def test_packing_makes_no_large_copy_of_a_bias():
    by_head = shaped(1, 32, 1, 8192, dtype=F32)
    assert first_candidate(1, 1, 8192, 32, 8, bias=by_head).packs_heads
    assert not first_candidate(1, 16, 8192, 32, 8, bias=by_head).packs_heads


@absent_gpu.needs_cross_compiler
@pytest.mark.parametrize("rule", ["query_offset", "mask"])
def test_each_filled_tile_is_read_once_and_the_rest_never(rule):
    arrays = reference.operands(3, 1, 1100, heads=6, key_heads=1, size=64, dtype=F16)
    filled = np.int32([700, 3, 0])
    is_filled = np.arange(1100) < filled[:, None]
    keywords = {
        "query_offset": {"is_causal": True, "query_offset": filled - 1},
        "mask": {"mask": is_filled[:, None, None]},  # As Flax decodes.
    }[rule]
    expected = reference.attention(**float64(arrays), **keywords)
    arrays["key"][~is_filled], arrays["value"][~is_filled] = np.inf, np.nan

    def call(arrays):
        return attend(**arrays, **keywords, return_residual=True)

    emulation = emulate(call, arrays)
    assert_close(emulation.result, expected)
    (launch,) = emulation.launches
    columns = {"query_offset": 128, "mask": 64}[rule]
    keys_read = (-(-filled // columns) * columns).sum()
    caches = [each for each in launch.operands if each.shape == arrays["key"].shape]
    assert [each.bytes_read for each in caches] == [keys_read * 64 * 2] * 2
    # Four splits of the first row have work, one of the second, and none of the third.
    (query,) = (each for each in launch.operands if each.shape == (3, 1, 6, 64))
    assert query.bytes_read == (4 + 1) * 6 * 64 * 2
    if rule == "query_offset":
        in_another_order = emulate(call, arrays, seed=1).result
        np.testing.assert_equal(in_another_order, emulation.result)


@absent_gpu.needs_interpreter
def test_splits_merge_under_a_bias_that_swamps_their_sums():
    from pallas_kernels.attention.decoding import merge_splits

    row_max = np.float32([-1e9, -1e9, -np.inf]).reshape(1, 1, 3, 1)
    row_sum = np.float32([3, 1, 0]).reshape(1, 1, 3, 1)
    output, residual = merge_splits(
        np.float32([6, 10, 0]).reshape(1, 1, 3, 1, 1), row_max, row_sum, 1.0
    )
    assert (output.item(), residual.item()) == (4, -1e9)


@absent_gpu.needs_cross_compiler
def test_no_temporary_is_near_the_size_of_the_cache():
    cache = shaped(2, 8191, 8, 128)
    rules = {
        "query_offset": shaped(2, dtype=jnp.int32),
        "mask": shaped(2, 1, 1, 8191, dtype=bool),
        "bias": shaped(1, 32, 1, 8191, dtype=BF16),
    }

    def step(query, key, value, rules):
        return attend(query, key, value, is_causal=True, **rules)

    report = absent_gpu.report("h100", step, shaped(2, 1, 32, 128), cache, cache, rules)
    assert (report.mosaic_launches, report.spill_bytes) == (1, 0)
    assert report.temp_bytes < cache.size * 2 / 20
    assert "serialized" not in report.mosaic_log
