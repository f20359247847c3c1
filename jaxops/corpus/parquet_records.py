"""Parquet: one column of text, or of conversations and their tools."""

import os
from collections.abc import Iterator
from typing import IO, Any

from jaxops.corpus.records import BadRecordError, Content, Record, Run
from jaxops.corpus.streams import import_extra
from jaxops.text.host.texts import from_arrow
from jaxops.text.load.reading import Json, one_line

_MAGIC = b"PAR1"
# Arrow reads by rows, whose sizes are not known beforehand. This is about the least that hides the
# cost of a call, so a run of rows that are far above the average still makes a small batch.
_BATCH_BYTES = 1 << 17
_MOST_BATCH_ROWS = 128


def is_parquet(file: IO[bytes]) -> bool:
    file.seek(0)
    if file.read(4) != _MAGIC:
        return False
    file.seek(-4, os.SEEK_END)
    return file.read(4) == _MAGIC


def open_parquet(file: IO[bytes], field: str, chat: bool) -> Any:
    """A `pyarrow.parquet.ParquetFile` in which `field` is a column of text, or of conversations."""
    arrow = import_extra("pyarrow", "parquet", file.name)
    parquet = import_extra("pyarrow.parquet", "parquet", file.name)
    try:
        table = parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        schema = table.schema_arrow
        names = schema.names
        sizes = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{file.name} is not a whole Parquet file: {one_line(error)}") from None
    if sum(sizes) != table.metadata.num_rows or min(sizes, default=0) < 0:
        raise ValueError(f"{file.name} is corrupt: its row groups do not add up to its rows")
    if not table.metadata.num_rows:
        return table
    if names.count(field) != 1:
        raise ValueError(
            f"{file.name} must have one column named {field!r} (--field), but has {one_line(names)}"
        )
    kind = schema.field(field).type
    kind = kind.value_type if arrow.types.is_dictionary(kind) else kind
    is_text = str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary")
    is_chat = hasattr(kind, "value_type") and arrow.types.is_struct(kind.value_type)
    if not (is_chat if chat else is_text):
        wanted = "lists of messages" if chat else "strings"
        fix = ". For conversations, pass --chat." if is_chat else ""
        raise ValueError(
            f"{file.name}: the column {field!r} must hold {wanted}, but holds {one_line(kind)}{fix}"
        )
    return table


def parquet_rows(
    file: IO[bytes], field: str, chat: bool, skip: int, limit: int
) -> Iterator[Record | Run]:
    """The rows after the first `skip`. No document in a run has more than `limit` bytes."""
    table = open_parquet(file, field, chat)
    arrow = import_extra("pyarrow", "parquet", file.name)
    columns = [field, "tools"] if chat and "tools" in table.schema_arrow.names else [field]
    number = 0
    try:
        for group in range(table.num_row_groups):
            stop = number + table.metadata.row_group(group).num_rows
            if stop <= max(skip, number):
                number = stop
                continue
            for batch in bounded_batches(table, group, columns):
                if not chat and number >= skip and (run := _as_run(batch.column(0), arrow, limit)):
                    number += run.lines
                    yield run
                    continue
                contents = _conversations(batch) if chat else _texts(batch, field, arrow)
                for content in contents:
                    number += 1
                    if number > skip:
                        yield number, content
            if number != stop:  # Arrow silently skips a page whose header is damaged.
                raise arrow.ArrowInvalid(f"its row group should end at row {stop}")
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        cause = one_line(error)
        raise ValueError(f"{file.name}, row {number + 1}: the data is corrupt ({cause})") from None


def bounded_batches(table: Any, group: int, columns: list[str]) -> Iterator[Any]:
    """A row group in batches of about `_BATCH_BYTES`, or of one row if that is larger.

    The stored size gives the average row. It counts a repeated value only once, so the batches
    also start at one row, and grow only while they stay small.
    """
    if hasattr(table.schema_arrow.field(columns[0]).type, "index_type"):
        # Each batch of a categorical column has a copy of all its values, however few its rows.
        yield from table.iter_batches(_MOST_BATCH_ROWS, [group], columns, use_threads=False)
        return
    metadata = table.metadata.row_group(group)
    chunks = map(metadata.column, range(metadata.num_columns))
    stored = sum(
        chunk.total_uncompressed_size
        for chunk in chunks
        if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns)
    )
    most = min(_BATCH_BYTES * metadata.num_rows // max(stored, 1), _MOST_BATCH_ROWS)
    for batch in table.iter_batches(1, [group], columns, use_threads=False):
        size = batch.get_total_buffer_size()
        fitting = _BATCH_BYTES * batch.num_rows // max(size, 1)
        table.reader.set_batch_size(max(min(4 * batch.num_rows, fitting, most), 1))
        yield batch


def _as_run(column: Any, arrow: Any, limit: int) -> Run | None:
    """None if any row is bad, or if copying out a categorical's values could take much memory."""
    if column.null_count or not len(column) or arrow.types.is_dictionary(column.type):
        return None
    try:  # Only a cast from bytes checks that they are UTF-8.
        documents = from_arrow(column.cast(arrow.large_binary()).cast(arrow.large_string()))
    except arrow.ArrowInvalid:
        return None
    return Run(documents, len(column)) if documents.lengths.max() <= limit else None


def _texts(batch: Any, field: str, arrow: Any) -> Iterator[Content]:
    # As bytes, so that invalid UTF-8 spoils one row only.
    column, binary = batch.column(0), arrow.large_binary()
    if arrow.types.is_dictionary(column.type):  # One at a time, since a large value may repeat.
        known, indices = column.dictionary.cast(binary), column.indices.to_pylist()
        values = (None if index is None else known[index].as_py() for index in indices)
    else:
        values = column.cast(binary).to_pylist()
    for value in values:
        if value is None:
            value = BadRecordError(f"{field!r} is null")
        elif not value.isascii():
            try:
                value.decode()
            except UnicodeDecodeError:
                value = BadRecordError("invalid UTF-8")
        yield value


def _conversations(batch: Any) -> Iterator[Content]:
    for row in batch.to_pylist():
        yield {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Json) -> Json:
    """Parquet gives each message and tool the fields of all others, as nulls.

    A template would print them, or take `"tool_calls": None` for a call. A message keeps its
    `content`, which is null beside a call in JSON too.
    """
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: _without_nulls(item)
        for name, item in value.items()
        if item is not None or (name == "content" and "role" in value)
    }
