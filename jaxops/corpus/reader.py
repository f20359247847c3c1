"""`Corpus`: the documents in a folder of shards."""

import bisect
import functools
import hashlib
import itertools
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, SupportsIndex, overload

import numpy as np

from jaxops.batching import Ragged
from jaxops.corpus.storage import (
    MANIFEST,
    SPLITS_DTYPE,
    Manifest,
    check_boundaries,
    check_shards,
    find_parts,
    map_array,
    part_counts,
    part_folder,
    shard_files,
)

# Each mapped shard holds two file descriptors, of which a process may have as few as 256.
_MAPPED_SHARDS = 64


class _Shard(NamedTuple):
    ids: Path
    splits: Path
    dtype: np.dtype


class Corpus:
    """The documents that `tokenize_files` wrote to a folder, in order and memory-mapped.

    `corpus[i]` is a read-only array of document `i`'s ids, with its separator. A pickle holds only
    the folder's path, so a corpus is cheap to send to workers, and can be the source of a Grain
    pipeline.

    Attributes:
        folder: its absolute path.
        token_count: the number of tokens in all documents.
        dtype: the dtype of the ids, uint16 or uint32.
        vocab_size: the tokenizer's `vocab_size`.
        fingerprint: the tokenizer's fingerprint, to compare with `Tokenizer.fingerprint`.
        separator_id: the token that ends each document, or None.

    Raises:
        FileNotFoundError: there is no corpus in `folder`.
        ValueError: a part is missing, unfinished or damaged, or the parts are of different runs.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).resolve()
        parts = _load_parts(self.folder)
        first = next(iter(parts.values()))
        self.token_count = sum(manifest.total("tokens") for manifest in parts.values())
        self.dtype = first.ids_dtype
        self.vocab_size: int = first.tokenizer["vocab_size"]
        self.fingerprint: str = first.tokenizer["fingerprint"]
        self.separator_id: int | None = first.settings["separator_id"]

        self._shards = [
            _Shard(*shard_files(part, index), self.dtype)
            for part, manifest in parts.items()
            for index in range(len(manifest.shards))
        ]
        counts = (shard["documents"] for manifest in parts.values() for shard in manifest.shards)
        self._first_documents = list(itertools.accumulate(counts, initial=0))
        self._identity = hashlib.sha256(repr(list(parts.values())).encode()).hexdigest()
        self._mapped = functools.lru_cache(_MAPPED_SHARDS)(functools.partial(_map_shard, set()))

    def __len__(self) -> int:
        return self._first_documents[-1]

    @overload
    def __getitem__(self, index: SupportsIndex) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> list[np.ndarray]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> np.ndarray | list[np.ndarray]:
        """A document's ids; for a slice, a list of documents."""
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"there is no document {number} in a corpus of {len(self)}")
        number %= len(self)
        shard = bisect.bisect_right(self._first_documents, number) - 1
        return self._mapped(self._shards[shard])[number - self._first_documents[shard]]

    def __iter__(self) -> Iterator[np.ndarray]:
        for shard in self._shards:
            yield from self._mapped(shard)

    @property
    def lengths(self) -> np.ndarray:
        """int64 `[documents]`: the tokens in each, found without reading any ids."""
        lengths = [self._mapped(shard).lengths for shard in self._shards]
        return np.concatenate([np.zeros(0, np.int64), *lengths])

    def __getstate__(self) -> tuple[Path, str]:
        return self.folder, self._identity

    def __setstate__(self, state: tuple[Path, str]) -> None:
        folder, identity = state
        Corpus.__init__(self, folder)
        if self._identity != identity:
            raise ValueError(f"{folder} has been written again since this Corpus was pickled")

    def __repr__(self) -> str:
        # Grain compares this when it restores a checkpoint, so it holds no memory address.
        return f"Corpus({str(self.folder)!r}, documents={len(self)}, tokens={self.token_count})"


def _map_shard(checked: set[_Shard], shard: _Shard) -> Ragged[np.ndarray]:
    """Map a shard. Its boundaries are checked on first use, so that opening a corpus is quick."""
    ids, splits = map_array(shard.ids, shard.dtype), map_array(shard.splits, SPLITS_DTYPE)
    if shard not in checked:
        check_boundaries(shard.splits, splits, len(ids))
        checked.add(shard)
    return Ragged(ids, splits)


def _load_parts(folder: Path) -> dict[Path, Manifest]:
    found = find_parts(folder)
    counts = {count for _, count in found}
    if not counts:
        if (folder / MANIFEST).exists() and part_counts(folder.parent):
            raise ValueError(f"{folder} is one part of a corpus; open {folder.parent}")
        if any(folder.glob("part-*-of-*")):
            raise ValueError(f"{folder} is unfinished. Run jaxops tokenize again.")
        raise FileNotFoundError(f"{folder} is not a folder that jaxops tokenize has written")
    if len(counts) > 1:
        raise ValueError(f"{folder} mixes runs that were divided into {sorted(counts)} parts")
    (count,) = counts
    paths = {index: part_folder(folder, index, count) for index, _ in found}
    parts = {path: Manifest.load(path) for path in paths.values()}
    finished = {index for index, path in paths.items() if parts[path].resume is None}
    if unfinished := count - len(finished):
        shown = itertools.islice((f"{i}/{count}" for i in range(count) if i not in finished), 10)
        which = f" with --shard {', '.join(shown)}" if count > 1 else ""
        more = f" and {unfinished - 10} more" if unfinished > 10 else ""
        raise ValueError(f"{folder} is unfinished. Run jaxops tokenize again{which}{more}.")

    # Only the parts that read a file know its hash. Those are adjacent, so pairs are enough.
    for before, after in itertools.pairwise(parts):
        if difference := parts[before].difference(parts[after]):
            raise ValueError(f"{after} is not of the same run as {before.name}: {difference}")
    for path, manifest in parts.items():
        check_shards(path, manifest)
    return parts
