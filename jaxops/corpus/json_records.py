"""JSON: one object a line, blocks of such lines through Arrow, and arrays of any size."""

import importlib.util
import json
import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from jaxops.corpus import streams
from jaxops.corpus.records import BadRecordError, Record, Run, undecodable
from jaxops.corpus.streams import UNDECODED, DamagedFileError
from jaxops.text.host.texts import from_arrow
from jaxops.text.load.reading import Json, one_line

_TOO_COMPLEX = "JSON that is nested too deeply, or has a huge number"
_NOT_SPACE = re.compile("[^ \t\r\n\ufeff]")
_DECODER = json.JSONDecoder()
_NUMBER_TAIL = len("e+")  # A number that is cut off can parse as a shorter one, less this much.


def parse_line(line: str) -> dict[str, Json]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise BadRecordError(f"broken JSON ({cause}); expected one object a line") from None
    except (RecursionError, ValueError):
        raise BadRecordError(_TOO_COMPLEX) from None
    if not isinstance(record, dict):
        found = one_line(line.strip()[:40])
        raise BadRecordError(f"expected one JSON object a line, found {found}")
    return record


def json_items(file: IO[bytes], encoding: str | None, limit: int) -> Iterator[Record]:
    """The objects in a file's arrays, and any that stand outside an array, as `jq` prints them.

    Each is parsed by `json`, so a record means the same here as in JSONL. Streaming parsers that
    are built on YAJL refuse NaN in any field, and silently turn half of a character into "?".
    """
    number = 0
    try:
        with streams.open_text(file, encoding, None) as text:
            for number, (value, source) in enumerate(_Scanner(text, limit).items(), 1):
                if UNDECODED in source:
                    value = undecodable(encoding)
                elif not isinstance(value, dict):
                    value = BadRecordError(f"expected a JSON object, found {one_line(source[:40])}")
                yield number, value
    except DamagedFileError as error:
        raise ValueError(f"{file.name}, item {number + 1}: {error}") from None


class _Scanner:
    """Takes one value at a time from a stream, and holds little more than that value."""

    def __init__(self, text: IO[str], limit: int) -> None:
        self._text, self._limit = text, limit
        self._buffer, self._position = "", 0

    def items(self) -> Iterator[tuple[Json, str]]:
        """Each value with its source."""
        while self._peek():
            if not self._take("["):
                yield self._value()
            elif not self._take("]"):
                yield self._value()
                while self._take(","):
                    yield self._value()
                if not self._take("]"):
                    found = repr(self._peek()) if self._peek() else "the end of the file"
                    raise DamagedFileError(f"broken JSON (expected ',' or ']', found {found})")

    def _value(self) -> tuple[Json, str]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cause = f"broken JSON ({error.msg.removesuffix(' at').removesuffix(' starting')})"
                if len(self._buffer) - self._position > self._limit:
                    raise DamagedFileError(f"{cause}, or far over --max-document-bytes") from None
                if not self._read_more():
                    raise DamagedFileError(cause) from None
            except (RecursionError, ValueError):
                raise DamagedFileError(_TOO_COMPLEX) from None
            else:
                if len(self._buffer) - end > _NUMBER_TAIL or not self._read_more():
                    source, self._position = self._buffer[self._position : end], end
                    return value, source

    def _peek(self) -> str:
        """Move to the next character that is not whitespace, and return it; "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def _take(self, character: str) -> bool:
        is_next = self._peek() == character
        self._position += is_next
        return is_next

    def _read_more(self) -> bool:
        """Doubles what is held, so that parsing a long value again and again stays linear."""
        held = self._buffer[self._position :]
        if more := self._text.read(max(len(held), streams.BLOCK_BYTES)):
            self._buffer, self._position = held + more, 0
        return bool(more)


def has_arrow() -> bool:
    return importlib.util.find_spec("pyarrow") is not None


def parse_jsonl_block(block: bytes, field: str) -> Run | None:
    """The `field` of each line, as UTF-8, or None if any line is unusual and needs `json`.

    Arrow is several times as fast as `json`, and releases the GIL. But it ignores line breaks and
    cannot say which line is bad, so it gets only blocks in which every line is valid.
    """
    arrow, arrow_json = map(importlib.import_module, ("pyarrow", "pyarrow.json"))

    # If every line is in braces, no object can span lines. So if Arrow then finds as many rows as
    # there are lines, each line is one object.
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)
    if (data[starts] != ord("{")).any() or (data[ends - 1] != ord("}")).any():
        return None
    try:
        arrow.array([block], arrow.binary()).cast(arrow.string())  # Checks that it is UTF-8.
        column = arrow_json.read_json(
            arrow.BufferReader(block),
            arrow_json.ReadOptions(use_threads=False, block_size=len(block)),
            arrow_json.ParseOptions(
                arrow.schema({field: arrow.string()}), unexpected_field_behavior="ignore"
            ),
        ).column(0)
        column.validate(full=True)  # An escape may be half of a character.
    except (arrow.ArrowException, UnicodeError):
        return None
    if len(column) != len(ends) or column.null_count:
        return None
    return Run(
        from_arrow(column.combine_chunks() if column.num_chunks > 1 else column.chunk(0)), len(ends)
    )
