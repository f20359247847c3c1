"""Lengths, offsets, windows and segment ids of any integer dtype, as int32 that masks alike.

Every implementation compares them in int32, to which a plain cast would wrap large values.
"""

import jax
import jax.numpy as jnp

from jaxops import dispatch
from jaxops.dispatch import Operands
from jaxops.ops.arrays import axis_labels, cast
from jaxops.ops.attention.options import AttentionOptions, window

# A position, an offset and a window can be added without overflow if they are within these.
_MAX_LENGTH = 2**28
UNLIMITED_WINDOW = 2**29

_INT32 = jnp.iinfo(jnp.int32)


def as_int32(options: AttentionOptions, operands: Operands) -> Operands:
    """The traced sides of a window arrive as scalars, and leave as `[1]`."""
    operands = dict(operands)
    traced_sides: list[str] = [name for name in ("before", "after") if name in operands]
    for name in traced_sides:
        side = _clipped(operands[name], -1, UNLIMITED_WINDOW)
        operands[name] = jnp.where(side < 0, UNLIMITED_WINDOW, side)
    for name in ("query_lengths", "key_lengths"):
        if name in operands:
            operands[name] = _clipped(operands[name], 0, _MAX_LENGTH)
    if "query_offset" in operands:
        # Once the window has left the sequence, moving it further changes nothing.
        before, after = (
            0 if side is None else side % UNLIMITED_WINDOW for side in window(options, operands)
        )
        widest = UNLIMITED_WINDOW + _MAX_LENGTH
        offset = _clipped(operands["query_offset"], -widest, widest)
        operands["query_offset"] = jnp.clip(offset, -after - _MAX_LENGTH, before + _MAX_LENGTH)
    if "query_segments" in operands:
        ids = [operands["query_segments"], operands["key_segments"]]
        if any(jnp.iinfo(each.dtype).max > _INT32.max for each in ids):
            ids = _ranks(*ids)
        operands["query_segments"], operands["key_segments"] = (cast(x, jnp.int32) for x in ids)
    return operands | {name: operands[name][None] for name in traced_sides}


def _clipped(x: jax.Array, least: int, most: int) -> jax.Array:
    own = jnp.iinfo(x.dtype)
    return jnp.clip(x, max(least, own.min), min(most, own.max)).astype(jnp.int32)


def _ranks(query_ids: jax.Array, key_ids: jax.Array) -> list[jax.Array]:
    """Replace each positive id by its rank among the distinct ones of its row, counting from 1.

    Zero stays zero, and negative ids become -1. Ranks keep the order of the ids, by which tiles are
    skipped. The ids are `[batch or 1, length]`.
    """
    labels = [(axis_labels(each)[0], None) for each in (query_ids, key_ids)]
    sides = dispatch.align_labelled({"query": query_ids, "key": key_ids}, labels).values()
    # Zeros that broadcast both sides to one batch size and sharding.
    rows = sum((each > 0).sum(1, jnp.int32, keepdims=True) for each in sides) * 0
    unsigned = jnp.uint64 if any(each.dtype.itemsize == 8 for each in sides) else jnp.uint32
    ids = jnp.concatenate(
        [jnp.maximum(each, 0).astype(unsigned) + jnp.astype(rows, unsigned) for each in sides], 1
    )
    places = rows + jax.lax.broadcasted_iota(jnp.int32, (1, ids.shape[1]), 1)

    ordered, places = jax.lax.sort((ids, places), num_keys=1)
    previous = jax.lax.pad(ordered, jnp.zeros((), unsigned), [(0, 0, 0), (1, -1, 0)])
    ranks = jax.lax.cumsum((ordered != previous).astype(jnp.int32), 1)
    _, ranks = jax.lax.sort((places, ranks), num_keys=1)
    parts = ranks[:, : query_ids.shape[1]], ranks[:, query_ids.shape[1] :]
    return [jnp.where(each < 0, -1, part) for each, part in zip(sides, parts, strict=True)]
