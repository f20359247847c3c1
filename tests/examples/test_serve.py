"""The serving example, with a model that has only embeddings: the real one has its own tests."""

import re

import minilm
import numpy as np
import pytest
import serve

from jaxops import batching
from tests.text.reference import from_json


@pytest.fixture(scope="module")
def embed():
    words = ["?", "my", "the", "our", "Where", "How", "Who"]
    vocab = {word: index for index, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "?"}
    tokenizer = from_json({"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model})
    generator = np.random.default_rng(0)
    tables = [generator.standard_normal((rows, 8), np.float32) for rows in (7, 256, 2)]
    norm = np.ones(8, np.float32), np.zeros(8, np.float32)
    return serve.embedder(tokenizer, minilm.Model(*tables, norm, (), heads=1, epsilon=1e-12))


def test_both_ways_are_timed_and_agree(embed, capsys):
    serve.compare(embed, requests=100, callers=16, timeout_ms=5)
    out = capsys.readouterr().out
    assert re.findall(r"(.*?) +[\d,]+ requests/s .*p50.*p99", out) == ["one at a time", "batched"]
    assert "100 requests in" in out
    assert float(out.split()[-1]) < 1e-5


def test_a_sentence_that_is_too_long_fails_only_its_own_request(embed):
    with batching.DynamicBatcher(embed, batch_sizes=[8], timeout_ms=1e6) as batcher:
        first, long, last = map(batcher.submit, ["Where is my order", "the " * 257, "Who"])
    assert "at most 256 tokens" in str(long.exception())
    expected = embed(["Where is my order", "Who"] * 4)[:2]
    np.testing.assert_allclose([first.result(), last.result()], expected, rtol=1e-5)


def test_bad_arguments(capsys):
    with pytest.raises(SystemExit):
        serve.main(["--callers=0"])
    assert "must be positive" in capsys.readouterr().err
