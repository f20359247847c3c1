"""Every candidate of the attention kernels on random calls. See `sweep.py`."""

import functools
import itertools
import random
from unittest import mock

import numpy as np
import pytest

from pallas_kernels import H100
from pallas_kernels.attention import backward, forward
from tests.absent_gpu import needs_interpreter
from tests.kernels.harness import BF16, F16, F32, exact, needs_card_or_emulator
from tests.kernels.sweep import Case, check_every_candidate, seeds
from tests.ops.attention import reference
from tests.ops.reference import TOLERANCE, assert_close, float64

HEAD_SIZES = (8, 64, 80, 128, 136, 256, 32)
SEEDS, DECODING_SEEDS = 2 * len(HEAD_SIZES), 4 * len(HEAD_SIZES)


def value_size(seed):
    """Every other pass over the head sizes gives the values another one."""
    turn, index = divmod(seed, len(HEAD_SIZES))
    return HEAD_SIZES[index - turn % 2]


def draw(seed):
    """Operands and keywords as `jaxops.attention` takes them."""
    size, pick = HEAD_SIZES[seed % len(HEAD_SIZES)], random.Random(seed).choice
    longest, dtype = pick([64, 200, 400]), pick([BF16, F16])
    options = {"longest": longest, "size": size, "dtype": dtype, "value_size": value_size(seed)}
    arrays, keywords = reference.random_call(seed, **options)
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
    if "sinks" in arrays:
        operands["sinks"] = arrays["sinks"][None, :, None]
    options = {
        "scale": keywords.get("scale", arrays["query"].shape[-1] ** -0.5),
        "soft_cap": keywords.get("soft_cap"),
        "before": before,
        "after": 0 if keywords.get("is_causal") else after,
    }
    for name in ("before", "after"):
        if isinstance(options[name], np.integer):
            operands[name] = options.pop(name)[None]
    return operands, options


def draw_decoding(seed):
    """A few queries, and a cache of odd length that each row fills to another depth."""
    size, pick = HEAD_SIZES[seed % len(HEAD_SIZES)], random.Random(seed).choice
    generator = np.random.default_rng(seed)
    queries, group = pick([(1, 1), (1, 4), (1, 7), (1, 71), (2, 1), (3, 5), (9, 8), (40, 2)])
    batch, key_heads = pick([(1, 2), (2, 1), (2, 2), (3, 1)])
    keys, heads = max(pick([517, 1030]), 33 * queries * group), key_heads * group
    sizes = batch, queries, keys, heads, key_heads, size
    arrays = reference.operands(*sizes, pick([BF16, F16]), value_size(seed))
    if seed % 3 == 1:
        arrays["sinks"] = reference.sinks_for(heads)

    def broadcast_shape():
        return (*(pick([1, n]) for n in (batch, heads, queries)), keys)

    filled = generator.integers(0, keys, batch, np.int32)
    bias = reference.normal(seed, broadcast_shape(), pick([F32, BF16]))
    bias[bias < -1.5] = -np.inf
    choices = {
        "query_seq_lengths": generator.integers(0, 2 * queries + 1, batch, np.int32),
        "key_value_seq_lengths": filled + 1,
        "local_window_size": (pick([5, 300]), 1),
        "scale": -0.5 * size**-0.5,
        "soft_cap": 1.5,
    }
    if seed % 2 == 0:  # Only calls without these get the candidates with 128 columns.
        ids = (
            np.ones((batch, queries), np.int32),
            generator.integers(-1, 3, (batch, keys), np.int32),
        )
        choices |= {"bias": bias, "mask": generator.random(broadcast_shape()) < 0.7}
        choices |= {"segment_ids": ids}
    keywords = {name: value for name, value in choices.items() if generator.random() < 0.4}
    if "bias" in keywords:
        arrays["bias"] = keywords.pop("bias")
    return arrays, keywords | {"is_causal": True, "query_offset": filled}


def with_hidden_keys_spoilt(operands, keywords):
    """NaN and infinity in every key and value that no query attends to."""
    (batch, queries, heads, _), (_, keys, key_heads, _) = (
        operands[n].shape for n in ("query", "key")
    )
    rules = {name: rule for name, rule in keywords.items() if name not in ("scale", "soft_cap")}
    visible = reference.visible(batch, queries, keys, **rules) & (
        operands.get("bias", 0) != -np.inf
    )
    visible = np.broadcast_to(visible, (batch, heads, queries, keys))
    used = visible.reshape(batch, key_heads, -1, keys).any(axis=2)
    rubbish = np.resize([np.nan, np.inf, -np.inf], (keys, 1, 1)).astype(operands["key"].dtype)
    keep = used.swapaxes(1, 2)[..., None]
    spoilt = {name: np.where(keep, operands[name], rubbish) for name in ("key", "value")}
    if any(operands.get(name) is not None for name in ("bias", "mask", "query_segments")):
        spoilt["used_keys"] = used
    return operands | spoilt


def forward_case(seed, draw=draw, may_spill=True):
    arrays, keywords = draw(seed)
    operands, options = kernel_arguments(arrays, keywords)
    operands = with_hidden_keys_spoilt(operands, keywords)
    output, residual = reference.attention(**float64(arrays), **keywords)
    if "sinks" in arrays:  # The kernel's residual leaves them out.
        _, residual = reference.attention(**float64(arrays) | {"sinks": None}, **keywords)
    check = functools.partial(assert_close, expected=(output, residual.swapaxes(1, 2)))
    options |= {"residual": True}
    return Case(forward, (), options, check, named_operands=operands, may_spill=may_spill)


def decoding_case(seed):
    return forward_case(seed, draw_decoding, may_spill=False)


def backward_case(seed):
    arrays, keywords = draw(seed)
    arrays.pop("sinks", None)  # They only scale the cotangent.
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


@needs_card_or_emulator
@pytest.mark.parametrize("seed", seeds(DECODING_SEEDS, by_default=[4]))
def test_every_decoding_candidate(seed, record_property):
    record_property(*check_every_candidate(decoding_case(seed), needs_hopper=True))


def schedules_reached(draw, count, kernel, **more):
    calls = (kernel_arguments(*draw(seed)) for seed in range(count))
    return [
        config
        for operands, options in calls
        for config in kernel.candidates(**operands, **options, **more, gpu=H100)
    ]


@needs_interpreter
def test_the_full_sweep_reaches_every_schedule():
    def tiles(configs):
        return {(config.consumers, config.columns, config.stages) for config in configs}

    narrow = set(itertools.product((1, 2), [64], (2, 3)))
    assert tiles(schedules_reached(draw, SEEDS, backward, saved=())) == narrow
    assert tiles(schedules_reached(draw, SEEDS, forward)) >= narrow | {(2, 128, 2), (2, 128, 3)}
    decoding = schedules_reached(draw_decoding, DECODING_SEEDS, forward)
    reached = {(c.consumers, c.columns, c.packs_heads, c.splits > 1) for c in decoding}
    every = itertools.product((1, 2), (64, 128), (False, True), (False, True))
    assert reached == {each for each in every if each[0] == 1 or each[2]}
