"""Pickles written by jaxops 0.1.0 still load. Never write those files again."""

import pickle
import subprocess
import sys
from pathlib import Path

import jaxops
from jaxops import batching, corpus, text
from tests.released.test_stored import DOCUMENTS

HERE = Path(__file__).parent
PICKLES = HERE / "pickles-0.1.0"


def load(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


def test_one_loads_in_a_process_that_has_not_imported_jaxops():
    program = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__name__)"
    command = [sys.executable, "-c", program, PICKLES / "Encoding.pickle"]
    assert subprocess.check_output(command, cwd=HERE.parents[1], text=True) == "Encoding\n"


def test_corpus(monkeypatch):
    monkeypatch.chdir(HERE)  # It holds the relative path shards-v1.
    stored = load("Corpus")
    assert type(stored) is corpus.Corpus
    assert [each.tolist() for each in stored] == DOCUMENTS


def test_packed():
    packed = load("Packed")
    assert packed.values.tolist() == [[1, 2, 3, 4], [5, 6, 0, 0]]
    assert packed.segment_ids.tolist() == [[1, 1, 1, 2], [1, 1, 0, 0]]
    rows = batching.unpack(packed, packed.values)
    assert [each.tolist() for each in rows] == [[1, 2, 3], [4], [5, 6]]


def test_padded():
    padded = load("Padded")
    assert type(padded) is batching.Padded
    assert padded.values[padded.mask].tolist() == [1, 2, 3, 4, 5, 6]


def test_ragged():
    ids = load("Ragged").ids
    assert type(ids) is batching.Ragged
    assert [each.tolist() for each in ids] == [[1, 2, 3], [2]]


def test_text_batch():
    assert text.to_strings(load("TextBatch")) == ["é", "abc"]


def test_encoding():
    encoding = load("Encoding")
    assert type(encoding) is text.Encoding
    assert (encoding.ids.tolist(), encoding.lengths.tolist()) == ([[1, 2, 3], [2, 5, 5]], [3, 1])


def test_settings_and_statistics():
    assert load("FusionConfig") == jaxops.FusionConfig(attention=False)
    assert (load("Stats").items, load("Stats").fill) == (0, None)


def test_explanation():
    explanation = load("Explanation")
    assert [(group.op, group.source) for group in explanation.groups] == [("linear", "model.py:1")]
    assert 'label="linear"' in explanation.draw()
