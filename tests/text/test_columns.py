"""Texts that come as Arrow, pandas, `datasets` or `Ragged`, and ids that stay on the device."""

import dataclasses
import functools

import jax
import numpy as np
import pyarrow as pa
import pytest

from jaxops import text
from jaxops.batching import Ragged
from jaxops.text.host import chunks, collector, planner, runs
from jaxops.text.host import tokenize as tokenize_module
from jaxops.text.host.texts import from_bytes
from tests.text.reference import from_json, tiny

pytestmark = pytest.mark.usefixtures("unoptimised", "smallest_chunks")

rng = np.random.default_rng(0)
WORDS = {"a": 1, "b": 2, "é": 0, "中中": 0}
STRINGS = [" ".join(rng.choice(list(WORDS), size)) for size in rng.integers(0, 40, 700)]
IDS = [[WORDS[word] for word in string.split()] for string in STRINGS]


def in_pieces(array, *cuts):
    return pa.chunked_array([array[a:b] for a, b in zip((0, *cuts), (*cuts, None), strict=True)])


def pandas_series(strings, dtype):
    return pytest.importorskip("pandas").Series(strings, range(len(strings), 0, -1), dtype)


def dataset(strings):
    return pytest.importorskip("datasets").Dataset.from_dict({"text": strings})


def shuffled_column(strings):
    return dataset(strings[::-1]).select(range(len(strings) - 1, -1, -1))["text"]


def ragged_with_margins(strings):
    values, splits = dataclasses.astuple(from_bytes([b"\xff", *map(str.encode, strings), b"\xff"]))
    return Ragged(values, splits[1:-1].astype(np.uint32))


ARROW = {
    "string": pa.array,
    "large": lambda strings: pa.array(strings, pa.large_string()),
    "binary": lambda strings: pa.array(strings, pa.binary()),
    "view": lambda strings: pa.array(strings, pa.string_view()),
    "dictionary": lambda strings: pa.array(strings).dictionary_encode(),
    "dictionary of views": lambda strings: pa.array(strings, pa.string_view()).dictionary_encode(),
    "extension": lambda strings: pa.array(strings).cast(pa.opaque(pa.string(), "text", "tests")),
    "sliced": lambda strings: pa.array([None, "b", *strings, "b"])[2:-1],
    "chunked": lambda strings: in_pieces(pa.array(strings), 0, 1, 300, 300, 650),
    "fragmented": lambda strings: in_pieces(pa.array(strings), *range(1, len(strings))),
    "pandas": lambda strings: pandas_series(strings, "string[pyarrow]"),
    "datasets": lambda strings: dataset(strings)["text"],
    "shuffled datasets": shuffled_column,
}
OTHERS = {
    "pandas objects": lambda strings: pandas_series(strings, object),
    "pandas categories": lambda strings: pandas_series(strings, "category"),
    "transformed": lambda strings: dataset([s[::-1] for s in strings]).with_transform(
        lambda rows: {"text": [s[::-1] for s in rows["text"]]}
    )["text"],
    "ragged": ragged_with_margins,
}


@pytest.mark.one_jax
@pytest.mark.parametrize("kind", [*ARROW, *OTHERS])
def test_a_column_gives_what_its_list_does(kind):
    column = (ARROW | OTHERS)[kind](STRINGS)
    assert text.tokenize_ragged(tiny(), column).ids.tolist() == IDS
    paired = text.tokenize(tiny(), STRINGS[::-1], column)
    assert np.array_equal(paired.ids, text.tokenize(tiny(), STRINGS[::-1], STRINGS).ids)
    assert text.to_strings(text.from_strings(column)) == STRINGS


@pytest.mark.one_jax
@pytest.mark.parametrize("kind", ARROW)
@pytest.mark.parametrize("call", [text.from_strings, lambda column: text.tokenize(tiny(), column)])
def test_a_null_is_refused_by_its_row(kind, call):
    with pytest.raises(ValueError, match=r"`strings\[400\]` is null"):
        call(ARROW[kind]([*STRINGS[:400], None, *STRINGS[400:]]))


@pytest.mark.parametrize(
    ("column", "error", "reason"),
    [
        (pa.array([1]), TypeError, "`strings` holds int64, but must hold strings"),
        (pa.table({"text": ["a"]}), TypeError, "Pass one of its columns"),
        (pa.array([None]), ValueError, r"strings\[0\]` is null"),
        (Ragged(np.arange(3), np.array([0, 3])), TypeError, "must hold bytes, as uint8"),
        (Ragged(np.zeros(3, "u1"), np.array([0, 2, 1])), ValueError, "never decrease"),
    ],
)
def test_bad_columns(column, error, reason):
    with pytest.raises(error, match=reason):
        text.tokenize(tiny(), column)


@pytest.mark.parametrize(
    "column", [pa.array([]), pa.chunked_array([], pa.string()), from_bytes([])]
)
def test_an_empty_column(column):
    assert text.tokenize(tiny(), column).ids.shape == (0, 0)
    assert text.tokenize_ragged(tiny(), column).ids.tolist() == []
    assert text.from_strings(column).data.shape == (0, 16)


