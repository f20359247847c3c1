"""CSV and TSV: one column of a table whose header names it."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from jaxops.corpus import streams
from jaxops.corpus.records import HAS_NUL, BadRecordError, Record, undecodable
from jaxops.corpus.streams import UNDECODED, DamagedFileError
from jaxops.text.load.reading import one_line

_SEPARATORS = ",\t;|^~:\x01\x1f"
_NO_SEPARATOR = "\udcfe"  # No text holds a lone surrogate.
_MOST_LINES_TO_HEADER = 20


class _Header(NamedTuple):
    line: int
    names: list[str]
    column: int
    dialect: dict[str, Any]  # Keywords of `csv.reader`.


def csv_rows(
    file: IO[bytes], field: str, encoding: str | None, quoting: bool, limit: int
) -> Iterator[Record]:
    """The rows below the header, each with the number of its first line.

    Wrong quoting is an error of the file, not of a record: it hides where the rows end.
    """
    # This limit is the whole process's, and 128 KiB by default. It is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), limit))
    number = 1
    try:
        with streams.open_text(file, encoding, "") as text:
            lines = map(_whole, streams.bounded_lines(text, limit))
            if (header := _find_header(lines, field, quoting)) is None:
                return
            rows, number = csv.reader(lines, strict=True, **header.dialect), header.line + 1
            for row in rows:
                # Tables that were joined with `cat` repeat their header.
                is_header = len(row) > 1 and list(map(str.strip, row)) == header.names
                if any(map(str.strip, row)) and not is_header:
                    yield number, _cell(row, header, field, encoding)
                number = header.line + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{file.name}, line {number}: a quoted cell is broken or cut short ({one_line(error)})."
            " If quotation marks are ordinary characters in this table, pass --no-quoting."
        ) from None
    except DamagedFileError as error:
        raise ValueError(f"{file.name}, line {number}: {error}") from None


def _whole(line: str | None) -> str:
    if line is None:
        raise DamagedFileError("the row is far over --max-document-bytes")
    return line


def _find_header(lines: Iterator[str], field: str, quoting: bool) -> _Header | None:
    """Read up to the header; None if the file is blank.

    The separator is the one that makes `field` a column.
    """
    above: list[str] = []
    for line in itertools.islice(lines, _MOST_LINES_TO_HEADER):
        for separator in (*_SEPARATORS, _NO_SEPARATOR):
            dialect = {
                "delimiter": separator,
                "quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
                "skipinitialspace": 0 < line.count(separator) == line.count(f"{separator} "),
            }
            names = _cells(line, dialect)
            columns = _columns_named(field, names)
            # In a table of one column, commas and tabs are part of the text.
            if not columns or (len(names) == 1 and separator != _NO_SEPARATOR):
                continue
            if all(_is_title(each, line, dialect) for each in above if each.strip()):
                if len(columns) > 1:
                    raise DamagedFileError(f"the header has several columns named {field!r}")
                return _Header(len(above) + 1, names, columns[0], dialect)
        above.append(line)
    first = next(filter(None, map(str.strip, itertools.chain(above, lines))), None)
    if first is None:
        return None
    found = undecodable(None) if UNDECODED in first or "\0" in first else repr(first[:200])
    raise DamagedFileError(
        f"the header must have a column named {field!r} (--field), but is {one_line(found)}"
    )


def _is_title(line: str, header: str, dialect: dict[str, Any]) -> bool:
    """Whether `line` may be passed over above `header`.

    If a table lacks the column, a row of its data may still spell the name. That row is prose, with
    spaces after its separators, or has one cell, or has a separator in common with those above it.
    """
    if dialect["skipinitialspace"] or dialect["delimiter"] == _NO_SEPARATOR:
        return False
    return not any(
        each in header and sum(map(bool, _cells(line, dialect | {"delimiter": each}))) > 1
        for each in _SEPARATORS
    )


def _columns_named(field: str, names: list[str]) -> list[int]:
    """Spreadsheets and databases change the case of names, so that counts only to break a tie."""
    alike = [index for index, name in enumerate(names) if name.casefold() == field.casefold()]
    return [index for index in alike if names[index] == field] or alike


def _cells(line: str, dialect: dict[str, Any]) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], **dialect), [])]


def _cell(
    row: list[str], header: _Header, field: str, encoding: str | None
) -> dict[str, str] | BadRecordError:
    names = header.names
    # Any other count of cells means that a separator or a line break is not quoted, and so that
    # the text may be cut or in another column. Separators at the end of a line do not count.
    if len(row) != len(names) and any(map(str.strip, row[len(names) :] + names[len(row) :])):
        return BadRecordError(f"the row has {len(row)} cells, but the header has {len(names)}")
    if any("\0" in cell for cell in row):
        return BadRecordError(HAS_NUL)
    if not (cell := row[header.column]):  # A table has no other way to write a missing value.
        return BadRecordError(f"{field!r} is empty")
    return undecodable(encoding) if UNDECODED in cell else {field: cell}
