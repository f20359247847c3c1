"""What `tokenize_files` writes, how it shares work, and how it resumes."""

import contextlib
import errno
import gzip
import json
import os
import shutil
import threading
import zlib

import jax
import numpy as np
import pytest

from jaxops import corpus
from jaxops.corpus import detection, inputs, storage, tokenizing, writer
from tests.corpus.samples import (
    DESCRIPTION,
    END,
    IDS,
    TEXTS,
    VOCAB,
    contents,
    documents,
    jsonl,
    parquet,
    tiny,
    tokenize,
    write,
)
from tests.text.reference import from_json

PART = "part-00000-of-00001"
OPTIONS = {"shard_tokens": 40, "skip_bad": True}


@pytest.fixture
def files(tmp_path):
    """`TEXTS` in every format, with an empty file and two bad records."""
    stored = {
        "a.jsonl": jsonl(TEXTS[:3]) + "{\n" + jsonl(TEXTS[3:15]),
        "b.txt": "",
        "c.txt.gz": gzip.compress("\n".join(TEXTS[15:35]).encode()),
        "d.parquet": parquet([*TEXTS[35:50], None, *TEXTS[50:]]),
    }
    return [write(tmp_path / "in" / name, content) for name, content in stored.items()]


def interrupt(monkeypatch, files, folder, error=KeyboardInterrupt, **options):
    """Start a run in `folder`, and stop it with `error` in the middle of a write."""
    append, calls = storage.GrowingArray.append, iter(range(7))

    def failing(self, values):
        append(self, values)
        if next(calls, None) is None:
            raise error

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt, OSError):
        patch.setattr(storage.GrowingArray, "append", failing)
        tokenize(files, folder, **options)
    with pytest.raises(ValueError, match="unfinished"):
        corpus.Corpus(folder)


def test_the_stored_format_needs_only_numpy(tmp_path, files):
    summary = corpus.tokenize_files(tiny(), files, tmp_path, **OPTIONS)
    stored = json.loads((tmp_path / PART / "manifest.json").read_text())
    assert (stored["format"], stored["version"], stored["complete"]) == ("jaxops-corpus", 1, True)
    assert stored["tokenizer"] == {"fingerprint": tiny().fingerprint, "vocab_size": 6}
    found = []
    for index, shard in enumerate(stored["shards"]):
        ids, splits = (np.load(tmp_path / PART / f"{index:05}.{k}.npy") for k in ("ids", "splits"))
        assert (ids.dtype, splits.dtype, splits[0], splits[-1]) == ("<u2", "<i8", 0, len(ids))
        assert shard == {"documents": len(splits) - 1, "tokens": len(ids)}
        assert splits[-2] < 40 <= splits[-1] or shard is stored["shards"][-1]
        found += [document.tolist() for document in np.split(ids, splits[1:-1])]
        expected = {"ids": zlib.crc32(ids), "splits": zlib.crc32(splits)}
        assert stored["checksums"][index] == expected
    assert found == IDS
    tokens = sum(map(len, IDS))
    assert (summary.documents, summary.tokens, summary.skipped) == (60, tokens, 2)


