"""The input files: dividing them among processes, and reading their documents in batches."""

import dataclasses
import functools
import hashlib
import itertools
import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from jaxops.batching import Ragged
from jaxops.corpus.detection import check_not_empty, detect_format
from jaxops.corpus.formats import Format, RecordReader
from jaxops.corpus.messages import printable
from jaxops.corpus.records import BadRecordError, Record, Run, one_by_one, sliced
from jaxops.text.host.texts import Utf8, from_bytes, size_of

# Bytes counted for each document beside its text, so that a batch of tiny ones is bounded too.
_DOCUMENT_OVERHEAD = 16
_RUNS_PER_BATCH = 16  # A run is cut to this fraction of a batch, which it may overfill.
# A bad record is a stray if it is the only one, or one in twenty, among this many on either side.
_NEIGHBOURS = 100
_RECORDS_PER_STRAY = 20


class Cursor(NamedTuple):
    """Where to resume: the index of a file, and how many of its records have been read."""

    file: int
    records: int


@dataclasses.dataclass(frozen=True)
class Input:
    """An input file. `share` is the range of its bytes that is assigned to this process."""

    path: Path
    size: int
    modified: int
    share: range
    format: Format | None  # None if this process does not read the file.

    def describe(self) -> dict[str, str | int | None]:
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
    """Documents in order, the bad records among them, and the progress after them."""

    texts: list[bytes | Utf8] = dataclasses.field(default_factory=list)
    skipped: list[Mapping[str, object]] = dataclasses.field(default_factory=list)
    cursor: Cursor = Cursor(0, 0)  # noqa: RUF009
    bytes_read: int = 0
    # A conversation may yet be rejected, so each has its file, its number there, and how many of
    # `skipped` came before it.
    places: list[tuple[Input, int, int]] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def blocks(self) -> list[Utf8]:
        """The texts of a finished batch, with those that came one by one joined."""
        groups = itertools.groupby(self.texts, lambda text: isinstance(text, bytes))
        listed: Iterator[tuple[bool, list[Any]]] = ((key, list(group)) for key, group in groups)
        return [
            block
            for are_single, group in listed
            for block in ([from_bytes(group)] if are_single else group)
        ]

    @property
    def documents(self) -> list[bytes]:
        return [row.tobytes() for block in self.blocks for row in block]


