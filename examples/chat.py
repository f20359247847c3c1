"""Chat with a Llama-style model. Sampling, stop strings and constraints run inside one `jax.jit`.

python examples/chat.py
python examples/chat.py "Name three rivers." --stop "3."
python examples/chat.py "Is the sea salty? Say yes or no." --regex "[Yy]es|[Nn]o"
python examples/chat.py "Describe a cat in JSON." --json-schema cat.json

With no prompt, it reads a message from each line until Ctrl-D. Ctrl-C ends an answer.
"""

import argparse
import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llama
import numpy as np
from checkpoint import Checkpoint

import jaxops
from jaxops import text

SAMPLING = {"temperature": 0.6, "top_k": 0, "top_p": 0.9, "min_p": 0.0}


class Rules(NamedTuple):
    is_end: jax.Array  # bool[vocab_size]
    stop: text.StopStrings
    constraint: text.Constraint | None


class State(NamedTuple):
    """One conversation. The cache holds all of its `length` tokens but the last."""

    ids: jax.Array  # int32[slots]
    length: jax.Array
    key: jax.Array
    stop: jax.Array
    constraint: jax.Array | None
    is_done: jax.Array


@functools.partial(jax.jit, donate_argnames="cache")
def prefill(model: llama.Model, cache: llama.Cache, ids: jax.Array, offset: int) -> llama.Cache:
    return llama.extend(model, cache, ids[None], jnp.asarray(offset))[1]


@functools.partial(jax.jit, donate_argnames="cache")
def generate(
    model: llama.Model,
    cache: llama.Cache,
    state: State,
    rules: Rules,
    sampling: dict[str, Any],
    until: int,
) -> tuple[llama.Cache, State]:
    """Add tokens until the answer ends, or the conversation has `until` of them."""

    def step(carry: tuple[llama.Cache, State]) -> tuple[llama.Cache, State]:
        cache, (ids, length, key, stop, constraint, _) = carry
        hidden, cache = llama.extend(model, cache, ids[length - 1][None, None], length - 1)
        key, subkey = jax.random.split(key)
        allowed = rules.constraint and rules.constraint.allowed(constraint)
        token = jaxops.sample(subkey, llama.logits(model, hidden[:, 0]), where=allowed, **sampling)
        constraint = rules.constraint and rules.constraint.advance(constraint, token)
        stop = rules.stop.advance(stop, token)
        is_done = (token < 0) | rules.is_end[token] | rules.stop.is_done(stop)
        return cache, State(
            ids.at[length].set(token[0]), length + 1, key, stop, constraint, is_done[0]
        )

    def goes_on(carry: tuple[llama.Cache, State]) -> jax.Array:
        return ~carry[1].is_done & (carry[1].length < until)

    return jax.lax.while_loop(goes_on, step, (cache, state))


class Chat:
    """A model, and the conversation so far with its KV cache."""

    def __init__(self, args: argparse.Namespace) -> None:
        checkpoint = Checkpoint(args.model)
        config, self.tokenizer = llama.read_config(checkpoint), text.load_tokenizer(args.model)
        self.args, self.context = args, min(args.context, config.context)
        # A prompt is read in chunks, so that every length shares one program. On a CPU, `linear`
        # takes up to 32 rows without a converted copy of the weight.
        self.chunk = 32 if jax.default_backend() == "cpu" else 256
        self.sampling = {name: getattr(args, name) for name in SAMPLING}
        jax.eval_shape(lambda: jaxops.sample(jax.random.key(0), jnp.ones(1), **self.sampling))
        self.rules = read_rules(args, checkpoint, self.tokenizer, config.vocab_size)
        # Weights stay as they are stored: the ops convert them as they read them.
        self.model = jax.device_put(llama.load(checkpoint))
        self.cache = self.empty_cache()
        self.cached: list[int] = []
        self.key = jax.random.key(args.seed)
        self.messages = [{"role": "system", "content": args.system}] if args.system else []
        self.was_cut = False

    def empty_cache(self) -> llama.Cache:
        return llama.empty_cache(self.model.config, 1, self.context + self.chunk, self.args.dtype)

    def tokens(self, prompt: list[int], *, stream: bool) -> Iterator[int]:
        """The ids of an answer. To `stream` them, the loop comes back after each."""
        if len(prompt) >= self.context:
            raise ValueError(f"the conversation has {len(prompt)} tokens, and --context is full")
        ids = np.zeros(self.context + self.chunk, np.int32)
        ids[: len(prompt)] = prompt
        is_same = map(operator.eq, self.cached, prompt[:-1])
        kept, self.cached = sum(itertools.takewhile(bool, is_same)), []
        for start in range(kept, len(prompt) - 1, self.chunk):
            self.cache = prefill(self.model, self.cache, ids[start : start + self.chunk], start)

        rules, length = self.rules, len(prompt)
        self.key, key = jax.random.split(self.key)
        starts = rules.stop.start(1), rules.constraint and rules.constraint.start(1)
        state = State(jnp.asarray(ids), jnp.int32(length), key, *starts, jnp.bool_(False))
        end = min(length + self.args.max_new_tokens, self.context)
        while length < end and not state.is_done:
            until = length + 1 if stream else end
            self.cache, state = generate(self.model, self.cache, state, rules, self.sampling, until)
            so_far = np.asarray(state.ids)[: int(state.length)].tolist()
            if so_far[-1] < 0:
                raise ValueError("no token can come next: the logits are NaN, or none is allowed")
            self.cached, self.was_cut = so_far[:-1], not state.is_done
            yield from so_far[length:]
            length = len(so_far)

    def answer(self, message: str, *, stream: bool) -> Iterator[str]:
        """The answer in pieces, without its stop string. What was yielded joins the history."""
        messages = [*self.messages, {"role": "user", "content": message}]
        prompt = text.tokenize_chat(self.tokenizer, [messages], add_generation_prompt=True)
        ids = self.tokens(prompt.ids[0, : prompt.lengths[0]].tolist(), stream=stream)
        reply = {"role": "assistant", "content": ""}
        for piece in before_stop(decoded(self.tokenizer, ids), self.args.stop):
            reply["content"] += piece
            self.messages = [*messages, reply]
            yield piece


