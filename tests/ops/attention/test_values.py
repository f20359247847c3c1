"""The XLA implementation against float64 and `jax.nn`, and with NaN in masked positions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.attention.options import AttentionOptions
from jaxops.ops.attention.tiles import Blocks, Visibility
from tests.ops.attention import reference
from tests.ops.attention.reference import assert_matches, operands, poisoned, results_and_gradients
from tests.ops.reference import assert_close, float64


@pytest.fixture(params=["plain", "blockwise"])
def plain_and_blockwise(request):
    if request.param == "blockwise":
        request.getfixturevalue("small_tiles")


@pytest.mark.optimized
@pytest.mark.parametrize("seed", range(7))
def test_random_calls(seed, request):
    if seed % 4:
        request.getfixturevalue("small_tiles")
    arrays, keywords = reference.random_call(
        seed,
        longest=60,
        size=8,
        dtype=np.float32,
        value_size=(8, 5, 12)[seed % 3],
        cache_dtype=jnp.bfloat16 if seed % 5 == 1 else None,
    )
    assert_matches(results_and_gradients(arrays, **keywords), arrays, **keywords)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_other_dtypes_at_the_real_tile_size(dtype):
    arrays = operands(batch=1, queries=300, keys=290, heads=2, key_heads=1, dtype=dtype)
    with jax.enable_x64():  # x64 must not widen the narrower dtypes.
        actual = results_and_gradients(arrays, is_causal=True)
    assert_matches(actual, arrays, is_causal=True)


def test_arguments_mean_what_they_mean_in_jax_nn():
    arrays = operands(queries=9, keys=11)
    unbatched = {name: array[0] for name, array in arrays.items()}
    calls = [
        (arrays, {"bias": np.arange(11), "local_window_size": 2, "scale": np.float32(0.3)}),
        (arrays, {"query_seq_lengths": [9, 4], "key_value_seq_lengths": [3, 11]}),
        (unbatched, {"mask": np.tri(9, 11, dtype=bool), "key_value_seq_lengths": np.int32([5])}),
    ]
    for arrays, keywords in calls:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            expected = jax.jit(lambda a, k=keywords: jax.nn.dot_product_attention(**a, **k))(arrays)
        assert_close(jaxops.attention(**arrays, **keywords), expected)


@pytest.mark.optimized
def test_a_scan_over_layers_with_a_window_for_each(plain_and_blockwise):
    arrays, windows = operands(), [0, 5, -1]

    def layer(window):
        return jaxops.attention(**arrays, is_causal=True, local_window_size=(window, 0))

    for output, window in zip(jax.lax.map(layer, np.int32(windows)), windows, strict=True):
        sides = (window if window >= 0 else 37, 0)
        assert_close(output, reference.attention(**float64(arrays), local_window_size=sides)[0])


def test_sinks_in_forward_mode_and_second_derivatives():
    arrays = operands(queries=6, value_size=3) | {"sinks": reference.normal(5, 4)}
    keywords = {"is_causal": True, "query_offset": np.int32([0, -2])}  # Two rows are empty.

    def derivatives(attend):
        def loss(arrays):
            return jnp.sin(attend(**arrays, **keywords)).sum()

        tangents = jax.tree.map(jnp.cos, arrays)
        return jax.jit(lambda a: jax.jvp(jax.value_and_grad(loss), (a,), (tangents,)))(arrays)

    ours = derivatives(jaxops.attention)
    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        arrays = float64(arrays)
        expected = derivatives(lambda **each: reference.attention(**each)[0])
    assert_close(ours, expected)


def test_a_traced_scale_has_a_gradient():
    arrays = operands(queries=5)
    actual = jax.jit(jax.grad(lambda s: jaxops.attention(**arrays, scale=s).sum()))(0.4)
    above, below = (reference.attention(**float64(arrays), scale=0.4 + h)[0] for h in (1e-6, -1e-6))
    assert_close(actual, np.sum(above - below) / 2e-6)


@pytest.mark.optimized
def test_packed_sequences_match_separate_calls(small_tiles):
    arrays, lengths = operands(batch=1, queries=70), [21, 1, 33, 15]
    ids = np.repeat(np.int32([1, 2, 3, 0]), lengths)
    output, _, gradients = results_and_gradients(arrays, segment_ids=ids, is_causal=True)
    for id_ in range(4):
        alone, packed, cotangent = jax.tree.map(
            lambda x, rows=ids == id_: float64(x)[:, rows],
            (arrays, (output, gradients), reference.cotangent_for(arrays)),
        )
        expected = reference.attention(**alone, is_causal=True)[0]
        assert_close(packed[0], expected, np.float32)
        for name, expected in reference.gradients(cotangent, **alone, is_causal=True).items():
            np.testing.assert_allclose(packed[1][name], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.optimized
def test_decoding_from_a_kv_cache_matches_the_full_sequence(small_tiles):
    arrays = operands(queries=300)
    whole = reference.attention(**float64(arrays), is_causal=True)[0]
    offsets, rows = np.int32([7, 280]), np.arange(2)
    arrays["query"] = arrays["query"][rows, offsets][:, None]
    step = jax.jit(lambda at: jaxops.attention(**arrays, is_causal=True, query_offset=at))
    assert_close(step(offsets), whole[rows, offsets][:, None])


MASKS = {
    "causal": {"is_causal": True},
    "lengths": {"query_seq_lengths": np.int32([0, 20]), "key_value_seq_lengths": np.int32([9, 30])},
    "window": {"local_window_size": (3, 0), "query_offset": np.int32([-5, 30]), "soft_cap": 2.0},
    "segments": {"segment_ids": (np.arange(37) // 9 - 1, np.arange(45) // 9 * 2 - 1)},
    "mask": {"mask": (np.arange(37)[:, None] % 3 > 0) & (np.arange(45) % 4 > 0)},
}


@pytest.mark.optimized
@pytest.mark.parametrize("rule", MASKS)
def test_nan_in_masked_positions_does_not_spread(rule, request):
    if rule != "mask":
        request.getfixturevalue("small_tiles")
    arrays, keywords = operands(keys=45), MASKS[rule]
    actual = results_and_gradients(*poisoned(arrays, keywords), **keywords)
    assert_matches(actual, arrays, **keywords)


def test_a_bias_of_minus_infinity_acts_as_a_mask():
    arrays = operands(keys=45)
    dirty, cotangent = poisoned(arrays, MASKS["mask"])
    bias = {"bias": np.where(MASKS["mask"]["mask"], 0, -np.inf).astype(np.float32)}
    assert_matches(results_and_gradients(dirty | bias, cotangent), arrays | bias)


@pytest.mark.optimized
def test_an_unmasked_nan_spreads_except_to_fully_masked_queries(plain_and_blockwise):
    arrays = operands()
    arrays["key"][0, 3] = arrays["value"][1, 3] = np.nan
    output, _, gradients = results_and_gradients(arrays, query_seq_lengths=np.int32([30, 30]))
    assert np.isnan(output[:, :30]).all()
    assert not np.any(output[:, 30:])
    assert not np.any(gradients["query"][:, 30:])


@pytest.mark.optimized
def test_a_huge_finite_bias_on_a_whole_row_has_the_uniform_gradient(plain_and_blockwise):
    arrays = operands()
    bias = np.full((37, 1), np.finfo(np.float32).min)
    output, _, gradients = results_and_gradients(arrays | {"bias": bias})
    uniform = float64(arrays | {"query": arrays["query"] * 0})
    assert_close(output, reference.attention(**uniform)[0])
    expected = reference.gradients(float64(reference.cotangent_for(arrays)), **uniform)
    assert_close(gradients["value"], expected["value"])


@pytest.mark.parametrize("axis", ["batch", "queries", "keys", "heads", "size"])
def test_empty_shapes(axis):
    arrays = operands(**{"queries": 3, "keys": 4, axis: 0})
    with jax.debug_nans(True):
        output, _, gradients = results_and_gradients(arrays, is_causal=True)
    zeros = jax.tree.map(jnp.zeros_like, arrays)
    chex.assert_trees_all_equal((output, gradients), (zeros["query"], zeros))


@pytest.mark.parametrize(
    "keywords",
    [
        {"is_causal": True, "query_offset": np.int32([-20, -40])},
        {"local_window_size": (20, 3)},
        {"query_seq_lengths": np.int32([17, 33]), "key_value_seq_lengths": np.int32([48, 5])},
        {"segment_ids": np.repeat(np.int32([[-1, 1, 2, 3, 0]]), [20, 7, 40, 25, 8], axis=1)},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_exactly_the_fully_masked_tiles_are_skipped(keywords):
    before, after = keywords.get(
        "local_window_size", (None, 0 if "is_causal" in keywords else None)
    )
    names = {
        "query_offset": "query_offset",
        "query_lengths": "query_seq_lengths",
        "key_lengths": "key_value_seq_lengths",
        "query_segments": "segment_ids",
        "key_segments": "segment_ids",
    }
    present = {ours: keywords[theirs] for ours, theirs in names.items() if theirs in keywords}
    visibility = Visibility(AttentionOptions(1.0, None, before, after, None), present)
    blocks = Blocks.of_at_most(16, 100)
    table = jax.jit(lambda: visibility.needed_tiles(blocks, blocks))()

    visible = np.pad(reference.visible(2, 100, 100, **keywords).any((0, 1)), (0, 12))
    np.testing.assert_array_equal(table, visible.reshape(7, 16, 7, 16).any((1, 3)))


def test_the_gradient_of_a_long_sequence_needs_linear_memory():
    shape = jax.ShapeDtypeStruct((1, 16384, 12, 64), jnp.float32)

    def loss(query, key, value):
        return jaxops.attention(query, key, value, is_causal=True, implementation="xla").sum()

    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(shape, shape, shape).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5e9
