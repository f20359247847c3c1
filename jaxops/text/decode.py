"""`decode`: from ids to bytes, as a pure JAX function."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core import utf8
from jaxops.text.core.arrays import indices, neighbours, put, take
from jaxops.text.core.rowwise import map_rows
from jaxops.text.core.scans import last_marked, running_max, running_sum
from jaxops.text.core.struct import Array
from jaxops.text.layout import check_integer
from jaxops.text.stages.decoders.plan import Strip
from jaxops.text.stages.decoders.tables import REPLACEMENT, DecoderTables, are_shown
from jaxops.text.tokenizer import Tokenizer, check_tokenizer
from jaxops.text.types import TextBatch


def decode(
    tokenizer: Tokenizer,
    ids: Any,
    mask: Any = None,
    *,
    width: int,
    skip_special_tokens: bool = True,
) -> TextBatch:
    """Turn `ids` of shape `[..., length]` into rows of `width` bytes.

    An id with no token, such as -100, gives nothing, and nor does one where `mask` is false. The
    result's `truncated` flags the rows that were cut. A byte-level model's ids may spell bytes that
    are not UTF-8; `to_strings` turns those into U+FFFD.
    """
    check_tokenizer(tokenizer)
    ids = jnp.asarray(known_ids(tokenizer, ids, mask))
    function = _Decode(check_integer("width", width, 1), bool(skip_special_tokens))
    result = TextBatch(
        jax.ShapeDtypeStruct((width,), jnp.uint8),
        jax.ShapeDtypeStruct((), jnp.int32),
        jax.ShapeDtypeStruct((), jnp.bool_),
    )
    return map_rows(function, tokenizer._decoder, ids, result, ids.ndim - 1)


def known_ids(tokenizer: Tokenizer, ids: Any, mask: Any) -> Any:
    """`ids` in int32, with -1 where they are masked or out of range. NumPy stays NumPy."""
    xp: Any = jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves((ids, mask))) else np
    ids = ids if isinstance(ids, np.ndarray) else xp.asarray(ids)
    if ids.size == 0:
        ids = ids.astype(np.int32)
    if not np.issubdtype(ids.dtype, np.integer) or ids.ndim == 0:
        raise TypeError(
            f"ids must be integers of shape [..., length], not {ids.dtype}{list(ids.shape)}"
        )
    # Compared before any cast, so that a huge id cannot wrap around to a real one.
    keep = (ids >= 0) & (ids <= min(tokenizer.vocab_size - 1, np.iinfo(ids.dtype).max))
    if mask is not None:
        mask = xp.asarray(mask)
        if mask.size and not (mask.dtype == bool or np.issubdtype(mask.dtype, np.integer)):
            raise TypeError(f"mask must be boolean or integer, but it is {mask.dtype}")
        if mask.shape != ids.shape:
            raise ValueError(
                f"mask must have the shape of ids, {ids.shape}, but it is {mask.shape}"
            )
        keep = keep & mask.astype(bool)
    return xp.where(keep, ids.astype(np.int32), -1)


@dataclasses.dataclass(frozen=True)
class _Decode:
    width: int
    skip_special_tokens: bool

    def __call__(self, tables: DecoderTables, ids: jax.Array) -> TextBatch:
        ids = jnp.pad(ids, ((0, 0), (0, 1)), constant_values=-1)  # So that no row is empty.
        kept = are_shown(take(tables.kinds, ids), self.skip_special_tokens) & (ids >= 0)
        addresses, sizes = _spans(tables, ids, kept)
        starts = _row_sums(sizes) - sizes
        lengths = starts[:, -1]
        if tables.strip is not None:
            leading, trailing = _stripped(tables, tables.strip, addresses, starts)
            starts -= leading[:, None]
            lengths = jnp.maximum(lengths - leading - trailing, 0)
        data = _joined(tables.pool, addresses, starts, sizes, self.width)
        data = jnp.where(indices(self.width)[None] < lengths[:, None], data, 0)
        return TextBatch(data, jnp.minimum(lengths, self.width), lengths > self.width)


def _spans(tables: DecoderTables, ids: jax.Array, kept: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's address in the pool and its size, which is 0 unless it is kept."""
    entries, counts = ids, _row_sums(kept.astype(jnp.int32))
    if max(tables.variants):
        is_first, is_last = counts == 1, counts == counts[:, -1:]
        places = is_first.astype(jnp.int32) + 2 * is_last.astype(jnp.int32)
        entries += take(np.array(tables.variants, np.int32), places) * len(tables.kinds)
    addresses, sizes = jnp.moveaxis(take(tables.spans, entries), -1, 0)
    if tables.is_byte is not None:
        is_byte = kept & take(tables.is_byte, entries)
        broken = _in_broken_runs(take(tables.pool, addresses), is_byte, counts)
        addresses = jnp.where(broken, 0, addresses)
        sizes = jnp.where(broken, len(REPLACEMENT), sizes)
    return addresses, jnp.where(kept, sizes, 0)


