"""`decode`: from ids to bytes, as a pure JAX function.

The decoder's steps were applied to every token when the tokenizer was loaded, and the results are
in one array of bytes, the pool. Decoding finds each token's span of the pool and joins the spans.
"""

import dataclasses
from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks
from jaxops.text.core import utf8
from jaxops.text.core.arrays import indices, neighbours, put, take
from jaxops.text.core.rowwise import map_rows
from jaxops.text.core.scans import last_marked, running_max, running_sum
from jaxops.text.core.struct import Array
from jaxops.text.layout import INT32_MAX
from jaxops.text.stages.decoders import REPLACEMENT, DecoderTables, Strip, are_shown
from jaxops.text.tokenizer import Tokenizer, check_tokenizer
from jaxops.text.types import TextBatch

# An array of integers or booleans, or nested lists of them.
IntArrayLike = Array | Sequence["int | np.integer | IntArrayLike"]


def decode(
    tokenizer: Tokenizer,
    ids: IntArrayLike,
    mask: IntArrayLike | None = None,
    *,
    width: int,
    skip_special_tokens: bool = True,
) -> TextBatch[jax.Array]:
    """Turn `ids` of shape `[..., length]` into rows of `width` bytes.

    Ids that have no token, such as -100, and those where `mask` is false are skipped. The result's
    `truncated` flags the rows that were cut. A byte-level model's ids may give bytes that are not
    UTF-8; `to_strings` turns those into U+FFFD.
    """
    check_tokenizer("decode", tokenizer)
    ids = jnp.asarray(known_ids("decode", tokenizer, ids, mask))
    width = _checks.integer("decode", "width", width, least=1, most=INT32_MAX)
    function = _Decode(width, bool(skip_special_tokens))
    result = TextBatch(
        jax.ShapeDtypeStruct((width,), jnp.uint8),
        jax.ShapeDtypeStruct((), jnp.int32),
        jax.ShapeDtypeStruct((), jnp.bool_),
    )
    return map_rows(function, tokenizer._decoder, ids, result, ids.ndim - 1)


def known_ids(
    function: str, tokenizer: Tokenizer, ids: IntArrayLike, mask: IntArrayLike | None
) -> Array:
    """`ids` as int32, with -1 where they are masked or out of range.

    The result is a NumPy array unless an argument holds a JAX array.
    """
    has_jax_array = any(isinstance(x, jax.Array) for x in jax.tree.leaves((ids, mask)))
    xp: ModuleType = jnp if has_jax_array else np
    array = ids if isinstance(ids, np.ndarray) else xp.asarray(ids)
    if array.size == 0:
        array = array.astype(np.int32)
    if not np.issubdtype(array.dtype, np.integer) or array.ndim == 0:
        found, rule = f"is {array.dtype}{list(array.shape)}", "be integers of shape [..., length]"
        raise TypeError(_checks.message(function, "ids", found, rule))
    # Compared before any cast, so that a huge id cannot wrap around to a real one.
    keep = (array >= 0) & (array <= min(tokenizer.vocab_size - 1, np.iinfo(array.dtype).max))
    if mask is not None:
        flags = xp.asarray(mask)
        # `_checks.mask` would copy a NumPy mask to the device, for every row of `detokenize`.
        if flags.size and not (flags.dtype == bool or np.issubdtype(flags.dtype, np.integer)):
            found = f"has dtype {flags.dtype}"
            raise TypeError(_checks.message(function, "mask", found, "be boolean or integer"))
        if flags.shape != array.shape:
            found, rule = f"has shape {flags.shape}", f"have the shape of `ids`, {array.shape}"
            raise ValueError(_checks.message(function, "mask", found, rule))
        keep = keep & flags.astype(bool)
    return xp.where(keep, array.astype(np.int32), -1)


@dataclasses.dataclass(frozen=True)
class _Decode:
    """`decode` for `int32[rows, length]`. A dataclass, since `map_rows` needs it to be hashable."""

    width: int
    skip_special_tokens: bool

    def __call__(self, tables: DecoderTables, ids: jax.Array) -> TextBatch:
        ids = jnp.pad(ids, ((0, 0), (0, 1)), constant_values=-1)  # So that no row is empty.
        kept = are_shown(take(tables.kinds, ids), self.skip_special_tokens) & (ids >= 0)
        addresses, sizes = _spans(tables, ids, kept)
        starts = _row_cumsum(sizes) - sizes
        lengths = starts[:, -1]
        if tables.strip is not None:
            leading, trailing = _strip_counts(tables, tables.strip, addresses, starts)
            starts -= leading[:, None]
            lengths = jnp.maximum(lengths - leading - trailing, 0)
        data = _join_spans(tables.pool, addresses, starts, sizes, self.width)
        data = jnp.where(indices(self.width)[None] < lengths[:, None], data, 0)
        return TextBatch(data, jnp.minimum(lengths, self.width), lengths > self.width)


