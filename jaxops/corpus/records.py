"""What the readers of all formats yield.

A file is read as records: lines, paragraphs, items or rows. Each record gives one document or is a
bad record, which the caller may skip.
"""

from jaxops.text.load.reading import Json


class BadRecordError(Exception):
    """One record is unusable, and the message says why. Those after it can still be read."""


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
