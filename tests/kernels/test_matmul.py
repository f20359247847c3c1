"""`linear` and `norm_linear`, which share their pipeline."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.epilogue import Activation
from pallas_kernels import H100, Gpu
from pallas_kernels.matmul import linear, norm_linear
from pallas_kernels.matmul.plan import MatmulConfig
from tests.absent_gpu import needs_cross_compiler, needs_interpreter
from tests.emulator import emulate
from tests.kernels.harness import (
    BF16,
    F16,
    F32,
    assert_close_by_row,
    candidates,
    coin_flips,
    exact,
    normal,
    on_hopper,
    run,
    run_best,
    run_each,
    shaped,
    uses_emulator,
)

pytestmark = needs_interpreter

LAYER_NORM = {"subtract_mean": True, "epsilon": 1e-5}
RMS_NORM = {"subtract_mean": False, "epsilon": 1e-2}


def traced(function, *captured_dtypes):
    """`function(y, *captured)` as the `Activation` that the kernels take."""
    tiles = [jax.ShapeDtypeStruct((8, 8), dtype) for dtype in (F32, *captured_dtypes)]
    with jax.disable_jit():
        jaxpr = jax.make_jaxpr(function)(*tiles).jaxpr
    return Activation.of(jaxpr.eqns, jaxpr.invars, *jaxpr.outvars, function)


def noise(dtype, *, is_normalized=False):
    """The error from rounding the factors, relative to the size of the outputs."""
    if dtype == F32:
        # The interpreter does not round to tf32.
        return 2e-3 if on_hopper() or uses_emulator() else 1e-5
    return 2 * float(jnp.finfo(dtype).eps) if is_normalized else 2e-5


def factors(*shape, dtype):
    *leading, k, n = shape
    return normal(*leading, k, dtype=dtype, mean=0.5), normal(k, n, dtype=dtype, spread=k**-0.5)


def statistics(x, *, subtract_mean, epsilon):
    mean = exact(x).mean(axis=-1, keepdims=True) * subtract_mean
    return mean, (np.mean((exact(x) - mean) ** 2, axis=-1, keepdims=True) + epsilon) ** -0.5


def normalized(x, **norm):
    mean, rstd = statistics(x, **norm)
    return (exact(x) - mean) * rstd


def gelu(y):
    return y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))


@pytest.mark.parametrize(
    ("shape", "dtype", "transpose_weight"),
    [
        ((64, 128, 256), BF16, False),  # Whole tiles, each one copy of the weight.
        ((2, 35, 72, 136), F16, False),  # Partial tiles on every axis, the weight in strips.
        ((70, 72, 136), BF16, True),
        ((40, 40, 72), F32, False),
        ((1, 8, 8), BF16, False),  # Smaller than any copy.
        ((3, 328, 72), F16, True),  # Skinny.
        ((20, 72, 72), F32, True),
        ((2, 35, 72, 67), BF16, True),  # Rows of the output that TMA cannot store.
    ],
)
def test_linear(shape, dtype, transpose_weight):
    x, weight = factors(*shape, dtype=dtype)
    bias, residual = normal(shape[-1]), normal(*shape[:-2], shape[-1], dtype=dtype, seed=1)
    expected = gelu(exact(x) @ exact(weight) + exact(bias)) + exact(residual)
    operands = x, weight.T if transpose_weight else weight, bias, residual
    y = run_best(
        linear, *operands, activation=traced(jax.nn.gelu), transpose_weight=transpose_weight
    )
    assert y.dtype == dtype
    assert_close_by_row(y, expected, noise=noise(dtype))


@pytest.mark.parametrize(
    ("shape", "dtype", "norm"),
    [((67, 72, 72), F16, LAYER_NORM), ((3, 264, 56), BF16, RMS_NORM)],
)
def test_every_norm_linear_candidate(shape, dtype, norm):
    (x, weight), (_, k, n) = factors(*shape, dtype=dtype), shape
    scale, offset, bias = normal(k, mean=1), normal(k, dtype=dtype, seed=1), normal(n, dtype=dtype)
    expected = (normalized(x, **norm) * exact(scale) + exact(offset)) @ exact(weight) + exact(bias)
    for config, y in run_each(norm_linear, x, scale, offset, weight, bias, **norm):
        assert_close_by_row(y, expected, noise=noise(dtype, is_normalized=True), context=config)


@pytest.mark.parametrize(
    ("shape", "config"),
    [
        # Two blocks reuse two stages many times, with short bands and a short last run.
        ((260, 72, 136), MatmulConfig(64, 64, 2, stages=2, run=2, band=2, blocks=2)),
        ((70, 128, 320), MatmulConfig(64, 256, 2, stages=3, run=2, blocks=1)),  # The widest tile.
        ((9, 200, 200), MatmulConfig(16, 64, 1, panels=2, stages=3, slab=64, run=3, blocks=1)),
        ((130, 200, 136), MatmulConfig(64, 64, 2, stages=3, run=2, blocks=2, instruction="mma")),
        # Six tiles take turns in two accumulators.
        ((130, 136, 136), MatmulConfig(128, 64, 1, stages=2, run=2, instruction="tcgen05")),
    ],
)
def test_persistent_blocks_reuse_their_pipeline(shape, config):
    x, weight = factors(*shape, dtype=F16)
    residual = normal(shape[0], shape[2], dtype=F16, seed=1)
    y, mean, rstd = run(
        norm_linear, config, x, None, None, weight, None, residual,
        **LAYER_NORM, return_statistics=True,
    )  # fmt: skip
    expected = normalized(x, **LAYER_NORM) @ exact(weight) + exact(residual)
    assert_close_by_row(y, expected, noise=noise(F16, is_normalized=True))
    np.testing.assert_allclose([mean, rstd], np.array(statistics(x, **LAYER_NORM))[..., 0], 1e-5)


@pytest.mark.parametrize(
    "config",
    [
        MatmulConfig(16, 64, 1, blocks=2, split=3, in_cluster=True),
        MatmulConfig(16, 64, 1, blocks=2, split=3, instruction="mma"),
    ],
    ids=["in a cluster", "in a second launch"],
)
def test_split_k_with_a_short_last_share_and_a_large_mean(config):
    x, weight = normal(5, 392, dtype=F16, mean=200, spread=2), factors(5, 392, 72, dtype=F16)[1]
    x[:, 192:] += 4  # The shares' means differ.
    bias, residual = normal(72), normal(5, 72, dtype=F16, seed=1)
    y, mean, rstd = run(
        norm_linear, config, x, None, None, weight, bias, residual,
        **LAYER_NORM, return_statistics=True, activation=traced(jax.nn.gelu),
    )  # fmt: skip
    expected = gelu(normalized(x, **LAYER_NORM) @ exact(weight) + exact(bias)) + exact(residual)
    assert_close_by_row(y, expected, noise=noise(F16, is_normalized=True))
    np.testing.assert_allclose([mean, rstd], np.array(statistics(x, **LAYER_NORM))[..., 0], 1e-5)


@needs_cross_compiler
def test_split_k_gives_the_same_bits_in_any_order_of_the_blocks():
    x, weight = factors(2, 512, 8, dtype=BF16)
    config = MatmulConfig(8, 64, 1, split=8, in_cluster=True)
    call = functools.partial(linear.run, config=config, out_dtype=F32)
    first, *others = (emulate(call, x, weight, seed=seed).result for seed in range(3))
    assert_close_by_row(first, exact(x) @ exact(weight), noise=noise(BF16))
    assert all(other.tobytes() == first.tobytes() for other in others)


@pytest.mark.parametrize(
    "gpu", [H100, Gpu((8, 0), 108), Gpu((8, 9), 58), Gpu((10, 0), 148)], ids=str
)
def test_one_row_keeps_most_multiprocessors_busy(gpu):
    x, weight = shaped(1, 4096), shaped(4096, 1024)
    for config in (
        linear.candidates(x, weight, gpu=gpu)[0],
        norm_linear.candidates(x, None, None, weight, **LAYER_NORM, gpu=gpu)[0],
    ):
        assert 0.75 <= config.blocks * config.split / gpu.multiprocessors <= 1


def test_an_odd_n_in_the_interpreter():
    x, weight = factors(3, 72, 67, dtype=BF16)
    bias, residual = normal(67, dtype=BF16), normal(3, 67, dtype=BF16, seed=1)
    options = {"residual": residual, "transpose_weight": True, "implementation": "interpret"}
    y = jaxops.linear(x, weight.T, bias, **options)
    expected = exact(x) @ exact(weight) + exact(bias) + exact(residual)
    assert_close_by_row(y, expected, noise=noise(BF16))


def test_rms_norm_returns_no_mean():
    x, weight = factors(2, 20, 40, 8, dtype=F32)
    y, mean, rstd = run_best(norm_linear, x, None, None, weight, **RMS_NORM, return_statistics=True)
    assert mean is None
    np.testing.assert_allclose(rstd, statistics(x, **RMS_NORM)[1][..., 0], rtol=1e-5)
    assert_close_by_row(y, normalized(x, **RMS_NORM) @ exact(weight), noise=noise(F32))


@pytest.mark.parametrize(("dtype", "mean"), [(F16, 2000), (BF16, 200), (F32, 1000)])
def test_a_mean_far_larger_than_the_standard_deviation(dtype, mean):
    x, weight = (
        normal(4, 136, dtype=dtype, mean=mean, spread=2),
        factors(4, 136, 64, dtype=dtype)[1],
    )
    config = MatmulConfig(8, 64, 1)  # Shallow stages, so that several are merged.
    y = run(norm_linear, config, x, None, None, weight, **LAYER_NORM, out_dtype=F32)
    # Float32 holds a mean of 1,000 to 6e-5. `E[x²] - E[x]²` would be off by a few percent.
    allowed = max(noise(dtype, is_normalized=True), 5e-4)
    assert_close_by_row(y, normalized(x, **LAYER_NORM) @ exact(weight), noise=allowed)


def test_nan_stays_in_its_row_and_padding_makes_none():
    x, weight = factors(40, 72, 64, dtype=F16)
    x[1] = 2000  # No variance, so zeros past K would normalise to -inf in float16.
    x[2, 70] = np.nan
    y = run_best(norm_linear, x, None, None, weight, **LAYER_NORM)
    assert np.all(np.isnan(y[2]))
    good = np.arange(40) != 2
    expected = normalized(x[good], **LAYER_NORM) @ exact(weight)
    assert_close_by_row(np.asarray(y)[good], expected, noise=noise(F16, is_normalized=True))


@pytest.mark.parametrize(
    ("rows", "config"),
    [
        (5, None),
        (35, None),
        (5, MatmulConfig(16, 64, 1, instruction="mma")),
        (5, MatmulConfig(16, 64, 1, blocks=2, split=2, instruction="mma")),
    ],
    ids=["skinny", "wgmma", "mma", "second launch"],
)
def test_captured_arrays_of_every_broadcast_shape(rows, config):
    x, weight = factors(2, rows, 128, 72, dtype=BF16)
    captured = (
        normal(),
        normal(72, dtype=BF16),
        normal(2, rows, 1),
        coin_flips(2, rows, 72),
        normal(2, 1, 72, dtype=F16),
    )

    def activation(y, slope, per_column, per_row, keep, per_batch, np=jnp):
        y = np.where(y > 0, y, slope * y) * per_column.astype(y.dtype) + per_row
        return np.where(keep, y, per_batch.astype(y.dtype))

    epilogue = traced(activation, *(each.dtype for each in captured))
    operands, options = (
        (x, weight, None, None, captured),
        {"activation": epilogue, "out_dtype": F32},
    )
    y = run(linear, config or candidates(linear, *operands, **options)[0], *operands, **options)
    assert y.dtype == F32
    expected = activation(exact(x) @ exact(weight), *captured, np=np)
    assert_close_by_row(y, expected, noise=noise(BF16))


@pytest.mark.usefixtures("x64")
def test_under_x64():
    x, weight = factors(5, 72, 8, dtype=F16)
    y = run_best(norm_linear, x, None, None, weight, **RMS_NORM, activation=traced(jax.nn.gelu))
    expected = gelu(normalized(x, **RMS_NORM) @ exact(weight))
    assert_close_by_row(y, expected, noise=2 * noise(F16, is_normalized=True))


@pytest.mark.parametrize(("down", "across", "band"), [(7, 3, 2), (4, 5, 16), (6, 1, 3)])
def test_banded_order(down, across, band):
    from pallas_kernels.matmul.block import banded_order

    expected = [
        [row, column]
        for top in range(0, down, band)
        for column in range(across)
        for row in range(top, min(top + band, down))
    ]
    order = jax.vmap(lambda index: jnp.stack(banded_order(index, down, across, band)))
    assert jax.jit(order)(jnp.arange(down * across)).tolist() == expected


def test_small_m_gets_the_skinny_schedule():
    x, weight = shaped(3, 2048), shaped(2048, 5632)
    configs = norm_linear.candidates(x, None, None, weight, **LAYER_NORM, gpu=H100)
    assert len(configs) > 1
    assert all(config.is_skinny and config.tile_rows == 8 for config in configs)
