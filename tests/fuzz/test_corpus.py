"""Damaged inputs and shard folders give the right documents or a clear error, never others."""

import bz2
import contextlib
import gzip
import json
import lzma
import os
import shutil

import hypothesis
import hypothesis.strategies as st
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxops import corpus
from tests.corpus.samples import END, IDS, TEXTS, VOCAB, documents, jsonl, tiny, tokenize, write
from tests.corpus.test_conversations import CHAT, EXPECTED, RECORDS
from tests.corpus.test_inputs import zstd
from tests.fuzz.harness import examples, fuzz, result_or_none
from tests.fuzz.mutations import damaged_json, mutate_bytes

pytestmark = [pytest.mark.one_jax, pytest.mark.filterwarnings("ignore:.* were skipped")]


@pytest.fixture(autouse=True)
def _warm(monkeypatch, tmp_path):
    """Compile, and start the libraries' threads, before the caps apply."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    tokenize([write(tmp_path / "warm.parquet", checked_parquet(TEXTS))], tmp_path / "out")


def checked_parquet(column, **options):
    sink = pa.BufferOutputStream()
    table = pa.table({"text": column, "n": range(len(column))})
    pq.write_table(table, sink, row_group_size=25, write_page_checksum=True, **options)
    return sink.getvalue().to_pybytes()


def read(tmp_path, name, content, **options):
    shutil.rmtree(tmp_path / "out", ignore_errors=True)
    path = write(tmp_path / name, content)
    options |= {"max_document_bytes": 200}
    return result_or_none(tokenize, [path], tmp_path / "out", naming=name, **options)


def test_damaged_records_spoil_no_others(tmp_path):
    def case(rng):
        record = damaged_json(rng, {"text": "a b", "meta": {"id": [1]}})
        content = jsonl(TEXTS[:3]).encode() + record + b"\n" + jsonl(TEXTS[3:6]).encode()
        skipping = read(tmp_path, "a.jsonl", content, skip_bad=True)
        assert skipping[:3] + skipping[-3:] == IDS[:6]
        strict = read(tmp_path, "a.jsonl", content)
        assert strict in (None, skipping)
        return strict

    fuzz(case, 60)


def test_damaged_text_in_any_encoding_and_unit(tmp_path):
    def case(rng):
        content = rng.choice([jsonl(TEXTS[:9]), "\n".join(TEXTS[:9]), "\r\n\r\n".join(TEXTS[:9])])
        encoded = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
        return read(
            tmp_path,
            rng.choice(["input.txt", "input.jsonl", "input", "input.parquet"]),
            rng.choice([bytes, gzip.compress, zstd.compress])(mutate_bytes(rng, encoded)),
            unit=rng.choice(["line", "paragraph", "file"]),
            skip_bad=rng.random() < 0.3,
        )

    fuzz(case, 60)


def test_a_damaged_container_with_checksums_is_never_misread(tmp_path):
    content, checksum = jsonl(TEXTS).encode(), {zstd.CompressionParameter.checksum_flag: 1}
    containers = [
        ("a.jsonl.gz", gzip.compress(content, mtime=0)),
        ("a.jsonl.zst", zstd.compress(content, options=checksum)),
        ("a.jsonl.xz", lzma.compress(content)),
        ("a.jsonl.bz2", bz2.compress(content)),
        ("a.parquet", checked_parquet(TEXTS)),
        ("a.parquet", checked_parquet(TEXTS, compression="none", use_dictionary=False)),
        ("a.parquet", checked_parquet(pa.array(TEXTS).dictionary_encode(), compression="zstd")),
    ]

    def case(rng):
        name, whole = rng.choice(containers)
        found = read(tmp_path, name, whole[:10] + mutate_bytes(rng, whole[10:]))
        assert found in (None, IDS), f"{len(found)} documents from {name}"
        return found

    fuzz(case, 120)


def test_damaged_conversations_spoil_no_others(tmp_path):
    def case(rng):
        whole = [json.dumps(each).encode() for each in RECORDS[:2]]
        content = b"\n".join([whole[0], damaged_json(rng, RECORDS[1]), whole[1]])
        found = read(tmp_path, "a.jsonl", content, skip_bad=True, **CHAT)
        assert [found[0], found[-1]] == [ids for ids, _ in EXPECTED[:2]]
        return len(found) > 2

    fuzz(case, 40)


def test_damaged_arrays_and_tables(tmp_path):
    array = json.dumps([{"text": text, "n": 1.5} for text in TEXTS[:6]], indent=1)
    table = "id;text\r\n" + "".join(f'{n};"{text}"\r\n' for n, text in enumerate(TEXTS[:6]))

    def case(rng):
        name, content = rng.choice([("a.json", array), ("a.csv", table)])
        damaged = mutate_bytes(rng, content.encode())
        found = read(tmp_path, name, damaged, format=name[2:])
        if name == "a.json" and found:
            with contextlib.suppress(ValueError):  # `json` takes no second value after the first.
                assert len(found) == len(json.loads(damaged))
        return found

    fuzz(case, 100)


WORDS = st.sampled_from([*VOCAB, '"', "\\", "\\n", "{", "\ufeff", "\0", "😀", "</s>"])


@examples(25)
@hypothesis.given(
    rows=st.lists(st.lists(WORDS, max_size=5), min_size=1, max_size=5),
    space=st.sampled_from(" \n\r\x0b\x85\u2028"),
    ensure_ascii=st.booleans(),
    line_end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_any_valid_jsonl_is_read_whole(tmp_path, rows, space, ensure_ascii, line_end, encoding):
    lines = [json.dumps({"text": space.join(row)}, ensure_ascii=ensure_ascii) for row in rows]
    expected = [[VOCAB.get(word, 0) for word in row] + [END] for row in rows]
    assert read(tmp_path, "a.jsonl", line_end.join(lines).encode(encoding)) == expected


def damage_folder(rng, folder):
    part = rng.choice(sorted(folder.iterdir()))
    manifest = part / "manifest.json"
    match rng.randrange(10):
        case 0:
            index, count = (rng.choice([0, 1, 2, 3, 10**15]) for _ in range(2))
            if not (other := part.with_name(f"part-{index:05}-of-{count:05}")).exists():
                part.rename(other)
        case 1:
            rng.choice(sorted(part.iterdir())).unlink()
        case 2:  # A boundary that is out of order or out of range. Others cannot be detected.
            path = rng.choice(sorted(part.glob("*.splits.npy")))
            data = bytearray(path.read_bytes())
            data[rng.randrange(128, len(data), 8) + rng.randint(1, 7)] ^= 1 << rng.randrange(8)
            path.write_bytes(data)
        case _:
            stored = json.loads(manifest.read_bytes())
            manifest.write_bytes(damaged_json(rng, stored, ["uint32", "uint16"]))


def test_damaged_folders(tmp_path):
    source, folder = write(tmp_path / "a.jsonl", jsonl(TEXTS)), tmp_path / "damaged"
    for index, count in (0, 1), (0, 2), (1, 2):
        whole = tmp_path / f"in {count}"
        corpus.tokenize_files(tiny(), [source], whole, shard=(index, count), shard_tokens=100)

    def case(rng):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / f"in {rng.randint(1, 2)}", folder)
        damage_folder(rng, folder)
        found = result_or_none(documents, folder, naming=folder)
        assert found in (None, IDS), f"{len(found)} documents"
        return found

    fuzz(case, 120)


def test_verify_finds_any_change_to_a_shard(tmp_path):
    tokenize([write(tmp_path / "a.jsonl", jsonl(TEXTS))], tmp_path / "whole", shard_tokens=100)
    paths = sorted(tmp_path.glob("whole/*/*.npy"))

    def case(rng):
        whole = (path := rng.choice(paths)).read_bytes()
        damaged = rng.choice([whole, mutate_bytes(rng, whole), mutate_bytes(rng, whole)])
        path.write_bytes(damaged)
        found = result_or_none(lambda: corpus.Corpus(tmp_path / "whole").verify(), naming=path)
        path.write_bytes(whole)
        assert (found is not None) == (damaged == whole)
        return found

    fuzz(case, 100)


def test_resuming_from_a_damaged_folder(tmp_path):
    source, folder = write(tmp_path / "a.jsonl", jsonl(TEXTS)), tmp_path / "damaged"
    tokenize([source], tmp_path / "begun", shard_tokens=100)
    (path,) = tmp_path.glob("begun/*/manifest.json")
    stored = json.loads(path.read_bytes())
    saved = [stored["shards"][0], {"documents": 2}]
    records = saved[0]["documents"] + 2
    saved[1]["tokens"] = sum(map(len, IDS[records - 2 : records]))
    resume = {"file": 0, "records": records, "skipped_bytes": 0}
    stored |= {"shards": saved, "checksums": [stored["checksums"][0], None]}
    path.write_text(json.dumps(stored | {"resume": resume, "complete": False}))

    def resumes_elsewhere(path):
        """Whether `resume` disagrees with the shards, which the writer does not check."""
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            now = json.loads(path.read_bytes())
            return now["resume"]["records"] != sum(shard["documents"] for shard in now["shards"])

    def case(rng):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "begun", folder)
        damage_folder(rng, folder)
        moved = any(map(resumes_elsewhere, folder.glob("*/manifest.json")))
        found = result_or_none(tokenize, [source], folder, shard_tokens=100, naming=folder)
        assert found in (None, IDS) or moved, f"{len(found)} documents"
        return found

    fuzz(case, 60)
