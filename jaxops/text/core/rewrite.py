"""Replacing bytes by any number of others, which every stage that changes text comes down to."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import (
    MARGIN,
    for_chunks,
    indices,
    neighbours,
    on_cpu,
    once,
    put,
    read_chunk,
    take,
    with_margins,
    write_chunk,
)
from jaxops.text.core.native import for_each_run
from jaxops.text.core.scans import pack_bits, running_max, running_sum
from jaxops.text.core.stream import GAP, NO_TOKEN, Stream
from jaxops.text.core.struct import Array

# An edit is an int32 that says what a byte becomes: an address in a pool of bytes, and a size.
SIZE_BITS = 8
MAX_REPLACEMENT = (1 << SIZE_BITS) - 1
MAX_POOL = 1 << 22
KEEP = -1
DELETE = 0
_BLOCK = 8  # The CPU copies so many bytes at a time.


def pool_of(replacements: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """The pool that holds `replacements`, and the edit that writes each of them."""
    sizes = np.fromiter(map(len, replacements), np.int64, len(replacements))
    if sizes.max(initial=0) > MAX_REPLACEMENT:
        raise ValueError(f"a replacement has {sizes.max()} bytes; the limit is {MAX_REPLACEMENT}")
    if sizes.sum() >= MAX_POOL:
        raise ValueError(f"the replacements have {sizes.sum()} bytes; the limit is {MAX_POOL}")
    edits = np.where(sizes > 0, (sizes.cumsum() - sizes) << SIZE_BITS | sizes, DELETE)
    return np.frombuffer(b"".join(replacements) + bytes(_BLOCK), np.uint8), edits.astype(np.int32)


def at_leads(edits: jax.Array, data: jax.Array) -> jax.Array:
    """Turn edits that each byte has from its character into edits of the bytes."""
    return jnp.where(utf8.is_continuation(data) & (edits != KEEP), DELETE, edits)


def rewrite(stream: Stream, edits: jax.Array, pool: Array, growth: float) -> Stream:
    """Apply int32[size] `edits`, which make no row more than `growth` times as long.

    A row that outgrows `stream.max_width` is cut between characters and counted in `overflow`.
    New bytes have the origin of the byte that they replace.
    """
    width = stream.grown_width(growth)
    written, totals = (_write_in_turn if on_cpu() else _write_at_once)(stream, edits, pool, width)

    def lengths_that_fit() -> jax.Array:
        columns = _columns(stream, _sizes(stream, edits))
        can_end = ~(utf8.is_continuation(stream.data) & (edits == KEEP)).reshape(columns.shape)
        return jnp.where(can_end & (columns < width), columns, 0).max(axis=1)

    lengths = lax.cond(totals.max() < width, lambda: totals, lengths_that_fit)
    is_inside = (indices(width)[None] < lengths[:, None]).reshape(-1)
    return written.replace(
        data=jnp.where(is_inside, written.data, GAP),
        overflow=stream.overflow + totals - lengths,
    )


def _sizes(stream: Stream, edits: jax.Array) -> jax.Array:
    """How many bytes each byte becomes. One gap ends a piece as well as many do."""
    byte = neighbours(stream.data, GAP)
    is_last = (indices(stream.width) == stream.width - 1)[None].repeat(stream.rows, axis=0).ravel()
    is_spare = (byte(0) & byte(1) == GAP) | is_last
    return jnp.where(edits == KEEP, (~is_spare).astype(jnp.int32), edits & MAX_REPLACEMENT)


def _columns(stream: Stream, sizes: jax.Array) -> jax.Array:
    """int32[rows, width]: where in its row each byte's output begins."""
    columns = (running_sum(sizes) - sizes).reshape(stream.rows, -1)
    return columns - columns[:, :1]


