"""`pack`: several sequences to a row, so that little of a batch is padding."""

from typing import Any

import numpy as np

from jaxops.batching.arguments import check_count, generator_for
from jaxops.batching.fields import Fields, Sequences
from jaxops.batching.packed import Packed, fill_rows
from jaxops.batching.padding import round_up
from jaxops.batching.planning import Overflow, PackingStrategy, check_options, kept_lengths, plan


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
