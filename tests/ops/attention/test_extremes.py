"""Integers too large for int32, and logits too large for their log-sum-exp to be exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from jaxops.ops.attention import integers
from tests.ops.reference import normal


def visible(**keywords):
    """`bool[queries, keys]` for four of each. With one-hot values the output is the weights."""
    zeros, value = np.zeros((4, 1, 4), np.float32), np.eye(4, dtype=np.float32)[:, None]
    return np.asarray(jaxops.attention(zeros, zeros, value, **keywords))[:, 0] > 0


@pytest.mark.parametrize(
    ("query_ids", "key_ids"),
    [
        (np.uint32([2**32 - 1, 2**31, 2**31, 0]),) * 2,
        (np.int64([1, 2**32 + 1, -(2**32), 2**63 - 1]),) * 2,
        (np.uint64([2**64 - 1, 0, 7, 2**40]), np.int8([-1, 7, 0, 7])),
    ],
)
def test_segment_ids_are_compared_in_full(query_ids, key_ids):
    expected = [[q == k >= 0 for k in key_ids.tolist()] for q in query_ids.tolist()]
    with jax.enable_x64(query_ids.itemsize == 8):
        assert visible(segment_ids=(query_ids, key_ids)).tolist() == expected


@pytest.mark.parametrize("spec", [P("a"), P(None, "a")])
def test_ranks_of_sharded_ids(spec):
    ids = np.random.default_rng(0).choice(np.uint32([0, 5, 2**31, 2**32 - 1]), (4, 8))
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("a",), (AxisType.Explicit,)), spec)
    ranks = jax.jit(integers._ranks)(jax.device_put(ids, sharding), ids[:1])
    for row, of_queries, of_keys in zip(ids, *map(np.asarray, ranks), strict=True):
        expected = np.unique([0, *row, *ids[0]], return_inverse=True)[1][1:]
        assert [*of_queries, *of_keys] == expected.tolist()


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
def test_lengths_and_offsets_of_any_size(dtype):
    rows, columns = np.indices((4, 4)).astype(object)
    limits = np.iinfo(dtype)
    values = {limits.min, limits.max, limits.max - 1, 2, min(2**32 + 1, limits.max)}
    with jax.enable_x64(dtype == np.int64):
        for value in values:
            given = dtype(value)
            np.testing.assert_array_equal(visible(key_value_seq_lengths=given), columns < value)
            for before, after in [(2**70, 1), (1, 2**70)]:
                distance = columns - rows - value
                np.testing.assert_array_equal(
                    visible(query_offset=given, local_window_size=(before, after)),
                    (-before <= distance) & (distance <= after),
                )


@pytest.mark.parametrize(
    "keywords",
    [
        {"segment_ids": np.int64([1, 1, 2**32 + 1, 2])},
        {"query_seq_lengths": [np.int64(2**32)]},
        {"key_value_seq_lengths": np.uint64([2**32])},
        {"query_offset": -(2**31) - 1},
        {"mask": np.int64([2**32, 1, 1, 1])},
    ],
)
def test_integers_that_need_x64_are_refused_without_it(keywords):
    with pytest.raises(ValueError, match=f"`{next(iter(keywords))}` holds .*jax_enable_x64"):
        visible(**keywords)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("length", "dtype", "scale"),
    [(6, "float32", 0.35), (6, "float32", 0.25), (6, "bfloat16", 0.35), (300, "bfloat16", 0.35)],
)
def test_the_weights_of_large_logits_add_up_to_one_in_the_gradient(length, dtype, scale):
    query, key, value = (normal(seed, (length, 2, 8)) for seed in range(3))
    if length == 6:
        key = jnp.concatenate([key[:3], key[:3]])  # Ties, which a rounded log-sum-exp forgets.

    @jax.jit
    @jax.grad
    def gradient(value, query, key):
        operands = (each.astype(dtype) for each in (query, key, value))
        return jaxops.attention(*operands, scale=scale).astype("float32").sum()

    for size in (1e2, 3e3, 1e5):
        weights = gradient(value, query * size, key * size)[..., 0].sum(0)
        np.testing.assert_allclose(weights, [length] * 2, rtol=1e-5)
