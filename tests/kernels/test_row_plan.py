"""The row kernels' alignment and use of shared memory, which the interpreter does not check."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pallas_kernels import H100, Gpu
from pallas_kernels.rows import softmax
from pallas_kernels.rows.plan import Columns, merge_axes
from tests.absent_gpu import needs_interpreter
from tests.kernels.harness import BF16, F32, shaped


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(2, 3, 5, 7)], [(30, 7)]),
        ([(7,), ()], [(1, 7), (1, 1)]),
        ([(2, 3, 5, 7), (2, 1, 1, 7)], [(2, 15, 7), (2, 1, 7)]),
        ([(2, 3, 5, 7), (5, 1), (2, 1, 1, 7)], [(2, 3, 5, 7), (1, 1, 5, 1), (2, 1, 1, 7)]),
        ([(2, 3, 1, 7), (3, 1, 7)], [(2, 3, 7), (1, 3, 7)]),
    ],
)
def test_merge_axes(shapes, expected):
    assert merge_axes(shapes) == expected


@needs_interpreter
@settings(max_examples=60)
@given(
    length=st.integers(1, 300) | st.integers(2000, 13000) | st.integers(1, 200_000),
    row=st.integers(0, 15),
    dtype=st.sampled_from([F32, BF16]),
)
@example(length=8193, row=1, dtype=BF16)
def test_spans_are_aligned_and_count_each_column_once(length, row, dtype):
    from pallas_kernels.rows.tile import Rows, chunk_tile, resident_tiles

    for config in softmax.candidates(shaped(16, length, dtype=dtype), gpu=H100):
        rows = Rows((16, length), (), row, config.rows_per_tile)
        chunks = [chunk_tile(rows, config, i) for i in range(Columns.of(length, config).chunks)]
        rest, *ends = resident_tiles(rows, config)
        counted, written_by = np.zeros(length, int), np.full(length, -1)
        owners = [*(index % config.cluster for index in range(len(chunks))), 0, 0]
        for tile, block in zip([*chunks, rest, *ends], owners, strict=False):
            for span in tile.spans:
                start, stop = int(span.start), int(span.start) + span.width
                first, last = map(int, span.counted or (start, stop))
                assert 0 <= start <= first <= last <= stop <= length
                assert (
                    any(tile is end for end in ends) or (row * length + start) % config.vector == 0
                )
                assert set(np.unique(written_by[start:stop])) <= {-1, block}
                counted[first:last] += 1
                written_by[start:stop] = block
        assert np.all(counted == 1)


@pytest.mark.parametrize("columns", [32003, 50257, 131072, 151936])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_hopper_can_read_a_vocabulary_once_with_full_vectors(columns, dtype):
    configs = softmax.candidates(shaped(256, columns, dtype=dtype), gpu=H100)
    assert any(config.stash for config in configs)
    assert {config.vector * np.dtype(dtype).itemsize for config in configs} == {16}


def test_short_rows_share_a_block():
    configs = softmax.candidates(shaped(4096, 77), gpu=H100)
    assert all(config.rows_per_tile >= 4 for config in configs)


def test_a_card_without_clusters_is_offered_only_what_fits():
    l4, columns = Gpu((8, 9), 58), 151936
    assert 2 * columns > l4.shared_bytes
    (config,) = softmax.candidates(shaped(256, columns), gpu=l4)
    assert (config.stash, config.cluster) == (False, 1)
