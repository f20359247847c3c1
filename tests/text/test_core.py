"""Each data-parallel step against a plain loop, in both of its forms."""

import itertools

import jax
import numpy as np
import pytest

from jaxops.text.added_tokens import follow_chain
from jaxops.text.core import scans, utf8
from jaxops.text.core.arrays import schedule_for
from jaxops.text.core.rewrite import KEEP, pool_of, rewrite
from jaxops.text.core.stream import GAP, Stream
from jaxops.text.models import float64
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


def test_group_by_key(run, rng):
    keys = rng.integers(0, 6, 100, np.int32)
    order, ends = run(lambda keys: scans.group_by_key(keys.__getitem__, 80, 100, 7), keys)
    assert order[:80].tolist() == sorted(range(80), key=keys.__getitem__)
    assert ends.tolist() == [sum(keys[:80] <= key) for key in range(7)]


def test_rewrite_cuts_a_row_between_characters_and_leaves_the_others(run):
    rows = [b"xx-a", "xxxxxxxa中中".encode(), b"-" * 31, b"a" * 31]
    data = np.array([list(row.ljust(32, bytes([GAP]))) for row in rows], np.uint8)
    pool, (expand, delete) = pool_of(["éé".encode(), b""])
    edits = np.select([data == ord("x"), data == ord("-")], [expand, delete], KEEP).ravel()
    stream = run(
        lambda data: rewrite(Stream.from_rows(data, 32, True), edits, pool, growth=4), data
    )
    found = [row.tobytes().rstrip(bytes([GAP])).decode() for row in stream.data.reshape(4, -1)]
    assert found == ["ééééa", "é" * 14 + "a", "", "a" * 31]
    assert stream.overflow.tolist() == [0, 6, 0, 0]
    assert stream.origins[:9].tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 3]


def test_utf8_errors_are_python_s():
    edges = [
        0x00,
        0x7F,
        0x80,
        0x8F,
        0x90,
        0x9F,
        0xA0,
        0xBF,
        0xC1,
        0xC2,
        0xE0,
        0xE1,
        0xED,
        0xF0,
        0xF4,
        0xF5,
    ]
    rows = [bytes(row) + b"\0" for row in itertools.product(edges, repeat=4)]
    errors = (
        jax.jit(utf8.errors)(np.frombuffer(b"".join(rows), np.uint8)).reshape(-1, 5).any(axis=1)
    )
    assert errors.tolist() == [row.decode(errors="ignore").encode() != row for row in rows]


def test_character_table_over_all_of_unicode():
    points = np.r_[0:0xD800, 0xE000:CODE_POINTS]
    data = "".join(map(chr, points)).encode() + bytes([GAP])
    table = CharacterTable.build(
        np.arange(CODE_POINTS, dtype=np.int32).clip(0, 0x100000), marker=-1
    )
    found = jax.jit(CharacterTable.of_bytes)(table, np.frombuffer(data, np.uint8))
    sizes = [len(chr(point).encode()) for point in points]
    np.testing.assert_array_equal(found, np.append(np.repeat(points.clip(0, 0x100000), sizes), -1))


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_hash_table_finds_its_keys_and_no_others(count, rng):
    keys = rng.permutation(np.array(list(itertools.product(range(100), repeat=2))) << [0, 24])
    table = HashTable.build(keys[:count], np.arange(count), missing=-5)
    expected = [*range(count), *[-5] * (len(keys) - count)]
    assert table.get_on_host(*keys.T).tolist() == expected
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


def test_float64_addition_is_exact(rng):
    def draw():  # Few or many bits, near and far apart, so that ties and carries both occur.
        bits = rng.choice([0, 3, 30, 53], 200_000)
        whole = rng.integers(0, 1 << bits) | rng.choice([0, (1 << 53) - 4], len(bits), p=[0.9, 0.1])
        return np.ldexp(whole.astype(float), rng.integers(-40, 40, len(bits)) - bits)

    def halves(values):
        return float64.Bits(*values.astype(">f8").view(">u4").astype(np.uint32).reshape(-1, 2).T)

    a, b = draw(), draw()
    np.testing.assert_array_equal(jax.jit(float64.add)(halves(a), halves(b)), halves(a + b))
