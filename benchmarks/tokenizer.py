"""The tokenizer against its peers: from `list[str]` to ids, on all cores, with cold word caches."""

import functools
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.documents import read_documents
from jaxops import text
from jaxops.text.load.source import locate

GPT2 = "openai-community/gpt2"
ROUNDS = 11

# Runs once on the documents and gives its seconds, and its ids if the flag asks for them.
Library = Callable[[list[str], bool], tuple[float, peers.Rows | None]]

_NEWER_PEERS = {
    "tokenizers": peers.tokenizers_1,
    "gigatoken": peers.gigatoken,
    "tokie": peers.tokie,
}


def run(paths: list[Path], names: Sequence[str] = (GPT2,)) -> list[dict[str, object]]:
    """A row for each tokenizer and library, with its MB/s on each text."""
    spawn = multiprocessing.get_context("spawn")
    rows = []
    with ProcessPoolExecutor(1, spawn, peers.use_newer_peers) as other_process:
        for name in names:
            libraries = _libraries(name, other_process)
            results = {path.stem: _compare(libraries, path) for path in paths}
            means = {
                library: statistics.geometric_mean(each[library][0] for each in results.values())
                for library in libraries
            }
            rows += [
                {"tokenizer": name, "library": library}
                | {f"{stem} MB/s": each[library][0] for stem, each in results.items()}
                | {
                    "mean MB/s": mean,
                    "jaxops over it": means["jaxops"] / mean,
                    "rows that differ": sum(each[library][1] for each in results.values()),
                }
                for library, mean in means.items()
            ]
    return rows


def _compare(libraries: dict[str, Library], path: Path) -> dict[str, tuple[float, int]]:
    """The MB/s of each, and in how many rows it differs from the first."""
    documents = read_documents(path)
    size = sum(len(document.encode()) for document in documents)
    ids = {name: library(documents, True)[1] or [] for name, library in libraries.items()}
    reference, expected = next(iter(ids.items()))
    wrong = {
        name: sum(row != wanted for row, wanted in zip(rows, expected, strict=True))
        for name, rows in ids.items()
    }
    if wrong["jaxops"]:
        raise SystemExit(f"jaxops differs from {reference} on {wrong['jaxops']} rows of {path}")

    times: dict[str, list[float]] = {name: [] for name in libraries}
    for turn in range(ROUNDS):
        for name in list(libraries)[:: -1 if turn % 2 else 1]:
            if sum(times[name]) < 1 or len(times[name]) < 3:  # The slow ones need few rounds.
                times[name].append(libraries[name](documents, False)[0])
    return {name: (size / statistics.median(times[name]) / 1e6, wrong[name]) for name in times}


def _libraries(name: str, other_process: ProcessPoolExecutor) -> dict[str, Library]:
    ours, path = text.load_tokenizer(name), locate(name, None)[0]

    def jaxops(_: Path) -> tuple[Any, Any]:
        call = functools.partial(text.tokenize, ours)
        return call, lambda found: peers.unpadded(found.ids, found.lengths)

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
