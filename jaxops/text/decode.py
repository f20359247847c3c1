"""`decode`: from ids to bytes, as a pure JAX function.

The decoder's steps were applied to every token when the tokenizer was loaded, and the results are
in one array of bytes, the pool. Decoding finds each token's span of the pool and joins the spans.
Only the decoders that follow `ByteFallback` or `Fuse` can leave edits to make here.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks, _fork
from jaxops.text.core import utf8
from jaxops.text.core.arrays import indices, neighbours, put, take
from jaxops.text.core.rowwise import map_rows
from jaxops.text.core.scans import last_marked
from jaxops.text.core.struct import Array, on_device
from jaxops.text.layout import INT32_MAX
from jaxops.text.stages.decoders import REPLACEMENT, DecoderTables, Strip, are_shown
from jaxops.text.stages.decoders.edits import POSITIONS, apply_rules
from jaxops.text.stages.decoders.on_device import (
    END,
    apply_edit,
    join_spans,
    row_cumsum,
    segment_numbers,
)
from jaxops.text.tokenizer import Tokenizer, check_tokenizer
from jaxops.text.types import TextBatch

# An array of integers or booleans, or nested lists of them.
IntArrayLike = Array | Sequence["int | np.integer | IntArrayLike"]

# Edits after `Fuse` may shorten text, so they read this many times `width`, and a margin.
_READ_AHEAD, _READ_MARGIN = 4, 256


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
    _fork.check_backend("decode")
    tokenizer._decoder.check_supported("decode")
    ids = jnp.asarray(known_ids("decode", tokenizer, ids, mask))
    width = _checks.integer("decode", "width", width, least=1, most=INT32_MAX)
    function = _Decode(width, bool(skip_special_tokens))
    result = TextBatch(
        jax.ShapeDtypeStruct((width,), jnp.uint8),
        jax.ShapeDtypeStruct((), jnp.int32),
        jax.ShapeDtypeStruct((), jnp.bool_),
    )
    return map_rows(function, on_device(tokenizer._decoder), ids, result, ids.ndim - 1)


def known_ids(
    function: str, tokenizer: Tokenizer, ids: IntArrayLike, mask: IntArrayLike | None
) -> Array:
    """`ids` as int32, with -1 where they are masked or out of range.

    The result is a NumPy array unless an argument holds a JAX array.
    """
    has_jax_array = any(isinstance(x, jax.Array) for x in jax.tree.leaves((ids, mask)))
    xp: ModuleType = jnp if has_jax_array else np
    array = ids if isinstance(ids, np.ndarray) else xp.asarray(ids)
    check_ids(function, array)
    if array.size == 0:
        array = array.astype(np.int32)
    # Compared before any cast, so that a huge id cannot wrap around to a real one.
    keep = (array >= 0) & (array <= min(tokenizer.vocab_size - 1, np.iinfo(array.dtype).max))
    if mask is not None:
        flags = xp.asarray(mask)
        check_mask(function, flags, array)
        keep = keep & flags.astype(bool)
    return xp.where(keep, array.astype(np.int32), -1)


def check_ids(function: str, ids: Array) -> None:
    if (ids.size and ids.dtype.kind not in "iu") or ids.ndim == 0:
        found, rule = f"is {ids.dtype}{list(ids.shape)}", "be integers of shape [..., length]"
        raise TypeError(_checks.message(function, "ids", found, rule))


def check_mask(function: str, mask: Array, ids: Array) -> None:
    # `_checks.mask` would copy a NumPy mask to the device, for every row of `detokenize`.
    if mask.size and mask.dtype.kind not in "biu":
        found = f"has dtype {mask.dtype}"
        raise TypeError(_checks.message(function, "mask", found, "be boolean or integer"))
    if mask.shape != ids.shape:
        found, rule = f"has shape {mask.shape}", f"have the shape of `ids`, {ids.shape}"
        raise ValueError(_checks.message(function, "mask", found, rule))


@dataclasses.dataclass(frozen=True)
class _Decode:
    """`decode` for `int32[rows, length]`. A dataclass, since `map_rows` needs it to be hashable."""

    width: int
    skip_special_tokens: bool

    def __call__(self, tables: DecoderTables, ids: jax.Array) -> TextBatch:
        ids = jnp.pad(ids, ((0, 0), (0, 1)), constant_values=-1)  # So that no row is empty.
        kept = are_shown(take(tables.kinds, ids), self.skip_special_tokens) & (ids >= 0)
        pool, addresses, sizes = _spans(tables, ids, kept)
        starts = row_cumsum(sizes) - sizes
        lengths = starts[:, -1]
        if tables.strip is not None:
            leading, trailing = _strip_counts(pool, tables.strip, addresses, starts)
            starts -= leading[:, None]
            lengths = jnp.maximum(lengths - leading - trailing, 0)
        width = _READ_AHEAD * self.width + _READ_MARGIN if tables.text_edits else self.width
        data, truncated = join_spans(pool, addresses, starts, sizes, width), lengths > width
        if tables.text_edits:
            data = jnp.where(indices(width)[None] < lengths[:, None], data, END)
            data = jnp.pad(data, ((0, 0), (0, 1)), constant_values=END)
            for edit in tables.text_edits:
                data = apply_edit(edit, data)
            lengths = (data != END).sum(axis=1, dtype=jnp.int32)
            data, truncated = data[:, : self.width], truncated | (lengths > self.width)
        data = jnp.where(indices(self.width)[None] < lengths[:, None], data, 0)
        return TextBatch(data, jnp.minimum(lengths, self.width), truncated)


def _spans(
    tables: DecoderTables, ids: jax.Array, kept: jax.Array
) -> tuple[Array, jax.Array, jax.Array]:
    """A pool, and each token's address in it and size, `int32[rows, length]`.

    Skipped tokens are empty. The first and the last token of a row may have variants, such as one
    with no leading space.
    """
    pool, entries, counts = tables.pool, ids, row_cumsum(kept.astype(jnp.int32))
    is_first = counts == 1
    if tables.keeps_first is not None:
        ends_start = (kept & ~take(tables.keeps_first, ids)).astype(jnp.int32)
        is_first = row_cumsum(ends_start) == ends_start
    places = is_first.astype(jnp.int32) + 2 * (counts == counts[:, -1:]).astype(jnp.int32)
    if max(tables.variants):
        entries += take(np.array(tables.variants, np.int32), places) * len(tables.kinds)
    addresses, sizes = jnp.moveaxis(take(tables.spans, entries), -1, 0)
    if tables.is_byte is not None:
        is_byte, data = kept & take(tables.is_byte, entries), take(pool, addresses)
        if tables.by_character:
            is_token = are_shown(take(tables.kinds, ids), False) & (ids >= 0)
            invalid = _invalid_bytes(data, is_byte, row_cumsum(is_token.astype(jnp.int32)))
        else:
            invalid = _in_invalid_byte_runs(data, is_byte, counts)
        replacement = jnp.array([0, len(REPLACEMENT)], jnp.int32)
        if tables.run_rules:
            pool, replacements = _with_edited_replacements(tables)
            replacement = take(replacements, places)
            in_run = is_byte & ~invalid
            edited, run_addresses, run_sizes = _edited_runs(tables, data, in_run, kept, counts)
            addresses = jnp.where(in_run, len(pool) + run_addresses, addresses)
            pool, sizes = jnp.concatenate([pool, edited]), jnp.where(in_run, run_sizes, sizes)
        addresses = jnp.where(invalid, replacement[..., 0], addresses)
        sizes = jnp.where(invalid, replacement[..., 1], sizes)
    return pool, addresses, jnp.where(kept, sizes, 0)


def _with_edited_replacements(tables: DecoderTables) -> tuple[jax.Array, np.ndarray]:
    """The pool with what an invalid byte becomes at each of `POSITIONS`, and those four spans."""
    texts = [apply_rules(tables.run_rules, "\ufffd", each).encode() for each in POSITIONS]
    addresses = itertools.accumulate(map(len, texts), initial=len(tables.pool))
    spans = np.array(list(zip(addresses, map(len, texts), strict=False)), np.int32)
    return jnp.concatenate([tables.pool, np.frombuffer(b"".join(texts), np.uint8)]), spans


def _edited_runs(
    tables: DecoderTables, data: jax.Array, in_run: jax.Array, kept: jax.Array, counts: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A pool of the edited runs of fallback bytes, and an address and a size for each token.

    All arguments are `[rows, length]`. The first token of a run gets all its text. Each token
    that is not in a run stands as the `END` of a segment, so counting those gives a run's segment.
    """
    rows, length = data.shape
    row_starts = indices(rows)[:, None] * length
    ranks = (row_starts + counts - 1).ravel()
    packed = put(jnp.full(data.size, END), ranks, data.ravel(), where=in_run.ravel())
    opens_run = take(neighbours(packed, int(END))(-1) == END, ranks).reshape(data.shape)
    segments = row_cumsum((kept & ~in_run).astype(jnp.int32))

    text = packed.reshape(data.shape)
    for rule in tables.run_rules:
        numbers, where = segment_numbers(text), jnp.ones_like(text, bool)
        if rule.first is not None:
            where &= (numbers == 0) == rule.first
        if rule.last is not None:
            where &= (numbers == segments[:, -1:]) == rule.last
        text = apply_edit(rule.edit, text, where)

    numbers = segment_numbers(text)
    stops = put(
        jnp.zeros(data.size, jnp.int32),
        (row_starts + numbers).ravel(),
        indices(text.size),
        where=((text == END) & (numbers < length)).ravel(),
    )
    after_previous = take(stops, row_starts + segments - 1) + 1
    starts = jnp.where(segments == 0, indices(rows)[:, None] * text.shape[1], after_previous)
    return (
        text.ravel(),
        starts,
        jnp.where(opens_run, take(stops, row_starts + segments) - starts, 0),
    )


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


