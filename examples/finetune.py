"""Fine-tune a Llama-style chat model on the assistant's turns, with the batch over every device.

python examples/finetune.py chats.jsonl --out finetuned
python examples/chat.py --model finetuned

Each line is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", ...}, ...]}.
Ctrl-C ends the training early and saves. To try a mesh on a CPU, set JAX_NUM_CPU_DEVICES=2.
"""

import argparse
import contextlib
import functools
import json
import math
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from checkpoint import CONFIG, GENERATION_CONFIG, WEIGHTS, Checkpoint
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from tqdm import tqdm

import jaxops
from jaxops import batching, corpus, text

WHOLE, BY_ROWS = PartitionSpec(), PartitionSpec("batch")

State = tuple[llama.Model, optax.OptState]


def is_target(batch: batching.Packed) -> jax.Array:
    """The tokens to learn. A segment's first is never one, since nothing comes before it."""
    return batch.values["assistant_mask"] & (batch.positions > 0)


def summed_loss(model: llama.Model, batch: batching.Packed, dtype: DTypeLike) -> jax.Array:
    """The cross-entropy of each target given its own conversation so far, with no logits held."""
    ids = batch.values["ids"].astype(jnp.int32)
    segment_ids = batch.segment_ids - 1  # Attention skips negative ids, and now padding has those.
    hidden = llama.hidden_states(model, ids, batch.positions, segment_ids, dtype)
    labels = jnp.roll(jnp.where(is_target(batch), ids, -1), -1, axis=1)
    return jaxops.linear_cross_entropy(
        hidden, model.head, labels, transpose_weight=True, reduction="sum"
    )


def make_optimizer(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """Adam with clipping. The rate rises for a twentieth of the steps, then falls as a cosine."""
    warmup = steps // 20
    rate = optax.warmup_cosine_decay_schedule(
        learning_rate / (warmup + 1), learning_rate, warmup, steps
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))


def make_step(
    optimizer: optax.GradientTransformation, mesh: Mesh, dtype: DTypeLike
) -> Callable[[State, batching.Packed], tuple[State, jax.Array]]:
    """The jitted step. Weights and Adam's moments stay float32; `dtype` is the activations'."""

    # Inside `shard_map` an op sees one device's shapes, so autotuning can pick its implementation.
    @jax.shard_map(mesh=mesh, in_specs=(WHOLE, BY_ROWS), out_specs=WHOLE)
    def mean_loss(model: llama.Model, batch: batching.Packed) -> jax.Array:
        sums = summed_loss(model, batch, dtype), is_target(batch).sum(dtype=jnp.float32)
        total, targets = jax.lax.psum(sums, "batch")
        return total / jnp.maximum(targets, 1)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: State, batch: batching.Packed) -> tuple[State, jax.Array]:
        model, moments = state
        loss, gradients = jax.value_and_grad(mean_loss)(model, batch)
        updates, moments = optimizer.update(gradients, moments, model)
        return (optax.apply_updates(model, updates), moments), loss

    return step


def read_rows(tokenizer: text.Tokenizer, args: argparse.Namespace) -> batching.Packed:
    """Every conversation, packed into a whole number of batches. Reports what it leaves out."""
    with tempfile.TemporaryDirectory() as shards:
        options = {"field": args.field, "encoding": args.encoding, "skip_bad": args.skip_bad}
        summary = corpus.tokenize_files(tokenizer, [args.chats], shards, chat=True, **options)
        if summary.skipped:
            for entry in map(json.loads, Path(summary.skipped_file).read_bytes().splitlines()):
                print("Skipped {file}, line {line}: {reason}".format(**entry), file=sys.stderr)
        if not summary.documents:
            raise ValueError(f"{args.chats} has no conversations")
        conversations = corpus.Corpus(shards)
        lengths = conversations.lengths
        if too_long := (lengths > args.length).sum():
            problem = (
                f"{too_long:,} of {len(lengths):,} conversations are over --length {args.length}; "
                f"the longest is number {lengths.argmax() + 1}, with {lengths.max()} tokens"
            )
            if not args.truncate:
                raise ValueError(f"{problem}. Raise --length, or pass --truncate to cut their ends")
            print(f"{problem}. Their ends are cut off.", file=sys.stderr)
        documents = list(conversations.with_masks())
        rows = batching.pack(
            {name: [each[name] for each in documents] for name in documents[0]},
            args.length,
            overflow="truncate",
            rows_multiple_of=args.batch_size,
        )
    if not (targets := is_target(rows).sum()):
        raise ValueError(f"no answer begins within --length {args.length}, so raise it")
    print(
        f"{len(lengths):,} conversations in {len(rows.positions):,} rows of {args.length}: "
        f"{np.count_nonzero(rows.segment_ids):,} tokens, of which {targets:,} are the assistant's"
    )
    return rows


