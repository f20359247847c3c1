"""`Corpus`: the documents in a folder of shards."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import operator
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, SupportsIndex, overload

import numpy as np
from tqdm import tqdm  # type: ignore[import-untyped]

from jaxops.batching import Ragged
from jaxops.corpus.messages import printable, printable_errors
from jaxops.corpus.storage import (
    MANIFEST,
    Manifest,
    StoredArray,
    check_boundaries,
    check_content,
    check_shards,
    find_parts,
    map_array,
    part_counts,
    part_folder,
)

# Each mapped shard holds up to three file descriptors, of which a process may have as few as 256.
_MAPPED_SHARDS = 64
_DAMAGE_SHOWN = 10


class _Shard(NamedTuple):
    ids: StoredArray
    splits: StoredArray
    mask: StoredArray | None = None


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `Corpus.verify` read.

    Attributes:
        shards: the number of shards.
        without_checksum: how many of them have no checksum, so that a changed id may go unseen.
    """

    shards: int
    without_checksum: int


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
        begin_id: the token that begins each document, or None.
        has_masks: whether it holds conversations, which `with_masks` gives with their masks.

    Raises:
        FileNotFoundError: there is no corpus in `folder`.
        ValueError: a part is missing, unfinished or damaged, or the parts are of different runs.
    """

    @printable_errors()
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).resolve()
        parts = _load_parts(self.folder)
        first = next(iter(parts.values()))
        self.token_count = sum(manifest.total("tokens") for manifest in parts.values())
        self.dtype = first.ids_dtype
        self.vocab_size: int = first.tokenizer["vocab_size"]
        self.fingerprint: str = first.tokenizer["fingerprint"]
        self.separator_id: int | None = first.settings["separator_id"]
        self.begin_id: int | None = first.settings.get("begin_id")
        self.has_masks = first.has_masks

        self._shards = [
            _Shard(**manifest.arrays(part, index))
            for part, manifest in parts.items()
            for index in range(len(manifest.shards))
        ]
        counts = (shard["documents"] for manifest in parts.values() for shard in manifest.shards)
        self._first_documents = list(itertools.accumulate(counts, initial=0))
        self._identity = hashlib.sha256(repr(list(parts.values())).encode()).hexdigest()
        # Keyed by a shard's index, which is far quicker to hash than its paths.
        map_shard = functools.partial(_map_shard, self._shards, set())
        self._mapped = functools.lru_cache(_MAPPED_SHARDS)(map_shard)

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
        shard, row = self._locate(index)
        return self._mapped(shard)["ids"][row]

    def _locate(self, index: SupportsIndex) -> tuple[int, int]:
        """A document's shard, and its row there."""
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"there is no document {number} in a corpus of {len(self)}")
        number %= len(self)
        shard = bisect.bisect_right(self._first_documents, number) - 1
        return shard, number - self._first_documents[shard]

    def __iter__(self) -> Iterator[np.ndarray]:
        for shard in range(len(self._shards)):
            yield from self._mapped(shard)["ids"]

    @property
    def lengths(self) -> np.ndarray:
        """int64 `[documents]`: the tokens in each, found without reading any ids."""
        lengths = [self._mapped(shard)["ids"].lengths for shard in range(len(self._shards))]
        return np.concatenate([np.zeros(0, np.int64), *lengths])

    def with_masks(self) -> "Conversations":
        """The same documents as dicts of `ids` and `assistant_mask`, as `pack_stream` takes them.

        Like the corpus, the result has a length, can be indexed and iterated, and pickles small.
        """
        if not self.has_masks:
            raise ValueError(f"{printable(self.folder)} has no masks: it was made without --chat")
        return Conversations(self)

    def verify(self, *, progress: bool = False) -> Verification:
        """Read every shard, and raise a `ValueError` that names the files that are damaged.

        It warns of shards with no checksum, which jaxops 0.1.0 wrote. In those it finds only
        damage to headers, boundaries out of order and ids outside the vocabulary.
        """
        damage = []
        for shard in tqdm(self._shards, "verifying", unit="shard", disable=not progress):
            try:
                check_content(shard.ids, below=self.vocab_size)
                for array in filter(None, (shard.splits, shard.mask)):
                    check_content(array)
                check_boundaries(shard.splits, shard.ids.length)
            except ValueError as error:
                damage.append(printable(error))
        if damage:
            more = [f"and {len(damage) - _DAMAGE_SHOWN:,} more"] * (len(damage) > _DAMAGE_SHOWN)
            raise ValueError(
                f"{'; '.join(damage[:_DAMAGE_SHOWN] + more)}. Restore the files from a copy, or "
                "delete their part's folder and run jaxops tokenize again."
            )
        if unchecked := sum(shard.ids.checksum is None for shard in self._shards):
            warnings.warn(
                f"{unchecked:,} of the {len(self._shards):,} shards in {printable(self.folder)} "
                "have no checksum, so an id that was changed to another valid id cannot be found. "
                "Tokenize into a new folder to get checksums.",
                stacklevel=2,
            )
        return Verification(len(self._shards), unchecked)

    def __getstate__(self) -> tuple[Path, str]:
        return self.folder, self._identity

    def __setstate__(self, state: tuple[Path, str]) -> None:
        folder, identity = state
        Corpus.__init__(self, folder)
        if self._identity != identity:
            raise ValueError(
                f"{printable(folder)} has been written again since this Corpus was pickled"
            )

    def __repr__(self) -> str:
        # Grain compares this when it restores a checkpoint, so it holds no memory address.
        return f"Corpus({str(self.folder)!r}, documents={len(self)}, tokens={self.token_count})"


@dataclasses.dataclass(frozen=True)
class Conversations:
    """What `Corpus.with_masks` returns."""

    corpus: Corpus

    def __len__(self) -> int:
        return len(self.corpus)

    @overload
    def __getitem__(self, index: SupportsIndex) -> dict[str, np.ndarray]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, np.ndarray]]: ...
    def __getitem__(
        self, index: SupportsIndex | slice
    ) -> dict[str, np.ndarray] | list[dict[str, np.ndarray]]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        shard, row = self.corpus._locate(index)
        return {name: rows[row] for name, rows in self.corpus._mapped(shard).items()}

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return (self[index] for index in range(len(self)))


def _map_shard(
    shards: list[_Shard], checked: set[int], index: int
) -> dict[str, Ragged[np.ndarray]]:
    """Map a shard. Its boundaries are checked on first use, so that opening a corpus is quick."""
    shard = shards[index]
    if index not in checked:
        with printable_errors():
            check_boundaries(shard.splits, shard.ids.length)
        checked.add(index)
    fields, splits = {"ids": shard.ids, "assistant_mask": shard.mask}, map_array(shard.splits)
    return {name: Ragged(map_array(array), splits) for name, array in fields.items() if array}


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
