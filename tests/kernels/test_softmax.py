import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.rows import softmax, softmax_backward
from pallas_kernels.rows.plan import RowConfig
from tests.absent_gpu import needs_interpreter
from tests.kernels.harness import (
    BF16,
    F16,
    F32,
    assert_close_by_row,
    coin_flips,
    exact,
    normal,
    rounding,
    run,
    run_best,
    run_each,
)

pytestmark = needs_interpreter

IN_REGISTERS = RowConfig(2, 32, 1)
STREAMED = RowConfig(1, 128, 1, chunk=256)


def reference(x, mask=None, bias=None, scale=1.0, *, is_causal=False, log=False):
    x = exact(x)
    keep = (x != -np.inf) & (True if mask is None else mask != 0)
    if is_causal:
        keep &= np.tri(*x.shape[-2:], dtype=bool)
    with np.errstate(invalid="ignore", divide="ignore"):
        logits = np.where(keep, x * exact(scale) + (0 if bias is None else exact(bias)), -np.inf)
        shifted = logits - logits.max(axis=-1, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    logs = np.where(logits == -np.inf, -np.inf, logs)
    return logs if log else np.exp(logs)


def assert_matches(y, expected, *, log=False, context=""):
    # A logarithm near zero has only absolute accuracy; float16 runs out of exponent.
    floor = 1e-6 if log else float(jnp.finfo(y.dtype).smallest_subnormal)
    np.testing.assert_allclose(
        exact(y), expected, rtol=rounding(y.dtype), atol=floor, err_msg=str(context)
    )


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1,), F32),  # One element, which Mosaic stores another way.
        ((3, 5), F16),  # Fewer elements than threads.
        ((19, 77), BF16),  # Neither rows nor columns fill whole tiles.
        ((2, 5, 197), F32),
        ((9, 1024), F16),
        ((3, 2051), F32),  # In registers, each row at another alignment.
        ((2, 32003), F32),
        ((2, 50257), BF16),  # Shared memory, a second read, and a cluster.
        ((1, 151936), BF16),  # Too long for one block's shared memory.
    ],
)
def test_every_candidate_at_any_length(shape, dtype):
    x = normal(*shape, dtype=dtype, spread=2)
    x[..., [0, -1]] = 9  # So that an end which is dropped or counted twice moves the whole row.
    for config, y in run_each(softmax, x):
        assert y.dtype == dtype
        assert_matches(y, reference(x), context=config)


@pytest.mark.parametrize("shape", [(5, 77), (2, 9001)])
def test_log_softmax(shape):
    x, mask = normal(*shape, spread=30), coin_flips(*shape)
    y = run_best(softmax, x, mask, log=True)
    assert_matches(y, reference(x, mask, log=True), log=True)


@pytest.mark.parametrize(
    ("mask_shape", "bias_shape", "scale_shape"),
    [
        ((2, 1, 1, 13), (3, 5, 13), ()),  # Padding, and a bias for each head.
        ((2, 1, 5, 13), (13,), (2, 1, 1, 1)),
        ((5, 1), (2, 3, 5, 1), (3, 1, 1)),  # Constant along each row.
        ((2, 3, 5, 13), (), (13,)),
    ],
)
def test_operands_broadcast(mask_shape, bias_shape, scale_shape):
    x = normal(2, 3, 5, 13, dtype=BF16)
    operands = x, coin_flips(*mask_shape), normal(*bias_shape, seed=1), normal(*scale_shape, seed=2)
    assert_matches(run_best(softmax, *operands), reference(*operands))


@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (1, 9), (11, 3)])
def test_causal_mask_aligns_top_left(queries, keys):
    x, mask = normal(2, 3, queries, keys), coin_flips(2, 1, 1, keys)
    y = run_best(softmax, x, mask, scale=0.125, is_causal=True)
    assert_matches(y, reference(x, mask, scale=0.125, is_causal=True))


def test_a_cluster_with_uneven_shares_and_a_broadcast_mask():
    x, mask, bias = normal(2, 1001, dtype=BF16), coin_flips(1001), normal(2, 1001, seed=1)
    config = RowConfig(1, 128, 1, chunk=256, stash=True, cluster=2)
    assert_matches(run(softmax, config, x, mask, bias), reference(x, mask, bias))


@pytest.mark.parametrize("config", [RowConfig(1, 128, 8), RowConfig(1, 128, 8, 1024, stash=True)])
def test_rows_at_every_alignment_share_a_mask_and_a_bias(config):
    x, mask, bias = normal(3, 3, 2071, dtype=BF16), coin_flips(3, 1, 2071), normal(3, 2071, seed=1)
    x = np.where(mask, x, np.asarray(np.nan, BF16))
    bias[:, ~mask.any(axis=(0, 1))] = np.inf
    assert_matches(run(softmax, config, x, mask, bias), reference(x, mask, bias))


