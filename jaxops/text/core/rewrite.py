"""Replacing each byte of a stream by zero or more bytes. Stages that change text use this.

A stage says what each byte becomes with an int32 *edit*: `KEEP`, `DELETE`, or `address << SIZE_BITS
| size`, which names `size` bytes in a *pool* of replacement strings.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import (
    MARGIN,
    for_range,
    indices,
    materialize,
    neighbours,
    on_cpu,
    put,
    read_slice,
    take,
    with_margins,
    write_slice,
)
from jaxops.text.core.native import for_each_run
from jaxops.text.core.scans import pack_bits, running_max, running_sum
from jaxops.text.core.stream import GAP, NO_TOKEN, Stream
from jaxops.text.core.struct import Array

SIZE_BITS = 8
MAX_REPLACEMENT = (1 << SIZE_BITS) - 1
MAX_POOL = 1 << 22
KEEP = -1
DELETE = 0
_BLOCK = 8  # Bytes that the CPU copies at a time.


def build_pool(replacements: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """The uint8 pool of all `replacements`, and int32[len(replacements)]: the edit for each."""
    sizes = np.fromiter(map(len, replacements), np.int64, len(replacements))
    if sizes.max(initial=0) > MAX_REPLACEMENT:
        raise ValueError(f"a replacement has {sizes.max()} bytes; the limit is {MAX_REPLACEMENT}")
    if sizes.sum() >= MAX_POOL:
        raise ValueError(f"the replacements have {sizes.sum()} bytes; the limit is {MAX_POOL}")
    edits = np.where(sizes > 0, (sizes.cumsum() - sizes) << SIZE_BITS | sizes, DELETE)
    return np.frombuffer(b"".join(replacements) + bytes(_BLOCK), np.uint8), edits.astype(np.int32)


def keep_lead_edits(edits: jax.Array, data: jax.Array) -> jax.Array:
    """Turn per-character edits into per-byte edits, both int32[size].

    Every byte arrives with its character's edit. The first byte of a replaced character keeps that
    edit and the others are deleted, so the replacement is written once.
    """
    return jnp.where(utf8.is_continuation(data) & (edits != KEEP), DELETE, edits)


def rewrite(stream: Stream, edits: jax.Array, pool: Array, growth: float) -> Stream:
    """Apply int32[size] `edits` to the stream.

    `growth` bounds how many times longer a row can get, and so sets the new width. A row that
    outgrows `stream.max_width` is cut at a character boundary, and the lost bytes are counted in
    `overflow`. New bytes get the origin of the byte that they replace.
    """
    width = stream.grown_width(growth)
    written, totals = (_write_serially if on_cpu() else _write_in_parallel)(
        stream, edits, pool, width
    )

    def lengths_that_fit() -> jax.Array:
        columns = _output_columns(stream, _output_sizes(stream, edits))
        can_end = ~(utf8.is_continuation(stream.data) & (edits == KEEP)).reshape(columns.shape)
        return jnp.where(can_end & (columns < width), columns, 0).max(axis=1)

    lengths = lax.cond(totals.max() < width, lambda: totals, lengths_that_fit)
    is_inside = (indices(width)[None] < lengths[:, None]).reshape(-1)
    return written.replace(
        data=jnp.where(is_inside, written.data, GAP),
        overflow=stream.overflow + totals - lengths,
    )


def _output_sizes(stream: Stream, edits: jax.Array) -> jax.Array:
    """int32[size]: how many bytes each byte becomes. A run of gaps shrinks to at most one."""
    byte = neighbours(stream.data, GAP)
    is_last = (indices(stream.width) == stream.width - 1)[None].repeat(stream.rows, axis=0).ravel()
    is_dropped = (byte(0) & byte(1) == GAP) | is_last
    return jnp.where(edits == KEEP, (~is_dropped).astype(jnp.int32), edits & MAX_REPLACEMENT)


def _output_columns(stream: Stream, sizes: jax.Array) -> jax.Array:
    """int32[rows, width]: the column of the new row at which each byte's output starts."""
    # The barrier keeps the slice below out of the scan's kernel, which XLA:GPU cannot compile.
    sums = running_sum(sizes) if on_cpu() else materialize(running_sum(sizes))
    columns = (sums - sizes).reshape(stream.rows, -1)
    return columns - columns[:, :1]