def _joined(
    pool: Array, addresses: jax.Array, starts: jax.Array, sizes: jax.Array, width: int
) -> jax.Array:
    """uint8[rows, width] with each token's bytes from its start on, and anything after the last.

    Each token marks where it begins, and the bytes up to the next mark are its own.
    """
    rows = len(starts)
    visible = (sizes > 0) & (starts + sizes > 0) & (starts < width)
    targets = indices(rows)[:, None] * width + jnp.maximum(starts, 0)
    marks = jnp.full(rows * width, -1, jnp.int32)
    owners = running_max(put(marks, targets.ravel(), indices(starts.size), where=visible.ravel()))
    shifts = take((addresses - starts).ravel(), owners).reshape(rows, width)
    return take(pool, shifts + indices(width)[None])


def _row_sums(values: jax.Array) -> jax.Array:
    sums = running_sum(values.ravel()).reshape(values.shape)
    return sums - sums[:, :1] + values[:, :1]


def _in_broken_runs(data: jax.Array, is_byte: jax.Array, counts: jax.Array) -> jax.Array:
    """The byte tokens whose run is not UTF-8 as a whole. Skipped tokens do not end a run."""
    rows, length = data.shape
    ranks = (indices(rows)[:, None] * length + counts - 1).ravel()
    in_run = put(jnp.zeros(data.size, bool), ranks, True, where=is_byte.ravel())
    packed = put(jnp.zeros(data.size, jnp.uint8), ranks, data.ravel(), where=is_byte.ravel())
    # A run that is cut off shows as an error on the token after it.
    runs = neighbours(last_marked(~in_run), -1)(-1) + 1
    errors = utf8.errors(packed) & (in_run | neighbours(in_run, False)(-1))
    broken = put(jnp.zeros(data.size, bool), runs, True, where=errors)
    return is_byte & take(broken, take(runs, ranks)).reshape(data.shape)


def _stripped(
    tables: DecoderTables, strip: Strip, addresses: jax.Array, starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """How many bytes of each row's text to drop from its start, and from its end."""
    content = np.frombuffer(strip.content.encode(), np.uint8)
    lengths, size = starts[:, -1:], len(content)

    def repeats(positions: jax.Array) -> jax.Array:
        """The bytes in the leading copies of the content, at positions[rows, copy] of the text."""
        positions = (positions[..., None] + indices(size)[None, None]).reshape(len(starts), -1)
        tokens = (starts[:, None] <= positions[..., None]).astype(jnp.int32).sum(axis=-1) - 1
        data = take(
            tables.pool, jnp.take_along_axis(addresses - starts, tokens, axis=1) + positions
        )
        inside = (positions >= 0) & (positions < lengths)
        same = inside & (data == np.resize(content, (1, data.shape[1])))
        copies = same.reshape(len(starts), -1, size).all(axis=-1)
        return size * jnp.cumprod(copies.astype(jnp.int32), axis=1).sum(axis=1)

    none = jnp.zeros_like(lengths)
    return (
        repeats(none + size * indices(strip.start)[None]) if strip.start else none[:, 0],
        repeats(lengths - size * (1 + indices(strip.stop))[None]) if strip.stop else none[:, 0],
    )
