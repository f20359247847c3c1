"""`detokenize`: from ids to Python strings, on the host, with nothing to compile."""

import itertools
from typing import Any

import jax
import numpy as np

from jaxops.batching.ragged import run_indices
from jaxops.text.decode import known_ids
from jaxops.text.host.strings import as_list
from jaxops.text.stages.decoders.tables import DecoderTables, are_shown
from jaxops.text.tokenizer import Tokenizer, check_tokenizer


def detokenize(
    tokenizer: Tokenizer, ids: Any, mask: Any = None, *, skip_special_tokens: bool = True
) -> list[str]:
    """One string for each row of `ids`: a 2-D array, a list of lists or a `batching.Ragged`.

    An id with no token, such as -100, gives nothing, and nor does one where `mask` is false.
    """
    check_tokenizer(tokenizer)
    rows = _rows(ids, "ids")
    masks: list[Any] = [None] * len(rows) if mask is None else _rows(mask, "mask")
    if len(masks) != len(rows):
        raise ValueError(f"mask must have the {len(rows)} rows of ids, but it has {len(masks)}")
    tables = jax.device_get(tokenizer._decoder)
    return [
        _text(tables, known_ids(tokenizer, row, row_mask), skip_special_tokens)
        for row, row_mask in zip(rows, masks, strict=True)
    ]


def _rows(values: Any, name: str) -> list[np.ndarray]:
    rows = [np.asarray(row) for row in as_list(jax.device_get(values), name, "rows")]
    for row in rows:
        if row.ndim != 1:
            raise ValueError(
                f"{name} must be rows of one axis each, but a row has the shape {row.shape}. "
                f"For a single sequence, pass [{name}]."
            )
    return rows


def _text(tables: DecoderTables, ids: np.ndarray, skip_special_tokens: bool) -> str:
    ids = ids[ids >= 0]
    ids = ids[are_shown(tables.kinds[ids], skip_special_tokens)]
    places = np.zeros_like(ids)
    places[:1] += 1
    places[-1:] += 2
    entries = ids + np.take(tables.variants, places) * len(tables.kinds)

    def joined(entries: Any) -> bytes:
        return tables.pool[run_indices(*np.asarray(tables.spans[entries]).T)].tobytes()

    if tables.is_byte is None:
        text = joined(entries).decode(errors="replace")
    else:
        runs = itertools.groupby(entries, tables.is_byte.__getitem__)
        text = "".join(_whole_or_replaced(joined(list(run))) for _, run in runs)
    return text if tables.strip is None else tables.strip.apply(text)


def _whole_or_replaced(run: bytes) -> str:
    try:
        return run.decode()
    except UnicodeDecodeError:
        return "\ufffd" * len(run)
