"""Strip: removing whitespace from the ends of the text."""

import jax.numpy as jnp

from jaxops.text import unicode
from jaxops.text.core.arrays import take
from jaxops.text.core.scans import last_marked, next_marked
from jaxops.text.core.stream import GAP, Stage, Stream
from jaxops.text.core.struct import static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.tables.character_table import CharacterTable


@struct
class Strip:
    whitespace: CharacterTable
    left: bool = static()
    right: bool = static()

    def __call__(self, stream: Stream) -> Stream:
        """Whitespace is at an end if the nearest other byte on that side is a marker."""
        is_whitespace = self.whitespace.of_bytes(stream.data)
        outer = jnp.zeros_like(is_whitespace)
        if self.left:
            nearest = last_marked(~is_whitespace)
            outer |= (nearest < 0) | ~take(stream.is_text, nearest)
        if self.right:
            outer |= ~take(stream.is_text, next_marked(~is_whitespace))
        return stream.replace(data=jnp.where(is_whitespace & outer, GAP, stream.data))


def load(spec: Spec) -> tuple[Stage, ...]:
    whitespace = CharacterTable.build(unicode.members("whitespace"))
    return (Strip(whitespace, spec.get("strip_left", bool), spec.get("strip_right", bool)),)
