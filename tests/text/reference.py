"""Pairs of tokenizers, ours and the reference (`tokenizers`), and text to compare them on."""

import functools
import json
import tempfile
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import tokenizers

from jaxops import text
from jaxops.text.core.arrays import schedule_for
from jaxops.text.core.stream import GAP, SEPARATOR, Stream, padded_width, run_stages
from jaxops.text.load.spec import Spec
from scripts import compare_tokenizers

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"

CASES = [case["text"] for case in json.loads(Path(__file__).with_name("cases.json").read_bytes())]
ALL_OF_UNICODE = st.text(st.characters(exclude_categories=["Cs"]), max_size=40)

# Real prose and code that every installation has.
PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()
CODE = Path(json.decoder.__file__).read_text()


def one_jax(*values):
    return pytest.param(*values, marks=pytest.mark.one_jax)


@functools.cache
def hub(name):
    return text.load_tokenizer(name), compare_tokenizers.load_reference(name)


def from_json(description):
    """Our tokenizer for a `tokenizer.json`, given as a dict."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.json")
        path.write_text(json.dumps(description))
        return text.load_tokenizer(path)


@functools.cache
def tiny(normalizer=None):
    """Compiles in a second, for the tests that are not about a model."""
    return from_json(
        {
            "normalizer": normalizer and {"type": normalizer},
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"},
        }
    )


def paired(reference):
    """Both tokenizers, read from the file that `reference` saves."""
    saved = reference.to_str()
    return from_json(json.loads(saved)), tokenizers.Tokenizer.from_str(saved)


@functools.cache
def hypothesis_strings(count=300):
    """Drawn ahead of time, so that many tokenizers can each take them in one call."""
    drawn = []

    @hypothesis.settings(max_examples=count, database=None)
    @hypothesis.given(ALL_OF_UNICODE)
    def draw(string):
        drawn.append(string)

    draw()
    return drawn


def sample_texts(extra=(), count=1500):
    """About 100 KB: enough for several chunks, all of one size."""
    documents = [whole[at : at + 1500] for whole in (PROSE, CODE) for at in range(0, 9000, 1500)]
    return [*CASES, *documents, *hypothesis_strings(), *_random_strings(count, tuple(extra))]


_random_strings = functools.cache(compare_tokenizers.random_strings)


def assert_same(ours, reference, strings=None, **options):
    if strings is None:
        added = [token.content for token in reference.get_added_tokens_decoder().values()]
        strings = sample_texts(added)
    found = sorted(compare_tokenizers.differences(ours, reference, strings, **options), key=len)
    assert not found, f"{len(found)} rows differ; the shortest is {found[0]}"


def stages_of(component, loaders, members):
    """Our stages for one of the reference's normalizers or pre-tokenizers."""
    components = Spec(json.loads(component.__getstate__())).components(members)
    return tuple(stage for each in components for stage in each.load(loaders))


def pieces_after(stages, strings, platform="cpu"):
    """For each string, the pieces that `stages` make of it, and their spans of characters."""
    joined = b"".join(string.encode() + bytes([SEPARATOR]) for string in strings)
    row = np.frombuffer(joined.ljust(padded_width(len(joined)), bytes([GAP])), np.uint8)

    @jax.jit
    def run(stages, row):
        with schedule_for(platform):
            stream = run_stages(stages, Stream.from_rows(row[None], 4 * row.size, True))
            return stream, stream.piece_edges()

    stream, (first, last) = jax.device_get(run(stages, row))
    assert not stream.overflow.any()
    owners = np.cumsum(stream.data == SEPARATOR)
    pieces = [[] for _ in strings]
    for start, end in zip(np.flatnonzero(first), np.flatnonzero(last), strict=True):
        span = int(stream.origins[start]), int(stream.origins[end]) + 1
        pieces[owners[start]].append((stream.data[start : end + 1].tobytes().decode(), span))
    return pieces
