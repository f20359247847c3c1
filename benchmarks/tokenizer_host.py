"""The host's ceiling: `tokenize_ragged` with each chunk's results remembered instead of computed.

No device can make the tokenizer faster. Run as `python -m benchmarks.tokenizer_host FILE`.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import pyarrow

from benchmarks.documents import cut_into_documents
from benchmarks.timing import table, time_interleaved
from benchmarks.tokenizer import GPT2
from jaxops import text
from jaxops.text.host import chunks, planner
from jaxops.text.host.threads import empty_on_huge_pages


@contextlib.contextmanager
def remembering_programs(platform: str) -> Iterator[None]:
    """Plan chunks as for `platform`, and compute each only the first time that it is seen."""
    results: dict[tuple, Any] = {}
    program_for = chunks._Runner.program

    def remembering(runner: Any, size: int) -> Callable[..., Any]:
        def run(tables: Any, data: np.ndarray, request: np.ndarray, *cache: Any) -> Any:
            key = (
                request[:2].tobytes(),
                request[3:][: min(request[0], 64)].tobytes(),
                data[:64].tobytes(),
            )
            if key not in results:
                fresh = [jax.tree.map(jax.numpy.copy, each) for each in cache]
                forgetting = np.concatenate([request[:2], np.ones(1, np.int32), request[3:]])
                results[key] = program_for(runner, size)(tables, data, forgetting, *fresh)[:2]
            return *results[key], *cache

        return run

    size = planner.PREFERRED_SIZE[platform]
    with (
        mock.patch.object(chunks._Runner, "program", remembering),
        mock.patch.dict(planner.PREFERRED_SIZE, cpu=size),
    ):
        yield


def measure(name: str, path: Path, document_bytes: int, platform: str) -> dict[str, object]:
    tokenizer = text.load_tokenizer(name)
    strings = cut_into_documents(path.read_bytes(), document_bytes)
    column = pyarrow.array(strings)
    data = np.frombuffer(column.buffers()[2], np.uint8)
    expected = text.tokenize_ragged(tokenizer, strings).ids.values
    # Like the ids, the copy goes to memory that is too large for the allocator to have kept.
    contenders = {
        "Arrow": functools.partial(text.tokenize_ragged, tokenizer, column),
        "Arrow, padded": functools.partial(text.tokenize, tokenizer, column),
        "list[str]": functools.partial(text.tokenize_ragged, tokenizer, strings),
        "a plain copy": lambda: np.copyto(
            empty_on_huge_pages((2 * data.size,), np.uint8)[: data.size], data
        ),
    }
    with remembering_programs(platform):
        for label in ("Arrow", "list[str]"):
            np.testing.assert_array_equal(contenders[label]().ids.values, expected)
        seconds = time_interleaved(contenders)
    return {"document bytes": document_bytes, "chunks of": platform} | {
        f"{label} GB/s": data.size / each / 1e9 for label, each in seconds.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, metavar="FILE")
    parser.add_argument("--tokenizer", default=GPT2)
    arguments = parser.parse_args(argv)
    cases = [(size, platform) for size in (1500, 100) for platform in ("cpu", "other")]
    print(table([measure(arguments.tokenizer, arguments.path, *case) for case in cases]))


if __name__ == "__main__":
    main()
