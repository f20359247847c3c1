"""Other tokenizer libraries. Each is loaded again for every run, so that its cache is empty."""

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


def unpadded(ids: np.ndarray, lengths: Any) -> Rows:
    return [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]


def tokenizers_0(path: Path) -> tuple[Any, Any]:
    """`encode_batch` alone, with no padding and no array."""
    import tokenizers

    peer = tokenizers.Tokenizer.from_file(str(path))
    peer.no_padding()
    peer.no_truncation()
    return peer.encode_batch, lambda encodings: [encoding.ids for encoding in encodings]


def tokenizers_1(path: Path) -> tuple[Any, Any]:
    """To a padded array."""
    import tokenizers

    peer: Any = tokenizers.Tokenizer.from_file(str(path)).compile()

    def call(documents: list[str]) -> tuple[np.ndarray, list[Any]]:
        encodings = peer.encode_batch(documents, padding=tokenizers.Padding(), truncation=None)
        return np.stack([np.from_dlpack(each.ids_dlpack) for each in encodings]), encodings

    return call, lambda found: unpadded(found[0], [sum(each.attention_mask) for each in found[1]])


def gigatoken(path: Path) -> tuple[Any, Any]:
    """To a padded array. It has no WordPiece."""
    import gigatoken

    peer = gigatoken.Tokenizer(str(path))
    return lambda documents: peer.encode_batch_padded(documents, 0), lambda found: unpadded(*found)


def tokie(path: Path) -> tuple[Any, Any]:
    """To one flat array, its fastest form, which leaves out the padding."""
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
