"""Generation with a cache, against the same model run over the whole text at once."""

import functools

import generate
import gpt2
import jax
import numpy as np
import pytest

from jaxops import text
from tests.examples.models import small_model

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The capital of France is", "Café", "One, two, three, four,"]
NEW_TOKENS = 6


def test_greedy_output_equals_that_of_the_uncached_model(monkeypatch, capsys):
    results, jitted = [], generate.generate

    def recording(tokenizer, model, prompts, *args, **kwargs):
        results.extend([tokenizer, model, jitted(tokenizer, model, prompts, *args, **kwargs)])
        return results[-1]

    monkeypatch.setattr(generate, "generate", recording)
    generate.main([*PROMPTS, f"--new-tokens={NEW_TOKENS}"])
    tokenizer, model, generation = results

    reference = pytest.importorskip("tokenizers").Tokenizer.from_pretrained(MODEL)
    prompts, generated = [reference.encode(p).ids for p in PROMPTS], generation.ids.tolist()
    assert len({len(prompt) for prompt in prompts}) == 3
    whole = np.int32([(p + g + [0] * 16)[:16] for p, g in zip(prompts, generated, strict=True)])
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(lambda model: gpt2.logits(model, gpt2.hidden_states(model, whole)))(model)
    likeliest = np.argmax(np.asarray(logits), -1)
    assert generated == [
        list(row[len(prompt) - 1 :][:NEW_TOKENS])
        for row, prompt in zip(likeliest, prompts, strict=True)
    ]

    continuations = reference.decode_batch(generated)
    assert text.to_strings(generation.continuations) == continuations
    assert capsys.readouterr().out == "\n\n".join(map(str.__add__, PROMPTS, continuations)) + "\n"
    assert tokenizer.eos_id == 50256


def test_sampling_depends_on_the_key_and_an_ended_row_stays_ended():
    # With no spread, all tokens are equally likely.
    model = small_model(spread=0, vocab_size=6, context=32, width=8, heads=2, layers=1)
    run = jax.jit(
        functools.partial(generate.continue_tokens, new_tokens=20, temperature=1.0, end_id=5)
    )
    ids, lengths = np.zeros((64, 2), np.int32), np.ones(64, np.int32)
    first, again, other = (
        np.asarray(run(model, ids, lengths, jax.random.key(seed))) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()
    assert set(first[:, 1]) == set(range(6))
    assert (first[:, 1] != first[:, 2]).any()
    np.testing.assert_array_equal(first == 5, np.cumsum(first == 5, axis=1) > 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", ""], "prompt 2 is empty"),
        (["a", "--new-tokens=0"], "at least 1"),
        (["a", "--temperature=-1"], "not negative"),
        (["caf\udce9"], "surrogate"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit_:
        generate.main(arguments)
    assert message in f"{exit_.value} {capsys.readouterr().err}"
