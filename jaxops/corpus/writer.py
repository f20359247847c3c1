"""Writing one part, so that a run that is killed at any moment can resume to the same bytes.

Files only ever grow, and the manifest says how much of each is saved. Where shards end depends on
the documents alone, never on batches or on when the manifest was saved.
"""

import contextlib
import json
import math
import os
import sys
import time
import zlib
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from jaxops.batching import Ragged
from jaxops.corpus.inputs import Batch, Cursor
from jaxops.corpus.storage import (
    MANIFEST,
    SKIPPED,
    SPLITS_DTYPE,
    GrowingArray,
    Manifest,
    check_boundaries,
    check_shards,
    shard_file,
)

SAVE_SECONDS = 5.0  # About the most work that a kill loses. Each save waits for the disk.


class Tokens(NamedTuple):
    """The ids of a batch's documents. Conversations also have a mask, with a value for each id."""

    ids: Ragged[np.ndarray]
    mask: np.ndarray | None = None

    def wrapped(self, begin_id: int | None, end_id: int | None) -> "Tokens":
        """With these tokens around each document, outside the mask."""
        values, splits, mask = self.ids.values, self.ids.row_splits, self.mask
        for token, edges in (begin_id, slice(None, -1)), (end_id, slice(1, None)):
            if token is not None:
                values = np.insert(values, splits[edges], token)
                mask = None if mask is None else np.insert(mask, splits[edges], False)
                splits = splits + np.arange(len(splits))
        return Tokens(Ragged(values, splits), mask)


class PartWriter:
    """Begins the part in `folder` that `wanted` describes, or resumes it."""

    def __init__(self, folder: Path, wanted: Manifest) -> None:
        self.folder = folder
        self._arrays: dict[str, GrowingArray] = {}  # The last shard's, by kind.
        self._saved_at = -math.inf
        folder.mkdir(parents=True, exist_ok=True)
        self._skipped = (folder / SKIPPED).open("ab")
        try:
            _lock(self._skipped, folder)
            self.manifest = self._load_to_resume(wanted) if (folder / MANIFEST).exists() else wanted
            if (resume := self.manifest.resume) is not None:
                self._drop_unsaved(resume["skipped_bytes"])
                self.manifest.save(folder)
        except BaseException:
            self.close()
            raise

    @property
    def cursor(self) -> Cursor | None:
        """Where to resume reading, or None if the part is complete."""
        resume = self.manifest.resume
        return None if resume is None else Cursor(resume["file"], resume["records"])

    def append(self, batch: Batch, tokens: Tokens) -> None:
        documents, mask = tokens
        splits, first = documents.row_splits, 0
        limit = self.manifest.settings["shard_tokens"]
        while first < len(documents):
            shard = self._shard_with_room(limit)
            # A shard ends with the document that brings it to the limit.
            ends = splits[first + 1 :] - splits[first] + shard["tokens"]
            ends = ends[: np.searchsorted(ends, limit) + 1]
            taken = slice(splits[first], splits[first + len(ends)])
            self._arrays["ids"].append(documents.values[taken])
            self._arrays["splits"].append(ends)
            if mask is not None:
                self._arrays["mask"].append(mask[taken])
            shard["documents"] += len(ends)
            shard["tokens"] = int(ends[-1])
            first += len(ends)

        self._skipped.writelines(json.dumps(entry).encode() + b"\n" for entry in batch.skipped)
        self.manifest.skipped += len(batch.skipped)
        self.manifest.resume = batch.cursor._asdict() | {"skipped_bytes": self._skipped.tell()}
        if batch.cursor.file == len(self.manifest.inputs):
            self.manifest.resume = None
        if self.manifest.resume is None or time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self._save()

    def abandon(self) -> None:
        """Let a later run start afresh, with other inputs or settings."""
        (self.folder / MANIFEST).unlink()

    def close(self) -> None:
        # All saved data is synced already, and a full disk must not hide the original error.
        for close in (*(array.close for array in self._arrays.values()), self._skipped.close):
            with contextlib.suppress(OSError):
                close()

    def _load_to_resume(self, wanted: Manifest) -> Manifest:
        stored = Manifest.load(self.folder)
        check_shards(self.folder, stored)
        if not stored.shards:
            return wanted  # It has no document to keep, so it must not block a corrected run.
        if stored.resume is not None and not stored.skipped:
            # Every document so far was within the old limit, so a higher one changes nothing.
            limits = (each.settings["max_document_bytes"] for each in (stored, wanted))
            stored.settings["max_document_bytes"] = max(limits)
        if difference := stored.difference(wanted):
            raise ValueError(
                f"cannot resume {self.folder}, which was begun in another way: now {difference}. "
                "Run it as before, or delete the folder or choose another to start again."
            )
        if stored.resume is not None:  # The last shard will be cut to size.
            last = stored.arrays(self.folder, len(stored.shards) - 1)
            check_boundaries(last["splits"], last["ids"].length)
        return stored

    def _drop_unsaved(self, skipped_bytes: int) -> None:
        if self._skipped.tell() < skipped_bytes:
            raise ValueError(f"{self.folder / SKIPPED} is damaged: it has been cut short")
        self._skipped.truncate(skipped_bytes)
        self._skipped.seek(skipped_bytes)
        count = len(self.manifest.shards)
        for kind in ("ids", "splits", "mask"):
            saved = {shard_file(self.folder, index, kind) for index in range(count)}
            for path in set(self.folder.glob(f"[0-9]*.{kind}.npy")) - saved:
                path.unlink()
        if count:
            self._open_last_shard()

    def _shard_with_room(self, limit: int) -> dict[str, int]:
        shards = self.manifest.shards
        if not shards or shards[-1]["tokens"] >= limit:
            self._sync_last_shard()
            for array in self._arrays.values():
                array.close()
            shards.append({"documents": 0, "tokens": 0})
            # A new file is lengthened with zeros, which gives the splits their first boundary.
            first_boundary = {"splits": zlib.crc32(bytes(SPLITS_DTYPE.itemsize))}
            self.manifest.checksums.append(dict.fromkeys(self.manifest.kinds, 0) | first_boundary)
            self._open_last_shard()
        return shards[-1]

    def _open_last_shard(self) -> None:
        self._arrays = {}
        for kind, array in self.manifest.arrays(self.folder, len(self.manifest.shards) - 1).items():
            self._arrays[kind] = GrowingArray(array)

    def _sync_last_shard(self) -> None:
        for kind, array in self._arrays.items():
            array.sync()
            if (checksums := self.manifest.checksums[-1]) and array.checksum is not None:
                checksums[kind] = array.checksum

    def _save(self) -> None:
        self._sync_last_shard()
        self._skipped.flush()
        os.fsync(self._skipped.fileno())
        self.manifest.save(self.folder)
        self._saved_at = time.monotonic()


def _lock(file: IO[bytes], folder: Path) -> None:
    """Refuse a second writer, if the file system has locks. The lock ends with the process."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"another process is writing {folder}. Give each its own --shard I/N."
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks.
    file.seek(0, os.SEEK_END)
