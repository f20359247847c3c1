"""Reading the caller's texts: lists, Arrow arrays, pandas and `datasets` columns, and `Ragged`.

All become a list of *blocks*. A block is either Python strings, which are encoded only when a chunk
needs them, or a `Ragged` of bytes, which shares the caller's memory and may not be valid UTF-8.
"""

import dataclasses
import importlib.util
import re
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import numpy as np

from jaxops import _checks
from jaxops.batching.ragged import Ragged, checked_ragged

T = TypeVar("T")
Utf8: TypeAlias = Ragged[np.ndarray]  # uint8 values. The rows need not start at the first of them.

_SMALL_ARRAY_ROWS = 64  # A column of Arrow arrays that average fewer rows is joined first.


class ArrowColumn(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Texts: TypeAlias = Iterable[str | bytes] | ArrowColumn | Ragged[Any]


@dataclasses.dataclass(frozen=True)
class Strings:
    """Python strings. `row_splits` counts characters, as that of a `Ragged` would count bytes."""

    strings: Sequence[str]
    row_splits: np.ndarray
    first: int = 0  # The index in `strings` of the first row.

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def encode(self) -> list[bytes]:
        return list(map(str.encode, self.strings[self.first : self.first + len(self)]))


Block = TypeVar("Block", bound=Strings | Utf8)
Blocks: TypeAlias = list[Strings | Utf8]


def rows_of(block: Block, first: int, stop: int | None = None) -> Block:
    """`block[first:stop]`, with no copy."""
    first = min(first, len(block))
    splits = block.row_splits[first : None if stop is None else max(stop, first) + 1]
    if isinstance(block, Strings):
        return cast(Block, Strings(block.strings, splits, block.first + first))
    return cast(Block, Ragged(block.values, splits))


def rows_within(splits: np.ndarray, room: int) -> int:
    """How many of the first rows fit in `room`, with a separator after each."""
    first, last = int(splits[0]), int(splits[-1])
    if last - first + len(splits) - 1 <= room:
        return len(splits) - 1
    limit = splits.dtype.type(min(first + room, last))  # Another dtype would convert the array.
    ends = splits[1 : min(int(splits.searchsorted(limit, "right")), room + 1)] - first
    return int((ends + np.arange(1, len(ends) + 1)).searchsorted(room, "right"))


def size_of(block: Strings | Utf8) -> int:
    """In characters for `Strings`, and otherwise in bytes."""
    return int(block.row_splits[-1]) - int(block.row_splits[0])


def bytes_of(block: Utf8) -> np.ndarray:
    return block.values[block.row_splits[0] : block.row_splits[-1]]


def from_list(strings: Sequence[str]) -> Strings:
    return Strings(strings, splits_of(strings))


def from_bytes(texts: Sequence[bytes]) -> Utf8:
    return Ragged(np.frombuffer(b"".join(texts), np.uint8), splits_of(texts))


def splits_of(texts: Sequence[str | bytes]) -> np.ndarray:
    splits = np.zeros(len(texts) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)), out=splits[1:])
    return splits


def from_arrow(array: Any) -> Utf8:
    """The memory of a `pyarrow` array of strings or bytes, large or not, that has no nulls."""
    _, offsets, data = array.buffers()
    dtype = np.dtype(np.int64 if str(array.type).startswith("large") else np.int32)
    splits = np.frombuffer(offsets, dtype, len(array) + 1, array.offset * dtype.itemsize)
    return Ragged(np.frombuffer(data or b"", np.uint8), splits)


def read_texts(function: str, name: str, texts: Texts) -> Blocks:
    """The argument `name` of `function`, as blocks that are not empty."""
    blocks: Blocks
    if isinstance(texts, Ragged):
        values, splits = checked_ragged(function, name, texts)
        if values.dtype != np.uint8 or values.ndim != 1:
            found, rule = f"has {values.dtype} values{list(values.shape)}", "hold bytes, as uint8"
            raise TypeError(_checks.message(function, name, found, rule))
        blocks = [Ragged(values, splits)]
    elif (column := _as_arrow(texts)) is not None:
        blocks = [*_arrow_blocks(function, name, column)]
    else:
        items = as_list(function, name, cast(Iterable[Any], texts), "strings")
        are_strings = set(map(type, items)) == {str}
        blocks = [from_list(items) if are_strings else from_bytes(to_utf8(function, name, items))]
    return [block for block in blocks if len(block)]