@pytest.mark.parametrize(("top", "dtype"), [(65_535, np.uint16), (65_536, np.uint32)])
def test_the_dtype_holds_the_highest_id(tmp_path, top, dtype):
    model = DESCRIPTION["model"] | {"vocab": VOCAB | {"top": top}}
    tokenizer = from_json(DESCRIPTION | {"model": model, "added_tokens": []})
    path = write(tmp_path / "a.txt", "a top")
    corpus.tokenize_files(tokenizer, [path], tmp_path, separator="<end>")
    expected = np.array([1, top, 4], dtype)
    np.testing.assert_array_equal(corpus.Corpus(tmp_path)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 0, 2, END], [END]]),
        ({"split_special_tokens": False}, [[1, END, 2, END], [END]]),
        ({"separator": "<end>"}, [[1, 0, 2, 4], [4]]),
        ({"separator": ""}, [[1, 0, 2], []]),
    ],
)
def test_separators_and_special_text(tmp_path, options, expected):
    path = write(tmp_path / "a.jsonl", jsonl(["a </s> b", ""]))
    assert tokenize([path], tmp_path / "out", **options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"separator": "<eot>"}, "'<eot>', but must be in the tokenizer's vocabulary"),
        ({"files": "a.txt"}, "`files` is 'a.txt', but must be a list"),
        ({"files": []}, "`files` .* must not be empty"),
        ({"shard": (2, 2)}, "`shard` .* an index from 0 to 1"),
        ({"shard_tokens": 0}, "`shard_tokens` is 0, but must be at least 1"),
        ({"encoding": "zip"}, "`encoding` is 'zip', but must name a text encoding"),
        ({"begin": "<s>"}, "`begin` is '<s>', but must be in the tokenizer's vocabulary"),
        ({"format": "xml"}, "`format` is 'xml', but must be one of"),
        ({"max_document_bytes": 1 << 30}, "`max_document_bytes` .* at most 128000000"),
        ({"devices": []}, "`devices` .* must be a list"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, files, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        corpus.tokenize_files(tiny(), folder=tmp_path / "out", **{"files": files} | options)
    assert not (tmp_path / "out").exists()


def test_a_begin_token_is_added_only_if_asked_for_and_is_missed_aloud(tmp_path):
    first, text = {"SpecialToken": {"id": "<end>", "type_id": 0}}, {"id": "A", "type_id": 0}
    template = {
        "type": "TemplateProcessing",
        "single": [first, {"Sequence": text}],
        "pair": [{"Sequence": text}, {"Sequence": text | {"id": "B"}}],
        "special_tokens": {"<end>": {"id": "<end>", "ids": [4], "tokens": ["<end>"]}},
    }
    tokenizer = from_json(DESCRIPTION | {"post_processor": template})
    path = write(tmp_path / "a.jsonl", jsonl(["a a", "", "", "b"]))

    def run(folder, **options):
        corpus.tokenize_files(tokenizer, [path], tmp_path / folder, separator="", **options)
        return corpus.Corpus(tmp_path / folder).begin_id, documents(tmp_path / folder)

    assert run("with", begin="<end>") == (4, [[4, 1, 1], [4], [4], [4, 2]])
    with pytest.warns(UserWarning, match="Pass --begin '<end>'") as caught:
        assert run("without") == run("without", begin="") == (None, [[1, 1], [], [], [2]])
    assert [each.filename for each in caught] == [__file__]
    with pytest.raises(ValueError, match="begin_id is None, not 4"):
        run("with", begin="")


@pytest.mark.parametrize(
    ("contents", "options", "is_stray"),
    [
        ([jsonl(TEXTS[:30]) + "{}\n" * 3 + jsonl(TEXTS[30:])], {}, True),
        (["{}\n" + jsonl(TEXTS)], {}, True),
        ([jsonl(TEXTS, "body")], {}, False),
        ([jsonl(TEXTS[:2]) + jsonl(TEXTS, "body")], {}, False),
        ([jsonl(TEXTS), jsonl(TEXTS[:2], "body"), jsonl(TEXTS)], {}, False),
        (["{}"], {}, False),
        (["\n".join(TEXTS).encode("latin-1")], {"format": "text"}, False),
        ([b"\xe9", "a", "b"], {"format": "text", "unit": "file"}, True),
        (["a", b"\xe9", b"\xe9"], {"format": "text", "unit": "file"}, False),
    ],
)
def test_skipping_is_advised_only_for_a_stray_record(tmp_path, contents, options, is_stray):
    files = [write(tmp_path / f"{n}.jsonl", content) for n, content in enumerate(contents)]
    with pytest.raises(ValueError, match=r"\.jsonl, line \d+: ") as caught:
        tokenize(files, tmp_path / "out", **options)
    assert ("--skip-bad" in str(caught.value)) == is_stray


@pytest.mark.filterwarnings("ignore:.*records were skipped")
@pytest.mark.parametrize("count", [1, 2])
def test_a_run_that_skips_every_record_fails_and_can_be_corrected(tmp_path, count):
    path, out = write(tmp_path / "a.jsonl", jsonl(TEXTS, "body")), tmp_path / "out"
    for index in range(count):
        with pytest.raises(ValueError, match=r"every record is bad.*no field 'text'"):
            corpus.tokenize_files(tiny(), [path], out, shard=(index, count), skip_bad=True)
    for index in range(count):
        summary = corpus.tokenize_files(tiny(), [path], out, shard=(index, count), field="body")
        assert not summary.skipped_file.read_text()
    assert documents(out) == IDS


def test_a_part_that_had_no_record_does_not_block_the_corrected_run(tmp_path):
    files, out = [write(tmp_path / "a.jsonl", jsonl(["a"], "body"))], tmp_path / "out"
    assert not corpus.tokenize_files(tiny(), files, out, shard=(0, 2)).documents
    corpus.tokenize_files(tiny(), files, out, shard=(0, 2), field="body")
    assert tokenize(files, out, shard=(1, 2), field="body") == [[1, END]]


def test_a_run_that_skips_most_of_its_files_warns(tmp_path):
    files = [write(tmp_path / f"{n}.txt", b"\xe9" if n else "a") for n in range(4)]
    with pytest.warns(UserWarning, match="3 of 4 records were skipped in all"):
        assert tokenize(files, tmp_path / "out", unit="file", skip_bad=True) == [[1, END]]


def test_a_run_resumes_with_files_that_a_new_run_refuses(tmp_path, monkeypatch):
    contents = {"a.jsonl": jsonl(TEXTS), "b.pdf": "%PDF-1.4\n%\0", "c.txt": "<html> a", "d.gz": ""}
    files = [write(tmp_path / name, content) for name, content in contents.items()]
    options = {"unit": "file", "skip_bad": True}
    with monkeypatch.context() as patch:  # As jaxops 0.1.0 began it.
        patch.setattr(detection, "_refuse_other_files", lambda *_: None)
        patch.setattr(detection, "_refuse_error_page", lambda *_: None)
        patch.setattr(inputs, "check_not_empty", lambda _: None)
        interrupt(monkeypatch, files, tmp_path / "out", **options)
    assert tokenize(files, tmp_path / "out", **options) == [*IDS, [0, 1, END]]
    with pytest.raises(ValueError, match="is a PDF file"):
        tokenize(files, tmp_path / "new", **options)


def test_a_file_that_is_mostly_skipped_is_named(tmp_path):
    files = [write(tmp_path / f"{name}.jsonl", jsonl(TEXTS, name)) for name in ("text", "body")]
    with pytest.warns(UserWarning, match=r"body\.jsonl: 60 of 60 records were skipped"):
        assert tokenize(files, tmp_path / "out", skip_bad=True) == IDS


def test_a_field_that_no_input_has_is_warned_of(tmp_path):
    plain, records = write(tmp_path / "a.dat", "a"), write(tmp_path / "a.jsonl", jsonl(["b"]))
    with pytest.warns(UserWarning, match="--field 'text' has no effect"):
        assert tokenize([plain], tmp_path / "plain", field="text") == [[1, END]]
    assert tokenize([plain, records], tmp_path / "mixed", field="text") == [[1, END], [2, END]]


def test_damage_before_a_resume_is_still_found_after_it(tmp_path, files, monkeypatch):
    interrupt(monkeypatch, files, tmp_path / "out", skip_bad=True)
    with (tmp_path / "out" / PART / "00000.ids.npy").open("r+b") as file:
        file.seek(storage.HEADER_BYTES)
        file.write(b"\2")
    tokenize(files, tmp_path / "out", skip_bad=True)
    with pytest.raises(ValueError, match=r"00000\.ids\.npy is damaged: its checksum"):
        corpus.Corpus(tmp_path / "out").verify()


def test_no_end_token_needs_a_separator(tmp_path, files):
    with pytest.raises(ValueError, match="no end token"):
        corpus.tokenize_files(from_json(DESCRIPTION | {"added_tokens": []}), files, tmp_path)


def test_batches_and_devices_do_not_change_the_bytes(tmp_path, files, monkeypatch):
    used, tokenize_documents = set(), tokenizing.tokenize_documents

    def recording(tokenizer, texts, device, *args, **options):
        used.add(device)
        return tokenize_documents(tokenizer, texts, device, *args, **options)

    monkeypatch.setattr(tokenizing, "tokenize_documents", recording)
    tokenize(files, tmp_path / "small", devices=jax.devices()[:2], **OPTIONS)
    assert used == set(jax.devices()[:2])
    monkeypatch.setattr(tokenizing, "batch_bytes", lambda device: 1 << 20)
    tokenize(files, tmp_path / "large", **OPTIONS)
    assert contents(tmp_path / "small") == contents(tmp_path / "large")


def test_compiling_can_overlap_with_hashing(tmp_path, monkeypatch):
    started, start = [], tokenizing.start_compiling
    monkeypatch.setattr(tokenizing, "start_compiling", lambda *args: started.append(start(*args)))
    monkeypatch.setattr(tokenizing, "_SLOW_TO_HASH_BYTES", 1)
    assert tokenize([write(tmp_path / "a.jsonl", jsonl(TEXTS))], tmp_path / "out") == IDS
    assert [future.result().lengths.tolist() for future in started] == [[0]]


def test_reading_keeps_only_a_few_batches_ahead():
    taken = []
    batches = (taken.append(None) or tokenizing.Batch([b"a"]) for _ in range(20))
    encoded = tokenizing.tokenize_batches(tiny(), batches, jax.devices()[:1], lambda *_: None)
    assert max(len(taken) - done for done, _ in enumerate(encoded)) == 3


def test_batches_with_a_large_document_run_one_at_a_time(tmp_path, monkeypatch):
    alone, tokenize_documents = threading.Lock(), tokenizing.tokenize_documents

    def checking(*args, **options):
        assert alone.acquire(blocking=False)
        encoded = tokenize_documents(*args, **options)
        alone.release()
        return encoded

    monkeypatch.setattr(tokenizing, "tokenize_documents", checking)
    monkeypatch.setattr(tokenizing, "_LARGE_DOCUMENT_BYTES", 0)
    assert tokenize([write(tmp_path / "a.jsonl", jsonl(TEXTS))], tmp_path) == IDS


@pytest.mark.parametrize("count", [2, 3, 23])
def test_parts_add_up_to_an_unsharded_run(tmp_path, files, count):
    summaries = [
        corpus.tokenize_files(tiny(), files, tmp_path, shard=(index, count), **OPTIONS)
        for index in reversed(range(count))
    ]
    assert documents(tmp_path) == IDS
    assert sum(summary.skipped for summary in summaries) == 2


def test_one_compressed_file_is_shared_evenly(tmp_path):
    path = write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(TEXTS).encode()))
    for index in range(3):
        summary = corpus.tokenize_files(tiny(), [path], tmp_path, shard=(index, 3))
        assert abs(summary.documents - 20) <= 1


