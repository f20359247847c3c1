"""GPT-2's likeliest next words. UTF-8 bytes go into one `jax.jit`, and probabilities come out.

python examples/next_word.py "The capital of France is" "She poured the tea and opened the"
"""

import argparse
import json
import sys
from typing import Any, NamedTuple

import gpt2
import jax
import jax.numpy as jnp

import jaxops
from jaxops import text

BAR_WIDTH = 40  # Characters, for the likeliest word of a prompt.


class Prediction(NamedTuple):
    probabilities: jax.Array  # float32[batch, 5], largest first
    ids: jax.Array  # int32[batch, 5]
    truncated: jax.Array  # bool[batch]: whether the start of the prompt did not fit


@jax.jit
def predict(tokenizer: text.Tokenizer, model: gpt2.Model, prompts: text.TextBatch) -> Prediction:
    """The tokenizer and the model as one program, for prompts of any lengths."""
    max_length = min(prompts.data.shape[-1], model.context)  # A token is at least one byte.
    tokens = text.encode(tokenizer, prompts, max_length=max_length, truncation_side="left")
    hidden = gpt2.hidden_states(model, tokens.ids)
    last = hidden[jnp.arange(len(hidden)), tokens.lengths - 1]
    probabilities = jaxops.softmax(gpt2.logits(model, last))
    return Prediction(*jax.lax.top_k(probabilities, 5), tokens.truncated)


def next_words(
    tokenizer: text.Tokenizer, model: gpt2.Model, prompts: list[str]
) -> list[dict[str, Any]]:
    probabilities, ids, truncated = jax.device_get(
        predict(tokenizer, model, text.from_strings(prompts))
    )
    words = iter(text.detokenize(tokenizer, ids.reshape(-1, 1), skip_special_tokens=False))
    results = []
    for row, prompt in enumerate(prompts):
        if truncated[row]:
            print(f"Prompt {row + 1} is cut to its last {model.context} tokens.", file=sys.stderr)
        top5 = [
            {"id": int(token), "text": next(words), "probability": float(probability)}
            for token, probability in zip(ids[row], probabilities[row], strict=True)
        ]
        results.append({"prompt": prompt, "top5": top5})
    return results


def bar_chart(result: dict[str, Any], block: str) -> str:
    words = [repr(entry["text"]) for entry in result["top5"]]
    probabilities = [entry["probability"] for entry in result["top5"]]
    lines = [f"{result['prompt']} ..."]
    for word, probability in zip(words, probabilities, strict=True):
        bar = block * max(1, round(BAR_WIDTH * probability / probabilities[0]))
        lines.append(f"  {word:<{max(map(len, words))}} {probability:6.1%} {bar}")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print GPT-2's five likeliest next words.")
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--json", action="store_true", help="print JSON, not a bar chart")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument(
        "--implementation",
        choices=["xla", "pallas", "interpret"],
        help="of every op (default: the fastest; the interpreter takes minutes)",
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    args = parser.parse_args(argv)
    if "" in args.prompts:
        parser.error(f"prompt {args.prompts.index('') + 1} is empty: there is nothing to continue")

    # A GPU runs float32 matmuls in tf32 unless told otherwise, and the kernels always do.
    exact = args.dtype == "float32" and args.implementation in (None, "xla")
    try:
        text.from_strings(args.prompts)  # Bad text should fail before a download, not after it.
        tokenizer, model = text.load_tokenizer(args.model), gpt2.load(args.model, args.dtype)
        with (
            jaxops.use_implementation(args.implementation),
            jax.default_matmul_precision("highest" if exact else "default"),
        ):
            results = next_words(tokenizer, model, args.prompts)
    except (OSError, ValueError, NotImplementedError) as error:
        sys.exit(f"{parser.prog}: {str(error).splitlines()[0]}")

    if args.json:
        print(json.dumps(results, indent=1))
        return
    encoding = sys.stdout.encoding or "utf-8"
    block = "█" if "█".encode(encoding, "ignore") else "#"
    charts = "\n\n".join(bar_chart(result, block) for result in results)
    print(charts.encode(encoding, "backslashreplace").decode(encoding))


if __name__ == "__main__":
    main()
