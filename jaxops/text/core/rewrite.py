"""Replacing bytes by any number of others, which every stage that changes text comes down to."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core import utf8
from jaxops.text.core.arrays import indices, neighbours, once, put, take
from jaxops.text.core.scans import running_max, running_sum
from jaxops.text.core.stream import GAP, NO_TOKEN, Stream
from jaxops.text.core.struct import Array

# An edit is an int32 that says what a byte becomes: an address in a pool of bytes, and a size.
SIZE_BITS = 8
MAX_REPLACEMENT = (1 << SIZE_BITS) - 1
MAX_POOL = 1 << 22
KEEP = -1
DELETE = 0


def pool_of(replacements: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """The pool that holds `replacements`, and the edit that writes each of them."""
    sizes = np.fromiter(map(len, replacements), np.int64, len(replacements))
    if sizes.max(initial=0) > MAX_REPLACEMENT:
        raise ValueError(f"a replacement has {sizes.max()} bytes; the limit is {MAX_REPLACEMENT}")
    if sizes.sum() >= MAX_POOL:
        raise ValueError(f"the replacements have {sizes.sum()} bytes; the limit is {MAX_POOL}")
    edits = np.where(sizes > 0, (sizes.cumsum() - sizes) << SIZE_BITS | sizes, DELETE)
    return np.frombuffer(b"".join(replacements) + b"\0", np.uint8), edits.astype(np.int32)


def at_leads(edits: jax.Array, data: jax.Array) -> jax.Array:
    """Turn edits that each byte has from its character into edits of the bytes."""
    return jnp.where(utf8.is_continuation(data) & (edits != KEEP), DELETE, edits)


def rewrite(stream: Stream, edits: jax.Array, pool: Array, growth: float) -> Stream:
    """Apply int32[size] `edits`, which make no row more than `growth` times as long.

    A row that outgrows `stream.max_width` is cut between characters and counted in `overflow`.
    New bytes have the origin of the byte that they replace.
    """
    rows, width = stream.rows, stream.grown_width(growth)
    byte = neighbours(stream.data, GAP)
    spare_gap = (byte(0) == GAP) & (byte(1) == GAP)  # One gap ends a piece as well as many do.
    sizes = jnp.where(edits == KEEP, jnp.where(spare_gap, 0, 1), edits & MAX_REPLACEMENT)

    columns = (running_sum(sizes) - sizes).reshape(rows, -1)
    columns -= columns[:, :1]
    can_end = ~(utf8.is_continuation(stream.data) & (edits == KEEP)).reshape(rows, -1)
    lengths = jnp.where(can_end & (columns < width), columns, 0).max(axis=1, keepdims=True)
    targets = once((columns + indices(rows)[:, None] * width).reshape(-1))
    written = (sizes > 0) & (columns < lengths).reshape(-1)

    # Each byte marks where its output begins; the bytes after a mark belong to the same source.
    marks = put(jnp.full(rows * width, -1, jnp.int32), targets, stream.positions(), where=written)
    sources, begins = running_max(marks), marks >= 0
    addresses = jnp.where(edits == KEEP, stream.positions(), stream.size + (edits >> SIZE_BITS))
    addresses = once(take(once(addresses - targets), sources) + indices(rows * width))
    data = take(jnp.concatenate([stream.data, jnp.asarray(pool)]), addresses)
    return stream.replace(
        data=jnp.where((indices(width)[None] < lengths).reshape(-1), data, GAP),
        tokens=jnp.where(begins, take(stream.tokens, sources), NO_TOKEN),
        splits=None if stream.splits is None else begins & take(stream.splits, sources),
        origins=None if stream.origins is None else take(stream.origins, sources),
        overflow=stream.overflow + columns[:, -1] - lengths[:, 0],
    )
