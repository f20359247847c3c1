"""XLA:CPU must compile the tokenizer's loops whole. Op by op, they are 4 to 19 times slower.

The optimised HLO looks the same either way, so these tests ask the profiler which kernels ran.
"""

import collections
import functools
import gzip
import random
import re

import jax
import numpy as np
import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from jaxops import text
from jaxops.text.stages import decoders, models
from jaxops.text.stages import normalizers as our_normalizers
from jaxops.text.stages import pre_tokenizers as our_pre_tokenizers
from tests.text import test_trained_tokenizers as trained
from tests.text.patterns import O200K
from tests.text.reference import BERT, GPT2, hub, one_jax, paired, sample_texts

T5 = "google-t5/t5-small"

pytestmark = [
    pytest.mark.usefixtures("unoptimised", "usual_chunks"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator has other loops"),
]

# A kernel outside all loops runs once for each step of rows, or up to three times for a sort.
# Older XLA compiles only the scalar loops whole. It runs the loops over batches of 256 pieces op by
# op, under 1,000 times here. A scalar loop that ran op by op would show 16,000 runs or more.
MOST_RUNS = 4 if jax.__version_info__ >= (0, 12, 1) else 2000


def other_components():
    """WordLevel, after the normalizers, pre-tokenizers and added tokens that the others lack."""
    tokenizer = trained.word_level()
    tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.Nmt(),
            normalizers.NFKC(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(" {2,}"), " "),
            normalizers.Strip(),
            normalizers.Replace(Regex(r"\b(?=\d)"), "#"),
        ]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(O200K), "merged_with_next"),
            pre_tokenizers.Whitespace(),
            pre_tokenizers.Punctuation("contiguous"),
            pre_tokenizers.Digits(),
            pre_tokenizers.CharDelimiterSplit("-"),
            pre_tokenizers.FixedLength(12),
        ]
    )
    tokenizer.add_tokens(
        [
            AddedToken("<mask>", lstrip=True, rstrip=True, normalized=False),
            AddedToken("the", single_word=True, normalized=False),
        ]
    )
    return tokenizer


def texts_for_every_loop(reference):
    """Sample texts, plus unknown words, very long words, and marks to sort and compose."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=k)) for k in [9] * 1500 + [40] * 200 + [900] * 8]
    rare = [" ".join(words[at : at + 20]) for at in range(0, 1700, 20)] + words[1700:]
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    return [*sample_texts(added[:8], count=200), *rare, *["e\u0301\u0316 \u1100\u1161 " * 50] * 20]


def runs_of_each_kernel(call, folder):
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        jax.block_until_ready(call())
    (path,) = folder.rglob("*.trace.json.gz")
    trace = gzip.decompress(path.read_bytes()).decode()  # Too large for json if a loop was split.
    return collections.Counter(re.findall(r'"hlo_op": ?"([^"]+)"', trace))


def assert_loops_are_whole(call, folder):
    result = jax.block_until_ready(call())  # Compiles, outside the profile.
    ((kernel, runs),) = runs_of_each_kernel(call, folder).most_common(1)
    assert runs <= MOST_RUNS, f"{kernel} ran {runs} times, so the loop around it runs op by op"
    return result


@functools.cache
def load(source):
    return hub(source) if isinstance(source, str) else paired(source())


SOURCES = GPT2, BERT, T5, trained.llama2, trained.llama3, trained.bpe_with_affixes, other_components


@pytest.mark.one_jax
def test_the_tokenizers_here_have_every_component():
    files = "".join(load(source)[1].to_str() for source in SOURCES)
    types = {*re.findall(r'"type":"(\w+)"', files), "Tiktoken"}  # Tiktoken runs the BPE stage.
    types.add("SentencePiece")  # test_sentencepiece.py checks its loops.
    for package in our_normalizers, our_pre_tokenizers, models, decoders:
        used = {loader for name, loader in package.LOADERS.items() if name in types}
        missing = [name for name, loader in package.LOADERS.items() if loader not in used]
        assert missing == [], "add these components to other_components(), or to another source"


@pytest.mark.parametrize(
    "source",
    [
        GPT2,
        *(
            pytest.param(each, marks=[pytest.mark.one_jax, pytest.mark.slow])
            for each in SOURCES[1:-1]
        ),
        one_jax(other_components),
    ],
)
def test_tokenize(source, tmp_path):
    offsets = source in (T5, other_components)
    ours, reference = load(source)
    strings = texts_for_every_loop(reference)
    found = assert_loops_are_whole(
        lambda: text.tokenize(ours, strings, batch_size=len(strings), return_offsets=offsets),
        tmp_path,
    )
    rows = [ids[:length].tolist() for ids, length in zip(found.ids, found.lengths, strict=True)]
    assert rows == [each.ids for each in reference.encode_batch(strings)]


@pytest.mark.parametrize("source", [GPT2, one_jax(trained.unigram_with_byte_fallback)])
@pytest.mark.slow
def test_encode_under_the_users_jit_and_vmap(source, tmp_path):
    ours, reference = load(source)
    strings = texts_for_every_loop(reference)
    rows = [" ".join(strings[first::4]) for first in range(4)] + [""] * 4  # Two steps.
    batch = text.from_strings(rows, 1 << 16)
    encode = jax.jit(jax.vmap(lambda t, row: text.encode(t, row, max_length=64), (None, 0)))
    found = assert_loops_are_whole(lambda: encode(ours, batch), tmp_path)
    assert found.ids[:4].tolist() == [each.ids[:64] for each in reference.encode_batch(rows[:4])]


@pytest.mark.parametrize("source", [GPT2, BERT, T5, trained.llama2, trained.bpe_with_affixes])
def test_decode_under_the_users_jit_and_vmap(source, tmp_path):
    ours, reference = load(source)
    ids = np.random.default_rng(0).integers(reference.get_vocab_size(), size=(48, 1024), dtype="i4")
    decode = jax.jit(jax.vmap(lambda t, row: text.decode(t, row, width=8192), (None, 0)))
    assert_loops_are_whole(lambda: decode(ours, ids), tmp_path)
