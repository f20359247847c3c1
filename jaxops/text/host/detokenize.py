"""`detokenize`: from ids to Python strings, on the host, with nothing to compile."""

from collections.abc import Iterable

import jax
import numpy as np

from jaxops import _checks
from jaxops.batching.ragged import Ragged
from jaxops.text.decode import IntArrayLike, check_ids, check_mask
from jaxops.text.host.texts import as_list
from jaxops.text.host.token_bytes import host_decoder
from jaxops.text.tokenizer import Tokenizer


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
    decoder = host_decoder("detokenize", tokenizer, skip_special_tokens)
    rows = _rows("ids", ids)
    for row in rows:
        check_ids("detokenize", row)
    if mask is not None:
        masks = _rows("mask", mask)
        if len(masks) != len(rows):
            found, rule = f"has {len(masks)} rows", f"have the {len(rows)} rows of `ids`"
            raise ValueError(_checks.message("detokenize", "mask", found, rule))
        for row, flags in zip(rows, masks, strict=True):
            check_mask("detokenize", flags, row)
        rows = [row[flags.astype(bool)] for row, flags in zip(rows, masks, strict=True)]
    return list(map(decoder.decode, rows))


def _rows(name: str, values: Iterable[IntArrayLike]) -> list[np.ndarray]:
    if type(values) is not list:
        # One transfer, where iterating over JAX arrays would make one for each row.
        if isinstance(values, jax.Array):
            values = np.asarray(values)
        elif isinstance(values, Ragged):
            values = jax.device_get(values)
        values = as_list("detokenize", name, values, "rows")
    rows = list(map(np.asarray, values))
    for row in rows:
        if row.ndim != 1:
            found, rule = f"has a row of shape {row.shape}", "have rows of one axis each"
            fix = f"For a single sequence, pass [{name}]."
            raise ValueError(_checks.message("detokenize", name, found, rule, fix))
    return rows
