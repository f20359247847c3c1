"""Replace: replacing each match of a pattern by a string."""

import jax.numpy as jnp

from jaxops.text.core.arrays import neighbours
from jaxops.text.core.rewrite import DELETE, KEEP, build_pool, rewrite
from jaxops.text.core.stream import Stage, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.regex.pattern import Pattern, load_pattern


@struct
class Replace:
    pattern: Pattern
    pool: Array
    edit: int = static()
    growth: int = static()

    def __call__(self, stream: Stream) -> Stream:
        begins, inside = self.pattern.find(stream)
        # The replacement is written at a match's last byte, to get that character's offsets.
        is_last = ~neighbours(inside & ~begins, False)(1)
        edits = jnp.where(inside, jnp.where(is_last, self.edit, DELETE), KEEP)
        return rewrite(stream, edits, self.pool, self.growth)


def load(spec: Spec) -> tuple[Stage, ...]:
    content = spec.get("content", str).encode()
    pool, (edit,) = build_pool([content])
    return (Replace(load_pattern(spec["pattern"]), pool, int(edit), len(content)),)
