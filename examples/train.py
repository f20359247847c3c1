"""Train a small GPT on a text file or on packed documents, with the batch split over every device.

python examples/train.py book.txt

jaxops tokenize documents.jsonl --tokenizer distilbert/distilgpt2 --out shards
python examples/train.py shards

To try a mesh on a CPU, set JAX_NUM_CPU_DEVICES=2.
"""

import argparse
import codecs
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxops
from jaxops import batching, corpus, text

HEAD_WIDTH = 32

Batch = np.ndarray | batching.Packed
Loss = Callable[[gpt2.Model, Any], jax.Array]


def cross_entropy(
    model: gpt2.Model, hidden: jax.Array, labels: jax.Array, **options: Any
) -> jax.Array:
    """The loss of the logits that `gpt2.logits` would give, without holding them."""
    normalized = jaxops.layer_norm(hidden, *model.final_norm)
    return jaxops.linear_cross_entropy(
        normalized, model.token_embedding, labels, transpose_weight=True, **options
    )


def next_token_loss(model: gpt2.Model, windows: jax.Array) -> jax.Array:
    """The mean cross-entropy of each token in `int[batch, length + 1]`, given those before it."""
    return cross_entropy(model, gpt2.hidden_states(model, windows[:, :-1]), windows[:, 1:])


def packed_loss(model: gpt2.Model, packed: batching.Packed) -> jax.Array:
    """The same for packed rows, where a token is predicted from its own document only."""
    ids, segments = packed.values.astype(jnp.int32), packed.segment_ids
    hidden = gpt2.hidden_states(model, ids[:, :-1], segments[:, :-1], packed.positions[:, :-1])
    is_target = packed.positions[:, 1:] > 0  # Neither padding nor a document's first token.
    total = cross_entropy(model, hidden, ids[:, 1:], where=is_target, reduction="sum")
    # Devices have different numbers of targets, and each target should weigh the same.
    targets = jax.lax.pmean(is_target.sum(dtype=total.dtype), "batch")
    return total / jnp.where(targets > 0, targets, 1)


class State(NamedTuple):
    """The model, and Adam's running means of its gradients and of their squares."""

    model: gpt2.Model
    mean: gpt2.Model
    mean_square: gpt2.Model


def adam(state: State, gradients: gpt2.Model, step: jax.Array, learning_rate: float) -> State:
    """One update; `step` counts from 1.0."""
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.mean, gradients)
    mean_square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, state.mean_square, gradients)
    rate = learning_rate * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    model = jax.tree.map(
        lambda w, m, s: w - rate * m / (jnp.sqrt(s) + 1e-8), state.model, mean, mean_square
    )
    return State(model, mean, mean_square)


def train(
    model: gpt2.Model,
    batches: Iterator[Batch],
    learning_rate: float,
    loss: Loss = next_token_loss,
) -> Iterator[float]:
    """Take a step on each batch, and yield its loss."""
    mesh = Mesh(jax.devices(), "batch")
    whole, by_batch = PartitionSpec(), PartitionSpec("batch")

    # Inside `shard_map` an op sees one device's shapes, so autotuning can pick its implementation.
    @jax.shard_map(mesh=mesh, in_specs=(whole, by_batch), out_specs=whole)
    def mean_loss(model: gpt2.Model, batch: Batch) -> jax.Array:
        return jax.lax.pmean(loss(model, batch), "batch")

    @functools.partial(jax.jit, donate_argnums=0)
    def take_step(state: State, batch: Batch, step: jax.Array) -> tuple[State, jax.Array]:
        value, gradients = jax.value_and_grad(mean_loss)(state.model, batch)
        return adam(state, gradients, step, learning_rate), value

    zeros = jax.tree.map(lambda weight: np.zeros(weight.shape, weight.dtype), model)
    state = jax.device_put(State(jax.device_get(model), zeros, zeros), NamedSharding(mesh, whole))
    for step, batch in enumerate(batches, start=1):
        batch_on_devices = jax.device_put(batch, NamedSharding(mesh, by_batch))
        state, value = take_step(state, batch_on_devices, np.float32(step))
        yield float(value)


