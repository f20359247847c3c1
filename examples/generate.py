"""Text from GPT-2. Tokenizer, KV cache, sampling loop and decoder are one `jax.jit`.

python examples/generate.py "Once upon a time" "The old lighthouse keeper" --temperature 0.8
"""

import argparse
import math
import sys
from typing import NamedTuple

import gpt2
import jax
import jax.numpy as jnp

import jaxops
from jaxops import text

LONGEST_TOKEN = 128  # Bytes, in GPT-2's vocabulary.

Cache = list[tuple[jax.Array, jax.Array]]  # Each block's keys and values: [batch, slots, ...].


class Generation(NamedTuple):
    continuations: text.TextBatch
    ids: jax.Array  # int32[batch, new_tokens], padded with the end token once a row has ended
    prompt_truncated: jax.Array  # bool[batch]: whether the start of the prompt did not fit


def extend(
    model: gpt2.Model, cache: Cache, ids: jax.Array, offsets: jax.Array
) -> tuple[jax.Array, Cache]:
    """Hidden states `[batch, length, width]` of `ids`, after `offsets` cached tokens in each row.

    A query sees no slot past its own position. What a short prompt's padding left in the cache is
    therefore overwritten before anything can see it, and no mask is needed.
    """
    rows = jnp.arange(len(ids))[:, None]
    positions = offsets[:, None] + jnp.arange(ids.shape[1])[None]
    x, extended = gpt2.embed(model, ids, positions), []
    for block, (keys, values) in zip(model.blocks, cache, strict=True):
        query, key, value = gpt2.project(block, x, model.heads)
        keys, values = keys.at[rows, positions].set(key), values.at[rows, positions].set(value)
        x = gpt2.finish(block, x, gpt2.attend(query, keys, values, query_offset=offsets))
        extended.append((keys, values))
    return x, extended


def continue_tokens(
    model: gpt2.Model,
    ids: jax.Array,
    lengths: jax.Array,
    key: jax.Array,
    *,
    new_tokens: int,
    temperature: float,
    end_id: int,
) -> jax.Array:
    """`int32[batch, new_tokens]` after right-padded prompts. It stops once every row has ended."""
    (batch, longest), embedding = ids.shape, model.token_embedding
    shape = (batch, longest + new_tokens, model.heads, embedding.shape[1] // model.heads)
    empty = jnp.zeros(shape, embedding.dtype)

    def choose(step: int | jax.Array, hidden: jax.Array) -> jax.Array:
        logits = gpt2.logits(model, hidden)
        return jaxops.sample(jax.random.fold_in(key, step), logits, temperature=temperature)

    def unfinished(state: tuple[jax.Array, jax.Array, Cache]) -> jax.Array:
        step, generated, _ = state
        return (step < new_tokens) & (generated[:, step - 1] != end_id).any()

    def advance(state: tuple[jax.Array, jax.Array, Cache]) -> tuple[jax.Array, jax.Array, Cache]:
        step, generated, cache = state
        previous = generated[:, step - 1]
        hidden, cache = extend(model, cache, previous[:, None], lengths + step - 1)
        token = jnp.where(previous == end_id, end_id, choose(step, hidden[:, 0]))
        return step + 1, generated.at[:, step].set(token), cache

    hidden, cache = extend(
        model, [(empty, empty)] * len(model.blocks), ids, jnp.zeros_like(lengths)
    )
    first = choose(0, hidden[jnp.arange(batch), lengths - 1])
    generated = jnp.full((batch, new_tokens), end_id, jnp.int32).at[:, 0].set(first)
    return jax.lax.while_loop(unfinished, advance, (jnp.int32(1), generated, cache))[1]


@jax.jit(static_argnames="new_tokens")
def generate(
    tokenizer: text.Tokenizer,
    model: gpt2.Model,
    prompts: text.TextBatch,
    key: jax.Array,
    *,
    new_tokens: int,
    temperature: float = 0.0,
) -> Generation:
    """Bytes in and bytes out, for non-empty prompts of any length."""
    if not 0 < new_tokens < model.context:
        raise ValueError(f"new_tokens is {new_tokens}, but must be from 1 to {model.context - 1}")
    # A token is at least one byte.
    max_length = min(prompts.data.shape[-1], model.context - new_tokens)
    tokens = text.encode(tokenizer, prompts, max_length=max_length, truncation_side="left")
    ids = continue_tokens(
        model,
        tokens.ids,
        tokens.lengths,
        key,
        new_tokens=new_tokens,
        temperature=temperature,
        end_id=-1 if tokenizer.eos_id is None else tokenizer.eos_id,
    )
    continuations = text.decode(tokenizer, ids, width=new_tokens * LONGEST_TOKEN)
    return Generation(continuations, ids, tokens.truncated)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Continue each prompt with GPT-2.")
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--new-tokens", type=int, default=32, help="at most (default: 32)")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, greedy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    args = parser.parse_args(argv)
    if "" in args.prompts:
        parser.error(f"prompt {args.prompts.index('') + 1} is empty: there is nothing to continue")
    if args.new_tokens < 1:
        parser.error(f"--new-tokens is {args.new_tokens}, but must be at least 1")
    if not 0 <= args.temperature < math.inf:
        parser.error(f"--temperature is {args.temperature}, but must be finite and not negative")

    try:
        prompts = text.from_strings(args.prompts)
        tokenizer, model = text.load_tokenizer(args.model), gpt2.load(args.model, args.dtype)
        # A GPU runs float32 matmuls in tf32 unless told otherwise.
        with jax.default_matmul_precision("highest" if args.dtype == "float32" else "default"):
            result = generate(
                tokenizer,
                model,
                prompts,
                jax.random.key(args.seed),
                new_tokens=args.new_tokens,
                temperature=args.temperature,
            )
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {str(error).splitlines()[0]}")

    encoding = sys.stdout.encoding or "utf-8"
    for row, continuation in enumerate(text.to_strings(result.continuations)):
        if result.prompt_truncated[row]:
            kept = model.context - args.new_tokens
            print(f"Prompt {row + 1} is cut to its last {kept} tokens.", file=sys.stderr)
        if result.continuations.truncated[row]:
            print(f"Continuation {row + 1} is cut: its tokens are too long.", file=sys.stderr)
        whole = "\n" * (row > 0) + args.prompts[row] + continuation
        print(whole.encode(encoding, "backslashreplace").decode(encoding))


if __name__ == "__main__":
    main()
