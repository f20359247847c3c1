"""`pack` and `unpack`: several sequences to a row, so that little of a batch is padding."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Generic, overload

import jax
import numpy as np

from jaxops import _checks
from jaxops._types import PyTree
from jaxops.batching.packing import placement
from jaxops.batching.packing.placement import Overflow, PackingStrategy, Pieces, aranges
from jaxops.batching.padding import Values, random_generator, round_up
from jaxops.batching.ragged import (
    Array,
    EitherArray,
    FieldArrays,
    Fields,
    PadValue,
    Ragged,
    Sequences,
    run_indices,
    unwrap_unnamed,
)

# Rows are filled this many tokens at a time: few enough that the indices stay in the CPU's cache.
_BLOCK_TOKENS = 1 << 15


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Packed(Generic[Values]):
    """Rows that each hold several sequences.

    It is a pytree of its first three attributes, so a jitted function that takes it compiles once
    per shape. The other two have one item for each entry that `unpack` returns. They stay on the
    host, and are None in a copy that JAX has made.

    Attributes:
        values: `[rows, length, ...]`, or a dict of such arrays.
        segment_ids: int32 `[rows, length]`. They count from 1 in each row, and padding is 0.
        positions: int32 `[rows, length]`. They count from 0 in each segment, and padding is 0.
        truncated: bool `[entries]`, true where the sequence was truncated.
        sources: int64 `[entries, 2]`: the sequence's index in the input, and the offset in it at
            which the entry begins. Only `pack_stream` gives offsets other than 0.
    """

    values: Values
    segment_ids: EitherArray
    positions: EitherArray
    truncated: np.ndarray | None = None
    sources: np.ndarray | None = None
    _pieces: Pieces | None = dataclasses.field(default=None, repr=False)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], None]:
        names = "values", "segment_ids", "positions"
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[PyTree]) -> "Packed":
        return cls(*children)


@overload
def pack(  # type: ignore[overload-overlap]
    sequences: Mapping[str, Sequences],
    length: int,
    *,
    strategy: PackingStrategy = ...,
    overflow: Overflow = ...,
    rows_multiple_of: int = ...,
    seed: int | None = ...,
    value: PadValue = ...,
) -> Packed[dict[str, np.ndarray]]: ...
@overload
def pack(
    sequences: Sequences,
    length: int,
    *,
    strategy: PackingStrategy = ...,
    overflow: Overflow = ...,
    rows_multiple_of: int = ...,
    seed: int | None = ...,
    value: PadValue = ...,
) -> Packed[np.ndarray]: ...
def pack(
    sequences: Sequences | Mapping[str, Sequences],
    length: int,
    *,
    strategy: PackingStrategy = "best_fit",
    overflow: Overflow = "error",
    rows_multiple_of: int = 1,
    seed: int | None = None,
    value: PadValue = 0,
) -> Packed:
    """Pack sequences into NumPy rows of `length`. Call it outside `jit`.

    >>> packed = pack([[1], [2, 3], [4, 5, 6]], 4)
    >>> packed.values.tolist(), packed.segment_ids.tolist()
    ([[4, 5, 6, 1], [2, 3, 0, 0]], [[1, 1, 1, 2], [1, 1, 0, 0]])

    Args:
        sequences: a list of arrays `[length, ...]`, a `Ragged`, or a dict of those with matching
            lengths.
        length: the length of a row.
        strategy: `"best_fit"` keeps sequences whole. `"concat"` concatenates them in order and
            splits wherever a row ends, so only the last row has padding.
        overflow: what to do with a sequence longer than a row: raise an `"error"`, `"split"` it
            into segments, or `"truncate"` and flag it. `"concat"` splits unless told to truncate.
        rows_multiple_of: append rows of padding until the row count is a multiple of this.
        seed: shuffles the rows. Without it, best fit puts the longest sequences first.
        value: what to pad with. A dict gives a value for each field it names; the others get 0.
    """
    length = _checks.integer("pack", "length", length, least=1)
    _checks.integer("pack", "rows_multiple_of", rows_multiple_of, least=1)
    placement.check_options("pack", strategy, overflow)
    generator = random_generator("pack", seed)
    fields = Fields.read("pack", sequences)
    pad_values = fields.pad_values("pack", value)

    kept = placement.kept_lengths("pack", fields.lengths, length, strategy, overflow)
    pieces = placement.place(kept, length, strategy)
    if generator:
        pieces = pieces._replace(rows=generator.permutation(pieces.row_count)[pieces.rows])
    starts = fields.starts[pieces.sequences] + pieces.offsets
    shape = round_up(pieces.row_count, rows_multiple_of), length
    return Packed(
        *fill_rows(fields.values, pad_values, starts, pieces, shape),
        truncated=kept < fields.lengths,
        sources=np.column_stack([np.arange(len(kept)), np.zeros_like(kept)]),
        _pieces=pieces,
    )


def unpack(packed: Packed, outputs: PyTree) -> list[PyTree]:
    """Each sequence's part of `outputs`, in the order in which the sequences were given.

    Args:
        packed: what `pack` or `pack_stream` returned.
        outputs: `[rows, length, ...]`, such as a model's result, or a pytree of such arrays.

    Returns:
        For each sequence a NumPy array `[its length, ...]`, or a pytree of them. The pieces of a
        sequence that `pack` split are joined again.
    """
    if not isinstance(packed, Packed):
        found = f"is a {type(packed).__name__}"
        raise TypeError(_checks.message("unpack", "packed", found, "come from pack"))
    if (pieces := packed._pieces) is None or packed.sources is None:
        found = "has been through jit, device_put or tree.map, which keep its rows only"
        raise ValueError(
            _checks.message("unpack", "packed", found, "be the one that pack returned")
        )
    rows, length = packed.segment_ids.shape
    tokens = run_indices(pieces.rows * length + _start_columns(pieces, rows), pieces.sizes)
    first_pieces = np.searchsorted(pieces.sequences, np.arange(len(packed.sources) + 1))
    row_splits = np.concatenate([[0], pieces.sizes.cumsum()])[first_pieces]

    def unpack_leaf(output: Array) -> Ragged:
        if isinstance(output, jax.core.Tracer):
            fix = "The results have many shapes, so call it outside jit."
            raise TypeError(_checks.message("unpack", "outputs", "is traced", "be concrete", fix))
        array = np.asarray(output)
        if array.shape[:2] != (rows, length):
            found = f"has an array of shape {list(array.shape)}"
            rule = f"begin with the axes [rows, length] = {[rows, length]}"
            raise ValueError(_checks.message("unpack", "outputs", found, rule))
        return Ragged(array.reshape(rows * length, *array.shape[2:])[tokens], row_splits)

    leaves, structure = jax.tree.flatten(outputs)
    if not leaves:
        raise ValueError(_checks.message("unpack", "outputs", f"is {outputs!r}", "hold an array"))
    entries = zip(*map(unpack_leaf, leaves), strict=True)
    return [jax.tree.unflatten(structure, entry) for entry in entries]


def fill_rows(
    values: FieldArrays,
    pad_values: FieldArrays,
    starts: np.ndarray,
    pieces: Pieces,
    shape: tuple[int, int],
) -> tuple[PyTree, np.ndarray, np.ndarray]:
    """The values, segment ids and positions of a `Packed` whose `[rows, length]` is `shape`.

    Args:
        values: for each field, its sequences end to end: `[tokens, ...]`.
        starts: int `[pieces]`, where each piece starts in `values`.
    """
    rows, length = shape
    order, row_splits = _row_major_order(pieces, rows)
    sizes, sorted_starts = np.empty_like(pieces.sizes), np.empty_like(starts)
    sizes[order], sorted_starts[order] = pieces.sizes, starts

    packed = {key: np.empty(shape + flat.shape[1:], flat.dtype) for key, flat in values.items()}
    segment_ids, positions = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    block_rows = max(_BLOCK_TOKENS // length, 1)
    for first in range(0, rows, block_rows):
        block = slice(first, first + block_rows)
        splits = row_splits[first : first + block_rows + 1]
        in_block = slice(splits[0], splits[-1])  # The pieces in these rows.
        ends = np.concatenate([[0], sizes[in_block].cumsum()])
        is_token = np.arange(length) < np.diff(ends[splits - splits[0]])[:, None]
        offsets = aranges(sizes[in_block])
        positions[block][is_token] = offsets
        segment_ids[block][is_token] = np.repeat(aranges(np.diff(splits)) + 1, sizes[in_block])
        sources = np.repeat(sorted_starts[in_block], sizes[in_block]) + offsets
        for key, flat in values.items():
            packed[key][block] = pad_values[key]
            packed[key][block][is_token] = flat.take(sources, axis=0)
    return unwrap_unnamed(packed), segment_ids, positions


def _row_major_order(pieces: Pieces, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's index in row-major order, `[pieces]`, and each row's first, `[rows + 1]`."""
    row_splits = np.concatenate([[0], np.bincount(pieces.rows, minlength=rows).cumsum()])
    return row_splits[pieces.rows] + pieces.ranks, row_splits


def _start_columns(pieces: Pieces, rows: int) -> np.ndarray:
    """int `[pieces]`: where in its row each piece starts."""
    order, row_splits = _row_major_order(pieces, rows)
    tokens_before = np.zeros(len(order) + 1, np.int64)
    tokens_before[order + 1] = pieces.sizes
    tokens_before = tokens_before.cumsum()
    return tokens_before[order] - tokens_before[row_splits[pieces.rows]]
