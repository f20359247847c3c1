"""`pack` and `unpack`: several sequences to a row, so that little of a batch is padding."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxops.batching.arguments import check_count, generator_for
from jaxops.batching.packing.placement import (
    Overflow,
    PackingStrategy,
    Pieces,
    check_options,
    count_up,
    kept_lengths,
    plan,
)
from jaxops.batching.padding import round_up
from jaxops.batching.ragged import Fields, Ragged, Sequences, as_given, run_indices

# Rows are filled this many tokens at a time: few enough that the indices stay in the CPU's cache.
_BLOCK_TOKENS = 1 << 15


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """Several sequences to a row.

    It is a pytree of its first three attributes, so a jitted function that takes it compiles once
    a shape. The others have one item for each entry of `unpack`. They stay on the host, and are
    None in a copy that JAX has made.

    Attributes:
        values: `[rows, length, ...]`, or a dict of such arrays.
        segment_ids: int32 `[rows, length]`. They count from 1 in each row, and padding is 0.
        positions: int32 `[rows, length]`. They count from 0 in each segment, and padding is 0.
        truncated: bool `[entries]`: the sequence was cut.
        sources: int64 `[entries, 2]`: the sequence's index in the input, and the offset in it at
            which the entry begins. Only `pack_stream` gives offsets other than 0.
    """

    values: Any
    segment_ids: Any
    positions: Any
    truncated: Any = None
    sources: Any = None
    _pieces: Pieces | None = dataclasses.field(default=None, repr=False)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        names = "values", "segment_ids", "positions"
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Packed":
        return cls(*children)


def unpack(packed: Packed, outputs: Any) -> list[Any]:
    """Each sequence's part of `outputs`, in the order in which the sequences were given.

    Args:
        packed: what `pack` or `pack_stream` gave.
        outputs: `[rows, length, ...]`, such as a model's result, or a pytree of such arrays.

    Returns:
        For each sequence a NumPy array `[its length, ...]`, or a pytree of them. The pieces of a
        sequence that `pack` split are joined again.
    """
    if not isinstance(packed, Packed):
        raise TypeError(f"packed must come from pack, but it is a {type(packed).__name__}")
    if (pieces := packed._pieces) is None:
        raise ValueError(
            "packed has been through jit, device_put or tree.map, which keep its rows only. "
            "Pass the one that pack returned."
        )
    shape = packed.segment_ids.shape
    tokens = run_indices(pieces.rows * shape[1] + _columns(pieces, shape[0]), pieces.sizes)
    first_pieces = np.searchsorted(pieces.sequences, np.arange(len(packed.sources) + 1))
    row_splits = np.concatenate([[0], pieces.sizes.cumsum()])[first_pieces]

    def take_apart(output: Any) -> Ragged:
        if isinstance(output, jax.core.Tracer):
            raise TypeError("outputs is traced, but unpack gives many shapes: call it outside jit")
        array = np.asarray(output)
        if array.shape[:2] != shape:
            raise ValueError(
                f"outputs must begin with the axes [rows, length] = {list(shape)}, but one has "
                f"shape {list(array.shape)}"
            )
        return Ragged(array.reshape(shape[0] * shape[1], *array.shape[2:])[tokens], row_splits)

    leaves, structure = jax.tree.flatten(outputs)
    if not leaves:
        raise ValueError(f"outputs must hold an array, but it is {outputs!r}")
    entries = zip(*map(take_apart, leaves), strict=True)
    return [jax.tree.unflatten(structure, entry) for entry in entries]


def fill_rows(
    values: dict[Any, np.ndarray],
    fills: dict[Any, np.ndarray],
    starts: np.ndarray,
    pieces: Pieces,
    shape: tuple[int, int],
) -> tuple[Any, np.ndarray, np.ndarray]:
    """Packed values, segment ids and positions. Piece `i` is read from `starts[i]` of `values`."""
    rows, length = shape
    slots, row_splits = _reading_order(pieces, rows)
    sizes, origins = np.empty_like(pieces.sizes), np.empty_like(starts)
    sizes[slots], origins[slots] = pieces.sizes, starts

    packed = {key: np.empty(shape + flat.shape[1:], flat.dtype) for key, flat in values.items()}
    segment_ids, positions = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    step = max(_BLOCK_TOKENS // length, 1)
    for first in range(0, rows, step):
        block, splits = slice(first, first + step), row_splits[first : first + step + 1]
        own = slice(splits[0], splits[-1])
        ends = np.concatenate([[0], sizes[own].cumsum()])
        is_token = np.arange(length) < np.diff(ends[splits - splits[0]])[:, None]
        within = count_up(sizes[own])
        positions[block][is_token] = within
        segment_ids[block][is_token] = np.repeat(count_up(np.diff(splits)) + 1, sizes[own])
        sources = np.repeat(origins[own], sizes[own]) + within
        for key, flat in values.items():
            packed[key][block] = fills[key]
            packed[key][block][is_token] = flat.take(sources, axis=0)
    return as_given(packed), segment_ids, positions


def _reading_order(pieces: Pieces, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's place, counting row by row from the left, and where each row's places begin."""
    row_splits = np.concatenate([[0], np.bincount(pieces.rows, minlength=rows).cumsum()])
    return row_splits[pieces.rows] + pieces.ranks, row_splits


