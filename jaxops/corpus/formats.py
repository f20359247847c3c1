"""`RecordReader`: the records of a file in any format, and the document that each one holds."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal

from jaxops.corpus import json_records
from jaxops.corpus.csv_records import csv_rows
from jaxops.corpus.parquet_records import open_parquet, parquet_rows
from jaxops.corpus.records import (
    HAS_NUL,
    BadRecordError,
    Content,
    Record,
    Run,
    one_by_one,
    undecodable,
)
from jaxops.corpus.streams import (
    UNDECODED,
    BlockParser,
    DamagedFileError,
    parse_text_block,
    read_lines,
)
from jaxops.text.load.reading import Json

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]
Unit = Literal["line", "paragraph", "file"]

_LONE_SURROGATE = "the text has an escape such as \\ud83d that is only half of a character"


@dataclasses.dataclass(frozen=True)
class RecordReader:
    """Reads the records of files. Its fields are arguments of `tokenize_files`."""

    field: str
    unit: Unit
    max_document_bytes: int
    encoding: str | None = None
    quoting: bool = True
    chat: bool = False

    @property
    def _record_limit(self) -> int:
        """An escape takes up to six characters for a byte, and a record may have other fields."""
        return 6 * self.max_document_bytes + (1 << 20)

    def records(self, file: IO[bytes], format: Format) -> Iterator[Record]:
        """Each record on its own. Blank lines are not records."""
        return one_by_one(self.runs(file, format, 0)[0])

    def runs(
        self, file: IO[bytes], format: Format, skip: int
    ) -> tuple[Iterator[Record | Run], int]:
        """Records and runs of them, and how many were skipped: only Parquet can `skip` unread."""
        if format == "parquet":
            return parquet_rows(file, self.field, self.chat, skip, self.max_document_bytes), skip
        has_runs = not self.chat and (format == "text" or json_records.has_arrow())
        parse = functools.partial(self._parse_block, format) if has_runs else None
        return self._text_records(file, format, parse), 0

    def count(self, path: Path, format: Format) -> int:
        """The number of records, found with as little parsing as the format allows."""
        with path.open("rb") as file:
            if format == "parquet":
                return open_parquet(file, self.field, self.chat).metadata.num_rows
            return sum(1 for _ in self._text_records(file, format))

    def _parse_block(self, format: Format, block: bytes) -> Run | None:
        if format == "text":
            run = parse_text_block(block)
        else:
            run = json_records.parse_jsonl_block(block, self.field)
        is_good = run and run.documents.lengths.max(initial=0) <= self.max_document_bytes
        return run if is_good else None

    def _text_records(
        self, file: IO[bytes], format: Format, parse_block: BlockParser | None = None
    ) -> Iterator[Record | Run]:
        if format == "json":
            return json_records.json_items(file, self.encoding, self._record_limit)
        if format in ("csv", "tsv"):
            return csv_rows(file, self.field, self.encoding, self.quoting, self._record_limit)
        limit = self.max_document_bytes + 1 if format == "text" else self._record_limit
        if format == "text" and self.unit != "line":
            lines = one_by_one(_numbered_lines(file, self.encoding, limit, None))
            return _join_lines(
                lines, self.max_document_bytes, by_paragraph=self.unit == "paragraph"
            )
        records = _numbered_lines(file, self.encoding, limit, parse_block)
        return (each for each in records if isinstance(each, Run) or not _is_blank(each[1]))

    def document(self, content: Content, format: Format) -> bytes:
        """A record's text as valid UTF-8; with `chat`, the JSON of `[messages, tools]`."""
        if not isinstance(content, bytes):
            try:
                content = self._text(content, format).encode()
            except UnicodeEncodeError:
                raise BadRecordError(_LONE_SURROGATE) from None
        if len(content) > self.max_document_bytes:
            raise BadRecordError(self._too_long(f"{len(content):,}"))
        return content

    def _text(self, content: str | dict[str, Json] | BadRecordError | None, format: Format) -> str:
        if isinstance(content, str):
            if "\0" in content:
                raise BadRecordError(HAS_NUL)
            if UNDECODED in content:
                raise undecodable(self.encoding)
            if format == "text":
                return content if self.unit == "file" else content.removesuffix("\n")
            content = json_records.parse_line(content)
        if content is None:
            raise BadRecordError(self._too_long("more"))
        if isinstance(content, BadRecordError):
            raise content
        if self.field not in content:
            is_chat = not self.chat and isinstance(content.get("messages"), list)
            fix = "; for conversations, pass --chat" if is_chat else ""
            raise BadRecordError(
                f"there is no field {self.field!r}, only {list(content)!s:.200}{fix}"
            )
        if self.chat:
            return self._conversation(content)
        if not isinstance(text := content[self.field], str):
            raise BadRecordError(f"{self.field!r} must be a string, found {_describe(text)}")
        return text

    def _conversation(self, record: dict[str, Json]) -> str:
        if not isinstance(messages := record[self.field], list):
            found = _describe(messages)
            raise BadRecordError(f"{self.field!r} must be a list of messages, found {found}")
        tools = record.get("tools")
        try:
            if tools and isinstance(tools, str):  # As Parquet often holds schemas that differ.
                tools = json.loads(tools)
            conversation = json.dumps(
                [messages, tools or None], ensure_ascii=False, default=_as_text
            )
        except (ValueError, RecursionError) as error:
            raise BadRecordError(f"the messages or the 'tools' are not JSON ({error})") from None
        if tools and not isinstance(tools, list):
            raise BadRecordError(f"'tools' must be a list, found {_describe(tools)}")
        return conversation

    def _too_long(self, size: str) -> str:
        limit = self.max_document_bytes
        return f"a document may have {limit:,} bytes (--max-document-bytes), and this has {size}"


def _as_text(value: object) -> str:
    """A value that Parquet has and JSON lacks, such as a message's timestamp."""
    return value.decode() if isinstance(value, bytes) else str(value)


def _describe(value: Json) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return json.dumps(value, default=str)[:40]


def _is_blank(line: Content) -> bool:
    return isinstance(line, str) and (not line or line.isspace())


def _numbered_lines(
    file: IO[bytes], encoding: str | None, limit: int, parse_block: BlockParser | None
) -> Iterator[Record | Run]:
    number = 0
    try:
        for line in read_lines(file, encoding, limit, parse_block):
            number += line.lines if isinstance(line, Run) else 1
            yield line if isinstance(line, Run) else (number, line)
    except DamagedFileError as error:
        # Lines are read ahead, so the damage may be further on.
        raise ValueError(f"{file.name}, at or after line {number + 1}: {error}") from None


def _join_lines(lines: Iterator[Record], limit: int, *, by_paragraph: bool) -> Iterator[Record]:
    """Paragraphs, or the whole file as one record. No more than `limit` characters are held."""
    for is_gap, group in itertools.groupby(lines, lambda each: by_paragraph and _is_blank(each[1])):
        if is_gap:
            continue
        first, size, held = 0, 0, []
        for number, line in group:
            first = first or number
            size += len(line) if isinstance(line, str) else limit + 2
            if size <= limit + 1:
                held.append(str(line))
        yield first, "".join(held) if size <= limit + 1 else None
