"""An embedding model under many concurrent callers, with and without a `DynamicBatcher`.

python examples/serve.py --callers 64 --requests 1000
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import minilm
import numpy as np

from jaxops import batching, text

# The model compiles once for each combination of batch size and length.
BATCH_SIZES = 1, 8, 32
LENGTHS = 16, 64, minilm.MAX_LENGTH

SUBJECTS = "my order", "the invoice", "our account", "the last delivery", "this month's bill"
QUESTIONS = "Where is {}?", "How do I cancel {}?", "Who can change {}?", "Why has {} not updated?"

Embed = Callable[[list[str]], jax.Array]


def embedder(tokenizer: text.Tokenizer, model: minilm.Model) -> Embed:
    """The batcher's `fn`: from a list of sentences to one unit vector for each."""
    jitted = jax.jit(minilm.embed)

    def embed(sentences: list[str]) -> jax.Array:
        tokens = text.tokenize(tokenizer, sentences, padding=LENGTHS, max_length=LENGTHS[-1])
        if tokens.truncated.any():  # The batcher finds the long sentence, and fails only that one.
            raise ValueError(f"a sentence may have at most {LENGTHS[-1]} tokens")
        return jitted(model, tokens.ids, tokens.mask)

    return embed


def load_test(
    name: str, ask: Callable[[str], np.ndarray], sentences: list[str], callers: int
) -> np.ndarray:
    """Print throughput and latency, with each caller sending its next request once answered."""

    def timed(sentence: str) -> tuple[np.ndarray, float]:
        sent = time.perf_counter()
        return ask(sentence), time.perf_counter() - sent

    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        vectors, latencies = zip(*pool.map(timed, sentences), strict=True)
    rate = len(sentences) / (time.perf_counter() - start)
    median, p99 = 1e3 * np.percentile(latencies, [50, 99])
    print(f"{name:14} {rate:8,.0f} requests/s   latency p50 {median:6.1f} ms, p99 {p99:6.1f} ms")
    return np.stack(vectors)


def compare(embed: Embed, requests: int, callers: int, timeout_ms: float) -> None:
    questions = [question.format(subject) for question in QUESTIONS for subject in SUBJECTS]
    sentences = list(itertools.islice(itertools.cycle(questions), requests))
    for size in BATCH_SIZES:  # Compile now, so that no caller waits for it.
        embed(questions[:1] * size).block_until_ready()

    alone = load_test("one at a time", lambda one: np.asarray(embed([one]))[0], sentences, callers)
    with batching.DynamicBatcher(embed, batch_sizes=BATCH_SIZES, timeout_ms=timeout_ms) as batcher:
        batched = load_test("batched", lambda one: batcher.submit(one).result(), sentences, callers)
    stats = batcher.stats()
    print(f"{stats.items:,} requests in {stats.batches:,} batches, {stats.fill:.0%} full")
    print(f"largest difference between the two ways' answers: {np.abs(alone - batched).max():.1e}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Time an embedding model with and without batching."
    )
    # Two batches' worth, so that one fills while the other runs.
    parser.add_argument("--callers", type=int, default=64, help="threads (default: 64)")
    parser.add_argument("--requests", type=int, default=1000, help="in all (default: 1000)")
    parser.add_argument("--timeout-ms", type=float, default=5, help="to fill a batch (default: 5)")
    args = parser.parse_args(argv)
    if min(args.callers, args.requests) < 1 or not 0 <= args.timeout_ms <= 10_000:
        parser.error("--callers and --requests must be positive, and --timeout-ms 0 to 10000")
    try:
        embed = embedder(text.load_tokenizer(minilm.NAME), minilm.load())
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {str(error).splitlines()[0]}")
    compare(embed, args.requests, args.callers, args.timeout_ms)


if __name__ == "__main__":
    main()
