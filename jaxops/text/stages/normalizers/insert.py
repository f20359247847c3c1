"""Replace with a pattern that can match the empty string, where it inserts its content."""

import jax
import jax.numpy as jnp

from jaxops.text.core import utf8
from jaxops.text.core.arrays import neighbours, take
from jaxops.text.core.rewrite import DELETE, KEEP, build_pool, rewrite
from jaxops.text.core.stream import GAP, Stage, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.regex.pattern import NullableRegex, load_if_nullable
from jaxops.text.stages.normalizers import replace

_MAX_CONTENT = 127  # One edit may write it on both sides of a byte.


@struct
class Insert:
    pattern: NullableRegex
    pool: Array
    # int32[4 * 256]: for each byte, the content alone, before it, after it, and on both sides
    edits: Array
    growth: int = static()

    def __call__(self, stream: Stream) -> Stream:
        (begins, inside), empty = self.pattern.find(stream)
        ends_match = inside & ~neighbours(inside & ~begins, False)(1)
        # Inserted text gets the offsets of the character before it, if there is one.
        at_start = empty.before & stream.piece_edges()[0]
        after = empty.after | neighbours(empty.before & ~at_start, False)(1)
        sides = at_start.astype(jnp.int32) + 2 * after.astype(jnp.int32)
        written = take(self.edits, 256 * sides + stream.data.astype(jnp.int32))
        edits = jnp.where(ends_match | (sides > 0), written, jnp.where(inside, DELETE, KEEP))
        stream = rewrite(stream, edits, self.pool, self.growth)
        # A row that overflows may be cut before an edit, and so before a character's last byte.
        return stream.replace(data=jnp.where(_lacks_last_byte(stream.data), GAP, stream.data))


def _lacks_last_byte(data: jax.Array) -> jax.Array:
    """bool[size]: the bytes of each character that has a `GAP` in place of its last byte."""
    byte = neighbours(data, GAP)
    found = jnp.zeros_like(data, bool)
    for size, lowest_lead in ((2, 0xC0), (3, 0xE0), (4, 0xF0)):
        for place in range(size - 1):
            is_long = (byte(-place) >= lowest_lead) & (byte(-place) < utf8.FIRST_MARKER)
            found |= is_long & (byte(size - 1 - place) == GAP)
    return found


def load_replace(spec: Spec) -> tuple[Stage, ...]:
    pattern = load_if_nullable(spec["pattern"])
    if pattern is None:
        return replace.load(spec)
    content = spec.get("content", str).encode()
    if len(content) > _MAX_CONTENT:
        limit = f"the limit is {_MAX_CONTENT} for a pattern that can match the empty string"
        spec["content"].refuse(f"has {len(content)} bytes; {limit}")
    around = [
        content * before + bytes([byte]) + content * after
        for before, after in ((1, 0), (0, 1), (1, 1))
        for byte in range(256)
    ]
    return (Insert(pattern, *build_pool([content] * 256 + around), 2 * len(content) + 1),)
