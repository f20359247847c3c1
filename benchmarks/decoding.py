"""Decoding on the host, against `tokenizers`: a short row, a long one, and a token at a time.

python -m benchmarks.decoding [TOKENIZER ...]
"""

import argparse
from collections.abc import Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

from benchmarks.timing import table, time_interleaved
from jaxops import text
from jaxops.text import StreamDecoder
from scripts.compare_tokenizers import load_reference

NAMES = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
SHORT, LONG = 16, 2048
_TEXT = "A model writes one token at a time, and its reader shouldn't wait: café, 東京, 3.14. "


def run(names: Sequence[str] = NAMES) -> list[dict[str, object]]:
    """A row for each tokenizer and library, in microseconds."""
    return [row for name in names for row in _compare(name, load_reference(name))]


def _compare(name: str, reference: tokenizers.Tokenizer) -> list[dict[str, object]]:
    ours = text.load_tokenizer(name)
    ids = reference.encode(_TEXT * (LONG // 8), add_special_tokens=False).ids[:LONG]
    short = ids[:SHORT]

    def our_stream() -> str:
        decoder = StreamDecoder(ours)
        return "".join([decoder.push(each) for each in ids]) + decoder.flush()

    def their_stream() -> str:
        stream = DecodeStream(skip_special_tokens=True)
        return "".join([stream.step(reference, each) or "" for each in ids])

    if not our_stream() == text.detokenize(ours, [ids])[0] == reference.decode(ids):
        raise SystemExit(f"jaxops differs from tokenizers for {name}")
    cases = {
        f"µs for {SHORT} ids": (
            1,
            lambda: text.detokenize(ours, [short]),
            lambda: reference.decode(short),
        ),
        f"µs for {LONG} ids": (
            1,
            lambda: text.detokenize(ours, [ids]),
            lambda: reference.decode(ids),
        ),
        "µs a streamed id": (len(ids), our_stream, their_stream),
    }
    rows: dict[str, dict[str, object]] = {}
    for column, (count, first, second) in cases.items():
        for library, seconds in time_interleaved({"jaxops": first, "tokenizers": second}).items():
            row = rows.setdefault(library, {"tokenizer": name, "library": library})
            row[column] = seconds / count * 1e6
    return list(rows.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TOKENIZER", help="a Hub name or a path")
    print(table(run(parser.parse_args().names or NAMES)))
