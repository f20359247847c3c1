"""distilgpt2 from bytes to next words, with every kernel compiled: on Hopper, or in the emulator.

By default the emulator takes one block and the start of the vocabulary. JAXOPS_WHOLE_MODEL=1 takes
all of both, as a card always does.
"""

import dataclasses
import functools
import os

import gpt2
import next_word
import numpy as np
import pytest

import jaxops
from jaxops import text
from tests.emulator import emulate
from tests.examples.test_next_word import MODEL, PROMPTS, PYTORCH
from tests.kernels.harness import needs_card_or_emulator, real_gpu, run_compiled

pytestmark = needs_card_or_emulator

BLOCK_LAUNCHES = ["norm_linear", "attention", "linear", "norm_linear", "linear"]
FIRST_WORDS = 8195  # Odd, as 50,257 is, and too many for softmax to hold in registers.
COMMON_WORDS = ["The capital of France is", "I do not want"]


def predict(implementation, tokenizer, model, prompts):
    with jaxops.use_implementation(implementation):
        return next_word.predict(tokenizer, model, prompts)


def load():
    try:
        return text.load_tokenizer(MODEL), gpt2.load(MODEL, "bfloat16")
    except OSError as error:
        if real_gpu() is None:
            raise
        pytest.skip(f"this machine with a card cannot fetch {MODEL}: {error}")


def test_the_kernels_choose_the_next_words_that_xla_does():
    (tokenizer, model), prompts = load(), PROMPTS
    is_whole = real_gpu() is not None or os.environ.get("JAXOPS_WHOLE_MODEL") == "1"
    if not is_whole:
        prompts, embedding = COMMON_WORDS, model.token_embedding[:FIRST_WORDS]
        assert all(text.tokenize(tokenizer, [each]).ids.max() < FIRST_WORDS for each in prompts)
        model = dataclasses.replace(model, blocks=model.blocks[:1], token_embedding=embedding)
    arguments = tokenizer, model, text.from_strings(prompts)

    with_kernels = functools.partial(predict, "pallas")
    if real_gpu():
        actual = run_compiled(with_kernels, *arguments, needs_hopper=True)
    else:
        emulation = emulate(with_kernels, *arguments)
        actual, launches = emulation.result, [each.kernel.name for each in emulation.launches]
        assert launches == [*BLOCK_LAUNCHES * len(model.blocks), "norm_linear", "softmax"]

    expected = predict("xla", *arguments)
    assert actual.ids[:, 0].tolist() == expected.ids[:, 0].tolist()
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, rtol=0.06)
    if is_whole:
        assert actual.ids[:, 0].tolist() == [result["top5"][0]["id"] for result in PYTORCH]
