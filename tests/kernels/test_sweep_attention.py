"""Every candidate of the attention kernels on random calls. See `sweep.py`."""

import functools
import random
from unittest import mock

import numpy as np
import pytest

from pallas_kernels.attention import backward, forward
from tests.absent_gpu import needs_interpreter
from tests.kernels.harness import BF16, F16, F32, exact, needs_card_or_emulator
from tests.kernels.sweep import Case, check_every_candidate, seeds
from tests.ops.attention import reference
from tests.ops.reference import TOLERANCE, assert_close, float64

HEAD_SIZES = (8, 64, 80, 128, 136, 256, 32)
SEEDS = 2 * len(HEAD_SIZES)


def draw(seed):
    """Operands and keywords as `jaxops.attention` takes them."""
    size, pick = HEAD_SIZES[seed % len(HEAD_SIZES)], random.Random(seed).choice
    longest, dtype = pick([64, 200, 400]), pick([BF16, F16])
    arrays, keywords = reference.random_call(seed, longest=longest, size=size, dtype=dtype)
    if seed % 2:  # Only calls without these get the candidates with 128 columns.
        for name in ("bias", "mask", "segment_ids"):
            arrays.pop(name, None)
            keywords.pop(name, None)
    return arrays, keywords


def kernel_arguments(arrays, keywords):
    """The same call as the kernels take it: its operands, and its options."""
    segments = keywords.get("segment_ids")
    of_query, of_key = segments if isinstance(segments, tuple) else (segments, segments)
    before, after = keywords.get("local_window_size", (None, None))
    operands = arrays | {
        "mask": keywords.get("mask"),
        "query_offset": keywords.get("query_offset"),
        "query_lengths": keywords.get("query_seq_lengths"),
        "key_lengths": keywords.get("key_value_seq_lengths"),
        "query_segments": of_query,
        "key_segments": of_key,
    }
    return operands, {
        "scale": keywords.get("scale", arrays["query"].shape[-1] ** -0.5),
        "soft_cap": keywords.get("soft_cap"),
        "before": before,
        "after": 0 if keywords.get("is_causal") else after,
    }


def forward_case(seed):
    arrays, keywords = draw(seed)
    operands, options = kernel_arguments(arrays, keywords)
    output, residual = reference.attention(**float64(arrays), **keywords)
    check = functools.partial(assert_close, expected=(output, residual.swapaxes(1, 2)))
    options |= {"residual": True}
    return Case(forward, (), options, check, named_operands=operands, may_spill=True)


def backward_case(seed):
    arrays, keywords = draw(seed)
    operands, options = kernel_arguments(arrays, keywords)
    cotangent = reference.cotangent_for(arrays)
    output, residual = reference.attention(**float64(arrays), **keywords)
    mean = (exact(cotangent) * output).sum(axis=-1)
    operands["saved"] = cotangent, *(each.swapaxes(1, 2).astype(F32) for each in (residual, mean))
    expected = reference.gradients(exact(cotangent), **float64(arrays), **keywords)

    def check(gradients):
        # A gradient passes through the roundings of two factors.
        with mock.patch.dict(TOLERANCE, float16=2 * TOLERANCE["float16"]):
            assert_close(gradients, tuple(expected[name] for name in ("query", "key", "value")))

    return Case(backward, (), options, check, named_operands=operands, may_spill=True)


@needs_card_or_emulator
@pytest.mark.parametrize("seed", seeds(SEEDS, by_default=[2]))
@pytest.mark.parametrize("make_case", [forward_case, backward_case])
def test_every_candidate(make_case, seed, record_property):
    record_property(*check_every_candidate(make_case(seed), needs_hopper=True))


@needs_interpreter
@pytest.mark.parametrize(
    ("make_case", "widths"), [(forward_case, [64, 128]), (backward_case, [64])]
)
def test_the_full_sweep_reaches_every_schedule(make_case, widths):
    configs = [config for seed in range(SEEDS) for config in make_case(seed).candidates((9, 0))]
    expected = [[consumers, n, stages] for consumers in (1, 2) for n in widths for stages in (2, 3)]
    reached = [(config.consumers, config.columns, config.stages) for config in configs]
    assert np.unique(reached, axis=0).tolist() == expected
