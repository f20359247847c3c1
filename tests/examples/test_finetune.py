"""The fine-tuning example, on a mesh of every device, and the chat example on what it saved."""

import contextlib
import io
import json
import re

import chat
import finetune
import jax
import jax.numpy as jnp
import llama
import numpy as np
import pytest
from checkpoint import Checkpoint

from jaxops import batching
from tests import absent_gpu
from tests.examples.models import SMOLLM, write_llama

pytestmark = pytest.mark.one_jax


@pytest.fixture(scope="module", autouse=True)
def _as_lenient_as_optax_needs():
    with jax.numpy_dtype_promotion("standard"):
        yield


ANSWERS = {"hi": "Hello. Hi.", "2+2": "4 é"}


def conversation(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, turns, strict=False)]}


def write_chats(path, *chats):
    path.write_text("".join(json.dumps(each) + "\n" for each in chats))
    return str(path)


@pytest.fixture(scope="module")
def finetuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    chats = [conversation(*pair) for pair in ANSWERS.items()]
    chats.append(conversation("hi", ANSWERS["hi"], "again", "Once more."))
    arguments = [write_chats(folder / "chats.jsonl", *chats), f"--out={folder / 'out'}"]
    arguments += [f"--model={write_llama(folder / 'base')}", "--length=48", "--epochs=150"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        finetune.main([*arguments, "--learning-rate=0.02"])
    return folder / "out", printed.getvalue()


def test_the_loss_falls(finetuned):
    _, printed = finetuned
    assert "of which 38 are the assistant's" in printed  # Their bytes, and four end tokens.
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[0] > 5 > 0.05 > losses[-1]


def test_transformers_loads_it(finetuned):
    pytest.importorskip("torch")
    from transformers import pipeline

    [result] = pipeline("text-generation", str(finetuned[0]))(
        conversation("2+2")["messages"], do_sample=False
    )
    assert result["generated_text"][-1]["content"] == ANSWERS["2+2"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_chat_gives_the_answers_that_were_learnt(finetuned, is_terminal, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n\nagain\n"))
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    chat.main([f"--model={finetuned[0]}", "--temperature=0"])
    assert capsys.readouterr().out == "Hello. Hi.\nOnce more.\n"


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (["--stop=lo. H", "--stop=llx"], "Hel"),
        (["--max-new-tokens=2"], "He"),
        (["--regex=H[0-9]{3}é"], "H[0-9]{3}é"),
        (
            ['--json-schema={"properties": {"a": {"type": "null"}}, "required": ["a"]}'],
            '{ ?"a" ?: ?null ?}',
        ),
    ],
)
def test_chat_stops_and_constraints(finetuned, options, pattern, capsys):
    chat.main(["hi", f"--model={finetuned[0]}", "--temperature=0", *options])
    out, err = capsys.readouterr()
    assert re.fullmatch(pattern + "\n", out)
    assert ("cut off" in err) == (pattern == "He")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--top-p=2", "`top_p` is 2"),
        ("--regex=(", "unclosed group"),
        ("--json-schema=nowhere.json", "No such file"),
        ("--context=4", "--context is full"),
    ],
)
def test_bad_options_for_chat(finetuned, option, message):
    with pytest.raises(SystemExit, match=message):
        chat.main(["hi", f"--model={finetuned[0]}", option])


def test_packing_gives_the_loss_of_each_conversation_alone(tmp_path):
    model = llama.stack(llama.load(Checkpoint(str(write_llama(tmp_path)))))
    ids = np.random.default_rng(0).integers(256, size=(3, 5), dtype=np.int32)
    is_answer = np.bool_([1, 0, 1, 0, 1])
    packed = batching.pack({"ids": ids, "assistant_mask": [is_answer] * 3}, 11)

    @jax.jit
    def both(model):
        logits = llama.logits(model, llama.hidden_states(model, ids, jnp.arange(5)))
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits)[:, :-1], ids[:, 1:, None], 2)
        return finetune.summed_loss(model, packed, jnp.float32), -picked[:, 1::2].sum()

    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(*both(model), rtol=1e-5)


def test_bad_input_leaves_nothing_behind(tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl", conversation("a" * 40, "b"))
    options = [f"--model={write_llama(tmp_path / 'base')}", "--length=32"]
    out = f"--out={tmp_path / 'out'}"
    for arguments, message in [
        ([chats, out], "1 of 1 conversations are over --length 32"),
        ([chats, out, "--truncate"], "no answer begins within"),
        ([write_chats(tmp_path / "other.jsonl", {"text": "a"}), out], "messages"),
        ([chats, f"--out={tmp_path / 'base'}"], "is in use"),
    ]:
        with pytest.raises(SystemExit, match=message):
            finetune.main([*arguments, *options])
        assert not (tmp_path / "out").exists()


@absent_gpu.needs_cross_compiler
def test_a_step_of_smollm2_at_8_by_2048_needs_under_2_gb_on_an_h100():
    jax.config.update("jax_disable_most_optimizations", False)
    model = llama.blank(llama.read_config(Checkpoint(SMOLLM)))
    stacked = jax.eval_shape(
        lambda layers: jax.tree.map(lambda *x: jnp.stack(x), *layers), model.layers
    )
    model, optimizer = (
        llama.Model(model.outer, stacked, model.config),
        finetune.make_optimizer(1e-4, 99),
    )
    rows = {"ids": np.zeros((8, 2048), np.uint16), "assistant_mask": np.ones((8, 2048), bool)}
    mesh = jax.sharding.Mesh(np.array(absent_gpu.devices("h100")), "batch")
    arguments = (model, jax.eval_shape(optimizer.init, model)), batching.pack(rows, 2048)
    whole = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), arguments
    )
    with jax.default_device(mesh.devices[0]):
        compiled = finetune.make_step(optimizer, mesh, "bfloat16").lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2e9


@pytest.mark.slow
def test_smollm2s_greedy_answer_is_that_of_transformers(capsys):
    chat.main(["What is the capital of France?", "--temperature=0", "--dtype=float32"])
    assert capsys.readouterr().out == "The capital of France is Paris.\n"