def find_inputs(
    files: Sequence[str | os.PathLike[str]],
    shard: tuple[int, int],
    reader: RecordReader,
    format: Format | None,
    *,
    is_begun: bool = False,
    is_resumed: bool = False,
) -> list[Input]:
    """The files, each with this process's share of it.

    Process `i` of `n` gets the `i`th of `n` equal ranges of all the files' bytes, end to end. So
    the parts, in order, hold the documents of an unsharded run, and no process opens a file outside
    its range.

    Args:
        is_begun: some process has accepted the empty files, so the others must finish with them.
        is_resumed: this process has stored tokens, so it must finish with all of its own files.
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
        if not is_begun:
            check_not_empty(path)
        share = range(max(start, 0), min(stop, status.st_size))
        own_format = detect_format(path, format, reader, is_resumed=is_resumed) if share else None
        inputs.append(Input(path, status.st_size, status.st_mtime_ns, share, own_format))
        start, stop = start - status.st_size, stop - status.st_size
    return inputs


def read_batches(
    inputs: list[Input], reader: RecordReader, cursor: Cursor, batch_bytes: int, skip_bad: bool
) -> Generator[Batch, None, None]:
    """This process's documents from `cursor` on. There is always a last batch, even if empty."""
    batch, memory = Batch(), 0
    earlier_bytes = sum(len(each.share) for each in inputs[: cursor.file])
    for index, source in enumerate(inputs[cursor.file :], cursor.file):
        if (format := source.format) is None:
            continue
        first, stop = _own_records(source, format, reader)
        first = max(first, cursor.records) if index == cursor.file else first
        records_read, skipped = first, 0
        with source.path.open("rb") as file:
            records, passed = reader.runs(file, format, first)
            own = first - passed, None if stop is None else stop - passed
            for record in sliced(records, *own, batch_bytes // _RUNS_PER_BATCH):
                if isinstance(record, Ragged):
                    batch.texts.append(record)
                    count, size = len(record), size_of(record)
                else:
                    count, (number, content) = 1, record
                    try:
                        batch.texts.append(text := reader.document(content, format))
                        size = len(text)
                        if reader.chat:
                            batch.places.append((source, number, len(batch.skipped)))
                    except BadRecordError as problem:
                        if not skip_bad:
                            near = _neighbours(inputs, index, reader, records_read, records)
                            raise bad_record_error(source, number, problem, *near) from None
                        skipped += 1
                        batch.skipped.append(skipped_entry(source, number, problem))
                        size = 1 << 9  # About what the entry takes in memory.
                records_read += count
                memory += size + count * _DOCUMENT_OVERHEAD
                if memory >= batch_bytes:
                    source.check_unchanged()
                    # A stream that has reached the end has closed the file.
                    offset = min(source.size if file.closed else file.tell(), source.share.stop)
                    batch.cursor = Cursor(index, records_read)
                    batch.bytes_read = earlier_bytes + len(range(source.share.start, offset))
                    yield batch
                    batch, memory = Batch(), 0
        source.check_unchanged()
        if skipped > max(1, (records_read - first) / 2):
            warnings.warn(
                f"{printable(source.path)}: {skipped:,} of {records_read - first:,} records were "
                "skipped. Check --field, --format and --encoding.",
                stacklevel=2,
            )
        earlier_bytes += len(source.share)
    batch.cursor, batch.bytes_read = Cursor(len(inputs), 0), earlier_bytes
    yield batch


def _neighbours(
    inputs: list[Input],
    index: int,
    reader: RecordReader,
    earlier: int,
    later: Iterator[Record | Run],
) -> tuple[int, Iterator[bool]]:
    """`bad_record_error`'s last arguments, given the other records of the file `inputs[index]`."""
    format = inputs[index].format
    assert format is not None
    documents = _next_documents(one_by_one(later), format, reader)
    if format == "text" and reader.unit == "file":  # A record a file.
        earlier, documents = index, _starts(inputs[index + 1 :], reader)
    return earlier, (each is not None for each in documents)


def first_documents(
    inputs: list[Input], reader: RecordReader, size: int, skip_bad: bool
) -> tuple[list[str], int]:
    """About `size` bytes of documents from the starts of the files, and the number skipped."""
    documents: list[str] = []
    skipped, room = 0, size
    for index, source in enumerate(sorted(inputs, key=lambda each: each.size)):
        if room > 0:  # What the small files leave of their shares goes to the larger ones.
            share = -(-room // (len(inputs) - index))
            with closing(read_batches([source], reader, Cursor(0, 0), share, skip_bad)) as batches:
                batch = next(batches)
            documents += map(bytes.decode, batch.documents)
            skipped += len(batch.skipped)
            room -= sum(map(size_of, batch.blocks))
    return documents, skipped


def _own_records(source: Input, format: Format, reader: RecordReader) -> tuple[int, int | None]:
    """The range of records to read: the same fraction of them as `share` is of the bytes.

    Cutting at byte offsets instead would not work for compressed files or for Parquet.
    """
    if len(source.share) == source.size:
        return 0, None
    count = reader.count(source.path, format)
    return count * source.share.start // source.size, count * source.share.stop // source.size


def some_documents(inputs: list[Input], reader: RecordReader, format: Format | None) -> list[bytes]:
    """A few of the good records near the files' starts, even in the files of other processes."""
    detected = (
        dataclasses.replace(each, format=each.format or detect_format(each.path, format, reader))
        for each in inputs
        if each.size
    )
    good = (each for each in _starts(detected, reader) if each is not None)
    return list(itertools.islice(good, _NEIGHBOURS if reader.chat else 1))


def _starts(inputs: Iterable[Input], reader: RecordReader) -> Iterator[bytes | None]:
    for source in inputs:
        if (format := source.format) is not None:
            with source.path.open("rb") as file:
                yield from _next_documents(reader.records(file, format), format, reader)


def _next_documents(
    records: Iterator[Record], format: Format, reader: RecordReader
) -> Iterator[bytes | None]:
    """Those of the next few records, with None for a bad one."""
    for _, content in itertools.islice(records, _NEIGHBOURS):
        try:
            yield reader.document(content, format)
        except BadRecordError:
            yield None


def skipped_entry(source: Input, number: int, problem: object) -> Mapping[str, object]:
    return {"file": str(source.path), "line": number, "reason": str(problem)}


def bad_record_error(
    source: Input, number: int, problem: object, earlier: int, later: Iterator[bool]
) -> ValueError:
    """Skipping is advised only for a stray: of a file in another form it would leave little.

    Args:
        earlier: how many good records came before this one.
        later: whether each of those after it is good.
    """
    around = [True] * min(earlier, _NEIGHBOURS) + [False, *itertools.islice(later, _NEIGHBOURS)]
    bad = around.count(False)
    if any(around) and bad <= max(1, len(around) // _RECORDS_PER_STRAY):
        advice = "With --skip-bad it is listed and left out."
    elif len(around) == 1:
        advice = "No good record is near it."
    else:
        advice = f"{bad} of the {len(around)} records here are bad, so it is not a stray one."
    counted = {"parquet": "row", "json": "item"}.get(source.format or "", "line")
    return ValueError(f"{source.path}, {counted} {number}: {problem}. {advice}")
