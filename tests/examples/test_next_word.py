"""The example on the real distilgpt2, against what PyTorch computes."""

import dataclasses
import functools
import json
from pathlib import Path

import gpt2
import jax
import jax.numpy as jnp
import next_word
import pytest

import jaxops
from jaxops import text
from tests import absent_gpu
from tests.corpus.samples import tiny
from tests.examples.models import small_model
from tests.ops.attention.reference import needs_attention_interpreter
from tests.ops.reference import assert_close

MODEL = "distilbert/distilgpt2"
PYTORCH = json.loads(Path(__file__).with_name("distilgpt2_outputs.json").read_text())["results"]
PROMPTS = [result["prompt"] for result in PYTORCH]


def test_float32_matches_pytorch(capsys):
    next_word.main([*PROMPTS, "--json"])
    expected = [
        {
            "prompt": result["prompt"],
            "top5": [
                entry | {"probability": pytest.approx(entry["probability"], abs=1e-4)}
                for entry in result["top5"]
            ],
        }
        for result in PYTORCH
    ]
    assert json.loads(capsys.readouterr().out) == expected


def test_the_bar_chart(capsys):
    next_word.main(PROMPTS)
    assert capsys.readouterr().out.splitlines()[:3] == [
        "The capital of France is ...",
        f"  ' the'    11.8% {'█' * 40}",
        f"  ' home'    8.2% {'█' * 28}",
    ]


def test_a_prompt_past_the_context_is_truncated_on_the_left_with_a_notice(capsys):
    model = small_model(vocab_size=6, context=3, width=8, heads=1, layers=1)
    long, end, start = (
        [entry["probability"] for entry in result["top5"]]
        for result in next_word.next_words(tiny(), model, ["a a b é", "a b é", "a a b"])
    )
    assert long == pytest.approx(end, rel=1e-5)
    assert long != pytest.approx(start, rel=1e-2)
    assert capsys.readouterr().err == "Prompt 1 is cut to its last 3 tokens.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["a", ""], "prompt 2 is empty"), (["caf\udce9"], "surrogate")],
)
def test_bad_prompts(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit_:
        next_word.main(arguments)
    assert message in f"{exit_.value} {capsys.readouterr().err}"


@absent_gpu.needs_cross_compiler
def test_the_whole_function_compiles_for_an_h100_with_the_kernels_in_it():
    """The blocks are alike, so one will do. tests/text compiles GPT-2's tokenizer for the card."""
    model = gpt2.load(MODEL, "bfloat16")
    model = dataclasses.replace(model, blocks=model.blocks[:1])
    arguments = tiny(), model, text.from_strings(PROMPTS)
    with jaxops.use_implementation("pallas"):
        hlo = absent_gpu.compile_for("h100", next_word.predict, *arguments).as_text()
    # A block has two of norm + linear, attention and two linears; then the logits and a softmax.
    assert hlo.count('custom_call_target="mosaic_gpu') == 5 + 2
    assert "callback" not in hlo


@needs_attention_interpreter
@pytest.mark.one_jax
@pytest.mark.slow
def test_the_first_block_through_the_interpreted_kernels_agrees_with_xla():
    model = gpt2.load(MODEL, "bfloat16")
    x = gpt2.embed(model, jnp.asarray(text.tokenize(text.load_tokenizer(MODEL), PROMPTS[:1]).ids))
    block = jax.jit(functools.partial(gpt2.apply_block, heads=model.heads))
    with jaxops.use_implementation("interpret"):
        interpreted = block(model.blocks[0], x)
        groups = jaxops.explain(block, model.blocks[0], x).groups
    with jaxops.use_implementation("xla"):
        assert_close(interpreted, block(model.blocks[0], x))
    assert [group.implementation for group in groups] == ["interpret"] * 5
