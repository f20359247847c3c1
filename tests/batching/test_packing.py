"""`pack`, `pack_stream` and `unpack`."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops.batching import Ragged, pack, pack_stream, pad, unpack
from jaxops.batching.packing.placement import best_fit

LENGTHS = st.lists(st.integers(0, 20), max_size=30)
STRATEGIES = st.sampled_from(["best_fit", "concat"])
OVERFLOWS = st.sampled_from(["split", "truncate"])
SEEDS = st.none() | st.integers(0, 3)


def numbered(lengths):
    """Sequences in which the tokens are numbered from 1, so that no two are equal."""
    splits = np.cumsum([0, *lengths])
    return Ragged(np.arange(1, splits[-1] + 1, dtype=np.int32), splits)


def check_rows(packed):
    """Segments count from 1, are runs of one sequence, and come before all padding."""
    for values, ids, positions in zip(*jax.tree.leaves(packed), strict=True):
        sizes = np.bincount(ids)[1:]
        gap = [0] * (len(ids) - sizes.sum())
        assert sizes.all()
        assert ids.tolist() == [i for i, size in enumerate(sizes, 1) for _ in range(size)] + gap
        assert positions.tolist() == [p for size in sizes for p in range(size)] + gap
        assert values[ids == 0].tolist() == gap
        assert (np.diff(values)[positions[1:] > 0] == 1).all()


@given(st.lists(st.integers(1, 12), max_size=60))
def test_best_fit_fills_rows_as_the_plain_loop_does(sizes):
    fills = []
    for size in sorted(sizes, reverse=True):
        fullest = max((fill for fill in fills if fill + size <= 12), default=0)
        if fullest:
            fills.remove(fullest)
        fills.append(fullest + size)
    rows, _ = best_fit(np.array(sizes, np.int64), 12)
    assert sorted(np.bincount(rows, sizes)) == sorted(fills)


@given(LENGTHS, STRATEGIES, OVERFLOWS, SEEDS)
def test_unpack_gives_back_what_was_packed(lengths, strategy, overflow, seed):
    sequences = numbered(lengths)
    packed = pack(sequences, 8, strategy=strategy, overflow=overflow, rows_multiple_of=3, seed=seed)
    check_rows(packed)
    limit = 8 if overflow == "truncate" else 99
    expected = [row[:limit] for row in sequences.tolist()]
    assert [row.tolist() for row in unpack(packed, packed.values)] == expected
    assert packed.truncated.tolist() == [length > limit for length in lengths]
    used = packed.segment_ids.any(1).sum()
    assert len(packed.values) == used + -used % 3
    assert packed.segment_ids[:used, 0].all()


def test_log_normal_lengths_fill_99_percent():
    lengths = np.random.default_rng(0).lognormal(5, 1, 10_000).astype(int).clip(1, 1024)
    sequences = numbered(lengths)
    packed = pack(sequences, 1024)
    assert (packed.segment_ids > 0).mean() >= 0.99
    rows = unpack(packed, packed.values)
    np.testing.assert_array_equal(list(map(len, rows)), lengths)
    np.testing.assert_array_equal(np.concatenate(rows), sequences.values, strict=True)


def test_concat_keeps_the_order_and_cuts_at_row_ends():
    packed = pack([[1, 2], [3, 4, 5, 6, 7], [8]], 3, strategy="concat", value=-1)
    assert packed.values.tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, -1]]
    assert packed.segment_ids.tolist() == [[1, 1, 2], [1, 1, 1], [1, 2, 0]]
    assert packed.positions.tolist() == [[0, 1, 0], [0, 1, 2], [0, 0, 0]]


def test_fields_stay_aligned():
    ids = numbered([2, 9, 0, 3])
    fields = {"ids": ids, "pairs": [np.stack([row, -row], 1) for row in ids]}
    packed = pack(fields, 4, overflow="split", value={"pairs": -100}, seed=0)
    assert (packed.values["pairs"][packed.segment_ids == 0] == -100).all()
    for index, entry in enumerate(unpack(packed, packed.values)):
        for name, sequences in fields.items():
            np.testing.assert_array_equal(entry[name], sequences[index], strict=True)


def test_a_seed_shuffles_rows_reproducibly():
    plain, first, again, other = (
        pack(numbered(range(30)), 32, seed=seed).values.tolist() for seed in (None, 0, 0, 1)
    )
    assert plain != first == again != other
    assert sorted(first) == sorted(plain)


def test_packed_attention_equals_attention_per_sequence_and_compiles_once():
    traces = []

    @jax.jit
    def attend(packed):
        traces.append(None)
        x = packed.values
        return jaxops.attention(x, x, x, segment_ids=packed.segment_ids, is_causal=True)

    generator = np.random.default_rng(0)
    for lengths in ([5, 2, 4, 3], [7, 1, 1, 6, 1]):
        sequences = [generator.standard_normal((n, 1, 4), np.float32) for n in lengths]
        packed = pack(sequences, 8)
        with jax.default_matmul_precision("highest"):
            outputs = unpack(packed, attend(packed))
        for sequence, output in zip(sequences, outputs, strict=True):
            x = sequence[:, 0].astype(np.float64)
            weights = np.tril(np.exp(x @ x.T / 2))
            expected = weights @ x / weights.sum(1, keepdims=True)
            np.testing.assert_allclose(output[:, 0], expected, rtol=1e-4, atol=1e-6)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack([[1], [1] * 5], 4), "has length 5 in sequence 1.*overflow='split'"),
        (lambda: pack([[1]], 0), "`length` is 0, but must be at least 1"),
        (lambda: pack([[1]], 4, strategy="first_fit"), "`strategy` .* must be one of"),
        (lambda: pack([[1]], 4, seed=1.5), "`seed` is 1.5, but must be an integer"),
        (lambda: unpack(pack([[1]], 4), np.ones((1, 3))), r"shape \[1, 3\], but must .*\[1, 4\]"),
        (lambda: unpack(jax.device_put(pack([[1]], 4)), np.ones((1, 4))), "that pack returned"),
        (lambda: pack_stream([], 4, rows=0), "`rows` is 0, but must be at least 1"),
        (lambda: pack_stream({"ids": []}, 4, rows=1), "a dict of arrays for each sequence"),
        (lambda: pack_stream(pad([[1]]), 4, rows=1), "`sequences` is a Padded"),
        (lambda: next(pack_stream([{}], 4, rows=1)), "a dict with no fields"),
        (
            lambda: next(pack_stream([{"id": 3}], 4, rows=1)),
            r"sequences\[0\]\['id'\]` is 3, but must",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@given(LENGTHS, STRATEGIES, OVERFLOWS, SEEDS, st.integers(1, 3))
def test_a_stream_gives_every_token_once(lengths, strategy, overflow, seed, rows):
    sequences = numbered(lengths)
    options = {"strategy": strategy, "overflow": overflow, "seed": seed, "buffer_rows": 3}
    limit, found = 8 if overflow == "truncate" else 99, []
    batches = list(pack_stream(sequences, 8, rows=rows, **options))
    for packed in batches:
        assert packed.values.shape == (rows, 8)
        check_rows(packed)
        entries = zip(unpack(packed, packed.values), packed.sources, packed.truncated, strict=True)
        for piece, (index, offset), truncated in entries:
            assert piece.tolist() == sequences[index][offset : offset + len(piece)].tolist()
            assert truncated == (lengths[index] > limit)
            found += piece.tolist()
    assert sorted(found) == [token for row in sequences.tolist() for token in row[:limit]]
    assert all(packed.segment_ids[:, 0].all() for packed in batches[:-1])


def test_a_concatenated_stream_is_what_pack_gives():
    sequences = numbered([5, 40, 0, 3, 9] * 6)
    batches = pack_stream(sequences, 8, rows=2, strategy="concat", buffer_rows=5)
    whole = pack(sequences, 8, strategy="concat", rows_multiple_of=2)
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    jax.tree.map(np.testing.assert_array_equal, joined, whole)


def test_an_endless_stream_holds_one_buffer_and_fills_its_rows():
    generator, taken, yielded = np.random.default_rng(0), 0, 0

    def endless():
        nonlocal taken
        while True:
            ids = np.ones(int(np.clip(generator.lognormal(3, 1), 1, 128)), np.int32)
            taken += len(ids)
            yield {"ids": ids}

    for packed in itertools.islice(pack_stream(endless(), 128, rows=8, buffer_rows=64), 200):
        assert taken - yielded <= 65 * 128
        yielded += packed.values["ids"].sum()
    assert yielded >= 0.99 * 200 * 8 * 128


@pytest.mark.parametrize("unsigned", [1, 2], ids=["within a buffer", "between buffers"])
def test_a_stream_never_turns_ids_into_floats(unsigned):
    sequences = [np.ones(4, np.uint64)] * unsigned + [np.ones(4, np.int64)] * 2
    with pytest.raises(TypeError, match="mixes uint64"):
        list(pack_stream(sequences, 4, rows=1, buffer_rows=2))


def test_a_source_may_reuse_its_array():
    array = np.zeros(2, int)
    (packed,) = pack_stream((np.add(array, 1, out=array) for _ in range(2)), 4, rows=1)
    assert packed.values.tolist() == [[1, 1, 2, 2]]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([1] * 5, "has length 5 in sequence 20"),
        ({"ids": [1]}, r"sequences\[20\]` has the fields \['ids'\]"),
        ([[1, 2]], r"sequence(s\[| )20.*differ in the first axis only"),
        ("text", r"sequences\[20\]` is 'text', but must be an array"),
    ],
)
def test_a_stream_names_the_bad_sequence(last, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(pack_stream([[1, 2]] * 20 + [last], 4, rows=1, buffer_rows=2))
