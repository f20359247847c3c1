"""Reading a block of lines at once gives the same records as reading them one by one."""

import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxops.corpus import inputs, json_records, streams
from jaxops.corpus.formats import RecordReader
from jaxops.corpus.records import BadRecordError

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


def outcomes(content, format="jsonl"):
    reader, found = RecordReader("text", "line", 100), []
    for number, record in reader.records(io.BytesIO(content), format):
        try:
            found.append(reader.document(record, format))
        except BadRecordError as error:
            found.append((number, str(error)))
    return found


def test_arrow_parses_a_block_of_valid_lines():
    expected = ['a\n"b" \\n / é😀\0', "é中", "", " ", "2026-01-01"]
    found = json_records.parse_jsonl_block(b"\n".join([*GOOD, b""]), "text")
    assert [row.tobytes().decode() for row in found.documents] == expected


@pytest.mark.parametrize("line", UNUSUAL)
def test_arrow_leaves_a_block_with_an_unusual_line_to_json(line):
    block = streams._plain_lines(b"\n".join([GOOD[0], line, b""]))
    assert block is None or json_records.parse_jsonl_block(block, "text") is None


def test_blocks_of_any_size_give_the_same_records(monkeypatch, tmp_path):
    generator = random.Random(0)
    lines = generator.choices(GOOD * 30 + UNUSUAL + [b'{"text": "%s"}' % (b"a" * 999)], k=600)
    content = b"".join(line + generator.choice([b"\n", b"\r\n"]) for line in lines)
    with monkeypatch.context() as patch:
        patch.setattr(json_records, "has_arrow", lambda: False)
        expected = outcomes(content)
    for size in (1, 37, 200, 5000):
        monkeypatch.setattr(streams, "BLOCK_BYTES", size)
        assert outcomes(content) == expected

    # Processes share a file by this count, so it must agree with the records without parsing them.
    monkeypatch.delattr(json_records, "parse_jsonl_block")
    (path := tmp_path / "a.jsonl").write_bytes(content)
    assert RecordReader("text", "line", 100).count(path, "jsonl") == len(expected)


def test_blocks_of_plain_text_give_the_same_records(monkeypatch):
    generator = random.Random(0)
    good = [
        "a",
        " a b ",
        "é",
        "中 文",
        "\u3000中\u3000",
        "",
        " ",
        "\t\x1f",
        "\u3000\x85",
        "\xa0",
        "\x01",
    ]
    unusual = [b"\xff", b"a\0", b"a\rb", b"\xef\xbb\xbfa", b"a" * 101]
    lines = generator.choices([line.encode() for line in good] * 20 + unusual, k=900)
    content = b"".join(line + generator.choice([b"\n", b"\r\n"]) for line in lines)
    expected = outcomes(content, "text")  # A file of less than a block is read line by line.
    for size in (1, 37, 200):
        monkeypatch.setattr(streams, "BLOCK_BYTES", size)
        assert outcomes(content, "text") == expected


@pytest.mark.parametrize("format", ["text", "jsonl", "parquet"])
def test_good_records_are_read_in_runs_that_can_be_shared_and_resumed(
    format, monkeypatch, tmp_path
):
    documents = [f"document {number}" for number in range(3000)]
    path = tmp_path / "a"
    if format == "parquet":
        pq.write_table(pa.table({"text": documents}), path, row_group_size=700)
    else:
        lines = documents if format == "text" else [json.dumps({"text": d}) for d in documents]
        path.write_text("".join(f"{line}\n" for line in lines))
    monkeypatch.setattr(streams, "BLOCK_BYTES", 5000)
    reader = RecordReader("text", "line", 100)

    def read(shard, cursor):
        found = inputs.find_inputs([path], shard, reader, format)
        batches = list(inputs.read_batches(found, reader, cursor, 20_000, skip_bad=False))
        return batches, [each.decode() for batch in batches for each in batch.documents]

    batches, found = read((0, 1), inputs.Cursor(0, 0))
    assert found == documents
    assert sum(len(batch.texts) for batch in batches) < len(documents) / 5
    assert read((0, 1), batches[1].cursor)[1] == documents[batches[1].cursor.records :]
    assert [each for i in range(7) for each in read((i, 7), inputs.Cursor(0, 0))[1]] == documents