def test_the_interpreter_refuses_a_cluster():
    config = RowConfig(1, 128, 1, chunk=256, stash=True, cluster=2)
    with pytest.raises(NotImplementedError, match="other blocks' shared memory"):
        softmax.run(normal(2, 1001), config=config, interpret=True)


def test_any_nonzero_integer_in_the_mask_means_keep():
    x, mask = normal(2, 4), np.array([256, 0, -1, 1], np.int32)  # 256 is 0 as a byte.
    assert_matches(run_best(softmax, x, mask), reference(x, mask))


@pytest.mark.parametrize("config", [IN_REGISTERS, STREAMED])
@pytest.mark.parametrize("log", [False, True])
def test_rules_for_nan_and_infinity(config, log):
    x, mask = normal(6, 700), np.ones((6, 700), bool)
    mask[0] = False
    x[1] = -np.inf
    x[2, :512] = -np.inf  # Whole chunks, before any finite maximum.
    x[3, :3], mask[3, :3] = (np.nan, np.inf, 1e38), False
    x[4, 5], mask[4, 6] = np.nan, False
    x[5] -= 1000  # Would underflow if an empty chunk set the maximum to 0.
    y = exact(run(softmax, config, x, mask, log=log))

    nothing = -np.inf if log else 0
    assert np.all(y[:2] == nothing)
    assert np.all(np.isnan(y[4]) == mask[4])
    assert_matches(y.astype(F32), reference(x, mask, log=log), log=log)


@pytest.mark.parametrize("scale", [0.0, -2.0])
@pytest.mark.parametrize("is_traced", [False, True])
def test_zero_or_negative_scale_leaves_minus_infinity_masked(scale, is_traced):
    x = normal(2, 40)
    x[0, ::2] = -np.inf
    if is_traced:
        y = run_best(softmax, x, None, None, np.asarray(scale, np.float32))
    else:
        y = run_best(softmax, x, scale=scale)
    assert np.all(np.asarray(y)[0, ::2] == 0)
    assert_matches(y, reference(x, scale=scale))


def test_vmap_of_misaligned_rows_launches_once_a_batch():
    """A mapped axis would change each row's alignment without the kernel knowing."""
    call = functools.partial(softmax.run, config=RowConfig(1, 128, 4), interpret=True)
    jaxpr = jax.make_jaxpr(jax.vmap(call))(normal(2, 1, 2051))
    assert "scan" in [equation.primitive.name for equation in jaxpr.eqns]


@pytest.mark.usefixtures("x64")
def test_under_x64():
    x, mask = normal(5, 77), coin_flips(77)
    y = run_best(softmax, x, mask, scale=0.5, is_causal=True)
    assert_matches(y, reference(x, mask, scale=0.5, is_causal=True))


def pulled_back(y, cotangent, mask, *, log):
    y, cotangent = exact(y), np.where(mask, exact(cotangent), 0)
    if log:
        return cotangent - np.exp(y) * cotangent.sum(axis=-1, keepdims=True)
    return y * (cotangent - (y * cotangent).sum(axis=-1, keepdims=True))


@pytest.mark.parametrize(("log", "tangent"), [(False, False), (True, False), (True, True)])
def test_backward_is_the_derivative(log, tangent):
    x, vector = normal(5, 77), normal(5, 77, seed=1)
    forward = jax.nn.log_softmax if log else jax.nn.softmax
    with jax.enable_x64():
        if tangent:
            y, expected = jax.jvp(forward, (exact(x),), (exact(vector),))
        else:
            y, pull_back = jax.vjp(forward, exact(x))
            (expected,) = pull_back(exact(vector))
    result = run_best(softmax_backward, exact(y).astype(F32), vector, log=log, tangent=tangent)
    assert_close_by_row(result, exact(expected), noise=1e-5)


@pytest.mark.parametrize(
    ("shape", "dtype", "log"), [((11, 77), F16, True), ((2, 4301), BF16, False)]
)
def test_every_backward_candidate_ignores_masked_cotangents(shape, dtype, log):
    mask = coin_flips(*shape)
    mask[0] = False
    y = reference(normal(*shape), mask, log=log).astype(np.float32).astype(dtype)
    cotangent = np.where(mask, normal(*shape, mean=1, seed=1), np.nan).astype(dtype)
    expected = pulled_back(y, cotangent, mask, log=log)
    for config, gradient in run_each(softmax_backward, y, cotangent, log=log):
        assert np.all(exact(gradient)[~mask] == 0)
        assert_close_by_row(gradient, expected, noise=1e-4, context=config)