def decoded(tokenizer: text.Tokenizer, ids: Iterator[int]) -> Iterator[str]:
    decoder = text.StreamDecoder(tokenizer)
    yield from map(decoder.push, ids)
    yield decoder.flush()


def before_stop(pieces: Iterator[str], stops: list[str]) -> Iterator[str]:
    """The text before the first stop string. An ending that may begin one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        starts = (at for at in range(len(held)) if any(s.startswith(held[at:]) for s in stops))
        certain = next(starts, len(held))
        yield held[:certain]
        held = held[certain:]
    yield held


def read_rules(
    args: argparse.Namespace, checkpoint: Checkpoint, tokenizer: text.Tokenizer, vocab_size: int
) -> Rules:
    listed = checkpoint.generation_config().get("eos_token_id")
    ends = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_id]
    ends = [each for each in ends if each is not None]
    schema, constraint = args.json_schema, None
    if schema is not None and not schema.lstrip().startswith("{"):
        schema = Path(schema).expanduser().read_text("utf-8-sig")
    if args.regex is not None or schema is not None:
        options = {"end_ids": ends, "vocab_size": vocab_size}
        constraint = text.constrain(tokenizer, regex=args.regex, json_schema=schema, **options)
    stop = text.stop_at(tokenizer, args.stop, vocab_size=vocab_size)
    return Rules(jnp.asarray(np.isin(np.arange(vocab_size), ends)), stop, constraint)


def print_answer(chat: Chat, message: str) -> None:
    for piece in chat.answer(message, stream=sys.stdout.isatty()):
        print(piece, end="", flush=True)
    print()
    if chat.was_cut:
        print("The answer was cut off by --max-new-tokens or --context.", file=sys.stderr)


def converse(chat: Chat) -> None:
    with contextlib.suppress(EOFError):
        while True:
            if message := input("> " if sys.stdin.isatty() else "").strip():
                try:
                    print_answer(chat, message)
                except KeyboardInterrupt:
                    print()
                    # The call that was broken off may have taken the cache with it.
                    chat.cache, chat.cached = chat.empty_cache(), []


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompt", nargs="?", help="one message, in place of a conversation")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--system", help="the system message, in place of the template's own")
    add(
        "--stop",
        action="append",
        default=[],
        help="end an answer before this text; may be repeated",
    )
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--regex", help="make each answer match it")
    shape.add_argument("--json-schema", help="make each answer satisfy it; JSON, or a file of it")
    for name, default in SAMPLING.items():
        add(
            f"--{name.replace('_', '-')}",
            type=type(default),
            default=default,
            help=f"default: {default}",
        )
    add("--seed", type=int, default=0)
    add("--max-new-tokens", type=int, default=512, help="in an answer (default: 512)")
    add("--context", type=int, default=4096, help="tokens in a conversation (default: 4096)")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16, except on a CPU")
    args = parser.parse_args(argv)
    args.dtype = args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    for name in "max-new-tokens", "context":
        if getattr(args, name.replace("-", "_")) < 1:
            parser.error(f"--{name} must be positive")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 2**32 - 1")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    # A GPU runs float32 matmuls in tf32 unless told otherwise.
    is_exact = args.dtype == "float32" and jax.default_backend() != "cpu"
    try:
        with jax.default_matmul_precision("highest" if is_exact else None):
            chat = Chat(args)
            converse(chat) if args.prompt is None else print_answer(chat, args.prompt)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"chat.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
