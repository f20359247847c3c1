"""Arrow's way through JSONL gives what `json` gives, or leaves the block to it."""

import io
import random

import pytest

from jaxops.corpus import json_blocks, streams
from jaxops.corpus.formats import BadRecordError, Reading

GOOD = [
    rb'{"text": "a\n\"b\" \\n \/ \u00e9\ud83d\ude00\u0000"}',
    '{"id": [1, {"text": 2}], "text": "é中", "z": 1.5}'.encode(),
    b'{"text": ""}',
    b'{"text": " "}',
    rb'{"t\u0065xt": "2026-01-01"}',
]
UNUSUAL = [
    b"",
    b'{"text": "a"}{"text": "b"}',
    b'{"text":\n"a"}',
    b'{"text": "a", "b": {}\n}',
    b'{"text": "a"}\r{"text": "b"}',
    b'{"text": "a"}\0}',
    b'{"text": "a", "text": "b"}',
    b'{"text": "a", "other": "\xff"}',
    b'{"text": "\xed\xa0\x80"}',
    b'{"text": "\t"}',
    rb'{"text": "\ud83d"}',
    rb'{"text": "\ude00"}',
    rb'{"text": "\x"}',
    b'{"text": "a",}',
    b'{"text": null}',
    b'{"text": 1}',
    b'{"text": ["a"]}',
    b"{}",
    b'\xef\xbb\xbf{"text": "a"}',
]


def outcomes(content):
    reading, found = Reading("text", "line", 100), []
    for number, record in reading.records(io.BytesIO(content), "jsonl"):
        try:
            found.append((number, reading.document(record, "jsonl")))
        except BadRecordError as error:
            found.append((number, str(error)))
    return found


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_flawless_lines_are_taken(ending):
    expected = ['a\n"b" \\n / é😀\0', "é中", "", " ", "2026-01-01"]
    found = json_blocks.documents_in(ending.join([*GOOD, b""]), "text")
    assert found == [text.encode() for text in expected]


@pytest.mark.parametrize("line", UNUSUAL)
def test_anything_unusual_is_left(line):
    assert json_blocks.documents_in(b"\n".join([GOOD[0], line, b""]), "text") is None


def test_blocks_of_any_size_give_the_same_records(monkeypatch, tmp_path):
    generator = random.Random(0)
    lines = generator.choices(GOOD * 30 + UNUSUAL + [b'{"text": "%s"}' % (b"a" * 999)], k=600)
    content = b"".join(line + generator.choice([b"\n", b"\r\n"]) for line in lines)
    with monkeypatch.context() as patch:
        patch.setattr(json_blocks, "is_available", lambda: False)
        expected = outcomes(content)
    for size in (1, 37, 200, 5000):
        monkeypatch.setattr(streams, "BLOCK_BYTES", size)
        assert outcomes(content) == expected

    # Processes share a file by this count, so it must agree with the records without parsing them.
    monkeypatch.delattr(json_blocks, "documents_in")
    (path := tmp_path / "a.jsonl").write_bytes(content)
    assert Reading("text", "line", 100).count(path, "jsonl") == len(expected)
