"""`pack_stream`: packing an iterable of any size, a buffer at a time."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxops.batching.arguments import check_count, generator_for
from jaxops.batching.packing.api import Packed, fill_rows
from jaxops.batching.packing.placement import (
    Overflow,
    PackingStrategy,
    Pieces,
    check_options,
    kept_lengths,
    plan,
)
from jaxops.batching.ragged import (
    UNNAMED,
    Fields,
    as_row,
    concatenated,
    iterates_over_fields,
    kind_of,
    run_indices,
)

# The emptiest rows of a buffer wait for sequences to fill them. More fills better; less is faster.
_WAITING_SHARE = 0.25


def pack_stream(
    sequences: Iterable[Any],
    length: int,
    *,
    rows: int,
    strategy: PackingStrategy = "best_fit",
    overflow: Overflow = "error",
    buffer_rows: int = 1024,
    seed: int | None = None,
    value: Any = 0,
) -> Iterator[Packed]:
    """Pack an iterable, which may be endless, into batches of `[rows, length]`.

    The last batch is filled up with rows of padding. The pieces of a sequence may be in different
    batches, so `unpack` gives one entry a segment, and `Packed.sources` says where each is from.
    An empty sequence has no segment.

    Args:
        sequences: yields arrays `[length, ...]`, or dicts of arrays that line up.
        length: of a row.
        rows: of a batch.
        buffer_rows: how many rows' worth of tokens to hold, and at least two batches. A larger
            buffer fills rows better, and lets `seed` shuffle them further.

    The other arguments are those of `pack`.
    """
    length, rows = check_count("length", length), check_count("rows", rows)
    capacity = max(check_count("buffer_rows", buffer_rows), 2 * rows) * length
    check_options(strategy, overflow)
    generator = generator_for(seed)
    if not _is_a_stream(sequences):
        raise TypeError(
            "sequences must yield arrays, or a dict of arrays for each sequence, but it is a "
            f"{kind_of(sequences)}"
        )

    def batches() -> Iterator[Packed]:
        reader, buffer = _Reader(iter(sequences)), None
        while not reader.is_done:
            first = reader.count
            if fresh := reader.read(capacity - (buffer.tokens if buffer else 0)):
                kept = kept_lengths(fresh.lengths, length, strategy, overflow, first)
                arrivals = _Buffer.of(fresh, kept, first)
                buffer = buffer.joined(arrivals) if buffer else arrivals
            if buffer is None:
                return
            fills = buffer.fields.fills(value)
            pieces = plan(buffer.fields.lengths, length, strategy)
            ready = np.arange(pieces.row_count) if reader.is_done else _fullest(pieces, rows)
            ready = generator.permutation(ready) if generator else ready
            places = np.full(pieces.row_count, -1)  # Rows that wait are in batch -1.
            places[ready] = np.arange(len(ready))
            batch_of, row_of = np.divmod(places[pieces.rows], rows)
            pieces = pieces._replace(rows=row_of)
            waiting, *leaving = _indices_by_label(batch_of + 1)
            starts = buffer.fields.starts[pieces.sequences] + pieces.offsets
            for own in leaving:
                yield buffer.packed(pieces.select(own), starts[own], fills, (rows, length))
            buffer = buffer.only(pieces.select(waiting), starts[waiting])

    return batches()  # Not a generator itself, so that bad arguments fail at the call.


def _is_a_stream(sequences: Any) -> bool:
    """Some datasets can only be indexed, which is enough for `iter`."""
    if isinstance(sequences, Mapping | str | bytes) or iterates_over_fields(sequences):
        return False
    if kind_of(sequences) == "scalar":
        return False
    return hasattr(sequences, "__iter__") or hasattr(sequences, "__getitem__")


def _fullest(pieces: Pieces, rows: int) -> np.ndarray:
    """The rows that leave now, in order: whole batches of them."""
    count = int(pieces.row_count * (1 - _WAITING_SHARE)) // rows * rows
    return np.sort(np.argsort(-np.bincount(pieces.rows, pieces.sizes), kind="stable")[:count])


def _indices_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """For each label from 0 up, where it occurs."""
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])


class _Reader:
    """Takes sequences from an iterator, and checks that they all have the same fields."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator
        self.count = 0
        self.is_done = False
        self.keys: list[Any] | None = None

    def read(self, tokens: int) -> Fields | None:
        """The next sequences, up to the one that makes `tokens`; None if there are none."""
        first = self.count
        columns: dict[Any, list[np.ndarray]] = {}
        while tokens > 0:
            try:
                item = next(self.iterator)
            except StopIteration:
                self.is_done = True
                break
            for key, row in self._rows(item).items():
                columns.setdefault(key, []).append(row)
            tokens -= max(len(row), 1)  # Empty sequences take memory too.
            self.count += 1
        return Fields.read(columns, first) if columns else None

    def _rows(self, item: Any) -> dict[Any, np.ndarray]:
        fields = item if isinstance(item, Mapping) else {UNNAMED: item}
        if not fields:
            raise ValueError(f"sequences[{self.count}] is a dict with no fields")
        self.keys = self.keys or list(fields)
        if fields.keys() != set(self.keys):
            own, usual = (
                [key for key in keys if key is not UNNAMED] for keys in (fields, self.keys)
            )
            raise ValueError(
                f"sequences must all be arrays, or all dicts with the same fields, but sequence "
                f"{self.count} has the fields {own} and the first has {usual}"
            )
        # Copied, because a source may fill the same array again for its next sequence.
        return {key: as_row(fields[key], "sequences", self.count, key).copy() for key in self.keys}