def test_bytes_of_a_fixed_size():
    assert text.tokenize(tiny(), pa.array([b"a b"], pa.binary(3))).ids.tolist() == [[1, 2]]


def test_a_result_holds_little_more_memory_than_it_uses():
    ids = text.tokenize_ragged(tiny(), ["a b"] * 1000 + [" " * 1000] * 100).ids.values
    assert ids.tolist() == [1, 2] * 1000
    assert ids.base.size <= 2 * ids.size


def test_lists_of_words_from_arrow():
    found = text.tokenize_ragged(
        tiny(), pa.array([["a", "b"], [], ["b"]]), is_split_into_words=True
    )
    assert found.ids.tolist() == [[1, 2], [], [2]]


@pytest.fixture(params=["cpu", "other"])
def platform(request, monkeypatch):
    """With "other", the code for an accelerator runs on the CPU if there is none."""
    for module in chunks, tokenize_module:
        monkeypatch.setattr(module, "platform_of", lambda device: request.param)


@pytest.mark.usefixtures("platform")
@pytest.mark.parametrize(
    "bad",
    [[b"\xc3", b"\xa9"], [b"a \xfb b"], [b"\xff"], [b"\xed\xa0\x80"], [b"\xe4\xb8", b"", b"\xad"]],
)
@pytest.mark.parametrize("size", [1 << 12, 1 << 19], ids=["on the host", "on the device"])
def test_bytes_that_are_not_utf8_spoil_only_their_rows(bad, size, monkeypatch):
    monkeypatch.setattr(planner, "size_to_hold", lambda length: size)
    encoded = list(map(str.encode, STRINGS))
    found = text.tokenize_ragged(tiny(), pa.array([*encoded[:500], *bad, *encoded[500:]]))
    assert found.ids.tolist() == [*IDS[:500], *[[]] * len(bad), *IDS[500:]]
    assert np.flatnonzero(~found.valid).tolist() == [500 + i for i, b in enumerate(bad) if b]


@functools.cache
def with_template():
    special = {"type": "BertProcessing", "cls": ["[", 3], "sep": ["]", 4]}
    vocab = {"?": 0, "a": 1, "b": 2, "[": 3, "]": 4}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "?"}
    return from_json(
        {"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model, "post_processor": special}
    )


@pytest.mark.usefixtures("platform")
def test_rows_whose_tokens_outnumber_the_estimate_and_their_bytes():
    strings = ["é" * 2000] * 4 + ["a", ""] * 3000 + ["a b " * 1000] * 9
    found = text.tokenize_ragged(with_template(), strings)
    expected = [[0]] * 4 + [[1], []] * 3000 + [[1, 2] * 1000] * 9
    assert found.ids.tolist() == [[3, *row, 4] for row in expected]


@pytest.mark.usefixtures("platform")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "pairs": STRINGS[::-1],
            "max_length": 20,
            "padding_side": "left",
            "truncation_side": "left",
        },
        {"max_length": 16, "stride": 3, "pad_id": -7},
        {"strings": []},
        {"return_offsets": True},
    ],
)
def test_on_device_gives_the_same_rows_on_that_device(options):
    device, options = jax.devices()[-1], {"strings": STRINGS} | options
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])):
        found = text.tokenize(with_template(), **options, device=device, on_device=True)
    assert {each.device for each in jax.tree.leaves(found)} == {device}
    expected = text.tokenize(with_template(), **options, device=device)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


def test_parts_are_placed_in_order_whenever_they_arrive():
    rows = [[number] * (number % 5) for number in range(200)]
    gathered = collector.Collector(len(rows), size=600, spacing=1, fetch=True)
    for first in rng.permutation(range(0, 200, 2)).tolist():
        one, two = rows[first : first + 2]
        ids = jax.device_put(np.array([*one, -1, *two, -1, -2, -2], np.int32))
        ends = np.array([len(one), len(one) + 1 + len(two)])
        gathered.add(first, collector.Part({"ids": [ids[:2], ids[2:]]}, ids.size - 2, ends, 9))
    found = gathered.result()
    spans = zip(found.starts, found.starts + found.lengths, strict=True)
    assert [found.fields["ids"][start:stop].tolist() for start, stop in spans] == rows


@pytest.mark.parametrize("count", [0, 5, 400])
def test_copy_runs_writes_nothing_else(count):
    lengths = rng.integers(0, 2 ** rng.integers(1, 9, count))
    to, at = (lengths + 2).cumsum() - lengths, rng.integers(0, 500, count)
    source, (target, expected) = np.arange(1000), np.full((2, to.max(initial=0) + 300), -1)
    runs.copy_runs(target, to, source, at, lengths)
    for begin, start, length in zip(to, at, lengths, strict=True):
        expected[begin : begin + length] = source[start : start + length]
    assert np.array_equal(target, expected)