def _columns(pieces: Pieces, rows: int) -> np.ndarray:
    """Where in its row each piece begins."""
    slots, row_splits = _reading_order(pieces, rows)
    tokens_before = np.zeros(len(slots) + 1, np.int64)
    tokens_before[slots + 1] = pieces.sizes
    tokens_before = tokens_before.cumsum()
    return tokens_before[slots] - tokens_before[row_splits[pieces.rows]]


def pack(
    sequences: Sequences,
    length: int,
    *,
    strategy: PackingStrategy = "best_fit",
    overflow: Overflow = "error",
    rows_multiple_of: int = 1,
    seed: int | None = None,
    value: Any = 0,
) -> Packed:
    """Pack sequences into NumPy rows of `length`. Call it outside `jit`.

    >>> packed = pack([[1], [2, 3], [4, 5, 6]], 4)
    >>> packed.values.tolist(), packed.segment_ids.tolist()
    ([[4, 5, 6, 1], [2, 3, 0, 0]], [[1, 1, 1, 2], [1, 1, 0, 0]])

    Args:
        sequences: a list of arrays `[length, ...]`, a `Ragged`, or a dict of those that line up.
        length: of a row.
        strategy: `"best_fit"` keeps sequences whole. `"concat"` lays them end to end in order and
            cuts wherever a row ends, so only the last row has padding.
        overflow: what to do with a sequence longer than a row: refuse it, `"split"` it into
            segments, or `"truncate"` and flag it. `"concat"` splits unless asked to truncate.
        rows_multiple_of: add rows of padding, at the end, up to a multiple of this.
        seed: shuffles the rows. Without it, best fit puts the longest sequences first.
        value: what to pad with. A dict gives one for each field it names; the others get 0.
    """
    length = check_count("length", length)
    check_count("rows_multiple_of", rows_multiple_of)
    check_options(strategy, overflow)
    generator = generator_for(seed)
    fields = Fields.read(sequences)
    fills = fields.fills(value)

    kept = kept_lengths(fields.lengths, length, strategy, overflow)
    pieces = plan(kept, length, strategy)
    if generator:
        pieces = pieces._replace(rows=generator.permutation(pieces.row_count)[pieces.rows])
    starts = fields.starts[pieces.sequences] + pieces.offsets
    shape = round_up(pieces.row_count, rows_multiple_of), length
    return Packed(
        *fill_rows(fields.values, fills, starts, pieces, shape),
        truncated=kept < fields.lengths,
        sources=np.column_stack([np.arange(len(kept)), np.zeros_like(kept)]),
        _pieces=pieces,
    )