def _spans(tables: DecoderTables, ids: jax.Array, kept: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's address in the pool and its size, `int32[rows, length]`. Skipped ones are empty.

    The first and the last token of a row may have variants, such as one with no leading space.
    """
    entries, counts = ids, _row_cumsum(kept.astype(jnp.int32))
    if max(tables.variants):
        is_first, is_last = counts == 1, counts == counts[:, -1:]
        places = is_first.astype(jnp.int32) + 2 * is_last.astype(jnp.int32)
        entries += take(np.array(tables.variants, np.int32), places) * len(tables.kinds)
    addresses, sizes = jnp.moveaxis(take(tables.spans, entries), -1, 0)
    if tables.is_byte is not None:
        is_byte = kept & take(tables.is_byte, entries)
        invalid = _in_invalid_byte_runs(take(tables.pool, addresses), is_byte, counts)
        addresses = jnp.where(invalid, 0, addresses)
        sizes = jnp.where(invalid, len(REPLACEMENT), sizes)
    return addresses, jnp.where(kept, sizes, 0)


def _join_spans(
    pool: Array, addresses: jax.Array, starts: jax.Array, sizes: jax.Array, width: int
) -> jax.Array:
    """Copy each token's bytes to its start in `uint8[rows, width]`. The rest of a row is arbitrary.

    `addresses`, `starts` and `sizes` are `int32[rows, length]`. Each token writes its index where
    it starts, so a running maximum gives every output byte the token that it belongs to.
    """
    rows = len(starts)
    visible = (sizes > 0) & (starts + sizes > 0) & (starts < width)
    targets = indices(rows)[:, None] * width + jnp.maximum(starts, 0)
    marks = jnp.full(rows * width, -1, jnp.int32)
    owners = running_max(put(marks, targets.ravel(), indices(starts.size), where=visible.ravel()))
    shifts = take((addresses - starts).ravel(), owners).reshape(rows, width)
    return take(pool, shifts + indices(width)[None])


def _row_cumsum(values: jax.Array) -> jax.Array:
    """`cumsum(values, axis=1)`, as one scan over the flattened `int32[rows, length]`."""
    sums = running_sum(values.ravel()).reshape(values.shape)
    return sums - sums[:, :1] + values[:, :1]


def _in_invalid_byte_runs(data: jax.Array, is_byte: jax.Array, counts: jax.Array) -> jax.Array:
    """Which byte-fallback tokens are in a run of such tokens that is not valid UTF-8 as a whole.

    All arrays are `[rows, length]`. `counts` is the running count of the tokens that are kept. It
    is used to pack them together, so that a skipped token does not end a run.
    """
    rows, length = data.shape
    ranks = (indices(rows)[:, None] * length + counts - 1).ravel()
    in_run = put(jnp.zeros(data.size, bool), ranks, True, where=is_byte.ravel())
    packed = put(jnp.zeros(data.size, jnp.uint8), ranks, data.ravel(), where=is_byte.ravel())
    # If a run ends inside a character, the error is on the token after it.
    runs = neighbours(last_marked(~in_run), -1)(-1) + 1
    errors = utf8.errors(packed) & (in_run | neighbours(in_run, False)(-1))
    invalid = put(jnp.zeros(data.size, bool), runs, True, where=errors)
    return is_byte & take(invalid, take(runs, ranks)).reshape(data.shape)


def _strip_counts(
    tables: DecoderTables, strip: Strip, addresses: jax.Array, starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """How many bytes the `Strip` decoder drops from each row's start and end, `int32[rows]`."""
    content = np.frombuffer(strip.content.encode(), np.uint8)
    lengths, size = starts[:, -1:], len(content)

    def matching_bytes(positions: jax.Array) -> jax.Array:
        """How many bytes match `content` at `positions[rows, copies]`, up to the first mismatch."""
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
        matching_bytes(none + size * indices(strip.start)[None]) if strip.start else none[:, 0],
        matching_bytes(lengths - size * (1 + indices(strip.stop))[None])
        if strip.stop
        else none[:, 0],
    )
