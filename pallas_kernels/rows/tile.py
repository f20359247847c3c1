"""Tiles of rows in registers: their loads, stores and sums.

Mosaic has no masked loads, so at a ragged edge the last load is moved back to end at the edge, and
overlaps the one before. The repeated elements change no maximum, and store the same value twice.
Only sums must leave them out.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import Frame, Ref, columns_of, row_layout, store
from pallas_kernels.rows.plan import END_COLUMNS, Columns, RowConfig, shifted_pitch

Index = int | jax.Array


@dataclass(frozen=True)
class Span:
    """A range of columns. If it overlaps other spans, sums count only the columns in `counted`."""

    start: Index
    width: int
    counted: tuple[Index, Index] | None = None


@dataclass(frozen=True)
class Rows:
    """`count` rows from `start`, at index `group` on the leading axes of an array of `shape`."""

    shape: tuple[int, ...]
    group: tuple[jax.Array, ...]
    start: jax.Array
    count: int

    def first_aligned_column(self, vector: int) -> jax.Array:
        """The first column of the first row whose flat index is a multiple of `vector`."""
        offset = jnp.int32(0)
        for index, size in zip((*self.group, self.start), self.shape[:-1], strict=True):
            offset = offset * size + index
        return (-offset * self.shape[-1]) & (vector - 1)


@dataclass(frozen=True)
class Tile:
    """Some spans of some rows, side by side as one `[rows, columns]` value.

    Attributes:
        shift: what to add to a column, to find it aligned in an operand's shifted copies.
    """

    rows: Rows
    spans: tuple[Span, ...]
    layout: Any
    shift: Index = 0

    @functools.cached_property
    def frame(self) -> Frame:
        return Frame((self.rows.count, sum(span.width for span in self.spans)), self.layout)

    def load(self, ref: Ref) -> jax.Array:
        """This tile of an operand, broadcast in registers along the axes that it lacks."""
        *group_sizes, height, length = ref.shape
        group = [i if size > 1 else 0 for i, size in zip(self.rows.group, group_sizes, strict=True)]
        has_rows, has_columns = height == self.rows.shape[-2], length >= self.rows.shape[-1]
        shift = self.shift if length > self.rows.shape[-1] else 0
        rows = pl.ds(self.rows.start, self.rows.count) if has_rows else 0
        if not has_columns:
            if not has_rows or self.rows.count == 1:
                return self.frame.full(ref[*group, self.rows.start if has_rows else 0, 0])
            return self.per_row(self.frame.load_vector(ref.at[*group, rows, 0], axis=0))

        def load_span(span: Span) -> jax.Array:
            frame = self._frame_of(span)
            window = ref.at[*group, rows, pl.ds(span.start + shift, span.width)]
            if has_rows:
                return frame.load(window)
            return frame.spread(frame.load_vector(window, axis=1), axis=1)

        return _concatenate([load_span(span) for span in self.spans])

    def store(self, ref: Ref, value: jax.Array) -> None:
        rows = pl.ds(self.rows.start, self.rows.count)
        for span, part in self._split(value):
            store(ref.at[*self.rows.group, rows, pl.ds(span.start, span.width)], part)

    def column_indices(self) -> jax.Array:
        return _concatenate([self._column_indices(span) for span in self.spans])

    def per_row(self, values: jax.Array) -> jax.Array:
        """Broadcast `[rows]` over the columns."""
        return self.frame.spread(values, axis=0)

    def sum(self, value: jax.Array) -> jax.Array:
        """`[rows, columns]` to `[rows]`, leaving out the columns that another span counts."""
        parts = []
        for span, part in self._split(value):
            if span.counted is not None:
                columns = self._column_indices(span)
                part = jnp.where(
                    (columns >= span.counted[0]) & (columns < span.counted[1]), part, 0.0
                )
            parts.append(part)
        return _concatenate(parts).sum(axis=1)

    def _frame_of(self, span: Span) -> Frame:
        return Frame((self.rows.count, span.width), self.layout)

    def _column_indices(self, span: Span) -> jax.Array:
        return self._frame_of(span).iota(axis=1) + span.start

    def _split(self, value: jax.Array) -> list[tuple[Span, jax.Array]]:
        parts, start = [], 0
        for span in self.spans:
            parts.append((span, columns_of(value, start, span.width)))
            start += span.width
        return parts


def _concatenate(parts: list[jax.Array]) -> jax.Array:
    return lax.concatenate(parts, dimension=1)


def chunk_tile(rows: Rows, config: RowConfig, index: Index) -> Tile:
    start = _origin(rows, config) + index * config.chunk
    return _vector_tile(rows, config, Span(start, config.chunk))


def resident_tiles(rows: Rows, config: RowConfig) -> list[Tile]:
    """The columns outside the chunks: the rest of the row, and its two ends if it is unaligned."""
    length = rows.shape[-1]
    columns = Columns.of(length, config)
    origin = _origin(rows, config)
    start = origin + columns.chunks * config.chunk
    stop = start + columns.rest
    ragged = columns.rest % config.stride

    spans = [Span(start, columns.rest - ragged)]
    if ragged:
        spans.append(Span(stop - config.stride, config.stride, counted=(stop - ragged, stop)))
    tiles = [_vector_tile(rows, config, *spans)]
    if columns.has_ends:
        head = Span(0, END_COLUMNS, counted=(0, origin))
        tail = Span(length - END_COLUMNS, END_COLUMNS, counted=(stop, length))
        tiles.append(Tile(rows, (head, tail), row_layout(1, END_COLUMNS, 1)))
    return tiles


def _origin(rows: Rows, config: RowConfig) -> Index:
    return rows.first_aligned_column(config.vector) if rows.shape[-1] % config.vector else 0


def _vector_tile(rows: Rows, config: RowConfig, *spans: Span) -> Tile:
    shift = _origin(rows, config) * shifted_pitch(rows.shape[-1], config.vector)
    return Tile(rows, spans, row_layout(rows.count, config.threads_per_row, config.vector), shift)
