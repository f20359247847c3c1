"""The host functions: converting Python strings, and dividing them into chunks."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jaxops import text
from jaxops.text.host import chunks, planner
from jaxops.text.host.texts import from_bytes
from jaxops.text.host.tokenize import tokenize_documents
from tests.text.reference import tiny

pytestmark = pytest.mark.usefixtures("unoptimised")


def test_strings_round_trip():
    strings = ["", "a\0", "héllo 中 👩", "x" * 17]
    batch = text.from_strings(strings)
    assert batch.data.shape == (4, 32)
    assert (batch.data.dtype, batch.lengths.dtype) == (np.uint8, np.int32)
    assert text.to_strings(batch) == strings
    assert text.to_strings(text.from_strings(iter(strings), width=17)) == strings
    assert text.to_strings(text.TextBatch(batch.data[2], np.int32(2))) == "h\ufffd"


@pytest.mark.parametrize(
    "function", [text.from_strings, lambda strings: text.tokenize(tiny(), strings)]
)
@pytest.mark.parametrize(
    ("strings", "error", "reason"),
    [
        ("abc", TypeError, r"`strings` is one string, .* Pass \[strings\]"),
        (b"abc", TypeError, "one string"),
        ({"a"}, TypeError, "`strings` is of type set"),
        (["a", None], TypeError, r"strings\[1\]` is of type NoneType, but must be str or bytes"),
        (
            ["a", "b\udc80"],
            ValueError,
            r"strings\[1\]` has a lone surrogate, U\+DC80 at character 1",
        ),
    ],
)
def test_bad_strings(function, strings, error, reason):
    with pytest.raises(error, match=reason):
        function(strings)


def test_a_string_wider_than_width_is_refused():
    with pytest.raises(ValueError, match=r"strings\[1\]` has 4 bytes, but must fit in width=3"):
        text.from_strings(["a", "éé"], width=3)


def test_no_strings_and_invalid_bytes():
    assert text.tokenize(tiny(), []).ids.shape == (0, 0)
    found = text.tokenize(tiny(), [b"a \xfb b", "b", b"a"])
    assert (found.ids.tolist(), found.valid.tolist()) == ([[0], [2], [1]], [False, True, True])
    assert found.lengths.tolist() == [0, 1, 1]


@pytest.fixture
def chunk_sizes(monkeypatch):
    """The size of each chunk that is sent to the device."""
    sizes, take = [], planner.Planner.take

    def recording(self):
        if chunk := take(self):
            sizes.append(chunk.size)
        return chunk

    monkeypatch.setattr(planner.Planner, "take", recording)
    return sizes


def test_batches_of_any_sizes_share_a_few_programs(chunk_sizes, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(chunks, "core_count", lambda: 2)
    for count in (1, 2, 7, 50, 300, 2000, 9000, 40_000):
        words = rng.integers(0, 60, count)
        found = text.tokenize(tiny(), ["b " * n for n in words])
        assert found.lengths.tolist() == (found.ids == 2).sum(axis=1).tolist() == words.tolist()
    assert set(chunk_sizes) == set(planner.CHUNK_SIZES[:3])


def test_one_long_document_does_not_pad_the_others(chunk_sizes):
    found = text.tokenize_ragged(tiny(), ["a b"] * 5000 + ["b " * 140_000] + ["a"] * 5000)
    assert found.lengths.tolist() == [2] * 5000 + [140_000] + [1] * 5000
    assert sum(chunk_sizes) < 3 << 20


@pytest.mark.parametrize("batch_size", [None, 1000])
@pytest.mark.parametrize("length", [600_000, 2_200_000, 5_000_000, 17_000_000, 34_000_000])
def test_a_long_document_gets_a_chunk_of_under_twice_its_size(length, batch_size):
    plan = planner.Planner([from_bytes([bytes(length)])], 1 << 19, batch_size, 2, 0, may_grow=True)
    assert length < plan.take().size < 2 * length


def test_a_small_call_can_use_the_program_of_large_ones(chunk_sizes):
    options = {"separator_id": None, "split_special_tokens": False}
    for size in (0, 50_000):
        found = tokenize_documents(
            tiny(), [from_bytes([b"a"])], jax.devices()[0], usual_bytes=size, **options
        )
        assert found.lengths.tolist() == [1]
    assert chunk_sizes == list(planner.CHUNK_SIZES[:2])


def test_batch_size_and_device(chunk_sizes):
    found = text.tokenize(tiny(), ["a", "b"] * 5, batch_size=4, device=jax.devices("cpu")[1])
    assert (found.ids[:, 0].tolist(), len(chunk_sizes)) == ([1, 2] * 5, 3)


@pytest.mark.parametrize(("normalizer", "count"), [(None, 2), ("NFKD", 3)])
def test_chunks_leave_room_only_for_text_that_may_grow(normalizer, count, chunk_sizes, monkeypatch):
    monkeypatch.setattr(chunks, "core_count", lambda: 1)
    found = text.tokenize(tiny(normalizer), ["a b"] * 2040)
    assert found.ids.tolist() == [[1, 2]] * 2040
    assert chunk_sizes == [planner.CHUNK_SIZES[0]] * count


def test_text_that_grows_elevenfold_is_not_truncated():
    found = text.tokenize(tiny("NFKD"), ["a", "ﷺ" * 600 + " b", *["ﷺ"] * 400])
    assert found.lengths.tolist() == [1, 1802, *[4] * 400]
    assert not found.truncated.any()


def test_a_text_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(planner, "CHUNK_SIZES", planner.CHUNK_SIZES[:1])
    for long in ("a" * 4095, "ﷺ" * 200):
        with pytest.raises(ValueError, match=r"text 1 has \d+ bytes; the limit is 4094"):
            text.tokenize(tiny("NFKD"), ["a", long])


def test_strings_are_encoded_as_the_chunks_need_them():
    strings = ["é " * 900 + "a", "b"] * 400
    found = text.tokenize(tiny(), strings, padding_side="left", pad_id=9)
    assert found.ids.tolist() == [[0] * 900 + [1], [9] * 900 + [2]] * 400
    assert found.mask.sum(axis=1).tolist() == [901, 1] * 400
    with pytest.raises(ValueError, match=r"pairs\[799\]` has a lone surrogate"):
        text.tokenize(tiny(), strings, [*strings[:-1], "\udc80"])


def test_threads_pickling_and_other_settings():
    copy = pickle.loads(pickle.dumps(tiny()))
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: text.tokenize(copy, ["a " * n]).lengths[0], range(20))
        assert list(found) == list(range(20))
    with jax.enable_x64(), jax.disable_jit():
        assert text.tokenize(jax.device_get(copy), ["b"]).ids.dtype == np.int32


def test_tokenize_inside_jit_points_to_encode():
    with pytest.raises(TypeError, match="use encode"):
        jax.jit(lambda tokenizer: text.tokenize(tokenizer, ["a"]).ids)(tiny())
