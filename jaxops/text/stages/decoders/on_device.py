"""Applying edits to bytes in JAX, for the decoders that follow `ByteFallback` or `Fuse`.

Text is `uint8[rows, width]`. A row is a series of *segments* of valid UTF-8, each ended by `END`,
which also pads the row. An edit acts on each segment separately and keeps every `END`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core.arrays import indices, materialize, neighbours, put, take
from jaxops.text.core.scans import last_marked, next_marked, running_max, running_sum
from jaxops.text.core.struct import Array
from jaxops.text.regex.pattern import Automaton
from jaxops.text.stages.decoders.edits import AddSpace, Edit, Replace, Strip, growth

END = np.uint8(0xFF)


def row_cumsum(values: jax.Array) -> jax.Array:
    """`cumsum(values, axis=1)`, as one scan over the flattened `int32[rows, length]`."""
    sums = running_sum(values.ravel()).reshape(values.shape)
    return sums - sums[:, :1] + values[:, :1]


def join_spans(
    pool: Array, addresses: jax.Array, starts: jax.Array, sizes: jax.Array, width: int
) -> jax.Array:
    """Copy each span of `pool` to its start in `uint8[rows, width]`. The rest is arbitrary.

    `addresses`, `starts` and `sizes` are `int32[rows, length]`. Each span writes its index where
    it starts, so a running maximum gives every output byte the span that it belongs to.
    """
    rows = len(starts)
    visible = (sizes > 0) & (starts + sizes > 0) & (starts < width)
    targets = indices(rows)[:, None] * width + jnp.maximum(starts, 0)
    marks = jnp.full(rows * width, -1, jnp.int32)
    owners = running_max(put(marks, targets.ravel(), indices(starts.size), where=visible.ravel()))
    shifts = take((addresses - starts).ravel(), owners).reshape(rows, width)
    return take(pool, shifts + indices(width)[None])


def segment_numbers(text: jax.Array) -> jax.Array:
    """`int32[rows, width]`: the index in its row of the segment that each byte is in, or ends."""
    is_end = (text == END).astype(jnp.int32)
    return row_cumsum(is_end) - is_end


def apply_edit(edit: Edit, text: jax.Array, where: jax.Array | bool = True) -> jax.Array:
    """Edit the segments whose bytes are true in `where`. Rows get `growth(edit)` times as wide."""
    data = text.ravel()
    inserts, drops, new = _changes(edit, data)
    inserts, drops = inserts.reshape(text.shape) & where, drops.reshape(text.shape) & where

    # Each byte becomes a span of `new + byte`, which the pool has for every value of a byte.
    pool = np.frombuffer(b"".join(new + bytes([byte]) for byte in range(256)), np.uint8)
    inserted = jnp.where(inserts, len(new), 0)
    addresses = text.astype(jnp.int32) * (len(new) + 1) + len(new) - inserted
    sizes = materialize(inserted + (~drops).astype(jnp.int32))
    stops, width = row_cumsum(sizes), text.shape[1] * growth(edit)
    edited = join_spans(pool, addresses, stops - sizes, sizes, width)
    return materialize(jnp.where(indices(width)[None] < stops[:, -1:], edited, END))


def _changes(edit: Edit, data: jax.Array) -> tuple[jax.Array, jax.Array, bytes]:
    """Masks of the bytes to insert before and of those to drop, and the text to insert."""
    match edit:
        case Replace(old, new):
            begins = _without_overlaps(_starts_with(data, old), old.encode())
            return begins, _covered(begins, old), new.encode()
        case AddSpace(prefix):
            is_first = neighbours(data, int(END))(-1) == END
            if prefix is None:
                return is_first, jnp.zeros_like(is_first), b" "
            has_prefix = is_first & _starts_with(data, prefix)
            return is_first & ~has_prefix, _covered(has_prefix, prefix), b" "
        case Strip(content, start, stop):
            # A copy is at an end if the nearest other byte on that side is an `END`.
            is_copy = _covered(_starts_with(data, content), content)
            places, size = indices(data.size), len(content.encode())
            before, after = last_marked(~is_copy), next_marked(~is_copy)
            leads = ((before < 0) | (take(data, before) == END)) & (places - before <= start * size)
            trails = (take(data, after) == END) & (after - places <= stop * size)
            return jnp.zeros_like(is_copy), is_copy & (leads | trails), b""


def _starts_with(data: jax.Array, text: str) -> jax.Array:
    """Whether a copy of `text` starts at each byte."""
    byte, found = neighbours(data, int(END)), jnp.ones_like(data, bool)
    for offset, expected in enumerate(text.encode()):
        found &= byte(offset) == expected
    return found


def _covered(begins: jax.Array, text: str) -> jax.Array:
    """The bytes of the copies of `text` that start at `begins`."""
    began, covered = neighbours(begins, False), jnp.zeros_like(begins)
    for offset in range(len(text.encode())):
        covered |= began(-offset)
    return covered


def _without_overlaps(begins: jax.Array, text: bytes) -> jax.Array:
    """Of the copies of `text` that start at `begins`, the leftmost ones that do not overlap."""
    if not any(text.startswith(text[offset:]) for offset in range(1, len(text))):
        return begins
    # The state counts the bytes that are left of the last copy.
    transitions = np.repeat(np.arange(-1, len(text) - 1).clip(0)[:, None], 2, axis=1)
    outputs = np.zeros_like(transitions)
    transitions[0, 1], outputs[0, 1] = len(text) - 1, 1
    return Automaton.build(transitions, outputs, 0).run(begins.astype(jnp.int32)) == 1
