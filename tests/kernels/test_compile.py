"""Every candidate compiles to SASS as one launch with no spills. Needs no GPU."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import Gpu
from pallas_kernels.matmul import gated_linear, linear, norm_linear
from pallas_kernels.matmul.activation import Gelu
from pallas_kernels.rows import norm_backward, softmax, softmax_backward
from tests import absent_gpu
from tests.emulator import parse
from tests.emulator.host_code import find_launch
from tests.kernels.harness import BF16, F16, F32, SPILL_AT_THE_LIMIT, shaped
from tests.kernels.sweep import IS_FULL
from tests.kernels.test_matmul import traced

pytestmark = absent_gpu.needs_cross_compiler

LAYER_NORM = {"subtract_mean": True, "epsilon": 1e-5}


def norm_linear_call(m, k, n, **options):
    operands = shaped(m, k), shaped(k, dtype=F32), shaped(k), shaped(k, n), shaped(n)
    return norm_linear, operands, LAYER_NORM | options


def norm_backward_call(rows, features):
    x, statistic = shaped(rows, features), shaped(rows, dtype=F32)
    return norm_backward, (x, statistic, statistic, shaped(features), x), {}


CALLS = {
    "softmax, attention": (
        softmax,
        [shaped(3, 12, 13, 13), shaped(3, 1, 1, 13, dtype=jnp.int8), None, shaped(dtype=F32)],
        {"is_causal": True},
    ),
    "softmax 256x50257": (softmax, [shaped(256, 50257, dtype=F32)], {}),
    "softmax backward 999x77": (softmax_backward, [shaped(999, 77, dtype=F16)] * 2, {}),
    "norm backward 999x100": norm_backward_call(999, 100),
    "softmax 8192x2048": (softmax, [shaped(8192, 2048)], {}),
    "softmax, one element": (softmax, [shaped(1, 1)], {}),
    "softmax, the most that registers hold": (softmax, [shaped(64, 8191, dtype=F32)], {}),
    "softmax, every operand": (
        softmax,
        [shaped(99, 13), shaped(99, 13, dtype=jnp.int8), shaped(13, dtype=F32), shaped(99, 1)],
        {},
    ),
    "softmax, more rows than a grid's second axis": (softmax, [shaped(2**24, 8)], {}),
    "log_softmax 64x151936": (softmax, [shaped(64, 151936)], {"log": True}),
    "log_softmax backward 64x32003": (softmax_backward, [shaped(64, 32003)] * 2, {"log": True}),
    "norm backward 16384x1024": norm_backward_call(16384, 1024),
    "norm backward 64x16384": norm_backward_call(64, 16384),
    "norm_linear 16384x1024x3072": norm_linear_call(
        16384, 1024, 3072, activation=traced(jax.nn.gelu)
    ),
    "norm_linear 999x1000x1512": norm_linear_call(999, 1000, 1512),
    "norm_linear 3x2048x5632": norm_linear_call(3, 2048, 5632),
    "gated_linear with its products": (
        gated_linear,
        [shaped(8192, 2048), shaped(2048, 8192), shaped(2048, 8192)],
        {"activation": traced(jax.nn.silu), "return_products": True},
    ),
    "linear 1x4096x1024": (linear, [shaped(1, 4096), shaped(4096, 1024)], {}),
    "linear, a vocabulary": (
        linear,
        [shaped(16, 768), shaped(50257, 768), shaped(50257)],
        {"transpose_weight": True},
    ),
    "linear, over 2**31 elements": (
        linear,
        [shaped(2**20, 768), shaped(3072, 768), shaped(3072), shaped(2**20, 3072)],
        {"transpose_weight": True},
    ),
    "linear, tf32": (
        linear,
        [shaped(4096, 1000, dtype=F32), shaped(3072, 1000, dtype=F32)],
        {"transpose_weight": True},
    ),
    "norm_linear, tf32 and a loop over K short enough to unroll": (
        norm_linear,
        [shaped(4096, 200, dtype=F32), *[shaped(200, dtype=F32)] * 2, shaped(4096, 200, dtype=F32)],
        LAYER_NORM | {"transpose_weight": True},
    ),
}


def compile_candidates(card, kernel, operands, options):
    gpu = Gpu.of(absent_gpu.devices(card)[0])
    assert kernel.why_unsupported(*operands, **options, gpu=gpu) is None
    configs = kernel.candidates(*operands, **options, gpu=gpu)
    assert configs
    for config in configs:
        call = functools.partial(kernel.run, **options, config=config)
        yield config, absent_gpu.report(card, call, *operands)


def assert_one_clean_launch(config, report):
    assert (len(report.launches), report.mosaic_launches) == (1, 1), (config, report.launches)
    assert report.temp_bytes <= 24, config  # No copy of anything: only pointers to the results.
    assert len(report.registers) == 1, f"{config} was compiled before, so there is no log of it"
    assert report.spill_bytes == 0, config


@pytest.mark.parametrize("name", CALLS)
def test_h100(name):
    for config, report in compile_candidates("h100", *CALLS[name]):
        assert_one_clean_launch(config, report)
        # ptxas would otherwise wait for each `wgmma` before it issues the next.
        assert "serialized" not in report.mosaic_log
        if getattr(config, "consumers", 0) == 2:
            # With fewer, the consumers would wait for ever for the registers that they ask for.
            assert report.registers == [168]


def matmul_calls():
    """By default the one that is closest to spilling."""
    if not IS_FULL:
        yield norm_linear_call(16384, 1024, 3072, activation=Gelu.TANH)
        return
    shapes = (16384, 1024, 3072), (999, 1000, 1512), (3, 2048, 5632), (1, 4096, 1024)
    for index, ((m, k, n), kernel) in enumerate(itertools.product(shapes, (norm_linear, linear))):
        is_out_in = index % 4 in (1, 2)
        dtype, activation = (F16, traced(jax.nn.silu)) if is_out_in else (BF16, Gelu.TANH)
        sizes = (m, k), (k,), (k,), (n, k) if is_out_in else (k, n), (n,), (m, n)
        x, scale, offset, *others = (shaped(*each, dtype=dtype) for each in sizes)
        options = {"activation": activation, "transpose_weight": is_out_in}
        if kernel is linear:
            yield linear, (x, *others), options
        else:
            yield norm_linear, (x, scale, offset, *others), LAYER_NORM | options


def compile_matmuls(card):
    compiled = (
        (operands, *each)
        for kernel, operands, options in matmul_calls()
        for each in compile_candidates(card, kernel, operands, options)
    )
    for operands, config, report in compiled if IS_FULL else itertools.islice(compiled, 1):
        if config.writes_partial_sums:
            assert (len(report.launches), report.spill_bytes) == (2, 0), config
        else:
            assert_one_clean_launch(config, report)
        arrays = len(operands) + 1  # At most: partial sums need none of the epilogue's.
        launch = find_launch(report.mosaic_log, parse(report.mosaic_log), arrays)
        assert launch.shared_bytes <= absent_gpu.CARDS[card].shared_bytes_per_block, config


@pytest.mark.one_jax
@pytest.mark.parametrize("card", absent_gpu.CARDS if IS_FULL else ["a100", "b200"])
def test_matmuls_on_each_card(card):
    absent_gpu.in_fresh_process(compile_matmuls, card)


def test_a_long_activation_on_the_widest_tiles_does_not_spill():
    per_row = shaped(16384, 1)
    operands = shaped(16384, 1000), shaped(1000, 3072), None, per_row, [per_row]
    options = {
        "activation": traced(lambda y, factor: jax.nn.mish(y) * factor.astype(y.dtype), BF16)
    }
    compiled = itertools.islice(compile_candidates("h100", linear, operands, options), 2)
    spills = [(config.consumers, config.columns, report.spill_bytes) for config, report in compiled]
    assert spills in ([(2, 256, most), (2, 128, 0)] for most in (0, SPILL_AT_THE_LIMIT))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kernel", [softmax, linear], ids=["softmax", "linear"])
def test_booleans_and_python_numbers_under_x64(kernel):
    if kernel is softmax:
        operands, options = [shaped(9, 77), shaped(77, dtype=jnp.int8)], {"is_causal": True}
    else:
        operands = [shaped(64, 200), shaped(200, 64), None, None, [shaped(64, 64, dtype=jnp.bool_)]]
        options = {"activation": traced(lambda y, keep: jnp.where(keep, y, 0.0), jnp.bool_)}
    for _, report in compile_candidates("h100", kernel, operands, options):
        assert (report.mosaic_launches, report.spill_bytes) == (1, 0)


def test_rows_of_odd_length_move_in_16_byte_vectors():
    _, report = next(compile_candidates("h100", softmax, [shaped(8, 32003)], {}))
    ptx = report.mosaic_log
    for instruction in ("ld", "st"):
        assert re.search(rf"\b{instruction}(\.global)?\.(v4\.b32|v2\.b64)", ptx)
