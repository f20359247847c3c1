"""The input files, the share of them that is one process's, and its documents in batches."""

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxops.corpus.formats import BadRecordError, Format, Reading

# A document costs this much memory beside its bytes, so a batch of tiny ones must end too.
_DOCUMENT_OVERHEAD = 16


class Cursor(NamedTuple):
    """Where reading goes on: the index of a file, and how many of its records are behind."""

    file: int
    records: int


@dataclasses.dataclass(frozen=True)
class Input:
    """A file, of whose `size` bytes this process has the range `share`."""

    path: Path
    size: int
    modified: int
    share: range
    format: Format | None  # None if the file is left to others.

    def describe(self) -> dict[str, Any]:
        """Its entry in the manifest. Paths and times are left out: a copy is the same input."""
        digest = None
        if self.format is not None:
            with self.path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {"name": self.path.name, "bytes": self.size, "format": self.format, "sha256": digest}

    def check_unchanged(self) -> None:
        status = self.path.stat()
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise ValueError(f"{self.path} changed while it was being read")


@dataclasses.dataclass
class Batch:
    """Documents in order, the bad records among them, and how far reading has then come."""

    texts: list[bytes] = dataclasses.field(default_factory=list)
    skipped: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    cursor: Cursor = Cursor(0, 0)  # noqa: RUF009
    bytes_read: int = 0


def find_inputs(
    files: Sequence[str | os.PathLike[str]],
    shard: tuple[int, int],
    reading: Reading,
    format: Format | None,
) -> list[Input]:
    """Process `i` of `n` has the `i`th of `n` equal ranges of all files' bytes, end to end.

    So the parts, in order, hold the documents of an unsharded run, and no process opens a file
    outside its range.
    """
    paths = [Path(file) for file in files]
    statuses = [path.stat() for path in paths]
    total = sum(status.st_size for status in statuses)
    start, stop = (total * index // shard[1] for index in (shard[0], shard[0] + 1))
    inputs = []
    for path, status in zip(paths, statuses, strict=True):
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Name its files, as in {path / '*.jsonl'}")
        if not path.is_file():
            raise ValueError(f"{path} is a pipe or a device, which cannot be read again to resume")
        share = range(max(start, 0), min(stop, status.st_size))
        own_format = reading.detect(path, format) if share else None
        inputs.append(Input(path, status.st_size, status.st_mtime_ns, share, own_format))
        start, stop = start - status.st_size, stop - status.st_size
    return inputs


def read_batches(
    inputs: list[Input], reading: Reading, cursor: Cursor, batch_bytes: int, skip_bad: bool
) -> Generator[Batch, None, None]:
    """This process's documents from `cursor` on. The last batch, perhaps empty, is at the end."""
    batch, weight = Batch(), 0
    behind = sum(len(each.share) for each in inputs[: cursor.file])
    for index, source in enumerate(inputs[cursor.file :], cursor.file):
        if (format := source.format) is None:
            continue
        first, stop = _own_records(source, format, reading)
        first = max(first, cursor.records) if index == cursor.file else first
        with source.path.open("rb") as file:
            records = reading.records(file, format, first)
            own = itertools.islice(records, None if stop is None else stop - first)
            for passed, (number, content) in enumerate(own, first + 1):
                try:
                    batch.texts.append(text := reading.document(content, format))
                    size = len(text)
                except BadRecordError as problem:
                    if not skip_bad:
                        raise _stopped(source, number, problem) from None
                    entry = {"file": str(source.path), "line": number, "reason": str(problem)}
                    batch.skipped.append(entry)
                    size = 1 << 9  # About what the entry takes in memory.
                weight += size + _DOCUMENT_OVERHEAD
                if weight >= batch_bytes:
                    source.check_unchanged()
                    # A reader that has reached the end has closed the file.
                    offset = min(source.size if file.closed else file.tell(), source.share.stop)
                    batch.cursor = Cursor(index, passed)
                    batch.bytes_read = behind + len(range(source.share.start, offset))
                    yield batch
                    batch, weight = Batch(), 0
        source.check_unchanged()
        behind += len(source.share)
    batch.cursor, batch.bytes_read = Cursor(len(inputs), 0), behind
    yield batch


def _own_records(source: Input, format: Format, reading: Reading) -> tuple[int, int | None]:
    """A share of a file's bytes means that share of its records, which suits every format."""
    if len(source.share) == source.size:
        return 0, None
    count = reading.count(source.path, format)
    return count * source.share.start // source.size, count * source.share.stop // source.size


def _stopped(source: Input, number: int, problem: Exception) -> ValueError:
    place = f"{source.path}, {'row' if source.format == 'parquet' else 'line'} {number}"
    return ValueError(f"{place}: {problem}. With --skip-bad it is listed and left out.")
