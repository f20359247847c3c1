"""The time from starting Python to the first token, beyond that of `import jax`.

python -m benchmarks.startup [--rounds N] [TOKENIZER...]
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import table
from jaxops import text

TOKENIZERS = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
_TOKENIZE = "import pickle, sys; from jaxops import text; text.tokenize({}, ['Hello, world'])"
_SCRIPT = _TOKENIZE.format("text.load_tokenizer(sys.argv[1])")
# A spawned worker, such as Grain's, gets its tokenizer as a pickle.
_WORKER = _TOKENIZE.format("pickle.load(open(sys.argv[1], 'rb'))")


def seconds(program: str, argument: object = "", **variables: str) -> float:
    command = [sys.executable, "-c", program, str(argument)]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | variables, check=True)
    return time.perf_counter() - start


def measure(name: str, rounds: int, folder: Path) -> dict[str, object]:
    pickled = folder / "tokenizer.pickle"
    pickled.write_bytes(pickle.dumps(text.load_tokenizer(name)))  # Downloads it, if need be.

    def one_round() -> dict[str, float]:
        cache = {"JAXOPS_CACHE_DIR": tempfile.mkdtemp(dir=folder), "JAXOPS_TOKENIZER_CACHE": "1"}
        runs = {
            "no cache s": seconds(_SCRIPT, name),
            "first run s": seconds(_SCRIPT, name, **cache),
            "second run s": seconds(_SCRIPT, name, **cache),
            "worker s": seconds(_WORKER, pickled, **cache),
        }
        baseline = seconds("import jax")
        return {"import jax s": baseline} | {key: each - baseline for key, each in runs.items()}

    found = [one_round() for _ in range(rounds)]
    return {"tokenizer": name} | {
        key: statistics.median(each[key] for each in found) for key in found[0]
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=TOKENIZERS, metavar="TOKENIZER")
    parser.add_argument("--rounds", type=int, default=5, help="to take the median of")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, which a checkout may be told not to write.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ |= {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode", "JAXOPS_TOKENIZER_CACHE": "0"}
        seconds(_SCRIPT, args.names[0])
        print(table([measure(name, args.rounds, Path(folder)) for name in args.names]))
    print("\nEach run is a new process, and its time is given less that of `import jax`.")


if __name__ == "__main__":
    main()
