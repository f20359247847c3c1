"""What the readers of all formats yield.

A file is read as records: lines, paragraphs, items or rows. Each record gives one document or is a
bad record, which the caller may skip. Where a reader can tell that many records in a row are good,
it yields them as one `Run`, with no Python object for each.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxops.text.host.texts import Utf8, rows_of, rows_within
from jaxops.text.load.reading import Json


class BadRecordError(Exception):
    """One record is unusable, and the message says why. Those after it can still be read."""


class Run(NamedTuple):
    """The documents of consecutive good records."""

    documents: Utf8
    lines: int  # How many lines or rows they took, with any blank ones.


# A record's content is one of these:
# - a string, for lines that are still to be parsed;
# - bytes, for the document itself;
# - a dict, for the fields of an object or a row;
# - the error, if the reader has already found it bad;
# - None, if it is too long to hold in memory.
Content = str | bytes | dict[str, Json] | BadRecordError | None
Record = tuple[int, Content]  # With the number of its first line, its item or its row, from 1.

HAS_NUL = "it holds NUL bytes, like a binary file or UTF-16 with no BOM (--encoding)"


def undecodable(encoding: str | None) -> BadRecordError:
    name = encoding or "UTF-8"
    return BadRecordError(f"invalid {name}; if the file has another encoding, pass --encoding")


def one_by_one(records: Iterable[Record | Run]) -> Iterator[Record]:
    """A run's records get the number 0. Only those of bad records are ever shown."""
    for each in records:
        if isinstance(each, Run):
            yield from ((0, document.tobytes()) for document in each.documents)
        else:
            yield each


def sliced(
    records: Iterator[Record | Run], first: int, stop: int | None, run_bytes: int
) -> Iterator[Record | Utf8]:
    """`records[first:stop]`, counting those in runs, which come in pieces of about `run_bytes`."""
    index = 0
    while (stop is None or index < stop) and (record := next(records, None)) is not None:
        if isinstance(record, Run):
            rest = rows_of(
                record.documents, max(first - index, 0), None if stop is None else stop - index
            )
            while len(rest) > 0:
                count = max(rows_within(rest.row_splits, run_bytes), 1)
                yield rows_of(rest, 0, count)
                rest = rows_of(rest, count)
        elif index >= first:
            yield record
        index += len(record.documents) if isinstance(record, Run) else 1
