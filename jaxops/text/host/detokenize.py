"""`detokenize`: from ids to Python strings, on the host, with nothing to compile."""

import itertools
from collections.abc import Iterable

import jax
import numpy as np

from jaxops import _checks
from jaxops.batching.ragged import run_indices
from jaxops.text.core.struct import Array
from jaxops.text.decode import IntArrayLike, known_ids
from jaxops.text.host.strings import as_list
from jaxops.text.stages.decoders import DecoderTables, are_shown
from jaxops.text.tokenizer import Tokenizer, check_tokenizer


def detokenize(
    tokenizer: Tokenizer,
    ids: Iterable[IntArrayLike],
    mask: Iterable[IntArrayLike] | None = None,
    *,
    skip_special_tokens: bool = True,
) -> list[str]:
    """One string for each row of `ids`: a 2-D array, a list of lists or a `batching.Ragged`.

    Ids that have no token, such as -100, and those where `mask` is false are skipped.
    """
    check_tokenizer("detokenize", tokenizer)
    rows = _rows("ids", ids)
    masks = [None] * len(rows) if mask is None else _rows("mask", mask)
    if len(masks) != len(rows):
        found, rule = f"has {len(masks)} rows", f"have the {len(rows)} rows of `ids`"
        raise ValueError(_checks.message("detokenize", "mask", found, rule))
    tables = jax.device_get(tokenizer._decoder)
    return [
        _decode_row(tables, known_ids("detokenize", tokenizer, row, row_mask), skip_special_tokens)
        for row, row_mask in zip(rows, masks, strict=True)
    ]


def _rows(name: str, values: Iterable[IntArrayLike]) -> list[np.ndarray]:
    rows = [np.asarray(row) for row in as_list("detokenize", name, jax.device_get(values), "rows")]
    for row in rows:
        if row.ndim != 1:
            found, rule = f"has a row of shape {row.shape}", "have rows of one axis each"
            fix = f"For a single sequence, pass [{name}]."
            raise ValueError(_checks.message("detokenize", name, found, rule, fix))
    return rows


def _decode_row(tables: DecoderTables, ids: Array, skip_special_tokens: bool) -> str:
    """What `decode` does with the same tables, in NumPy and for one row, `int32[length]`."""
    ids = ids[ids >= 0]
    ids = ids[are_shown(tables.kinds[ids], skip_special_tokens)]
    places = np.zeros_like(ids)  # 1 for the first token, 2 for the last, and 3 if it is both.
    places[:1] += 1
    places[-1:] += 2
    entries = ids + np.take(tables.variants, places) * len(tables.kinds)

    def joined(entries: Array | list[int]) -> bytes:
        return tables.pool[run_indices(*np.asarray(tables.spans[entries]).T)].tobytes()

    if tables.is_byte is None:
        text = joined(entries).decode(errors="replace")
    else:
        runs = itertools.groupby(entries, tables.is_byte.__getitem__)
        text = "".join(_decode_run(joined(list(run))) for _, run in runs)
    return text if tables.strip is None else tables.strip.apply(text)


def _decode_run(run: bytes) -> str:
    """As in `tokenizers`, one error in a run of byte-fallback tokens replaces all of its bytes."""
    try:
        return run.decode()
    except UnicodeDecodeError:
        return "\ufffd" * len(run)
