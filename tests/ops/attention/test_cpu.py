"""The forms of the forward pass for one CPU device: their values, and what XLA makes of them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops import cpu
from jaxops.ops.attention.cpu import decode, prefill
from tests.ops.attention import reference
from tests.ops.attention.reference import operands
from tests.ops.reference import assert_close, float64

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these forms are for a CPU"),
]


@pytest.fixture(params=[decode, prefill], ids=["decode", "prefill"])
def form(request, monkeypatch):
    """One form takes every call that it can, in tiles of about 16."""
    monkeypatch.setattr(decode, "_BLOCK_SIZE", 16)
    monkeypatch.setattr(decode, "_MAX_QUERIES", 999 if request.param is decode else 0)
    monkeypatch.setattr(prefill, "_MIN_KEYS", 0)
    monkeypatch.setattr(prefill, "_MASKED_TILE", 16)
    monkeypatch.setattr(prefill, "_UNMASKED_TILE", 32)
    monkeypatch.setattr(cpu, "_multiplies_bfloat16", lambda: True)
    calls, real = [], request.param.forward
    monkeypatch.setattr(request.param, "forward", lambda *args: calls.append(0) or real(*args))
    jax.clear_caches()
    yield request.param
    assert calls
    jax.clear_caches()


def check(arrays, keywords, given=None):
    traced = {k: v for k, v in keywords.items() if isinstance(jax.tree.leaves(v)[0], np.ndarray)}
    op = jax.jit(functools.partial(jaxops.attention, return_residual=True, **keywords))
    expected = reference.attention(**float64(arrays), **keywords)
    assert_close(op(**(given or arrays), **traced), expected)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(form, seed):
    arrays, keywords = reference.random_call(
        seed + 10,
        longest=150,
        size=(8, 16)[seed % 2],
        dtype=jnp.bfloat16 if seed == 2 else np.float32,
        value_size=(8, 5)[seed % 2],
        cache_dtype=jnp.bfloat16 if seed == 1 else None,
    )
    if form is prefill:
        arrays.pop("bias", None)
        keywords.pop("soft_cap", None)
    check(arrays, keywords)


def test_whatever_hidden_positions_hold(form):
    arrays = operands(queries=20, keys=45)
    keywords = {"local_window_size": (18, 0), "query_offset": np.int32([-5, 30])}
    dirty, _ = reference.poisoned(arrays, keywords)
    op = jax.jit(functools.partial(jaxops.attention, return_residual=True, **keywords))
    expected = reference.attention(**float64(arrays), **keywords)
    for rubbish in (np.nan, np.inf, 3e38, -1e9):
        given = {name: np.where(np.isnan(x), np.float32(rubbish), x) for name, x in dirty.items()}
        assert_close(op(**given), expected)
    arrays["key"][1, 31] = np.nan
    assert np.isnan(op(**arrays)[0][1, 1:15]).all()


def test_no_mask_and_huge_logits_under_vmap(form):
    arrays = operands(queries=20, keys=64)
    queries = np.stack([arrays["query"], arrays["query"] * 1e6])
    attend = functools.partial(jaxops.attention, key=arrays["key"], value=arrays["value"])
    for output, query in zip(jax.jit(jax.vmap(attend))(queries), queries, strict=True):
        assert_close(output, reference.attention(**float64(arrays | {"query": query}))[0])


@pytest.mark.parametrize("cache_dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_loop_that_updates_the_cache_never_copies_it(cache_dtype, batch):
    if cache_dtype != np.float32 and jax.__version_info__ < (0, 11, 2):
        pytest.skip("this XLA converts a bfloat16 array to float32 in order to update it")

    def generate(cache, query, start):
        def step(at, carry):
            cache, query = carry
            new = query[:, :, :8].astype(cache_dtype)
            cache = [jax.lax.dynamic_update_slice_in_dim(each, new, at, 1) for each in cache]
            return cache, jaxops.attention(query, *cache, is_causal=True, query_offset=at)

        return jax.lax.fori_loop(start, start + 9, step, (cache, query))

    cache = jax.ShapeDtypeStruct((batch, 8192, 8, 128), cache_dtype)
    query = jax.ShapeDtypeStruct((batch, 1, 32, 128), np.float32)
    compiled = jax.jit(generate, donate_argnums=0).lower([cache] * 2, query, 0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4e6  # One row's keys take 17 MB or 34.


def test_decoding_reads_only_the_blocks_that_a_row_can_see():
    rules = {
        "key_lengths": np.int32([700]),
        "mask": (np.arange(2048) >= 300)[None, None, None, None],
    }
    types = {"query": np.empty((1, 1, 1, 1, 8)), "key": np.empty((1, 2048, 1, 8))}
    options = decode.AttentionOptions(1.0, None, None, None, None)
    visibility = decode.Visibility(options, types | rules)
    assert decode._visible_blocks(visibility, decode.Blocks.of_at_most(256, 2048)) == (1, 3)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="earlier releases fuse less")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_tile_is_one_fusion(dtype):
    shapes = (4, 3, 256, 64), (4, 64, 256), (4, 256, 64)
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    visible = jax.ShapeDtypeStruct((1, 1, 256, 256), bool)
    tile = jax.jit(functools.partial(prefill._fused_tile, scale=0.3))
    text = tile.lower(*arrays, visible).compile().as_text()
    assert not re.search(r"\[4,768,256\]", text[text.index("ENTRY") :])  # The scores.
