"""Every way of storing the same documents gives the same shards; bad ones are named."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import sys
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxops import corpus
from jaxops.corpus import parquet_records, streams
from jaxops.corpus.formats import RecordReader
from tests.corpus.samples import END, IDS, TEXTS, contents, jsonl, parquet, tiny, tokenize, write

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CLEAN = jsonl(TEXTS)
HALVES = jsonl(TEXTS[:25]).encode(), jsonl(TEXTS[25:]).encode()
RECORDS = [{"id": float("nan"), "text": text} for text in TEXTS]


def table(texts, names=("id", "text", "note"), **dialect):
    rows = [[text if name == "text" else "x" for name in names] for text in texts]
    csv.writer(sink := io.StringIO(), **dialect).writerows([names, *rows])
    return sink.getvalue()


SAME = {
    "array.json": json.dumps(RECORDS),
    "indented.json.gz": gzip.compress(json.dumps(RECORDS, indent=2).encode("utf-16")),
    "array.jsonl": json.dumps(RECORDS) + "\n",
    "array_with_no_suffix": json.dumps(RECORDS, indent=1).encode("utf-8-sig"),
    "from_jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.csv": table(TEXTS),
    "semicolons.csv": table(TEXTS, delimiter=";", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "tabs.csv": table(TEXTS, delimiter="\t").encode("utf-16"),
    "tabs.tsv.xz": lzma.compress(table(TEXTS, delimiter="\t", lineterminator="\r").encode()),
    "bars.csv": table(TEXTS, ("text", "a,b"), delimiter="|"),
    "one_column.csv": table(TEXTS, ["text"]),
    "spaces.csv": table(TEXTS, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "capitals.csv": table(TEXTS).replace("text", "TEXT"),
    "title.csv": "Export,,\n\n" + table(TEXTS) + ",,\n",
    "title_with_a_comma.csv": "Export: May, 2026\n" + table(TEXTS, delimiter=";"),
    "joined.csv": table(TEXTS[:9]) + table(TEXTS[9:]),
    "streams.jsonl.xz": bytes(4).join(map(lzma.compress, HALVES)),
    "streams.jsonl.bz2": b"".join(map(bz2.compress, HALVES)),
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "joined_boms.jsonl": b"".join(codecs.BOM_UTF8 + half for half in HALVES),
    "crlf.jsonl": CLEAN.replace("\n", "\r\n"),
    "cr.jsonl": CLEAN.replace("\n", "\r"),
    "utf16le.jsonl": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf16be.jsonl": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf32.jsonl": CLEAN.encode("utf-32"),
    "blank_lines.jsonl": "\n" + CLEAN.replace("\n", "\n \t\n"),
    "no_last_newline.jsonl": CLEAN[:-1],
    "escapes.NDJSON": "\n".join(json.dumps({"id": 1, "text": text}) for text in TEXTS),
    "no_suffix": CLEAN,
    "members.json.gz": b"".join(map(gzip.compress, HALVES)),
    "utf16.jsonl.gz": gzip.compress(CLEAN.encode("utf-16")),
    "frames.jsonl.zst": b"".join(map(zstd.compress, HALVES)),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\0\0\0\0" + zstd.compress(CLEAN.encode()),
    "not_compressed.jsonl.gz": CLEAN,
    "lines.txt": "\r\n\r\n".join(TEXTS).encode("utf-8-sig"),
    "lines.raw.zst": zstd.compress("\n".join(TEXTS).encode()),
    "strings.parquet": parquet(TEXTS),
    "dictionary.pq": parquet(pa.array(TEXTS).dictionary_encode()),
    "binary.parquet": parquet(pa.array(TEXTS, pa.large_binary())),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_documents_give_the_same_shards(tmp_path, name):
    for folder, content, file in ("clean", CLEAN, "clean.jsonl"), ("other", SAME[name], name):
        assert tokenize([write(tmp_path / file, content)], tmp_path / folder) == IDS
    assert contents(tmp_path / "other", "*.npy") == contents(tmp_path / "clean", "*.npy")


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", [[1, END], [2, END], [3, END]]),
        ("paragraph", [[1, 2, END], [3, END]]),
        ("file", [[1, 2, 3, END]]),
    ],
)
def test_what_a_document_is_in_a_text_file(tmp_path, unit, expected):
    path = write(tmp_path / "a.txt", "\na\r\nb\n \n\né")
    assert tokenize([path], tmp_path / "out", unit=unit) == expected


@pytest.mark.parametrize("unit", ["line", "paragraph", "file"])
def test_the_size_limit_is_exact_in_bytes(tmp_path, unit):
    files = [write(tmp_path / f"{size}.txt", "é " + "a" * (size - 3)) for size in (9, 10, 11, 99)]
    found = tokenize(files, tmp_path / "out", unit=unit, max_document_bytes=10, skip_bad=True)
    assert found == [[3, 0, END]] * 2


def test_unicode_line_separators_do_not_end_a_record(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(["a\u2028b\x85a", ""], "body"))
    assert tokenize([path], tmp_path / "out", field="body") == [[1, 2, 1, END], [END]]


def test_empty_files_are_no_error(tmp_path):
    empties = {
        "a.jsonl": b"",
        "c.txt": codecs.BOM_UTF16,
        "d.jsonl.gz": gzip.compress(b""),
        "e.parquet": parquet([]),
    }
    files = [write(tmp_path / name, content) for name, content in empties.items()]
    assert tokenize(files[:1], tmp_path / "one") == tokenize(files, tmp_path / "all") == []


def between(line):
    return b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n'


def as_utf16(content):
    return content.encode("utf-16", "surrogatepass")


BAD_RECORDS = {
    "cut.jsonl": (between(b'{"text": "a'), "line 3: broken JSON"),
    "array.jsonl": (between(b'["a"]'), "line 3: expected one JSON object"),
    "deep.jsonl": (between(b"[" * 200_000), "line 3: .*JSON"),
    "field.jsonl": (between(b'{"body": "a"}'), r"line 3: there is no field 'text', only \['body'"),
    "null.jsonl": (between(b'{"text": null}'), "line 3: 'text' must be a string, found null"),
    "latin.jsonl": (between(b'{"text": "\xe9"}'), "line 3: invalid UTF-8"),
    "half.jsonl": (between(rb'{"text": "\ud83d"}'), "line 3: .* half of a character"),
    "large.jsonl": (between(jsonl(["é" * 51]).encode()), "line 3: .* 100 bytes .* has 102"),
    "endless.jsonl": (between(b"x" * 3_000_000), "line 3: .* 100 bytes"),
    "latin.txt": (b"a\n\xe9\nb", "line 2: invalid UTF-8"),
    "binary.txt": (b"a\na\0\nb", "line 2: it holds NUL"),
    "utf16.txt": (as_utf16("a\n\ud800 \nb"), "line 2: invalid"),
    "odd_utf16.txt": (as_utf16("a\nb\na")[:-1], "line 3: invalid"),
    "item.json": (b'[{"text": "a"}, 1.5e+3, {"text": "b"}]', "item 2: expected a JSON object"),
    "half.json": (rb'[{"text":"a"},{"text":"\ud83d"},{"text":"b"}]', "item 2: .* half of a"),
    "latin.json": (b'[{"text":"a"},{"text":"\xe9"},{"text":"b"}]', "item 2: invalid UTF-8"),
    "cells.csv": (b'id,text\n1,"a\n"\n2,a, b\n3,b', "line 4: the row has 3 cells"),
    "zeros.csv": (b"id,text\n1,a\n2,a\0\0\n3,b", "line 3: it holds NUL"),
    "total.csv": (b"id,text\n1,a\nTotal,\n2,b", "line 3: 'text' is empty"),
    "latin.csv": (b"id,text\n1,a\n2,\xe9\n\xe9,b", "line 3: invalid UTF-8.*--encoding"),
    "null.parquet": (parquet(["a", None, "b"]), "row 2: 'text' is null"),
    "null.pq": (parquet(pa.array(["a", None, "b"]).dictionary_encode()), "row 2: 'text' is null"),
    "latin.parquet": (parquet([b"a", b"\xe9", b"b"]), "row 2: invalid UTF-8"),
}


@pytest.mark.parametrize("name", BAD_RECORDS)
def test_a_bad_record_stops_the_run_or_is_listed(tmp_path, name):
    content, message = BAD_RECORDS[name]
    path, out = write(tmp_path / name, content), tmp_path / "out"
    with pytest.raises(ValueError, match=f"{name}, {message}.*With --skip-bad"):
        tokenize([path], out, max_document_bytes=100)
    with pytest.raises(ValueError, match="unfinished"):
        corpus.Corpus(out)

    summary = corpus.tokenize_files(tiny(), [path], out, max_document_bytes=100, skip_bad=True)
    assert [document.tolist() for document in corpus.Corpus(out)] == [[1, END], [2, END]]
    (entry,) = map(json.loads, summary.skipped_file.read_text().splitlines())
    assert (summary.skipped, entry["file"]) == (1, str(path))
    assert f" {entry['line']}: " in message


def archive(kind):
    sink = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(sink, "w") as opened:
            opened.writestr("a.txt", "a")
    elif kind == "tar":
        with tarfile.open(fileobj=sink, mode="w") as opened:
            opened.addfile(tarfile.TarInfo("a.txt"))
    else:
        rows = pa.table({"text": TEXTS})
        with getattr(pa.ipc, kind)(sink, rows.schema) as opened:
            opened.write_table(rows)
    return sink.getvalue()


def with_second_stream_damaged(compress):
    second = bytearray(compress(HALVES[1]))
    second[8] ^= 1
    return compress(HALVES[0]) + second


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
BAD_FILES = {
    "cut.jsonl.xz": (lzma.compress(CLEAN.encode())[:-9], r"line \d+: .* cut short"),
    "second.jsonl.xz": (with_second_stream_damaged(lzma.compress), "corrupt"),
    "second.jsonl.bz2": (with_second_stream_damaged(bz2.compress), "corrupt"),
    "cut.json": (json.dumps(RECORDS)[:-1], "item 61: broken JSON.*the end of the file"),
    "cut_in_text.json": (json.dumps(RECORDS)[:-4], "item 60: broken JSON"),
    "array.txt": (json.dumps(RECORDS), "Pass --format json or --format text"),
    "column.csv": ("id,body\n1,a\n2,text\n", "a column named 'text' .* is 'id,body'"),
    "in_prose.csv": ("body\na\nText: a\nText: b\n", "a column named 'text' .* is 'body'"),
    "in_a_list.tsv": ("id\ttags\n1\ta,text,b\n2\ta,b,a\n", "a column named 'text' .* is 'id"),
    "twice.csv": ("text,text\na,b\n", "several columns named 'text'"),
    "quote.tsv": ('id\ttext\n1\t"a\n2\tb\n', "line 2: a quoted cell .* --no-quoting"),
    "data.tar.gz": (gzip.compress(archive("tar")), "is a tar archive"),
    "zip.jsonl": (archive("zip"), "is a zip archive"),
    "file.arrow": (archive("new_file"), "is an Arrow file"),
    "stream.parquet": (archive("new_stream"), "is an Arrow file"),
    "packed.parquet.gz": (gzip.compress(parquet(TEXTS)), "Parquet file inside a compressed"),
    "packed_large.gz": (gzip.compress(b"PAR1\x15" + bytes(1 << 20), 0), "Parquet file inside"),
    "heading.txt": ("<h1>502 Bad Gateway</h1>", "is an HTML or XML page"),
    "long_json.txt": (jsonl(["a" * (1 << 20)]), "Pass --format jsonl or --format text"),
    "twice.txt.gz": (gzip.compress(gzip.compress(b"a")), "compressed twice"),
    "page.txt.gz": ("<html>404 Not Found</html>", "is an HTML or XML page"),
    "page.parquet": ("\n<!DOCTYPE html>\n<title>Sign in</title>", "is an HTML or XML page"),
    "store.jsonl": ('<?xml version="1.0"?>\n<Error><Code>Denied', "is an HTML or XML page"),
    "pointer.parquet": (LFS_POINTER, "is a Git LFS pointer"),
    "pointer.txt": (LFS_POINTER, "is a Git LFS pointer"),
    "empty.jsonl.gz": (b"", "is empty"),
    "empty.parquet": (b"", "is empty"),
    "cut.jsonl.gz": (gzip.compress(CLEAN.encode())[:-12], r"line \d+: .* cut short"),
    "cut.jsonl.zst": (zstd.compress(CLEAN.encode())[:-3], r"line \d+: .* cut short"),
    "cut.parquet": (parquet(TEXTS)[:-9], "not a whole Parquet file"),
    "corrupt.parquet": (b"PAR1" + b"\xff" * 40 + parquet(TEXTS)[44:], "row 1: the data is corrupt"),
    "column.parquet": (parquet(TEXTS, "body"), r"named 'text' .* has \['body'\]"),
    "numbers.parquet": (parquet([1]), "must hold strings, but holds int64"),
    "json.txt": (CLEAN, "Pass --format jsonl or --format text"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_never_skipped(tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        tokenize([write(tmp_path / name, content)], tmp_path / "out", skip_bad=True)


def test_the_format_can_be_given(tmp_path):
    assert tokenize([write(tmp_path / "a.txt", CLEAN)], tmp_path / "out", format="jsonl") == IDS


@pytest.mark.parametrize(
    ("name", "options"), [("a.html", {}), ("a.md", {}), ("a.txt", {"format": "text"})]
)
def test_markup_that_is_meant_is_text(tmp_path, name, options):
    assert tokenize([write(tmp_path / name, "<html> a")], tmp_path, **options) == [[0, 1, END]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be"])
def test_another_encoding_is_named_and_a_byte_order_mark_overrides_it(tmp_path, encoding):
    array = json.dumps(RECORDS[:9], ensure_ascii=False)
    stored = {"a.jsonl": jsonl(TEXTS[:9]), "a.json": array, "a.csv": table(TEXTS[:9])}
    files = [write(tmp_path / name, each.encode(encoding)) for name, each in stored.items()]
    files.append(write(tmp_path / "a.txt", "\n".join(TEXTS[:9]).encode("utf-8-sig")))
    assert tokenize(files, tmp_path / "out", encoding=encoding) == IDS[:9] * 4
    with pytest.raises(ValueError, match="--encoding"):
        tokenize(files[:1], tmp_path / "unnamed")


def cells(content, **options):
    reader = RecordReader("text", "line", 1 << 20, **options)
    records = reader.records(io.BytesIO(content.encode()), "csv")
    return [reader.document(record, "csv").decode() for _, record in records]


def test_a_cell_is_read_exactly():
    texts = [' a,"b";\t', "a\r\nb\n\nc\r", " ", "text", "é" * 200_000]
    for separator in ",;\t":
        assert cells(table(texts, delimiter=separator)) == texts
    assert cells('text\na, b; c\n"a, b"\n') == ["a, b; c", "a, b"]
    assert cells('id\ttext\n1\t"a" b\n2\t"c\n', quoting=False) == ['"a" b', '"c']


def test_an_array_is_streamed_and_reads_alike_in_blocks_of_any_size(monkeypatch):
    items = [{"text": "a]," * 40}, -1.5e300, {"text": "😀", "n": [[], {}]}, None, 12345] * 300
    content, reader = json.dumps(items).encode(), RecordReader("text", "line", 999)
    for size in (1, 7, 1000):
        monkeypatch.setattr(streams, "BLOCK_BYTES", size)
        records = reader.records(file := io.BytesIO(content), "json")
        found = [next(records)[1]]
        assert file.tell() < len(content) / 4
        found += [record for _, record in records]
        bad = "expected a JSON object, found {}".format
        assert [each if isinstance(each, dict) else str(each) for each in found] == [
            each if isinstance(each, dict) else bad(json.dumps(each)) for each in items
        ]


@pytest.mark.parametrize(
    "column",
    [
        pytest.param([f"{n:02}" * 25_000 for n in range(99)], id="large"),
        pytest.param(["a" * 50_000] * 200, id="repeated"),
        pytest.param(["a"] * 100 + [f"{n:02}" * 25_000 for n in range(99)], id="uneven"),
    ],
)
def test_parquet_batches_are_bounded_by_bytes(column):
    pq.write_table(pa.table({"text": column}), sink := io.BytesIO())
    batches = list(parquet_records.bounded_batches(pq.ParquetFile(sink), 0, ["text"]))
    assert [text for batch in batches for text in batch["text"].to_pylist()] == column
    assert max(batch.nbytes for batch in batches) < 300_000


@pytest.mark.parametrize(
    "column", [TEXTS * 20, pa.array(f"{n:0200}" for n in range(1200)).dictionary_encode()]
)
def test_small_parquet_rows_are_read_many_at_a_time(column):
    pq.write_table(pa.table({"text": column}), sink := io.BytesIO())
    assert len(list(parquet_records.bounded_batches(pq.ParquetFile(sink), 0, ["text"]))) < 20


def test_only_files_are_read(tmp_path):
    for path, message in (tmp_path, "is a folder"), (os.devnull, "is a pipe or a device"):
        with pytest.raises(ValueError, match=message):
            tokenize([path], tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("strings.parquet", "pyarrow", "parquet"), ("frames.jsonl.zst", zstd.__name__, "zstd")],
)
def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"{name} needs .* 'jaxops\[{extra}\]'"):
        tokenize([write(tmp_path / name, SAME[name])], tmp_path / "out")
    assert not (tmp_path / "out").exists()