def _write_in_parallel(
    stream: Stream, edits: jax.Array, pool: Array, width: int
) -> tuple[Stream, jax.Array]:
    """The rewritten stream, and int32[rows]: the length that each row needs.

    Each input byte scatters its position to where its output starts. Positions only increase, so a
    running maximum tells every output byte which input byte it came from. Data past the end of a
    row is arbitrary.
    """
    size, sizes = stream.rows * width, _output_sizes(stream, edits)
    columns = _output_columns(stream, sizes)
    targets = materialize((columns + indices(stream.rows)[:, None] * width).reshape(-1))
    is_written = (sizes > 0) & (columns < width - 1).reshape(-1)

    marks = put(jnp.full(size, -1, jnp.int32), targets, stream.positions(), where=is_written)
    sources, begins = running_max(marks), marks >= 0
    # Addresses index the old data followed by the pool.
    addresses = jnp.where(edits == KEEP, stream.positions(), stream.size + (edits >> SIZE_BITS))
    addresses = materialize(take(materialize(addresses - targets), sources) + indices(size))
    return stream.replace(
        data=take(jnp.concatenate([stream.data, jnp.asarray(pool)]), addresses),
        tokens=jnp.where(begins, take(stream.tokens, sources), NO_TOKEN),
        splits=None if stream.splits is None else begins & take(stream.splits, sources),
        origins=None if stream.origins is None else take(stream.origins, sources),
    ), columns[:, -1]


def _write_serially(
    stream: Stream, edits: jax.Array, pool: Array, width: int
) -> tuple[Stream, jax.Array]:
    """Like `_write_in_parallel`, but copies each replacement and each run of kept bytes in turn.

    Copies are in whole blocks of `_BLOCK` bytes. The next copy overwrites any excess.
    """
    size, data = stream.rows * width, with_margins(stream.data, GAP)
    is_written = materialize(_output_sizes(stream, edits) > 0)
    # A token or a split starts a new run, so only a run's first byte can have one.
    starts_run = stream.tokens != NO_TOKEN
    starts_run = starts_run if stream.splits is None else starts_run | stream.splits
    is_copied = neighbours(is_written & (edits == KEEP), False)
    continues = neighbours(is_copied(-1) & is_copied(0) & ~starts_run, False)
    origins = None if stream.origins is None else with_margins(stream.origins, 0)

    def write(start: jax.Array, length: jax.Array, carry: tuple) -> tuple:
        totals, new = carry
        row, edit = lax.div(start, jnp.int32(stream.width)), take(edits, start)
        column, is_kept = materialize(take(totals, row)), edit == KEEP
        target, count = row * width + column, jnp.where(is_kept, length, edit & MAX_REPLACEMENT)

        def copy(
            new: jax.Array, block_at: Callable[[jax.Array], jax.Array], count: jax.Array
        ) -> jax.Array:
            return for_range(
                0, count, _BLOCK, lambda k, new: write_slice(new, target + k, block_at(k)), new
            )

        def copy_first(new: jax.Array, old: jax.Array) -> jax.Array:
            # What does not fit goes to the very last position, which is always a gap.
            return put(new, jnp.where(column < width - 1, target, size - 1), take(old, start))

        kept, replaced = jnp.where(is_kept, count, 0), jnp.where(is_kept, 0, count)
        text = copy(new.data, lambda k: read_slice(data, MARGIN + start + k, _BLOCK), kept)
        text = copy(text, lambda k: read_slice(pool, (edit >> SIZE_BITS) + k, _BLOCK), replaced)
        new = new.replace(data=text, tokens=copy_first(new.tokens, stream.tokens))
        if stream.splits is not None:
            new = new.replace(splits=copy_first(new.splits, stream.splits))
        if origins is not None:

            def origins_at(k: jax.Array) -> jax.Array:
                own = read_slice(origins, MARGIN + start + k, _BLOCK)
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
