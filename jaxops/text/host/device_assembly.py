"""Arranging tokens in padded rows on the accelerator that found them, for `on_device=True`.

The host has only each text's length. From those it works out which tokens each row takes.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks
from jaxops.text.core.arrays import indices, take
from jaxops.text.host.assembly import Sequences, plan_rows
from jaxops.text.host.programs import own_settings
from jaxops.text.layout import INT32_MAX, Layout, Padding
from jaxops.text.stages.post_processors import Part
from jaxops.text.types import Encoding


def assemble_on_device(
    function: str,
    sequences: Sequence[Sequences],
    valid: np.ndarray,
    layout: Layout,
    stride: int | None,
    padding: Padding,
    width_for: Callable[[int], int],
) -> Encoding[jax.Array, np.ndarray]:
    """`assemble`, for sequences that share one `Tokenized` whose ids were not fetched."""
    windows, lengths, per_row = plan_rows(function, sequences, valid, layout, stride)
    tokenized = sequences[0].tokenized
    if (size := sum(each.size for each in tokenized.fields["ids"])) > INT32_MAX:
        found, rule = f"takes room for {size:,} ids", "take under 2**31 with on_device=True"
        raise ValueError(_checks.message(function, "strings", found, rule, "Pass it in parts."))
    starts = [
        tokenized.starts[first + windows.inputs] + skipped
        for (_, first), skipped in zip(sequences, windows.skipped, strict=True)
    ]
    with own_settings(tokenized.fields["ids"][0].device):
        ids, mask, type_ids = _write_rows(
            tokenized.fields["ids"],
            np.array([starts, windows.kept], np.int32),
            template=layout.template,
            padding=padding,
            width=width_for(int(lengths.max(initial=0))),
        )
    return Encoding(ids, mask, type_ids, **per_row)


@functools.partial(jax.jit, static_argnames=("template", "padding", "width"))
def _write_rows(
    slices: list[jax.Array],
    runs: jax.Array,
    template: tuple[Part, ...],
    padding: Padding,
    width: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The ids, mask and type ids. `runs` is int32[2, sequences, rows]: starts, and then sizes."""
    tokens, (starts, sizes) = jnp.concatenate(slices), runs[..., None]
    ones = jnp.ones_like(sizes[0])
    part_sizes = [ones if part.sequence is None else sizes[part.sequence] for part in template]
    lengths = sum(part_sizes, 0 * ones)
    # Each column's position within the part of the template that is being written.
    slots = indices(width)[None] - (width - lengths if padding.side == "left" else 0 * lengths)
    mask = (slots >= 0) & (slots < lengths)
    ids, type_ids = jnp.full_like(slots, padding.id), jnp.zeros_like(slots)
    for part, size in zip(template, part_sizes, strict=True):
        inside = (slots >= 0) & (slots < size)
        own = part.token if part.sequence is None else take(tokens, starts[part.sequence] + slots)
        assert own is not None
        ids, type_ids = jnp.where(inside, own, ids), jnp.where(inside, part.type_id, type_ids)
        slots -= size
    return ids, mask, type_ids
