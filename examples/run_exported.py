"""Run what `export.py` saved on raw bytes. This file needs JAX and `flatbuffers`, and no jaxops.

python examples/run_exported.py minilm.jax "How do I reset my password?" "It rains."
"""

import argparse
import json
import os
import sys
from pathlib import Path

import jax
import numpy as np


def run(exported: jax.export.Exported, texts: list[bytes]) -> dict[str, np.ndarray]:
    """The artifact's outputs. A text longer than a row is truncated, and flagged `truncated`."""
    width = exported.in_avals[0].shape[1]
    rows = [_start(each, width) for each in texts]
    data = np.array(rows, f"S{width}").view(np.uint8).reshape(len(rows), width)
    results = jax.device_get(exported.call(data, np.array(list(map(len, rows)), np.int32)))
    was_cut = np.array([len(each) > width for each in texts])
    return results | {"truncated": results["truncated"] | was_cut}


def _start(text: bytes, size: int) -> bytes:
    """At most `size` bytes, ending at a character boundary so that it stays valid UTF-8."""
    while 0 < size < len(text) and text[size] & 0xC0 == 0x80:
        size -= 1
    return text[:size]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print the cosine similarities of sentences.")
    parser.add_argument("artifact", type=Path, help="from export.py")
    parser.add_argument("sentences", nargs="+", metavar="SENTENCE")
    parser.add_argument("--json", action="store_true", help="print every output as JSON")
    args = parser.parse_args(argv)
    try:
        exported = jax.export.deserialize(bytearray(args.artifact.read_bytes()))
    except Exception as error:  # A damaged file can raise nearly anything.
        sys.exit(f"{parser.prog}: cannot load {args.artifact}: {error}")

    texts = list(map(os.fsencode, args.sentences))
    try:
        results = run(exported, texts)
    except ValueError as error:  # Such as an artifact for another platform.
        sys.exit(f"{parser.prog}: cannot run {args.artifact}: {str(error).splitlines()[0]}")
    if args.json:
        print(json.dumps({name: values.tolist() for name, values in results.items()}))
        return
    for row, similarities in enumerate(results["embeddings"] @ results["embeddings"].T):
        label = texts[row].decode(errors="replace")
        if not results["valid"][row]:
            label = f"(not UTF-8, so taken as empty) {label}"
        elif results["truncated"][row]:
            label = f"(only its start) {label}"
        print(*(f"{value:5.2f}" for value in similarities), "", label)


if __name__ == "__main__":
    main()
