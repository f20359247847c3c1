"""Each data-parallel step against a plain loop, in its CPU and accelerator implementations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.text.core import scans, utf8
from jaxops.text.core.arrays import any_true, put, schedule_for, take
from jaxops.text.core.native import distance_to_bit, for_each_run, native_loop
from jaxops.text.core.rewrite import KEEP, build_pool, rewrite
from jaxops.text.core.stream import GAP, Stream
from jaxops.text.stages.added_tokens import follow_chain
from jaxops.text.stages.models import float64
from jaxops.text.stages.models.pieces import Pieces
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.hash_table import HashTable
from jaxops.text.tables.trie import Trie


@pytest.fixture(params=["cpu", "cuda"])
def run(request):
    def run(function, *args):
        with schedule_for(request.param):
            return jax.device_get(jax.jit(lambda *args: function(*args))(*args))

    return run


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_runs_are_measured_within_and_across_words(run):
    """One run of each length from 1 to 100, so they start and end at many places in a word."""
    lengths = np.arange(1, 101)
    ends = np.cumsum(lengths) - 1
    starts, positions = ends - lengths + 1, np.arange(5056)

    def measure(firsts, lasts):
        firsts, lasts = scans.pack_bits(firsts), scans.pack_bits(lasts)
        zeros = jnp.zeros(len(positions), jnp.int32)
        found = for_each_run(firsts, lasts, lambda at, n, found: put(found, at, n), zeros)
        inside = jnp.arange(ends[-1] + 1, dtype=jnp.int32)
        return found, jax.lax.map(lambda at: distance_to_bit(lasts, at), inside)

    found, distances = run(measure, np.isin(positions, starts), np.isin(positions, ends))
    assert {at: n for at, n in enumerate(found) if n} == dict(zip(starts, lengths, strict=True))
    assert distances.tolist() == [left for n in lengths for left in reversed(range(n))]


def test_scans_of_a_mask(run, rng):
    mask = np.concatenate(
        [np.zeros(40, bool), rng.random(112) < 0.3, np.ones(64, bool), np.zeros(40, bool)]
    )
    marked = [i for i, bit in enumerate(mask) if bit]
    steps = scans.running_count, scans.last_marked, scans.next_marked, scans.positions_of
    counts, last, following, (positions, count) = run(lambda m: [step(m) for step in steps], mask)
    assert counts.tolist() == list(itertools.accumulate(map(int, mask)))
    assert last.tolist() == [max((m for m in marked if m <= i), default=-1) for i in range(256)]
    assert following.tolist() == [
        min((m for m in marked if m >= i), default=256) for i in range(256)
    ]
    assert positions[:count].tolist() == marked


@pytest.mark.parametrize("exact", [True, False])
def test_each_run_is_visited_once_with_its_length(exact):
    runs = [(0, 1), (1, 31), (32, 32), (65, 33), (100, 2), (127, 34), (170, 149), (319, 1)]
    first, last = np.zeros((2, 320), bool)
    for start, length in runs:
        first[start] = last[start + length - 1] = True
    last[110] = True  # The end of a run that is left out.

    def record(start, length, lengths):
        return put(lengths, start, take(lengths, start) + length)

    visit = jax.jit(lambda *masks: Pieces(*masks).serially(record, jnp.zeros(320, "int32"), exact))
    found = np.asarray(visit(first, last))
    expected = [(start, length if exact else min(length, 33)) for start, length in runs]
    assert [(at, found[at]) for at in np.flatnonzero(found)] == expected


def test_rewrite_cuts_a_row_between_characters_and_leaves_the_others(run):
    rows = [b"xx-a", "xxxxxxxa中中".encode(), b"-" * 31, b"a" * 31]
    data = np.array([list(row.ljust(32, bytes([GAP]))) for row in rows], np.uint8)
    pool, (expand, delete) = build_pool(["éé".encode(), b""])
    edits = np.select([data == ord("x"), data == ord("-")], [expand, delete], KEEP).ravel()
    stream = run(
        lambda data: rewrite(Stream.from_rows(data, 32, True), edits, pool, growth=4), data
    )
    found = [row.tobytes().rstrip(bytes([GAP])).decode() for row in stream.data.reshape(4, -1)]
    assert found == ["ééééa", "é" * 14 + "a", "", "a" * 31]
    assert stream.overflow.tolist() == [0, 6, 0, 0]
    assert stream.origins[:9].tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 3]


def test_rewrite_carries_tokens_splits_and_origins_along(run, rng):
    data = rng.choice([*b"aaaaaaaaaaaax-", GAP], (3, 96)).astype(np.uint8)
    data[:, -1] = GAP
    pool, (expand, delete) = build_pool([b"0123456789", b""])
    edits = np.select([data == ord("x"), data == ord("-")], [expand, delete], KEEP).ravel()
    tokens = np.where((data == ord("a")) & (rng.random(data.shape) < 0.1), 7, -1).astype(np.int32)
    splits, origins = rng.random(data.shape) < 0.1, rng.integers(0, 99, data.shape, np.int32)
    fields = [each.ravel() for each in (data, tokens, splits, origins)]
    found = run(rewrite_wide, Stream(*fields, np.zeros(3, np.int32), 320), edits, pool)
    for row in range(3):
        expected = []
        for at, byte in enumerate(data[row, :-1]):
            new = {ord("x"): b"0123456789", ord("-"): b""}.get(byte, [byte])
            for k, each in enumerate([] if byte == data[row, at + 1] == GAP else new):
                marks = (-1, False) if k else (tokens[row, at], splits[row, at])
                expected.append((each, *marks, origins[row, at]))
        columns = [each.reshape(3, -1)[row] for each in jax.tree.leaves(found)[:4]]
        assert list(zip(*columns, strict=True))[: len(expected)] == expected
        assert set(columns[0][len(expected) :]) == {GAP}
        assert set(columns[1][len(expected) :]) == {-1}


def rewrite_wide(stream, edits, pool):
    return rewrite(stream, edits, pool, growth=10)


def test_utf8_errors_agree_with_python():
    edges = bytes.fromhex("00 7f 80 8f 90 9f a0 bf c1 c2 e0 e1 ed f0 f4 f5")
    rows = [bytes(row) + b"\0" for row in itertools.product(edges, repeat=4)]
    errors = (
        jax.jit(utf8.errors)(np.frombuffer(b"".join(rows), np.uint8)).reshape(-1, 5).any(axis=1)
    )
    assert errors.tolist() == [row.decode(errors="ignore").encode() != row for row in rows]


def test_character_table_over_all_of_unicode(run):
    points = np.r_[0:0xD800, 0xE000:CODE_POINTS]
    data = "".join(map(chr, points)).encode() + bytes([GAP]) * 32
    table = CharacterTable.build(
        np.arange(CODE_POINTS, dtype=np.int32).clip(0, 0x100000), marker=-1
    )
    found = run(CharacterTable.of_bytes, table, np.frombuffer(data, np.uint8))
    sizes = [len(chr(point).encode()) for point in points]
    np.testing.assert_array_equal(
        found, np.append(np.repeat(points.clip(0, 0x100000), sizes), [-1] * 32)
    )


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32])
def test_a_character_table_with_few_steps_in_ascii(dtype, run):
    values = np.zeros(CODE_POINTS, dtype)
    for first, stop, value in [
        (0, 1, 3),
        (65, 91, 2),
        (91, 92, 1),
        (127, 130, 4),
        (0x4E2D, 0x4E2E, 5),
    ]:
        values[first:stop] = value
    table, characters = CharacterTable.build(values, marker=7), [*map(chr, range(160)), *"中文"]
    data = "".join(characters).encode() + bytes(range(utf8.FIRST_MARKER, 256))
    expected = [values[ord(each)] for each in characters for _ in each.encode()]
    found = run(CharacterTable.of_bytes, table, np.frombuffer(data.ljust(224, b"\xff"), np.uint8))
    assert table.ascii_steps
    np.testing.assert_array_equal(found, np.array((expected + [7] * 32)[:224], dtype), strict=True)


@pytest.mark.parametrize("size", [1, 24, 96])
def test_any_true_sees_every_position(size, run):
    masks = np.eye(size + 1, size, dtype=bool)
    assert run(jax.vmap(any_true), masks).tolist() == [True] * size + [False]


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_hash_table_finds_its_keys_and_no_others(count, rng):
    keys = rng.permutation(np.array(list(itertools.product(range(100), repeat=2))) << [0, 24])
    table = HashTable.build(keys[:count], np.arange(count), missing=-5)
    expected = [*range(count), *[-5] * (len(keys) - count)]
    assert table.get_numpy(*keys.T).tolist() == expected
    assert jax.jit(HashTable.get)(table, *keys.T.astype(np.uint32)).tolist() == expected


def test_trie_finds_the_longest_key(rng):
    keys = sorted({bytes(rng.choice([0, 1, 255], rng.integers(2, 7)).tolist()) for _ in range(80)})
    data = bytes(rng.choice([0, 1, 255], 200).tolist())
    starts = np.arange(190, dtype=np.int32)
    stops = starts + rng.integers(0, 9, 190, np.int32)
    trie = Trie.of_bytes(keys, range(len(keys)))
    found = jax.jit(Trie.longest_match)(trie, np.frombuffer(data, np.uint8), starts, stops)
    for start, stop, value, end in zip(starts, stops, *map(np.asarray, found), strict=True):
        key = max((key for key in keys if data[start:stop].startswith(key)), key=len, default=b"")
        assert (value, end) == (keys.index(key) if key else -1, start + len(key))


def test_follow_chain(rng):
    successors = np.arange(1, 101, dtype=np.int32) + (rng.random(100) < 0.1) * np.int32(3)
    visited = [0]
    while successors[visited[-1]] < 100:
        visited.append(successors[visited[-1]])
    assert np.flatnonzero(jax.jit(follow_chain)(successors)).tolist() == visited


@pytest.mark.parametrize("platform", ["cpu", "other"])
def test_float64_addition_is_exact(rng, platform):
    def draw():  # Few or many bits, near and far apart, so that ties and carries both occur.
        bits = rng.choice([0, 3, 30, 53], 200_000)
        whole = rng.integers(0, 1 << bits) | rng.choice([0, (1 << 53) - 4], len(bits), p=[0.9, 0.1])
        return np.ldexp(whole.astype(float), rng.integers(-40, 40, len(bits)) - bits)

    def halves(values):
        return float64.Bits(*values.astype(">f8").view(">u4").astype(np.uint32).reshape(-1, 2).T)

    a, b = draw(), draw()
    with schedule_for(platform):
        total = jax.jit(lambda a, b: float64.add(a, b))(halves(a), halves(b))
    np.testing.assert_array_equal(total, halves(a + b))


def test_a_native_loop_may_leave_an_operand_unused():
    def total(unused, step):
        carry = jnp.int32(0), unused
        return native_loop(5, lambda i, c: (c[0] + i * step + c[1] * 0, c[1]), carry)[0]

    assert jax.jit(lambda unused: total(unused, jnp.int32(2) + 1))(np.int32(7)) == 30
