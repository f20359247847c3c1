"""The tokenizer against its peers: from `list[str]` to ids, on all cores, with cold word caches."""

import functools
import multiprocessing
import operator
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.documents import DOCUMENT_BYTES, read_documents
from jaxops import text
from jaxops.text.load.source import locate

GPT2 = "openai-community/gpt2"
ROUNDS = 7
SMALL_BYTES = 3_000_000
_SLOW_SECONDS = 3  # A library that has had this long on a text gets fewer rounds.

# Runs once on the documents and gives its seconds, and its ids if the flag asks for them.
Library = Callable[[list[str], bool], tuple[float, Any]]

_NEWER_PEERS = {
    "tokenizers": peers.tokenizers_1,
    "gigatoken": peers.gigatoken,
    "tokie": peers.tokie,
}


def run(paths: list[Path], names: Sequence[str] = (GPT2,)) -> list[dict[str, object]]:
    """A row for each tokenizer, size and library, with its MB/s on each text.

    Word caches gain with size, so large texts are timed whole and by their first `SMALL_BYTES`.
    """
    sizes: dict[str, int | None] = {"whole": None}
    if all(path.stat().st_size > 2 * SMALL_BYTES for path in paths):
        sizes = {"3 MB": SMALL_BYTES} | sizes
    spawn = multiprocessing.get_context("spawn")
    rows = []
    with ProcessPoolExecutor(1, spawn, peers.use_newer_peers) as other_process:
        for name in names:
            libraries = _libraries(name, other_process)
            for label, size in sizes.items():
                results = {path.stem: _compare(libraries, path, size) for path in paths}
                rows += [{"tokenizer": name, "size": label} | row for row in _rows(results)]
    return rows


def _rows(results: dict[str, dict[str, tuple[float, int]]]) -> list[dict[str, object]]:
    """From each text's results of `_compare`."""
    means = {
        library: statistics.geometric_mean(each[library][0] for each in results.values())
        for library in next(iter(results.values()))
    }
    return [
        {"library": library}
        | {f"{stem} MB/s": each[library][0] for stem, each in results.items()}
        | {
            "mean MB/s": mean,
            "jaxops over it": means["jaxops"] / mean,
            "rows that differ": sum(each[library][1] for each in results.values()),
        }
        for library, mean in means.items()
    ]


def _compare(
    libraries: dict[str, Library], path: Path, limit: int | None
) -> dict[str, tuple[float, int]]:
    """The MB/s of each, and in how many rows it differs from the first."""
    documents = read_documents(path)[: limit and limit // DOCUMENT_BYTES]
    size = sum(len(document.encode()) for document in documents)
    times, wrong, expected = {}, {}, None
    for name, library in libraries.items():
        seconds, rows = library(documents, True)
        expected = expected or rows
        wrong[name] = sum(map(operator.ne, rows, expected)) + abs(len(rows) - len(expected))
        # This run warms up. But a library that is far behind has no need of more.
        times[name] = [seconds] if seconds > _SLOW_SECONDS and name != "jaxops" else []
    if wrong["jaxops"]:
        raise SystemExit(f"jaxops differs from the reference on {wrong['jaxops']} rows of {path}")

    timed = [name for name in libraries if not times[name]]
    for turn in range(ROUNDS):
        for name in timed[:: -1 if turn % 2 else 1]:
            if sum(times[name]) < _SLOW_SECONDS or len(times[name]) < 3:
                times[name].append(libraries[name](documents, False)[0])
    return {name: (size / statistics.median(times[name]) / 1e6, wrong[name]) for name in times}


def _libraries(name: str, other_process: ProcessPoolExecutor) -> dict[str, Library]:
    ours, path = text.load_tokenizer(name), locate(name, None)[0]

    def jaxops(_: Path) -> tuple[Any, Any]:
        call = functools.partial(text.tokenize_ragged, ours)
        return call, lambda found: found.ids.tolist()

    def in_other_process(peer: peers.Peer, documents: list[str], keep: bool) -> Any:
        return other_process.submit(peers.race, peer, path, documents, keep).result()

    here = {f"tokenizers {peers.version('tokenizers')}": peers.tokenizers_0, "jaxops": jaxops}
    if name == GPT2:
        here[f"tiktoken {peers.version('tiktoken')}"] = peers.tiktoken_gpt2
    libraries: dict[str, Library] = {
        label: functools.partial(peers.race, peer, path) for label, peer in here.items()
    }
    for package, peer in _NEWER_PEERS.items():
        version = other_process.submit(peers.version, package).result()
        if version is None or f"{package} {version}" in libraries:
            print(f"The newest {package} is left out: `make bench` installs it.", file=sys.stderr)
            continue
        try:
            in_other_process(peer, ["a"], False)
        except (ValueError, RuntimeError) as error:
            print(f"{package} cannot run {name}: {error}", file=sys.stderr)
        else:
            libraries[f"{package} {version}"] = functools.partial(in_other_process, peer)
    return libraries