def shuffled(rows: batching.Packed, args: argparse.Namespace) -> Iterator[batching.Packed]:
    generator = np.random.default_rng(args.seed)
    for _ in range(args.epochs):
        for chosen in generator.permutation(len(rows.positions)).reshape(-1, args.batch_size):
            yield jax.tree.map(lambda array, chosen=chosen: array[chosen], rows)


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event: a step that it broke off would lose the weights."""
    pressed = threading.Event()

    def note(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)


def train(model: llama.Model, rows: batching.Packed, args: argparse.Namespace) -> llama.Model:
    """The trained model, stacked and in NumPy."""
    mesh, steps_per_epoch = Mesh(jax.devices(), "batch"), len(rows.positions) // args.batch_size
    steps, whole = args.epochs * steps_per_epoch, NamedSharding(mesh, WHOLE)
    optimizer = make_optimizer(args.learning_rate, steps)
    step = make_step(optimizer, mesh, args.dtype)
    model = jax.device_put(jax.tree.map(np.float32, llama.stack(model)), whole)
    state = model, jax.jit(optimizer.init, out_shardings=whole)(model)

    losses, counts = [], []
    with deferred_interrupt() as interrupted, tqdm(total=steps, unit="step", disable=None) as bar:
        for number, batch in enumerate(shuffled(rows, args), start=1):
            state, loss = step(state, jax.device_put(batch, NamedSharding(mesh, BY_ROWS)))
            if not math.isfinite(loss):
                raise ValueError(f"the loss is {loss} at step {number}; lower --learning-rate")
            losses.append(float(loss))
            counts.append(is_target(batch).sum())
            bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
            bar.update()
            if number % steps_per_epoch == 0:
                mean = np.average(losses[-steps_per_epoch:], weights=counts[-steps_per_epoch:])
                bar.write(f"epoch {number // steps_per_epoch}  loss {mean:.4f}")
            if interrupted.is_set():
                bar.write(f"Interrupted after step {number} of {steps}.")
                break
    return jax.device_get(state[0])


def save_settings(checkpoint: Checkpoint, tokenizer: text.Tokenizer, folder: Path) -> None:
    """All that `transformers` loads, except the weights."""
    # Rounding the weights to the checkpoint's bfloat16 would undo the smaller updates.
    config = checkpoint.config | {"dtype": "float32", "torch_dtype": "float32"}
    for name, content in (CONFIG, config), (GENERATION_CONFIG, checkpoint.generation_config()):
        if content:
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    tokenizer.save(folder)


def save_weights(model: llama.Model, folder: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file(llama.tensors(model), folder / WEIGHTS, metadata={"format": "pt"})
    except SafetensorError as error:  # A full disk, for one.
        raise OSError(f"cannot write {folder / WEIGHTS}: {error}") from None
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors lets only the owner read it.


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[list[Path]]:
    """A new or empty folder. A failure removes the files put in the list, so a rerun can use it."""
    is_new = not path.exists()
    if not is_new and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} is in use; name a new or empty folder with --out")
    path.mkdir(parents=True, exist_ok=True)
    ours: list[Path] = []
    try:
        yield ours
    except BaseException:
        for file in ours:
            shutil.rmtree(file) if file.is_dir() else file.unlink(missing_ok=True)
        if is_new and not any(path.iterdir()):
            path.rmdir()
        raise


def run(args: argparse.Namespace) -> None:
    with new_folder(args.out) as ours:
        checkpoint = Checkpoint(args.model)
        config, tokenizer = llama.read_config(checkpoint), text.load_tokenizer(args.model)
        checkpoint.check((checkpoint.config["model_type"],), {"attention_dropout": 0})
        if args.length > config.context:
            raise ValueError(f"--length is {args.length}, but the model takes {config.context}")
        # Whatever cannot be written fails now, and not after the training.
        save_settings(checkpoint, tokenizer, args.out)
        ours += [*args.out.iterdir(), args.out / WEIGHTS]
        rows = read_rows(tokenizer, args)
        if (largest := rows.values["ids"].max()) >= config.vocab_size:
            raise ValueError(f"the model has no embedding for {tokenizer.id_to_token(largest)!r}")
        save_weights(train(llama.load(checkpoint), rows, args), args.out)
    print(f"Saved in {args.out}")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("chats", type=Path, metavar="CHATS.jsonl", help="or JSON or Parquet; may be compressed")
    add("--out", type=Path, default="finetuned", help="a new or empty folder (default: finetuned)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--epochs", type=int, default=3, help="default: 3")
    add("--batch-size", type=int, help="rows in a step (default: one for each device)")
    add("--length", type=int, default=1024, help="tokens in a row (default: 1024)")
    add("--learning-rate", type=float, default=1e-4, help="at its peak (default: 0.0001)")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16, except on a CPU")
    add("--seed", type=int, default=0, help="for the order of the rows")
    add("--field", default="messages", help="the field that holds them (default: messages)")
    add("--encoding", help="of a file with no byte order mark (default: UTF-8)")
    add("--skip-bad", action="store_true", help="list bad lines and go on without them")
    add("--truncate", action="store_true", help="cut conversations that are over --length")
    args = parser.parse_args(argv)

    args.out = args.out.expanduser()
    args.dtype = args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    if args.batch_size is None:
        args.batch_size = jax.device_count()
    for name in "epochs", "batch-size", "length", "learning-rate":
        if not 0 < getattr(args, name.replace("-", "_")) < math.inf:
            parser.error(f"--{name} must be positive and finite")
    if args.seed < 0:
        parser.error("--seed must not be negative")
    if args.batch_size % jax.device_count():
        parser.error(f"--batch-size must be a multiple of the {jax.device_count()} devices")
    return args


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"finetune.py: {error}")


if __name__ == "__main__":
    main()