@dataclasses.dataclass(frozen=True)
class _Buffer:
    """Sequences, or what is left of them, with `Packed.truncated` and `.sources` for each."""

    fields: Fields
    truncated: np.ndarray
    sources: np.ndarray

    @classmethod
    def of(cls, fields: Fields, kept: np.ndarray, first: int) -> "_Buffer":
        truncated = kept < fields.lengths
        sources = np.column_stack([first + np.arange(len(kept)), np.zeros_like(kept)])
        return cls(_runs_of(fields, fields.starts, kept), truncated, sources)

    @property
    def tokens(self) -> int:
        return int(self.fields.lengths.sum())

    def joined(self, later: "_Buffer") -> "_Buffer":
        if not (self.tokens and later.tokens):  # With no tokens, its dtype means nothing.
            return self if self.tokens else later
        values = {}
        for key, earlier in self.fields.values.items():
            if (shape := later.fields.values[key].shape[1:]) != earlier.shape[1:]:
                raise ValueError(
                    f"sequences may differ in the first axis only, but from sequence "
                    f"{later.sources[0, 0]} on the others are {shape}, not {earlier.shape[1:]}"
                )
            values[key] = concatenated([earlier, later.fields.values[key]], key)
        return _Buffer(
            Fields(values, np.concatenate([self.fields.lengths, later.fields.lengths])),
            np.concatenate([self.truncated, later.truncated]),
            np.concatenate([self.sources, later.sources]),
        )

    def only(self, pieces: Pieces, starts: np.ndarray) -> "_Buffer":
        """The buffer in which each of `pieces` is a sequence."""
        return _Buffer(_runs_of(self.fields, starts, pieces.sizes), *self._origins(pieces))

    def packed(
        self, pieces: Pieces, starts: np.ndarray, fills: dict[Any, Any], shape: tuple[int, int]
    ) -> Packed:
        return Packed(
            *fill_rows(self.fields.values, fills, starts, pieces, shape),
            *self._origins(pieces),
            _pieces=pieces._replace(sequences=np.arange(len(starts))),
        )

    def _origins(self, pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
        sources = self.sources[pieces.sequences]
        sources[:, 1] += pieces.offsets
        return self.truncated[pieces.sequences], sources


def _runs_of(fields: Fields, starts: np.ndarray, sizes: np.ndarray) -> Fields:
    tokens = run_indices(starts, sizes)
    return Fields({key: values[tokens] for key, values in fields.values.items()}, sizes)
