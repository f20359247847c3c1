"""The tokenizer against its peers: from `list[str]` to ids, on all cores, with cold word caches."""

import functools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxops import text
from jaxops.text.files.source import locate

GPT2 = "openai-community/gpt2"
DOCUMENT_BYTES = 1500
ROUNDS = 7

# Two versions of one package cannot share a process. `make bench` installs 1.0 here.
TOKENIZERS_1 = Path(__file__).parents[1] / ".venv" / "tokenizers-1"

Rows = list[list[int]]
# Runs once on the documents and gives its seconds, and its ids if the flag asks for them.
Contender = Callable[[list[str], bool], tuple[float, Rows | None]]


def run(paths: list[Path], names: Sequence[str] = (GPT2,)) -> list[dict[str, object]]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _prefer_tokenizers_1) as other_process:
        rows = []
        for name in names:
            contenders = _contenders(name, other_process)
            for path in paths:
                rows += [
                    {"tokenizer": name, "text": path.name} | row for row in _race(contenders, path)
                ]
        return rows


def _race(contenders: dict[str, Contender], path: Path) -> list[dict[str, object]]:
    """The first contender is the reference, for the ids and for the ratios."""
    data = path.read_bytes()
    cuts = range(0, len(data), DOCUMENT_BYTES)
    documents = [data[at : at + DOCUMENT_BYTES].decode(errors="ignore") for at in cuts]
    size = sum(len(document.encode()) for document in documents)
    if not size:
        raise SystemExit(f"{path} has no UTF-8 text")

    first_calls = {name: contender(documents, True) for name, contender in contenders.items()}
    reference = next(iter(contenders))
    expected = first_calls[reference][1] or []
    wrong = {
        name: sum(row != wanted for row, wanted in zip(ids or [], expected, strict=True))
        for name, (_, ids) in first_calls.items()
    }
    if wrong["jaxops"]:
        raise SystemExit(f"jaxops differs from {reference} on {wrong['jaxops']} rows of {path}")

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(ROUNDS):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            # New string objects, since Python keeps the UTF-8 of one that a peer has asked for.
            fresh = [document.encode().decode() for document in documents]
            times[name].append(contenders[name](fresh, False)[0])
    seconds = {name: statistics.median(each) for name, each in times.items()}
    return [
        {
            "library": name,
            "rows that differ": wrong[name],
            "MB/s": size / seconds[name] / 1e6,
            "speed-up": seconds[reference] / seconds[name],
            "compile s": max(first_calls[name][0] - seconds[name], 0.0)
            if name == "jaxops"
            else None,
        }
        for name in contenders
    ]


def _contenders(name: str, other_process: ProcessPoolExecutor) -> dict[str, Contender]:
    import tokenizers

    ours, path = text.load_tokenizer(name), locate(name, None)[0]

    def jaxops(documents: list[str], keep: bool) -> tuple[float, Rows | None]:
        seconds, found = _timed(lambda: text.tokenize(ours, documents))
        return seconds, _unpadded(found.ids, found.mask) if keep else None

    def tokenizers_1(documents: list[str], keep: bool) -> tuple[float, Rows | None]:
        return other_process.submit(_tokenizers_1, path, documents, keep).result()

    contenders: dict[str, Contender] = {
        f"tokenizers {tokenizers.__version__}": functools.partial(_tokenizers_0, path),
        "jaxops": jaxops,
    }
    if (version := other_process.submit(_tokenizers_version).result()).startswith("1."):
        contenders[f"tokenizers {version}"] = tokenizers_1
    else:
        print("tokenizers 1.0 is left out: `make bench` installs it.", file=sys.stderr)
    if name == GPT2:
        contenders |= _tiktoken(ours)
    return contenders


def _timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def _unpadded(ids: np.ndarray, mask: np.ndarray) -> Rows:
    return [row[keep].tolist() for row, keep in zip(ids, mask, strict=True)]


def _tokenizers_0(path: Path, documents: list[str], keep: bool) -> tuple[float, Rows | None]:
    """`encode_batch` alone, with no padding and no array."""
    import tokenizers

    peer = tokenizers.Tokenizer.from_file(str(path))  # A new one has an empty word cache.
    peer.no_padding()
    peer.no_truncation()
    seconds, encodings = _timed(lambda: peer.encode_batch(documents))
    return seconds, [encoding.ids for encoding in encodings] if keep else None


def _prefer_tokenizers_1() -> None:
    sys.path.insert(0, str(TOKENIZERS_1))


def _tokenizers_version() -> str:
    import tokenizers

    return tokenizers.__version__


def _tokenizers_1(path: Path, documents: list[str], keep: bool) -> tuple[float, Rows | None]:
    """To a padded array."""
    import tokenizers

    peer: Any = tokenizers.Tokenizer.from_file(str(path)).compile()

    def padded() -> tuple[np.ndarray, list[Any]]:
        encodings = peer.encode_batch(documents, padding=tokenizers.Padding(), truncation=None)
        return np.stack([np.from_dlpack(each.ids_dlpack) for each in encodings]), encodings

    seconds, (ids, encodings) = _timed(padded)
    if not keep:
        return seconds, None
    return seconds, _unpadded(ids, np.array([each.attention_mask for each in encodings], bool))


def _tiktoken(gpt2: text.Tokenizer) -> dict[str, Contender]:
    """tiktoken with GPT-2's ranks, which are its ids, to lists."""
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    from jaxops.text.byte_alphabet import to_bytes

    end = gpt2.vocab_size - 1
    ranks = {to_bytes(gpt2.id_to_token(rank)): rank for rank in range(end)}
    peer = tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": end}
    )

    def contender(documents: list[str], keep: bool) -> tuple[float, Rows | None]:
        threads = os.cpu_count() or 1
        return _timed(
            lambda: peer.encode_batch(documents, num_threads=threads, allowed_special="all")
        )

    return {f"tiktoken {tiktoken.__version__}": contender}
