"""Splitting text into words before it is normalized, so that only new words need normalizing."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text import unicode
from jaxops.text.core.arrays import neighbours
from jaxops.text.core.stream import GAP, Stage, Stream
from jaxops.text.core.struct import static, struct
from jaxops.text.stages.normalizers.bert import AccentStripping
from jaxops.text.stages.normalizers.character_map import CharacterMap
from jaxops.text.stages.normalizers.precompiled import Precompiled
from jaxops.text.stages.normalizers.strings import normalize_string
from jaxops.text.stages.normalizers.unicode_forms import Reorder
from jaxops.text.stages.pre_tokenizers.words import ISOLATED, SPACE, Words
from jaxops.text.tables.trie import DEAD, ROOT

Ranges = tuple[tuple[int, int], ...]  # The first byte of each range, and its length.


@struct
class AsciiWords:
    """Makes those splits of a later `Words` that ASCII bytes decide, whatever is around them.

    Running it before the normalizers changes no token.
    """

    spaces: Ranges = static()
    isolated: Ranges = static()

    @classmethod
    def ahead_of(cls, normalizers: tuple[Stage, ...], splitter: Stage) -> "AsciiWords | None":
        """None unless the normalizers are known to treat the two sides of such a split apart."""
        if not normalizers or not isinstance(splitter, Words):
            return None

        def becomes(text: str, kind: int) -> bool:
            return set(splitter.kinds.of_string(normalize_string(normalizers, text))) == {kind}

        isolated = []
        if all(isinstance(each, CharacterMap | AccentStripping | Reorder) for each in normalizers):
            isolated = [byte for byte in range(128) if becomes(chr(byte), ISOLATED)]
        elif not (_keeps_spaces_apart(normalizers) and becomes("\r\n", SPACE)):
            return None
        spaces = [byte for byte in b"\t\n\r " if becomes(chr(byte), SPACE)]
        return cls(_ranges(spaces), _ranges(isolated)) if len(spaces) == 4 else None

    def __call__(self, stream: Stream) -> Stream:
        byte = neighbours(stream.data, GAP)
        is_space = _is_in(self.spaces, byte(0))
        splits = is_space | _is_in(self.isolated, byte(0)) | _is_in(self.isolated, byte(-1))
        # A space may be in one grapheme cluster with a mark after it, so then it stays.
        data = jnp.where(is_space & (byte(1) < 0x80), GAP, stream.data)
        return stream.split_at(splits).replace(data=data)


def _keeps_spaces_apart(normalizers: tuple[Stage, ...]) -> bool:
    """Whether they are one `Precompiled` that replaces no cluster with a space in it as a whole.

    Such a cluster starts with the space, or with a character that joins whatever follows it.
    """
    stage, *others = normalizers
    if others or not isinstance(stage, Precompiled):
        return False
    return all(
        functools.reduce(stage.clusters.step_numpy, first.encode(), np.array(ROOT)) == DEAD
        for first in (" ", *unicode.characters("GCB=Prepend"))
    )


def _ranges(members: list[int]) -> Ranges:
    runs = np.split(np.array(members, int), np.flatnonzero(np.diff(members) > 1) + 1)
    return tuple((int(run[0]), len(run)) for run in runs if len(run))


def _is_in(ranges: Ranges, data: jax.Array) -> jax.Array:
    tests = (data - first < length for first, length in ranges)  # Lower bytes wrap around.
    return functools.reduce(operator.or_, tests, jnp.zeros(data.shape, bool))
