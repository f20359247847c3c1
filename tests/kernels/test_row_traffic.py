"""Softmax at odd widths, with operands that its rows share: how wide and how many its loads are."""

import functools
import re

import jax.numpy as jnp
import pytest

from pallas_kernels import H100
from pallas_kernels.rows import softmax
from tests.absent_gpu import needs_cross_compiler
from tests.emulator import emulate
from tests.kernels.harness import BF16, F32, coin_flips, normal, shaped
from tests.kernels.test_softmax import assert_matches, reference


@pytest.mark.parametrize(
    ("shape", "mask_shape"),
    [
        ((8192, 2001), (2001,)),
        ((2, 50257), (50257,)),
        ((8, 12, 4099, 4099), (8, 1, 1, 4099)),
        ((2, 12, 4099, 4099), (4099, 4099)),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_shared_mask_keeps_16_byte_loads(shape, mask_shape, dtype):
    x, mask = shaped(*shape, dtype=dtype), shaped(*mask_shape, dtype=bool)
    assert softmax.candidates(x, mask, gpu=H100)[0].vector * jnp.dtype(dtype).itemsize == 16


def test_a_mask_is_not_copied_to_more_than_half_the_size_of_x():
    configs = softmax.candidates(shaped(2, 4099, 4099), shaped(4099, 4099, dtype=bool), gpu=H100)
    assert {config.vector for config in configs} == {1}


@needs_cross_compiler
@pytest.mark.parametrize(("length", "index"), [(2001, 0), (20479, 0), (20479, -1)])
def test_each_row_reads_x_and_the_mask_once(length, index):
    x, mask = normal(8, length, dtype=BF16), coin_flips(length)
    config = softmax.candidates(x, mask, gpu=H100)[index]
    emulation = emulate(functools.partial(softmax.run, config=config), x, mask)
    assert_matches(emulation.result, reference(x, mask))
    (launch,) = emulation.launches
    assert len(launch.operands) == 2
    for operand in launch.operands:  # The last load overlaps the one before, as do the two ends.
        assert 1 <= operand.bytes_read / operand.dtype.itemsize / x.size < 1.06
    two_byte_loads = re.findall(
        r"\bld(?:\.global)?(?:\.nc)?\.[bu]16", launch.kernel.report.mosaic_log
    )
    assert len(two_byte_loads) == 2  # The two ends.