def random_windows(
    ids: np.ndarray, batch_size: int, length: int, steps: int
) -> Iterator[np.ndarray]:
    """`steps` batches of `int32[batch_size, length + 1]`, the same on every run."""
    generator = np.random.default_rng(0)
    for _ in range(steps):
        starts = generator.integers(len(ids) - length, size=(batch_size, 1))
        yield ids[starts + np.arange(length + 1)]


def packed_documents(
    documents: corpus.Corpus, batch_size: int, length: int, steps: int
) -> Iterator[batching.Packed]:
    """`steps` batches of `[batch_size, length + 1]`, with the documents shuffled each epoch."""
    generator = np.random.default_rng(0)
    epochs = (generator.permutation(len(documents)) for _ in itertools.count())
    shuffled = (documents[index] for epoch in epochs for index in epoch)
    batches = batching.pack_stream(shuffled, length + 1, rows=batch_size, overflow="split", seed=0)
    return itertools.islice(batches, steps)


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark, with any line ends read as "\\n"."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        content = path.read_text("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from None
    if "\0" in content:
        raise ValueError(f"{path} holds NUL bytes, so it is not plain text; save it as UTF-8")
    return content


def token_ids(tokenizer: text.Tokenizer, content: str) -> tuple[np.ndarray, int]:
    """The tokens of `content`, renumbered so that the model needs only those that occur."""
    lines = text.tokenize_ragged(tokenizer, content.splitlines(True), add_special_tokens=False)
    vocabulary, ids = np.unique(lines.ids.values, return_inverse=True)
    return ids.astype(np.int32), len(vocabulary)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small GPT.")
    parser.add_argument("data", type=Path, help="a text file, or a folder from jaxops tokenize")
    sizes = {"steps": 200, "batch-size": 8, "length": 64, "width": 128, "layers": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--learning-rate", type=float, default=2e-3, help="default: 0.002")
    parser.add_argument("--implementation", choices=["xla", "pallas", "interpret"])
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2", help="for a text file")
    args = parser.parse_args(argv)

    for name in (*sizes, "learning-rate"):
        if not getattr(args, name.replace("-", "_")) > 0:
            parser.error(f"--{name} must be positive")
    if args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, the width of a head")
    if args.batch_size % jax.device_count():
        parser.error(f"--batch-size must be a multiple of the {jax.device_count()} devices")
    return args


def run(args: argparse.Namespace) -> None:
    sizes = args.batch_size, args.length, args.steps
    if args.data.is_dir():
        documents = corpus.Corpus(args.data)
        tokens, vocab_size = documents.token_count, documents.vocab_size
        batches, loss = packed_documents(documents, *sizes), packed_loss
    else:
        content = read_text(args.data)
        ids, vocab_size = token_ids(text.load_tokenizer(args.tokenizer), content)
        tokens, batches, loss = len(ids), random_windows(ids, *sizes), next_token_loss
    if tokens <= args.length:
        raise ValueError(f"{args.data} has {tokens} tokens, and needs more than {args.length}")
    model = gpt2.initialize(
        jax.random.key(0),
        vocab_size=vocab_size,
        context=args.length,
        width=args.width,
        heads=args.width // HEAD_WIDTH,
        layers=args.layers,
    )
    weights = sum(leaf.size for leaf in jax.tree.leaves(model))
    print(f"{tokens:,} tokens of {vocab_size:,} kinds, {weights:,} weights, on {jax.devices()}")

    with jaxops.use_implementation(args.implementation):
        for step, value in enumerate(train(model, batches, args.learning_rate, loss), start=1):
            if step in (1, args.steps) or step % 10 == 0:
                print(f"step {step:4}  loss {value:.4f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except (OSError, ValueError, NotImplementedError) as error:
        sys.exit(f"train.py: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main()
