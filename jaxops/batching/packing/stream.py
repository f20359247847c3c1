"""`pack_stream`: packing an iterable of any size, a buffer at a time."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxops import _checks
from jaxops.batching import ragged
from jaxops.batching.packing import placement
from jaxops.batching.packing.api import Packed, fill_rows
from jaxops.batching.packing.placement import Overflow, PackingStrategy, Pieces
from jaxops.batching.padding import random_generator
from jaxops.batching.ragged import UNNAMED, FieldArrays, Fields, PadValue

_NAME = "pack_stream"

# The emptiest rows of a buffer are held back and packed again with the next sequences. A larger
# fraction gives fuller rows, and a smaller one is faster.
_HELD_BACK_FRACTION = 0.25


@overload
def pack_stream(
    sequences: Iterable[Mapping[str, ArrayLike]],
    length: int,
    *,
    rows: int,
    strategy: PackingStrategy = ...,
    overflow: Overflow = ...,
    buffer_rows: int = ...,
    seed: int | None = ...,
    value: PadValue = ...,
) -> Iterator[Packed[dict[str, np.ndarray]]]: ...
@overload
def pack_stream(
    sequences: Iterable[ArrayLike],
    length: int,
    *,
    rows: int,
    strategy: PackingStrategy = ...,
    overflow: Overflow = ...,
    buffer_rows: int = ...,
    seed: int | None = ...,
    value: PadValue = ...,
) -> Iterator[Packed[np.ndarray]]: ...
def pack_stream(
    sequences: Iterable[ArrayLike | Mapping[str, ArrayLike]],
    length: int,
    *,
    rows: int,
    strategy: PackingStrategy = "best_fit",
    overflow: Overflow = "error",
    buffer_rows: int = 1024,
    seed: int | None = None,
    value: PadValue = 0,
) -> Iterator[Packed]:
    """Pack an iterable, which may be endless, into batches of `[rows, length]`.

    The last batch is completed with rows of padding. The pieces of a sequence may be in different
    batches, so `unpack` gives one entry per segment, and `Packed.sources` says where each is from.
    An empty sequence has no segment.

    Args:
        sequences: yields arrays `[length, ...]`, or dicts of arrays with matching lengths.
        length: the length of a row.
        rows: the number of rows in a batch.
        buffer_rows: how many rows' worth of tokens to buffer; at least two batches are. A larger
            buffer gives fuller rows, and lets `seed` shuffle them further.

    The other arguments are those of `pack`.
    """
    length = _checks.integer(_NAME, "length", length, least=1)
    rows = _checks.integer(_NAME, "rows", rows, least=1)
    capacity = max(_checks.integer(_NAME, "buffer_rows", buffer_rows, least=1), 2 * rows) * length
    placement.check_options(_NAME, strategy, overflow)
    generator = random_generator(_NAME, seed)
    if not _is_stream(sequences):
        found = f"is a {ragged.type_name(sequences)}"
        rule = "yield arrays, or a dict of arrays for each sequence"
        raise TypeError(_checks.message(_NAME, "sequences", found, rule))

    def batches() -> Iterator[Packed]:
        reader, buffer = _Reader(iter(sequences)), None
        while not reader.is_done:
            first = reader.count
            if new := reader.read(capacity - (buffer.tokens if buffer else 0)):
                kept = placement.kept_lengths(_NAME, new.lengths, length, strategy, overflow, first)
                new_buffer = _Buffer.of(new, kept, first)
                buffer = buffer.extended(new_buffer) if buffer else new_buffer
            if buffer is None:
                return
            pad_values = buffer.fields.pad_values(_NAME, value)
            pieces = placement.place(buffer.fields.lengths, length, strategy)
            ready = np.arange(pieces.row_count) if reader.is_done else _fullest_rows(pieces, rows)
            ready = generator.permutation(ready) if generator else ready
            output_rows = np.full(pieces.row_count, -1)  # Rows that are held back are in batch -1.
            output_rows[ready] = np.arange(len(ready))
            batch_of_piece, row_of_piece = np.divmod(output_rows[pieces.rows], rows)
            pieces = pieces._replace(rows=row_of_piece)
            held_back, *by_batch = _indices_by_label(batch_of_piece + 1)
            starts = buffer.fields.starts[pieces.sequences] + pieces.offsets
            for each in by_batch:
                yield buffer.packed(pieces.select(each), starts[each], pad_values, (rows, length))
            buffer = buffer.keeping(pieces.select(held_back), starts[held_back])

    return batches()  # Not a generator itself, so that bad arguments fail at the call.


def _is_stream(sequences: object) -> bool:
    if isinstance(sequences, Mapping | str | bytes) or ragged.iterates_over_fields(sequences):
        return False
    # Some datasets can only be indexed, which is enough for `iter`.
    is_iterable = hasattr(sequences, "__iter__") or hasattr(sequences, "__getitem__")
    return is_iterable and ragged.type_name(sequences) != "scalar"


def _fullest_rows(pieces: Pieces, batch_rows: int) -> np.ndarray:
    """The sorted indices of the rows to yield now, which make a whole number of batches."""
    count = int(pieces.row_count * (1 - _HELD_BACK_FRACTION)) // batch_rows * batch_rows
    return np.sort(np.argsort(-np.bincount(pieces.rows, pieces.sizes), kind="stable")[:count])


def _indices_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """For each label from 0 up, the indices at which it occurs."""
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])


class _Reader:
    """Takes sequences from an iterator, and checks that they all have the same fields."""

    def __init__(self, iterator: Iterator[object]) -> None:
        self.iterator = iterator
        self.count = 0
        self.is_done = False
        self.keys: list[Hashable] | None = None

    def read(self, tokens: int) -> Fields | None:
        """The next sequences, until they have at least `tokens` tokens; None if there are none."""
        first = self.count
        columns: dict[Hashable, list[np.ndarray]] = {}
        while tokens > 0:
            try:
                item = next(self.iterator)
            except StopIteration:
                self.is_done = True
                break
            for key, sequence in self._fields_of(item).items():
                columns.setdefault(key, []).append(sequence)
            tokens -= max(len(sequence), 1)  # Empty sequences take memory too.
            self.count += 1
        return Fields.read(_NAME, columns, first) if columns else None

    def _fields_of(self, item: object) -> FieldArrays:
        fields: Mapping[Any, object] = item if isinstance(item, Mapping) else {UNNAMED: item}
        if not fields:
            raise ragged.no_fields_error(_NAME, f"sequences[{self.count}]")
        self.keys = self.keys or list(fields)
        if fields.keys() != set(self.keys):
            own, expected = (
                [key for key in keys if key is not UNNAMED] for keys in (fields, self.keys)
            )
            found, rule = f"has the fields {own}", f"have those of the first sequence, {expected}"
            fix = "Yield only arrays, or only dicts with the same keys."
            raise ValueError(_checks.message(_NAME, f"sequences[{self.count}]", found, rule, fix))
        # Copied, because a source may reuse the same array for its next sequence.
        return {
            key: ragged.as_sequence(_NAME, fields[key], "sequences", self.count, key).copy()
            for key in self.keys
        }


@dataclasses.dataclass(frozen=True)
class _Buffer:
    """Sequences and leftover pieces still to pack, with `Packed.truncated` and `.sources`."""

    fields: Fields
    truncated: np.ndarray
    sources: np.ndarray

    @classmethod
    def of(cls, fields: Fields, kept: np.ndarray, first: int) -> "_Buffer":
        """New sequences, truncated to the lengths `kept` and numbered from `first`."""
        truncated = kept < fields.lengths
        sources = np.column_stack([first + np.arange(len(kept)), np.zeros_like(kept)])
        return cls(_gather(fields, fields.starts, kept), truncated, sources)

    @property
    def tokens(self) -> int:
        return int(self.fields.lengths.sum())

    def extended(self, later: "_Buffer") -> "_Buffer":
        if not (
            self.tokens and later.tokens
        ):  # An empty buffer's dtype must not promote the other.
            return self if self.tokens else later
        values = {}
        for key, earlier in self.fields.values.items():
            if (shape := later.fields.values[key].shape[1:]) != earlier.shape[1:]:
                found = f"has trailing axes {shape} from sequence {later.sources[0, 0]} on"
                rule = f"differ in the first axis only, and earlier ones had {earlier.shape[1:]}"
                raise ValueError(_checks.message(_NAME, ragged.field_name(key), found, rule))
            values[key] = ragged.concatenate(_NAME, key, [earlier, later.fields.values[key]])
        return _Buffer(
            Fields(values, np.concatenate([self.fields.lengths, later.fields.lengths])),
            np.concatenate([self.truncated, later.truncated]),
            np.concatenate([self.sources, later.sources]),
        )

    def keeping(self, pieces: Pieces, starts: np.ndarray) -> "_Buffer":
        """A buffer of only these pieces, each of which becomes a sequence of its own."""
        return _Buffer(_gather(self.fields, starts, pieces.sizes), *self._origins(pieces))

    def packed(
        self, pieces: Pieces, starts: np.ndarray, pad_values: FieldArrays, shape: tuple[int, int]
    ) -> Packed:
        return Packed(
            *fill_rows(self.fields.values, pad_values, starts, pieces, shape),
            *self._origins(pieces),
            _pieces=pieces._replace(sequences=np.arange(len(starts))),
        )

    def _origins(self, pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
        """`truncated`, `[pieces]`, and `sources`, `[pieces, 2]`."""
        sources = self.sources[pieces.sequences]
        sources[:, 1] += pieces.offsets
        return self.truncated[pieces.sequences], sources


def _gather(fields: Fields, starts: np.ndarray, sizes: np.ndarray) -> Fields:
    """The slices `start : start + size` of every field, as new sequences."""
    tokens = ragged.run_indices(starts, sizes)
    return Fields({key: values[tokens] for key, values in fields.values.items()}, sizes)
