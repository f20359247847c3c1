"""What the kernels move to and from global memory, counted in the emulator.

These are the bytes that instructions ask for. A card's caches serve some of them.
"""

import functools

import pytest

import jaxops
from pallas_kernels import H100, Gpu
from pallas_kernels.matmul import norm_linear
from pallas_kernels.matmul.plan import MatmulConfig
from pallas_kernels.rows import norm_backward, softmax, softmax_backward
from tests.absent_gpu import needs_cross_compiler
from tests.emulator import emulate
from tests.kernels.harness import BF16, normal

pytestmark = needs_cross_compiler


def passes(function, *operands):
    """For one launch: `(shape, times read)` of each operand, and times the result is written."""
    (launch,) = emulate(function, *operands).launches
    (result,) = launch.results
    assert result.bytes_read == 0
    reads = sorted((each.shape, each.bytes_read / each.size) for each in launch.operands)
    return reads, result.bytes_written / result.size


@pytest.mark.parametrize(
    ("shape", "repeats"),
    [
        ((8, 1024), 0),
        ((2, 50257), 0.03),  # The last load overlaps the one before, as do the two ends.
    ],
)
def test_softmax_reads_x_once_unless_it_streams(shape, repeats):
    x = normal(*shape, dtype=BF16)
    for config in softmax.candidates(x, gpu=H100):
        [(_, reads)], writes = passes(functools.partial(softmax.run, config=config), x)
        is_streamed = config.chunk and not config.stash
        assert reads == pytest.approx(2 if is_streamed else 1, rel=0.03 if is_streamed else repeats)
        assert 1 <= writes <= 1 + repeats


def test_each_block_of_a_cluster_reads_only_its_share():
    x = normal(1, 151936, dtype=BF16)
    config = softmax.candidates(x, gpu=H100)[-1]
    [(_, reads)], writes = passes(functools.partial(softmax.run, config=config), x)
    assert (config.cluster, writes) == (8, pytest.approx(1, abs=0.01))
    assert 1 <= reads <= 1.01


@pytest.mark.parametrize("length", [1024, 16384])
def test_the_backward_kernels_read_each_operand_once(length):
    x, statistic = normal(2, length, dtype=BF16), normal(2)
    calls = {softmax_backward: (x, x), norm_backward: (x, statistic, statistic, None, x)}
    for kernel, operands in calls.items():
        config = kernel.candidates(*operands, gpu=H100)[0]
        reads, writes = passes(functools.partial(kernel.run, config=config), *operands)
        assert [count for shape, count in reads if shape == x.shape] == [1, 1]
        assert writes == 1


def test_norm_linear_reads_x_once_for_each_tile_and_once_for_their_statistics():
    x, weight = normal(64, 200, dtype=BF16), normal(200, 192, dtype=BF16)
    options = {"subtract_mean": True, "epsilon": 1e-5, "config": MatmulConfig(64, 64, 1, run=3)}
    reads, writes = passes(lambda x, w: norm_linear.run(x, None, None, w, **options), x, weight)
    assert (reads, writes) == ([(x.shape, 3 + 1), (weight.shape, 1)], 1)


def test_a_few_rows_read_the_weight_once():
    x, weight = normal(3, 200, dtype=BF16), normal(200, 136, dtype=BF16)
    reads, writes = passes(functools.partial(jaxops.linear, implementation="pallas"), x, weight)
    assert (dict(reads)[weight.shape], writes) == (1, 1)


@pytest.mark.parametrize("gpu", [H100, Gpu((8, 0), 108)], ids=["wgmma", "mma"])
def test_the_shares_of_k_read_the_weight_once_between_them(gpu):
    x, weight = normal(1, 1096, dtype=BF16), normal(67, 1096, dtype=BF16)
    options = {"subtract_mean": True, "epsilon": 1e-5, "transpose_weight": True}
    config = norm_linear.candidates(x, None, None, weight, **options, gpu=gpu)[0]
    call = functools.partial(norm_linear.run, **options, config=config)
    reads, writes = passes(lambda x, weight: call(x, None, None, weight), x, weight)
    assert config.split > 1
    assert (dict(reads)[weight.shape], writes) == (1, 1)
    # For each of two tiles, `x` is read for the product and for the statistics. Only a cluster
    # shares the second read.
    assert dict(reads)[x.shape] == 2 * (1 + (1 if config.in_cluster else config.split))


def test_causal_attention_reads_no_key_above_the_diagonal_tiles():
    x = normal(1, 512, 1, 64, dtype=BF16)
    causal = functools.partial(jaxops.attention, is_causal=True, implementation="pallas")
    reads, writes = passes(causal, x, x, x)
    # Four blocks of 128 queries read 1, 2, 3 and 4 quarters of the keys and of the values.
    assert ([count for _, count in reads], writes) == ([1, 2.5, 2.5], 1)
