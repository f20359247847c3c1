"""Other tokenizer libraries, each in its fastest form, which does not pad.

Each is loaded again for every run, so that its word cache is empty.
"""

import functools
import importlib.metadata
import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# Two versions of `tokenizers` cannot share a process. `make bench` installs the newer peers here.
FOLDER = Path(__file__).parents[1] / ".venv" / "peers"

Rows = list[list[int]]
# Loads a tokenizer from its file. Returns the call to time, and a function from its result to ids.
Peer = Callable[[Path], tuple[Callable[[list[str]], Any], Callable[[Any], Rows]]]


def race(peer: Peer, path: Path, documents: list[str], keep: bool) -> tuple[float, Rows | None]:
    """The seconds for one call, and its ids if `keep`."""
    call, rows_of = peer(path)
    # New string objects, since Python keeps the UTF-8 of one that a peer has asked for.
    documents = [document.encode().decode() for document in documents]
    start = time.perf_counter()
    result = call(documents)
    return time.perf_counter() - start, rows_of(result) if keep else None


def use_newer_peers() -> None:
    sys.path.insert(0, str(FOLDER))


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def tokenizers_0(path: Path) -> tuple[Any, Any]:
    """To its own objects, with no offsets."""
    import tokenizers

    peer = tokenizers.Tokenizer.from_file(str(path))
    peer.no_padding()
    peer.no_truncation()
    return peer.encode_batch_fast, lambda encodings: [encoding.ids for encoding in encodings]


def tokenizers_1(path: Path) -> tuple[Any, Any]:
    """To its own objects."""
    import tokenizers

    peer: Any = tokenizers.Tokenizer.from_file(str(path)).compile()
    call = functools.partial(peer.encode_batch, padding=None, truncation=None)
    return call, lambda encodings: [encoding.ids for encoding in encodings]


def gigatoken(path: Path) -> tuple[Any, Any]:
    """To a ragged array. It has no WordPiece."""
    import gigatoken

    peer = gigatoken.Tokenizer(str(path))
    return peer.encode_batch, lambda found: found.tolist()


def tokie(path: Path) -> tuple[Any, Any]:
    """To one flat array."""
    import tokie

    peer = tokie.Tokenizer.from_json(str(path))
    peer.no_padding()
    peer.no_truncation()

    def rows_of(found: tuple[np.ndarray, np.ndarray]) -> Rows:
        splits = [0, *found[1].cumsum().tolist()]
        return [found[0][start:stop].tolist() for start, stop in itertools.pairwise(splits)]

    return peer.encode_batch_flat, rows_of


def tiktoken_gpt2(path: Path) -> tuple[Any, Any]:
    """With GPT-2's ranks, which are its ids, to lists."""
    import tiktoken
    import tokenizers
    from tiktoken_ext.openai_public import r50k_pat_str

    from jaxops.text.tables.byte_alphabet import to_bytes

    vocab = tokenizers.Tokenizer.from_file(str(path)).get_vocab()
    special = {"<|endoftext|>": vocab.pop("<|endoftext|>")}
    ranks = {to_bytes(token): rank for token, rank in vocab.items()}
    peer = tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special
    )
    options: dict[str, Any] = {"num_threads": os.cpu_count() or 1, "allowed_special": "all"}
    return lambda documents: peer.encode_batch(documents, **options), lambda rows: rows
