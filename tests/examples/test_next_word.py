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
from tests.attention.reference import needs_attention_interpreter
from tests.ops.reference import assert_close

MODEL = "distilbert/distilgpt2"
PYTORCH = json.loads(Path(__file__).with_name("distilgpt2_outputs.json").read_text())["results"]
PROMPTS = [result["prompt"] for result in PYTORCH]


@pytest.fixture(scope="module", autouse=True)
def _load_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpt2, "load", functools.cache(gpt2.load))
        patch.setattr(text, "load_tokenizer", functools.cache(text.load_tokenizer))
        yield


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


def test_a_prompt_past_the_context_keeps_its_end_and_says_so(capsys):
    model = gpt2.load(MODEL, "float32")
    short = dataclasses.replace(model, position_embedding=model.position_embedding[:5])
    (result,) = next_word.next_words(text.load_tokenizer(MODEL), short, ["Hi.\n" + PROMPTS[0]])
    assert [entry["id"] for entry in result["top5"]] == [e["id"] for e in PYTORCH[0]["top5"]]
    assert "cut to its last 5 tokens" in capsys.readouterr().err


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
    model = gpt2.load(MODEL, "bfloat16")
    arguments = text.load_tokenizer(MODEL), model, text.from_strings(PROMPTS)
    with jaxops.use_implementation("pallas"):
        hlo = absent_gpu.compile_for("h100", next_word.predict, *arguments).as_text()
    # A block has two of norm + linear, attention and two linears; then the logits and a softmax.
    assert hlo.count('custom_call_target="mosaic_gpu') == 5 * len(model.blocks) + 2
    assert "callback" not in hlo


@needs_attention_interpreter
def test_the_first_block_through_the_interpreted_kernels_agrees_with_xla():
    model = gpt2.load(MODEL, "bfloat16")
    x = gpt2.embed(model, jnp.asarray(text.tokenize(text.load_tokenizer(MODEL), PROMPTS[:2]).ids))
    block = jax.jit(functools.partial(gpt2.apply_block, heads=model.heads))
    with jaxops.use_implementation("interpret"):
        interpreted = block(model.blocks[0], x)
        groups = jaxops.explain(block, model.blocks[0], x).groups
    with jaxops.use_implementation("xla"):
        assert_close(interpreted, block(model.blocks[0], x))
    assert [group.implementation for group in groups] == ["interpret"] * 5
