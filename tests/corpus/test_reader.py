"""`Corpus`, alone and as the source of a Grain pipeline."""

import json
import pickle
import shutil

import grain
import numpy as np
import pytest

from jaxops import batching, corpus
from tests.corpus.samples import END, IDS, TEXTS, jsonl, tiny, tokenize, write


@pytest.fixture
def folder(tmp_path):
    """A finished run in two parts, with several shards each."""
    path = write(tmp_path / "a.jsonl", jsonl(TEXTS))
    for index in range(2):
        corpus.tokenize_files(tiny(), [path], tmp_path / "out", shard=(index, 2), shard_tokens=50)
    return tmp_path / "out"


def test_indexing(folder):
    documents = corpus.Corpus(folder)
    assert [documents[index].tolist() for index in np.arange(-60, 60)] == IDS * 2
    assert [document.tolist() for document in documents[50:5:-9]] == IDS[50:5:-9]
    assert documents.lengths.tolist() == list(map(len, IDS))
    assert (len(documents), documents.token_count) == (60, sum(map(len, IDS)))
    assert (documents.vocab_size, documents.separator_id) == (6, END)
    assert documents.fingerprint == tiny().fingerprint
    for index in (60, -61):
        with pytest.raises(IndexError, match=f"no document {index}"):
            documents[index]


def test_documents_are_read_only_views_of_the_files(folder):
    first = corpus.Corpus(folder)[0]
    assert not first.flags.writeable
    np.load(folder / "part-00000-of-00002" / "00000.ids.npy", mmap_mode="r+")[0] = 99
    assert first[0] == 99


def test_a_pickle_holds_no_tokens_and_notices_another_corpus(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    documents = corpus.Corpus(".")
    unused = pickle.dumps(documents)
    assert [document.tolist() for document in documents] == IDS
    assert pickle.dumps(documents) == unused
    monkeypatch.chdir(tmp_path)
    assert pickle.loads(unused)[59].tolist() == IDS[59]
    shutil.rmtree(folder)
    tokenize([write(tmp_path / "b.txt", "b")], folder)
    with pytest.raises(ValueError, match="written again"):
        pickle.loads(unused)


def test_a_grain_dataset_shuffles_and_batches(folder):
    dataset = (
        grain.MapDataset.source(corpus.Corpus(folder))
        .shuffle(seed=0)
        .batch(4, batch_fn=lambda documents: batching.pad(documents, 8))
        .to_iter_dataset(grain.ReadOptions(num_threads=4))
    )
    rows = [row[keep].tolist() for batch in dataset for row, keep in zip(*batch, strict=True)]
    assert rows != IDS
    assert sorted(rows) == sorted(IDS)


def test_a_grain_loader_restores_its_checkpoint_on_a_pickled_copy(folder):
    def iterator(source):
        sampler = grain.samplers.IndexSampler(60, grain.sharding.NoSharding(), num_epochs=1)
        return iter(grain.DataLoader(data_source=source, sampler=sampler))

    source = corpus.Corpus(folder)
    first, second = iterator(source), iterator(pickle.loads(pickle.dumps(source)))
    assert [next(first).tolist() for _ in range(25)] == IDS[:25]
    second.set_state(first.get_state())
    assert [document.tolist() for document in second] == IDS[25:]


def edit(part, **changes):
    path = part / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "unfinished. Run jaxops tokenize again with --shard 1/2"),
        (lambda part: (part / "00001.ids.npy").unlink(), "00001.ids.npy is missing"),
        (lambda part: write(part / "00000.splits.npy", "x"), "damaged: it has 1 bytes"),
        (lambda part: write(part / "manifest.json", "{"), "manifest.json is damaged"),
        (lambda part: write(part / "manifest.json", "[]"), "not written by jaxops"),
        (lambda part: edit(part, version=3), "format version 3.*Upgrade"),
        (lambda part: edit(part, version=2), "'version' and 'settings' disagree"),
        (lambda part: edit(part, checksums=[]), "'checksums' and 'shards' disagree"),
        (lambda part: edit(part, shards=[{}]), "a field is missing"),
        (lambda part: edit(part, complete=False), "disagree"),
        (
            lambda part: edit(part, tokenizer={"fingerprint": "", "vocab_size": 6}),
            "not of the same run.*tokenizer is different",
        ),
        (lambda part: part.rename(part.with_name("part-00001-of-00003")), "mixes runs"),
    ],
)
def test_a_damaged_or_unfinished_folder_does_not_open(folder, damage, message):
    damage(folder / "part-00001-of-00002")
    with pytest.raises(ValueError, match=message):
        corpus.Corpus(folder)


def test_verify_names_each_damaged_file(folder):
    shards = len(list(folder.glob("*/*.ids.npy")))
    assert vars(corpus.Corpus(folder).verify()) == {"shards": shards, "without_checksum": 0}
    first, second = sorted(folder.iterdir())
    np.load(first / "00001.ids.npy", mmap_mode="r+")[3] ^= 1
    np.load(second / "00000.splits.npy", mmap_mode="r+")[1] += 1
    with pytest.raises(ValueError, match=r"00001\.ids\.npy is damaged.*00000\.splits\.npy is dam"):
        corpus.Corpus(folder).verify()


def test_an_error_has_no_control_characters(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\\x1b\[2J\\n is not a folder"):
        corpus.Corpus(tmp_path / "a\x1b[2J\n")


def test_the_wrong_folder(folder):
    with pytest.raises(FileNotFoundError, match="not a folder that jaxops tokenize has written"):
        corpus.Corpus(folder / "nowhere")
    with pytest.raises(ValueError, match="one part of a corpus"):
        corpus.Corpus(folder / "part-00000-of-00002")