def _as_arrow(texts: Any) -> Any:
    """A `pyarrow.ChunkedArray` if the texts are stored as Arrow, and otherwise None."""
    if _is_instance(texts, "datasets.arrow_dataset", "Column"):
        # A transform may change the text, and only iterating applies it.
        is_plain = getattr(texts.source, "format", {}).get("type", "custom") != "custom"
        return texts.source.with_format("arrow")[texts.column_name] if is_plain else None
    if any(_is_instance(texts, "pandas", kind) for kind in ("Series", "Index")):
        texts = texts.array
    if _is_instance(texts, "pandas.arrays", "ArrowExtensionArray"):
        return texts.__arrow_array__()
    is_array = hasattr(texts, "__arrow_c_array__")
    if (is_array or hasattr(texts, "__arrow_c_stream__")) and importlib.util.find_spec("pyarrow"):
        arrow = importlib.import_module("pyarrow")
        return arrow.chunked_array([arrow.array(texts)] if is_array else texts)
    return None


def _is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: a class that was never imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _arrow_blocks(function: str, name: str, column: Any) -> list[Utf8]:
    arrow = importlib.import_module("pyarrow")
    if not len(column):
        return []
    binary, kind = arrow.large_binary(), column.type
    kind = (
        kind.value_type if arrow.types.is_dictionary(kind) else getattr(kind, "storage_type", kind)
    )
    if not re.fullmatch(
        r"(large_)?(string|binary)(_view)?|fixed_size_binary\[\d+\]|null", str(kind)
    ):
        fix = "Pass one of its columns." if arrow.types.is_struct(kind) else ""
        raise TypeError(_checks.message(function, name, f"holds {kind}", "hold strings", fix))
    is_fragmented = column.num_chunks > 1 + len(column) // _SMALL_ARRAY_ROWS
    if arrow.types.is_dictionary(column.type):  # A cast cannot decode one of views.
        decoded = [each.dictionary.cast(binary).take(each.indices) for each in column.chunks]
        column = arrow.chunked_array(decoded)
    elif is_fragmented or str(column.type).removeprefix("large_") not in ("string", "binary"):
        column = column.cast(kind).cast(binary)
    if column.null_count:
        row = column.is_null().to_numpy().argmax()
        fix = 'Drop the nulls, or fill them with "".'
        raise ValueError(_checks.message(function, f"{name}[{row}]", "is null", "be text", fix))
    arrays = [column.combine_chunks()] if is_fragmented else column.chunks
    return [from_arrow(array) for array in arrays if len(array)]


def encoded(function: str, name: str, blocks: Blocks) -> list[Utf8]:
    """The blocks of `read_texts`, all as bytes. An error says which string cannot be encoded."""
    return [
        from_bytes(to_utf8(function, name, each.strings)) if isinstance(each, Strings) else each
        for each in blocks
    ]


def read_words(function: str, name: str, rows: Any) -> list[list[bytes]]:
    """The argument `name` of `function`, which has a list of words for each row."""
    rows = rows if (column := _as_arrow(rows)) is None else column.to_pylist()
    listed = as_list(function, name, rows, "lists of words")
    return [to_utf8(function, f"{name}[{index}]", words) for index, words in enumerate(listed)]


def are_utf8(block: Utf8) -> bool:
    """Each text is valid if all are together, and none begins inside a character."""
    if (data := bytes_of(block).tobytes()).isascii():
        return True
    starts = block.row_splits[block.row_splits < block.row_splits[-1]]
    return is_utf8(data) and not (block.values[starts] & 0xC0 == 0x80).any()


def is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


def as_list(function: str, name: str, items: Iterable[T], of: str) -> list[T]:
    """`items` as a list. Refuses a string, which would be split, and a set, which has no order."""
    rule = f"be a list of {of}"
    if isinstance(items, str | bytes | bytearray):
        raise TypeError(_checks.message(function, name, "is one string", rule, f"Pass [{name}]."))
    if isinstance(items, Mapping | Set) or not isinstance(items, Iterable):
        raise TypeError(_checks.message(function, name, f"is of type {type(items).__name__}", rule))
    return items if isinstance(items, list) else list(items)


def to_utf8(function: str, name: str, strings: Iterable[str | bytes]) -> list[bytes]:
    """Encode each string. Bytes are passed through as they are."""
    items = as_list(function, name, strings, "strings")
    try:  # The fast path, which raises at any item that is not a string.
        return list(map(str.encode, items))  # type: ignore[arg-type]
    except (TypeError, UnicodeEncodeError):
        return [_encode(function, f"{name}[{index}]", item) for index, item in enumerate(items)]


def _encode(function: str, name: str, item: object) -> bytes:
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if not isinstance(item, str):
        found = f"is of type {type(item).__name__}"
        raise TypeError(_checks.message(function, name, found, "be str or bytes"))
    try:
        return item.encode()
    except UnicodeEncodeError as error:
        found = f"has a lone surrogate, U+{ord(item[error.start]):04X} at character {error.start}"
        fix = "Was it decoded with errors='surrogateescape'?"
        raise ValueError(_checks.message(function, name, found, "be valid Unicode", fix)) from None
