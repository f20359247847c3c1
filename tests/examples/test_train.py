"""The training example, on a mesh of every device."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import train

from jaxops import batching, corpus
from tests.corpus import samples
from tests.examples.models import small_model

TEXT = "The café opens at nine.\nIt closes at five, and then the cat sleeps on the counter.\n" * 20
SMALL = "--length=8", "--width=32", "--layers=1"


def plain_loss(model, windows):
    """The same model with no jaxops in it."""

    def norm(x, affine):
        standardized = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return standardized * affine.weight[None, None] + affine.bias[None, None]

    def dense(x, affine):
        return x @ affine.weight + affine.bias[None, None]

    ids, targets = windows[:, :-1], windows[:, 1:]
    x = model.token_embedding[ids] + model.position_embedding[None, : ids.shape[1]]
    for block in model.blocks:
        parts = jnp.split(dense(norm(x, block.attention_norm), block.query_key_value), 3, -1)
        by_head = [part.reshape(*ids.shape, model.heads, -1) for part in parts]
        attended = jax.nn.dot_product_attention(*by_head, is_causal=True).reshape(x.shape)
        x += dense(attended, block.attention_out)
        x += dense(jax.nn.gelu(dense(norm(x, block.mlp_norm), block.mlp_in)), block.mlp_out)
    logits = norm(x, model.final_norm) @ model.token_embedding.T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1).mean()


def test_the_first_steps_agree_with_plain_jax_on_one_device():
    ids = np.frombuffer(TEXT.encode(), np.uint8).astype(np.int32)
    model = small_model(spread=0.02, vocab_size=197, context=16, width=32, heads=2, layers=1)
    batches = list(train.random_windows(ids, 2 * jax.device_count(), 16, steps=5))

    @jax.jit
    def plain_step(state, windows, step):
        value, gradients = jax.value_and_grad(plain_loss)(state.model, windows)
        return train.adam(state, gradients, step, 1e-2), value

    zeros = jax.tree.map(np.zeros_like, model)
    state, expected = train.State(model, zeros, zeros), []
    with jax.default_matmul_precision("highest"):
        for step, windows in enumerate(batches, start=1):
            state, value = plain_step(state, windows, np.float32(step))
            expected.append(float(value))
        losses = list(train.train(model, iter(batches), 1e-2))
    assert expected[-1] < expected[0] - 0.5  # So that agreeing means something.
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


def test_the_loss_falls(tmp_path, capsys):
    path = samples.write(tmp_path / "story.txt", "a b é\nc\n" * 20)
    tokenizer = samples.write(tmp_path / "tokenizer.json", json.dumps(samples.DESCRIPTION))
    train.main([str(path), f"--tokenizer={tokenizer}", "--steps=40", *SMALL])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 5


def test_packing_gives_the_loss_of_each_document_alone():
    model = small_model(vocab_size=50, context=8, width=32, heads=2, layers=1)
    documents = np.random.default_rng(0).integers(50, size=(5, 4), dtype=np.int32)
    packed = batching.pack(documents, 9, rows_multiple_of=jax.device_count())
    with jax.default_matmul_precision("highest"):
        (loss,) = train.train(model, iter([packed]), 1e-2, train.packed_loss)
        np.testing.assert_allclose(loss, jax.jit(plain_loss)(model, documents), rtol=1e-4)


def test_the_loss_falls_on_a_folder_of_shards(tmp_path, capsys):
    path = samples.write(tmp_path / "a.txt", "a b é\nb é\né\n" * 5)
    corpus.tokenize_files(samples.tiny(), [path], tmp_path)
    train.main([str(tmp_path), "--steps=30", *SMALL])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_read_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "story.txt"
    path.write_text(TEXT, encoding, newline=newline)
    assert train.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("a\ncafé\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("text".encode("utf-16-le"), "not plain text"),
        (b"", "has 0 tokens"),
    ],
)
def test_bad_files(tmp_path, content, message):
    path = tmp_path / "story.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        train.main([str(path)])
