"""The tokenizer at its extremes: one short string, and text with no breaks.

python -m benchmarks.tokenizer_limits [TOKENIZER...]
"""

import argparse
import random

from benchmarks.timing import table, time_interleaved
from benchmarks.tokenizer import GPT2
from jaxops import text


def unbroken_texts(size: int) -> dict[str, str]:
    letters = random.Random(0).choices("etaoinshrdlu", k=size)
    return {"word": "".join(letters), "spaces": " " * size, "marks": "\u0301\u0316" * (size // 4)}


def measure(name: str) -> dict[str, object]:
    tokenizer = text.load_tokenizer(name)
    row: dict[str, object] = {"tokenizer": name}

    def seconds(*strings: str, rounds: int) -> list[float]:
        calls = {each: lambda each=each: text.tokenize(tokenizer, [each]) for each in strings}
        return list(time_interleaved(calls, rounds).values())

    row["short string ms"] = 1e3 * seconds("The capital of France is", rounds=15)[0]
    small, large = unbroken_texts(100_000), unbroken_texts(1_000_000)
    for kind in small:
        tenth, whole = seconds(small[kind], large[kind], rounds=3)
        row |= {f"1 MB {kind} s": whole, f"{kind} ×": whole / tenth}
    return row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[GPT2], metavar="TOKENIZER")
    print(table([measure(name) for name in parser.parse_args(argv).names]))
    print("\n×: the time for 1 MB over the time for 100 KB.")


if __name__ == "__main__":
    main()