def _write_at_once(
    stream: Stream, edits: jax.Array, pool: Array, width: int
) -> tuple[Stream, jax.Array]:
    """The new rows, whose data is arbitrary past their ends, and the length that each needs."""
    size, sizes = stream.rows * width, _sizes(stream, edits)
    columns = _columns(stream, sizes)
    targets = once((columns + indices(stream.rows)[:, None] * width).reshape(-1))
    is_written = (sizes > 0) & (columns < width - 1).reshape(-1)

    # Each byte marks where its output begins; the bytes after a mark belong to the same source.
    marks = put(jnp.full(size, -1, jnp.int32), targets, stream.positions(), where=is_written)
    sources, begins = running_max(marks), marks >= 0
    addresses = jnp.where(edits == KEEP, stream.positions(), stream.size + (edits >> SIZE_BITS))
    addresses = once(take(once(addresses - targets), sources) + indices(size))
    return stream.replace(
        data=take(jnp.concatenate([stream.data, jnp.asarray(pool)]), addresses),
        tokens=jnp.where(begins, take(stream.tokens, sources), NO_TOKEN),
        splits=None if stream.splits is None else begins & take(stream.splits, sources),
        origins=None if stream.origins is None else take(stream.origins, sources),
    ), columns[:, -1]


def _write_in_turn(
    stream: Stream, edits: jax.Array, pool: Array, width: int
) -> tuple[Stream, jax.Array]:
    """`_write_at_once`, by copying each replacement and each stretch of unchanged text in blocks.

    What a copy writes past its end, the next one writes over.
    """
    size, data = stream.rows * width, with_margins(stream.data, GAP)
    is_written = once(_sizes(stream, edits) > 0)
    # A stretch ends before a token or a split, so that those are only ever at its start.
    is_marked = stream.tokens != NO_TOKEN
    is_marked = is_marked if stream.splits is None else is_marked | stream.splits
    is_plain = neighbours(is_written & (edits == KEEP), False)
    continues = neighbours(is_plain(-1) & is_plain(0) & ~is_marked, False)
    origins = None if stream.origins is None else with_margins(stream.origins, 0)

    def write(start: jax.Array, length: jax.Array, carry: tuple) -> tuple:
        totals, new = carry
        row, edit = lax.div(start, jnp.int32(stream.width)), take(edits, start)
        column, is_kept = once(take(totals, row)), edit == KEEP
        target, count = row * width + column, jnp.where(is_kept, length, edit & MAX_REPLACEMENT)

        def copy(new: Any, block_at: Callable[[jax.Array], jax.Array], count: jax.Array) -> Any:
            return for_chunks(
                0, count, _BLOCK, lambda k, new: write_chunk(new, target + k, block_at(k)), new
            )

        def mark(new: jax.Array, old: jax.Array) -> jax.Array:
            return put(new, jnp.where(column < width - 1, target, size - 1), take(old, start))

        kept, replaced = jnp.where(is_kept, count, 0), jnp.where(is_kept, 0, count)
        text = copy(new.data, lambda k: read_chunk(data, MARGIN + start + k, _BLOCK), kept)
        text = copy(text, lambda k: read_chunk(pool, (edit >> SIZE_BITS) + k, _BLOCK), replaced)
        new = new.replace(data=text, tokens=mark(new.tokens, stream.tokens))
        if stream.splits is not None:
            new = new.replace(splits=mark(new.splits, stream.splits))
        if origins is not None:

            def origins_at(k: jax.Array) -> jax.Array:
                own = read_chunk(origins, MARGIN + start + k, _BLOCK)
                return jnp.where(is_kept, own, take(origins, MARGIN + start))

            new = new.replace(origins=copy(new.origins, origins_at, count))
        return put(totals, row, column + count), new

    blank = stream.replace(
        data=jnp.zeros(size + _BLOCK, jnp.uint8),
        tokens=jnp.full(size, NO_TOKEN, jnp.int32),
        splits=None if stream.splits is None else jnp.zeros(size, bool),
        origins=None if origins is None else jnp.zeros(size + _BLOCK, jnp.int32),
    )
    firsts, lasts = pack_bits(is_written & ~continues(0)), pack_bits(is_written & ~continues(1))
    totals, new = for_each_run(firsts, lasts, write, (jnp.zeros(stream.rows, jnp.int32), blank))
    return new.replace(
        data=new.data[:size],
        tokens=put(new.tokens, size - 1, NO_TOKEN),
        origins=None if new.origins is None else new.origins[:size],
    ), totals
