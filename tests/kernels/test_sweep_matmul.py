"""Every candidate of the matmul kernels on seeded odd shapes, and their rounding to tf32."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.matmul import gated_linear, linear, norm_linear
from pallas_kernels.matmul.activation import Gelu
from pallas_kernels.matmul.plan import MatmulConfig
from tests import absent_gpu
from tests.absent_gpu import needs_interpreter
from tests.kernels.harness import (
    BF16,
    F16,
    F32,
    assert_close_by_row,
    exact,
    needs_card_or_emulator,
    normal,
    real_gpu,
    run_compiled,
)
from tests.kernels.sweep import IS_FULL, Case, check_every_candidate, seeds
from tests.kernels.test_matmul import (
    LAYER_NORM,
    RMS_NORM,
    factors,
    gelu,
    normalized,
    statistics,
    traced,
)

KERNELS = linear, norm_linear, gated_linear
ROWS = (1, 8, 9, 17, 32, 33, 64, 65, 130, 250)
# Later seeds add a large mean, any N, and enough multiprocessors to split K.
FIRST_SEEDS, SEEDS = 2 * len(ROWS), 3 * len(ROWS)
TF32_NOISE = 2e-3
# Fixed, so that moving a module does not change the shapes that the seeds give.
SEED_LABELS = {linear: "pallas_kernels.linear", norm_linear: "pallas_kernels.norm_linear"}


def gated_case(seed, capability):
    pick = random.Random(f"gated {seed}").choice
    m, dtype = ROWS[seed % len(ROWS)], (BF16, F16, F32 if capability == (9, 0) else BF16)[seed % 3]
    k, n = pick([24, 72, 328, 712]), pick([7, 40, 64, 131, 136, 264])
    x, gate_weight = factors(m, k, n, dtype=dtype)
    up_weight = normal(k, n, dtype=dtype, spread=k**-0.5, seed=7)
    options = {
        "transpose_weight": pick([False, True]) or n % 8 > 0,
        "out_dtype": pick([None, F32]),
        "activation": pick([None, Gelu.TANH, traced(jax.nn.gelu)]),
        "return_products": seed % 2 == 0,
    }
    gate, up = exact(x) @ exact(gate_weight), exact(x) @ exact(up_weight)
    expected = (gelu(gate) if options["activation"] else gate) * up, gate, up

    def check(results):
        dtypes = [options["out_dtype"] or dtype, *[dtype] * 2 * options["return_products"]]
        assert [each.dtype for each in results] == dtypes
        for result, wanted in zip(results, expected, strict=False):
            assert_close_by_row(
                result, wanted, noise=0, floor=4 * (TF32_NOISE if dtype == F32 else 2e-5)
            )

    weights = [w.T.copy() if options["transpose_weight"] else w for w in (gate_weight, up_weight)]
    return Case(gated_linear, (x, *weights), options, check, pick([2, 16, 132]))


def matmul_case(kernel, seed, capability=(9, 0)):
    if kernel is gated_linear:
        return gated_case(seed, capability)
    pick = random.Random(f"{SEED_LABELS[kernel]} {seed}").choice
    m, dtype = ROWS[seed % len(ROWS)], (BF16, F16, F32)[seed % 3]
    k, n = pick([8, 24, 64, 72, 200, 328, 712]), pick([8, 40, 64, 128, 136, 256, 264, 512])
    if dtype == F32 and capability != (9, 0):
        dtype = pick([BF16, F16])
    is_later = seed >= FIRST_SEEDS
    if is_later:
        k, n = pick([72, 328, 712, 1096]), pick([1, 7, 40, 66, 100, 128, 131, 257])
    x, weight = factors(m, k, n, dtype=dtype)
    if is_later and kernel is norm_linear:
        x = normal(m, k, dtype=dtype, mean=100, spread=2)

    def maybe(*shapes, **options):
        values = normal(*pick(shapes), dtype=pick([dtype, F32]), **options)
        return pick([None, values, values])

    def or_else(operand, default):
        return default if operand is None else exact(operand)

    bias, residual = (maybe((n,), (m, n), (m, 1), (), seed=each) for each in (1, 2))
    options = {
        "transpose_weight": pick([False, True]) or (n % 8 > 0 and dtype != F32),
        "out_dtype": pick([None, None, F32, BF16]),
        "activation": pick([None, Gelu.TANH if is_later else traced(jax.nn.gelu)]),
    }
    rows, norm_operands, noise = exact(x), (), TF32_NOISE if dtype == F32 else 2e-5
    if kernel is norm_linear:
        norm = pick([LAYER_NORM, RMS_NORM])
        options |= norm | {"return_statistics": pick([False, True])}
        norm_operands = scale, offset = maybe((k,), mean=1, seed=3), maybe((k,), seed=4)
        rows = normalized(x, **norm) * or_else(scale, 1) + or_else(offset, 0)
        noise = max(noise, 2.5 * float(jnp.finfo(dtype).eps))
    product = rows @ exact(weight)
    expected = product + or_else(bias, 0)
    expected = (gelu(expected) if options["activation"] else expected) + or_else(residual, 0)
    # The product's error scales with the product, even where the epilogue makes the result small.
    floor = noise * np.sqrt(np.mean(rows**2, axis=-1, keepdims=True))

    def check(result):
        if options.get("return_statistics"):
            result, mean, rstd = result
            expected_mean, expected_rstd = statistics(x, **norm)
            np.testing.assert_allclose(or_else(mean, 0), expected_mean[:, 0], 1e-5, 1e-6)
            np.testing.assert_allclose(rstd, expected_rstd[:, 0], 1e-5)
        assert result.dtype == (options["out_dtype"] or dtype)
        assert_close_by_row(result, expected, noise=0, floor=floor)

    stored = weight.T.copy() if options["transpose_weight"] else weight
    operands = x, *norm_operands, stored, bias, residual
    return Case(kernel, operands, options, check, pick([2, 16, 132] if is_later else [1, 3]))


@needs_card_or_emulator
@pytest.mark.parametrize("seed", seeds(SEEDS, by_default=[3, 8]))
@pytest.mark.parametrize("kernel", KERNELS, ids=["linear", "norm_linear", "gated_linear"])
def test_every_candidate(kernel, seed, record_property):
    capability = real_gpu().compute_capability if real_gpu() else (9, 0)
    record_property(*check_every_candidate(matmul_case(kernel, seed, capability)))


# For each card, `(kernel, seed)` in the default suite. An RTX 4090 compiles what an L4 does.
OTHER_CARDS = {
    "a100": [(norm_linear, 28), (gated_linear, 6)],
    "l4": [(linear, 29)],
    "rtx5090": [(norm_linear, 24)],
    "b200": [(linear, 27)],
}


def check_on(card):
    calls = OTHER_CARDS[card]
    if IS_FULL:
        some = [7, 8, 9, *range(FIRST_SEEDS - 3, SEEDS)]
        calls = [(kernel, seed) for kernel in KERNELS for seed in some]
    capability = absent_gpu.CARDS[card].compute_capability
    return [check_every_candidate(matmul_case(*call, capability), card) for call in calls]


@absent_gpu.needs_cross_compiler
@pytest.mark.one_jax
@pytest.mark.parametrize("card", OTHER_CARDS)
def test_every_candidate_of_other_cards(card, record_property):
    for checked in absent_gpu.in_fresh_process(check_on, card):
        record_property(*checked)


@needs_interpreter
@pytest.mark.parametrize("kernel", [linear, norm_linear], ids=["linear", "norm_linear"])
def test_the_full_sweep_reaches_every_tile(kernel):
    configs = [c for seed in range(SEEDS) for c in matmul_case(kernel, seed).candidates((9, 0))]
    skinny = {(8, 64), (16, 64), (32, 64)}
    tiles = {(config.tile_rows, config.columns) for config in configs}
    assert tiles == skinny | {(64, 64), (64, 128), (128, 128), (128, 256)}
    assert {config.is_skinny for config in configs if config.in_cluster} == {True, False}


@needs_card_or_emulator
@pytest.mark.parametrize(
    ("has_norm", "transpose_weight", "config"),
    [
        (False, False, MatmulConfig(64, 128, 1)),  # XLA rounds the weight.
        (False, True, MatmulConfig(64, 256, 2)),  # Two consumers share the rounding of the weight.
        (False, True, MatmulConfig(8, 64, 1, panels=2)),
        (True, False, MatmulConfig(16, 64, 1, panels=2)),
        (True, True, MatmulConfig(64, 128, 2)),
    ],
)
def test_float32_is_rounded_to_tf32_and_not_truncated(has_norm, transpose_weight, config):
    """Positive factors leave no cancellation. Truncating either would shrink each sum by 3.5e-4."""
    x, weight = (abs(factor) for factor in factors(config.tile_rows, 328, 264, dtype=F32))
    options = {"transpose_weight": transpose_weight, "config": config}
    call, rows = functools.partial(linear.run, **options), exact(x)
    if has_norm:
        rows = normalized(x, **RMS_NORM)

        def call(x, weight):
            return norm_linear.run(x, None, None, weight, **RMS_NORM, **options)

    y = run_compiled(call, x, weight.T if transpose_weight else weight, needs_hopper=True)
    errors = exact(y) / (rows @ exact(weight)) - 1
    assert abs(errors.mean()) < 2e-5
    assert abs(errors).max() < 1.5e-4


@needs_interpreter
def test_rounding_to_tf32_at_its_edges():
    from pallas_kernels.matmul.prologue import round_to_tf32

    step = 2.0**-10
    x = np.float32([1 + 0.49 * step, 1 + step / 2, -1 - 0.51 * step, 2 - step / 4, np.inf, -0.0])
    expected = np.float32([1, 1 + step, -1 - step, 2, np.inf, -0.0])
    assert np.asarray(round_to_tf32(x)).tobytes() == expected.tobytes()
    # The NaN that a GPU produces, its negative, and one whose payload tf32 would drop entirely.
    nans = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001]).view(F32)
    truncated = np.asarray(round_to_tf32(nans)).view(np.uint32) & 0xFFFFE000
    assert np.isnan(truncated.view(F32)).all()