def test_a_run_resumes_from_any_moment_to_the_same_bytes(tmp_path, files, monkeypatch):
    """What is on disk just before each write is what a kill would leave there."""
    out, moments = tmp_path / "out", {}

    def watch(patch, owner, name):
        def watched(*args, original=getattr(owner, name), **options):  # noqa: B008
            if (state := repr(sorted(contents(out).items()))) not in moments:
                moments[state] = shutil.copytree(out, tmp_path / f"killed-{len(moments)}")
            return original(*args, **options)

        patch.setattr(owner, name, watched)

    with monkeypatch.context() as patch:
        for name in ("fsync", "truncate"):
            watch(patch, os, name)
        watch(patch, storage.GrowingArray, "append")
        tokenize(files, out, **OPTIONS)
    assert len(moments) > 40
    resumed_midway = 0
    for killed in moments.values():
        with contextlib.suppress(ValueError):
            assert documents(killed) == IDS  # It does not open, or it is whole.
        summary = corpus.tokenize_files(tiny(), files, killed, **OPTIONS)
        assert contents(killed) == contents(out)
        resumed_midway += 0 < summary.new_tokens < summary.tokens
    assert resumed_midway > 20


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_ctrl_c_or_a_full_disk_leaves_a_folder_that_resumes(tmp_path, files, monkeypatch, error):
    interrupt(monkeypatch, files, tmp_path / "out", error, **OPTIONS)
    os.utime(files[0], (0, 0))  # The content is what counts.
    for folder in ("out", "unbroken"):
        tokenize(files, tmp_path / folder, **OPTIONS)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_resuming_is_refused_if_anything_changed(tmp_path, files, monkeypatch):
    out = tmp_path / "out"
    interrupt(monkeypatch, files, out, **OPTIONS)
    before = contents(out)

    def refused(message, **changes):
        arguments = {"tokenizer": tiny(), "files": files, "folder": out} | OPTIONS | changes
        with pytest.raises(ValueError, match=message):
            corpus.tokenize_files(**arguments)
        assert contents(out) == before

    refused("tokenizer is different", tokenizer=from_json(DESCRIPTION | {"normalizer": None}))
    refused("separator_id is 4, not 5", separator="<end>")
    refused("begin_id is 4, not None", begin="<end>")
    refused("encoding is 'cp1252', not None", encoding="Windows-1252")
    refused("max_document_bytes is 20000000", max_document_bytes=20_000_000)
    refused("3 input files, not 4", files=files[1:])
    refused("input file 1 is d.parquet", files=files[::-1])
    refused(r"a run in 1 part\(s\)", shard=(0, 2))
    status = files[0].stat()
    write(files[0], files[0].read_bytes().replace(b'"a', b'"b'))
    os.utime(files[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    refused("content of a.jsonl is different")


def test_a_run_resumes_after_the_fix_that_its_error_suggests(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([*TEXTS * 2, "a " * 20]))
    with pytest.raises(ValueError, match="line 121"):
        tokenize([path], tmp_path / "out", max_document_bytes=30)
    summary = corpus.tokenize_files(tiny(), [path], tmp_path / "out")
    assert 0 < summary.new_tokens < summary.tokens
    assert documents(tmp_path / "out") == [*IDS * 2, [1] * 20 + [END]]


def test_a_file_may_be_corrected_if_nothing_was_written(tmp_path):
    with pytest.raises(ValueError, match="line 1"):
        tokenize([write(tmp_path / "a.jsonl", "{")], tmp_path / "out")
    assert tokenize([write(tmp_path / "a.jsonl", jsonl(TEXTS))], tmp_path / "out") == IDS


def test_a_file_that_changes_during_the_run_stops_it(tmp_path, files, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: write(files[2], "a"))
    with pytest.raises(ValueError, match=r"c\.txt\.gz changed"):
        tokenize(files, tmp_path, **OPTIONS)


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
def test_a_part_has_one_writer(tmp_path, files):
    tokenize(files, tmp_path, **OPTIONS)
    first = writer.PartWriter(tmp_path / PART, storage.Manifest.load(tmp_path / PART))
    with contextlib.closing(first), pytest.raises(ValueError, match="another process is writing"):
        tokenize(files, tmp_path, **OPTIONS)