def _invalid_bytes(data: jax.Array, is_byte: jax.Array, counts: jax.Array) -> jax.Array:
    """Like `_in_invalid_byte_runs`, but only the bytes that are in no whole character."""
    rows, length = data.shape
    ranks = (indices(rows)[:, None] * length + counts - 1).ravel()
    packed = put(jnp.zeros(data.size, jnp.uint8), ranks, data.ravel(), where=is_byte.ravel())
    byte = neighbours(packed, 0)
    size, point = utf8.character_size(packed), utf8.decode(*map(byte, range(4)))
    is_whole = ~utf8.is_continuation(packed) & (point < utf8.NO_CHARACTER) & (point >> 11 != 0x1B)
    for offset, least in ((1, 0x80), (2, 0x800), (3, 0x10000)):  # Neither cut off nor overlong.
        is_whole &= (size <= offset) | (utf8.is_continuation(byte(offset)) & (point >= least))
    size_at = neighbours(jnp.where(is_whole, size, 0), 0)
    is_valid = (size_at(0) > 0) | (size_at(-1) > 1) | (size_at(-2) > 2) | (size_at(-3) > 3)
    return is_byte & ~take(is_valid, ranks).reshape(data.shape)


def _strip_counts(
    pool: Array, strip: Strip, addresses: jax.Array, starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """How many bytes the `Strip` decoder drops from each row's start and end, `int32[rows]`."""
    content = np.frombuffer(strip.content.encode(), np.uint8)
    lengths, size = starts[:, -1:], len(content)

    def matching_bytes(positions: jax.Array) -> jax.Array:
        """How many bytes match `content` at `positions[rows, copies]`, up to the first mismatch."""
        positions = (positions[..., None] + indices(size)[None, None]).reshape(len(starts), -1)
        tokens = (starts[:, None] <= positions[..., None]).astype(jnp.int32).sum(axis=-1) - 1
        data = take(pool, jnp.take_along_axis(addresses - starts, tokens, axis=1) + positions)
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
