"""Splitting into words by the kinds of neighbouring characters."""

import jax.numpy as jnp
import numpy as np

from jaxops.text import unicode
from jaxops.text.core.arrays import neighbours
from jaxops.text.core.stream import GAP, Stage, Stream
from jaxops.text.core.struct import struct
from jaxops.text.load.spec import Spec
from jaxops.text.tables.character_table import CharacterTable

_OTHER, _WORD, _ALONE, _SPACE = range(4)


@struct
class Words:
    """Whitespace is removed, and a piece is a run of one kind, or one character that is alone."""

    kinds: CharacterTable

    @classmethod
    def build(cls, **classes: int) -> "Words":
        kinds = np.where(unicode.members("whitespace"), _SPACE, _OTHER).astype(np.uint8)
        for name, kind in classes.items():
            kinds[unicode.members(name)] = kind
        return cls(CharacterTable.build(kinds))

    def __call__(self, stream: Stream) -> Stream:
        kind = neighbours(self.kinds.of_bytes(stream.data), _OTHER)
        stream = stream.split_at((kind(0) != kind(-1)) | ((kind(0) == _ALONE) & stream.is_lead))
        return stream.replace(data=jnp.where(kind(0) == _SPACE, GAP, stream.data))


def load_bert(spec: Spec, split_chinese: bool = False) -> tuple[Stage, ...]:
    alone = ["punctuation", "bert_chinese"] if split_chinese else ["punctuation"]
    return (Words.build(**dict.fromkeys(alone, _ALONE)),)


def load_whitespace(spec: Spec) -> tuple[Stage, ...]:
    return (Words.build(word=_WORD),)


def load_whitespace_split(spec: Spec) -> tuple[Stage, ...]:
    return (Words.build(),)
