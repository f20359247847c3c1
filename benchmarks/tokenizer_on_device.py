"""The tokenizer on an accelerator, from three starting points.

python -m benchmarks.tokenizer_on_device book.txt --tokenizer openai-community/gpt2
"""

import argparse
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import peers
from benchmarks.documents import DOCUMENT_BYTES, read_documents
from benchmarks.timing import table, time_interleaved
from benchmarks.tokenizer import GPT2
from jaxops import text
from jaxops.text.files.source import locate

BATCH_DOCUMENTS = 11_000  # Just under 16 MiB, which `encode` takes in one step.
BATCHES = 8  # For `tokenize`, which overlaps its chunks.

_encode = jax.jit(functools.partial(text.encode, max_length=DOCUMENT_BYTES + 4))


def measure(name: str, path: Path, rows: int = BATCH_DOCUMENTS) -> dict[str, object]:
    """The text is repeated to fill a batch. Only on a CPU would repeats save any work."""
    tokenizer = jax.device_put(text.load_tokenizer(name))
    distinct = read_documents(path)[:rows]
    documents = list(itertools.islice(itertools.cycle(distinct), rows))
    on_host = jax.device_get(text.from_strings(documents, DOCUMENT_BYTES))
    rivals = {
        "on the device": functools.partial(_encode, tokenizer, jax.device_put(on_host)),
        "from host bytes": functools.partial(_encode, tokenizer, on_host),
        "strings to NumPy": functools.partial(text.tokenize, tokenizer, documents * BATCHES),
    }
    expected = peers.race(peers.tokenizers_0, locate(name, None)[0], distinct, keep=True)[1]
    for label, rival in rivals.items():
        found, count = jax.device_get(rival()), len(distinct)
        if peers.unpadded(found.ids[:count], found.lengths[:count]) != expected:
            raise SystemExit(f"{name}, {label}: the ids differ from the reference's on {path}")

    seconds = time_interleaved(rivals, rounds=5)
    seconds["strings to NumPy"] /= BATCHES
    gigabytes = int(on_host.lengths.sum()) / 1e9
    speeds = {f"{label} GB/s": gigabytes / each for label, each in seconds.items()}
    return {"tokenizer": name, "text": path.stem, **speeds}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, metavar="TEXT_FILE")
    parser.add_argument("--tokenizer", action="append", metavar="NAME", help="may be repeated")
    args = parser.parse_args(argv)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print(table([measure(name, path) for name in args.tokenizer or [GPT2] for path in args.files]))


if __name__ == "__main__":
    main()
