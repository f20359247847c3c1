"""One column of a Parquet file, a few rows at a time."""

import os
from collections.abc import Iterator
from typing import IO, Any

from jaxops.corpus.streams import import_extra
from jaxops.text.load.messages import one_line

_MAGIC = b"PAR1"
_BATCH_ROWS = 128  # Documents can be large, and a row group can be the whole file.


def has_magic(file: IO[bytes]) -> bool:
    file.seek(0)
    if file.read(4) != _MAGIC:
        return False
    file.seek(-4, os.SEEK_END)
    return file.read(4) == _MAGIC


def open_table(file: IO[bytes], field: str) -> Any:
    """A `pyarrow.parquet.ParquetFile` in which `field` is a column of text."""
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
    if str(kind).removeprefix("large_").removesuffix("_view") not in ("string", "binary"):
        raise ValueError(
            f"{file.name}: the column {field!r} must hold strings, but holds {one_line(kind)}"
        )
    return table


def rows(file: IO[bytes], field: str, skip: int) -> Iterator[tuple[int, bytes | None]]:
    """The number and the value of each row after the first `skip`."""
    table = open_table(file, field)
    arrow = import_extra("pyarrow", "parquet", file.name)
    number = 0
    try:
        for group in range(table.num_row_groups):
            stop = number + table.metadata.row_group(group).num_rows
            if stop <= max(skip, number):
                number = stop
                continue
            for batch in table.iter_batches(_BATCH_ROWS, [group], [field], use_threads=False):
                # As bytes, so that invalid UTF-8 spoils one row only.
                for value in batch.column(0).cast(arrow.large_binary()).to_pylist():
                    number += 1
                    if number > skip:
                        yield number, value
            if number != stop:  # Arrow passes over a page whose header is damaged.
                raise arrow.ArrowInvalid(f"its row group should end at row {stop}")
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        cause = one_line(error)
        raise ValueError(f"{file.name}, row {number + 1}: the data is corrupt ({cause})") from None
