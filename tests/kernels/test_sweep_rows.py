"""Every candidate of the row kernels on random calls, for each supported GPU. See `sweep.py`."""

import functools
import random

import jax
import numpy as np
import pytest

import jaxops
from pallas_kernels.rows import norm_backward, softmax, softmax_backward
from tests import absent_gpu
from tests.kernels.harness import (
    BF16,
    F16,
    F32,
    assert_close_by_row,
    coin_flips,
    exact,
    needs_card_or_emulator,
    normal,
    run_compiled,
)
from tests.kernels.sweep import IS_FULL, Case, check_every_candidate, seeds
from tests.kernels.test_softmax import assert_matches, pulled_back, reference

LENGTHS = (3, 17, 100, 197, 520, 1000, 2050, 4099, 8193, 9000, 20011, 32003, 50257, 2, 33, 1)


def draw(seed):
    """A generator, a shape, a dtype and a number of multiprocessors."""
    pick = random.Random(seed).choice
    length = LENGTHS[seed % len(LENGTHS)]
    leading = (pick([1, 2]), pick([1, 3, 7, 19, 70] if length < 2000 else [1, 2, 3]))
    return pick, (*leading, length), pick([BF16, F16, F32]), pick([1, 8, 132])


def softmax_case(seed):
    pick, shape, dtype, multiprocessors = draw(seed)
    batch, rows, length = shape
    shapes = [shape, (length,), (rows, 1), (rows, length), (batch, 1, length), ()]
    x = normal(*shape, dtype=dtype, spread=2, seed=seed)
    x[..., [0, -1]] = 7  # So that an end which is dropped or counted twice moves the whole row.
    mask = pick([None, coin_flips(*pick(shapes))])
    bias = pick([None, None, normal(*pick(shapes), dtype=pick([dtype, F32]), seed=1)])
    log = pick([False, False, True])
    options = {"log": log, "is_causal": length < 2000 and pick([False, True])}
    expected = reference(x, mask, bias, **options)
    check = functools.partial(assert_matches, expected=expected, log=log)
    return Case(softmax, (x, mask, bias), options, check, multiprocessors)


def softmax_backward_case(seed):
    pick, shape, dtype, multiprocessors = draw(seed)
    log, mask = pick([False, True]), coin_flips(*shape)
    y = reference(normal(*shape), mask, log=log).astype(F32).astype(dtype)
    cotangent = normal(*shape, dtype=dtype, mean=1, seed=1)
    expected = pulled_back(y, cotangent, mask, log=log)
    check = functools.partial(assert_close_by_row, expected=expected, noise=1e-4, floor=1e-7)
    return Case(softmax_backward, (y, cotangent), {"log": log}, check, multiprocessors)


def norm_gradient(x, mean, rstd, scale, cotangent):
    rstd = exact(rstd)[..., None]
    normalized = (exact(x) - (0 if mean is None else exact(mean)[..., None])) * rstd
    scaled = exact(cotangent) * (1 if scale is None else exact(scale))
    along = normalized * (scaled * normalized).mean(axis=-1, keepdims=True)
    return rstd * (scaled - along - (mean is not None) * scaled.mean(axis=-1, keepdims=True))


def norm_backward_case(seed):
    pick, shape, dtype, multiprocessors = draw(seed)
    x, cotangent = (normal(*shape, dtype=dtype, mean=1, seed=each) for each in (0, 1))
    mean = pick([None, normal(*shape[:-1], mean=1, spread=0.1)])
    rstd = normal(*shape[:-1], mean=1, spread=0.1, seed=1)
    scale = pick([None, normal(shape[-1], dtype=pick([dtype, F32]), mean=1, seed=2)])
    operands = x, mean, rstd, scale, cotangent
    check = functools.partial(assert_close_by_row, expected=norm_gradient(*operands), noise=1e-5)
    return Case(norm_backward, operands, {}, check, multiprocessors)


CASES = (softmax_case, softmax_backward_case, norm_backward_case)
SEEDS = len(LENGTHS)


@needs_card_or_emulator
@pytest.mark.parametrize("seed", seeds(SEEDS, by_default=[1, 10]))
@pytest.mark.parametrize("make_case", CASES)
def test_every_candidate(make_case, seed, record_property):
    record_property(*check_every_candidate(make_case(seed)))


@absent_gpu.needs_interpreter
@pytest.mark.parametrize("make_case", CASES)
def test_the_full_sweep_reaches_every_schedule(make_case):
    configs = [config for seed in range(SEEDS) for config in make_case(seed).candidates((9, 0))]
    schedules = {(config.chunk > 0, config.stash, config.cluster > 1) for config in configs}
    in_registers, streamed = (False, False, False), (True, False, False)
    in_shared_memory, in_a_cluster = (True, True, False), (True, True, True)
    assert schedules == {in_registers, streamed, in_shared_memory, in_a_cluster}


def check_on(card):
    calls = [(softmax_case, 10), (softmax_backward_case, 1), (norm_backward_case, 2)]
    if IS_FULL:
        calls = [(make_case, seed) for make_case in CASES for seed in (1, 6, 10)]
    return [check_every_candidate(make_case(seed), card) for make_case, seed in calls]


@absent_gpu.needs_cross_compiler
@pytest.mark.parametrize("card", ["a100", "l4", "b200"])
def test_every_candidate_of_other_cards(card, record_property):
    for checked in absent_gpu.in_fresh_process(check_on, card):
        record_property(*checked)


@needs_card_or_emulator
def test_the_public_ops_reach_the_row_kernels_on_any_card():
    x, cotangent, mask = normal(5, 77), normal(5, 77, seed=1), coin_flips(5, 77)

    def values_and_gradients(x, cotangent):
        with jaxops.use_implementation("pallas"):
            y, of_softmax = jax.vjp(functools.partial(jaxops.softmax, where=mask), x)
            _, of_norm = jax.vjp(jaxops.layer_norm, x)
            return y, *of_softmax(cotangent), *of_norm(cotangent)

    y, of_softmax, of_norm = run_compiled(values_and_gradients, x, cotangent)
    assert_matches(y, reference(x, mask))
    assert_close_by_row(of_softmax, pulled_back(y, cotangent, mask, log=False), noise=1e-5)
    statistics = exact(x).mean(axis=-1), 1 / np.sqrt(exact(x).var(axis=-1) + 1e-5)
    assert_close_by_row(of_norm, norm_gradient(x, *statistics, None, cotangent), noise=1e-5)
