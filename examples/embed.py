"""Sentence similarity. UTF-8 bytes go into one `jax.jit`, and embeddings come out.

python examples/embed.py "How do I reset my password?" "I forgot the code to log in." "It rains."
"""

import argparse
import json
import sys

import jax
import minilm

from jaxops import text


@jax.jit
def embed(
    tokenizer: text.Tokenizer, model: minilm.Model, sentences: text.TextBatch
) -> tuple[jax.Array, jax.Array]:
    """Unit vectors `[batch, 384]`, and which sentences were truncated."""
    max_length = min(sentences.data.shape[-1] + 2, minilm.MAX_LENGTH)
    tokens = text.encode(tokenizer, sentences, max_length=max_length)
    with jax.default_matmul_precision("highest"):  # A GPU would round float32 to tf32.
        return minilm.embed(model, tokens.ids, tokens.mask), tokens.truncated


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print the cosine similarities of sentences.")
    parser.add_argument("sentences", nargs="+", metavar="SENTENCE")
    parser.add_argument("--json", action="store_true", help="print JSON, with the embeddings")
    args = parser.parse_args(argv)
    try:
        sentences = text.from_strings(args.sentences)
        tokenizer, model = text.load_tokenizer(minilm.NAME), minilm.load()
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {str(error).splitlines()[0]}")

    vectors, truncated = jax.device_get(embed(tokenizer, model, sentences))
    for row in truncated.nonzero()[0]:
        print(f"Sentence {row + 1} is too long, and only its start is used.", file=sys.stderr)
    cosine = vectors @ vectors.T
    if args.json:
        results = {"cosine": cosine.tolist(), "embeddings": vectors.tolist()}
        print(json.dumps({"sentences": args.sentences} | results))
        return
    for similarities, sentence in zip(cosine, args.sentences, strict=True):
        print(*(f"{value:5.2f}" for value in similarities), "", sentence)


if __name__ == "__main__":
    main()
