"""`detokenize`: from ids to Python strings."""

from typing import Any

import jax
import numpy as np

from jaxops.batching.ragged import Ragged
from jaxops.text.batch import as_list, to_strings
from jaxops.text.decoder import decode, known_ids
from jaxops.text.tokenizer import Tokenizer, check_tokenizer

# Rows are grouped by length, in powers of eight, so that few shapes are compiled.
_SHORTEST = 64
_IDS_A_CALL = 1 << 14
_BYTES_A_TOKEN = 8  # A first guess. Rows that need more are decoded again.


def detokenize(
    tokenizer: Tokenizer, ids: Any, mask: Any = None, *, skip_special_tokens: bool = True
) -> list[str]:
    """One string for each row of `ids`: a 2-D array, a list of lists or a `batching.Ragged`.

    An id with no token, such as -100, gives nothing, and nor does one where `mask` is false.
    """
    check_tokenizer(tokenizer)
    rows = _rows(ids, "ids")
    masks = [None] * len(rows) if mask is None else _rows(mask, "mask")
    if len(masks) != len(rows):
        raise ValueError(f"mask must have the {len(rows)} rows of ids, but it has {len(masks)}")
    rows = [known_ids(tokenizer, row, own) for row, own in zip(rows, masks, strict=True)]
    rows = [row[row >= 0] for row in rows]

    strings = [""] * len(rows)
    pending, length = list(range(len(rows))), _SHORTEST
    while pending:
        group = [index for index in pending if len(rows[index]) <= length]
        pending = [index for index in pending if len(rows[index]) > length]
        count = max(_IDS_A_CALL // length, 1)
        for first in range(0, len(group), count):
            chosen = group[first : first + count]
            padded = np.full((count, length), -1, np.int32)
            for slot, index in enumerate(chosen):
                padded[slot, : len(rows[index])] = rows[index]
            width = length * _BYTES_A_TOKEN
            batch = jax.device_get(
                decode(tokenizer, padded, width=width, skip_special_tokens=skip_special_tokens)
            )
            for index, string, cut in zip(chosen, to_strings(batch), batch.truncated, strict=False):
                strings[index] = string
                if cut:
                    pending.append(index)
        length *= 8
    return strings


def _rows(values: Any, name: str) -> list[np.ndarray]:
    if isinstance(values, jax.Array):
        values = np.asarray(values)
    rows = list(values) if isinstance(values, Ragged) else as_list(values, name, "rows")
    rows = [np.asarray(row) for row in rows]
    for row in rows:
        if row.ndim != 1:
            raise ValueError(
                f"{name} must be rows of one axis each, but a row has the shape {row.shape}. "
                f"For a single sequence, pass [{name}]."
            )
    return rows
