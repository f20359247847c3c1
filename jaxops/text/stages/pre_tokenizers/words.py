"""BertPreTokenizer, Whitespace and WhitespaceSplit: splitting by kinds of character."""

import jax.numpy as jnp
import numpy as np

from jaxops.text import unicode
from jaxops.text.core.arrays import neighbours
from jaxops.text.core.stream import GAP, Stage, Stream
from jaxops.text.core.struct import struct
from jaxops.text.load.spec import Spec
from jaxops.text.tables.character_table import CharacterTable

_OTHER, _WORD, ISOLATED, SPACE = range(4)


@struct
class Words:
    """Removes whitespace. A piece is a run of one kind, or a single `ISOLATED` character."""

    kinds: CharacterTable

    @classmethod
    def build(cls, **classes: int) -> "Words":
        """Each keyword names a Unicode class, and gives the kind of its characters."""
        kinds = np.where(unicode.members("whitespace"), SPACE, _OTHER).astype(np.uint8)
        for name, kind in classes.items():
            kinds[unicode.members(name)] = kind
        return cls(CharacterTable.build(kinds))

    def __call__(self, stream: Stream) -> Stream:
        kind = neighbours(self.kinds.of_bytes(stream.data), _OTHER)
        stream = stream.split_at((kind(0) != kind(-1)) | ((kind(0) == ISOLATED) & stream.is_lead))
        return stream.replace(data=jnp.where(kind(0) == SPACE, GAP, stream.data))


def load_bert(spec: Spec, split_chinese: bool = False) -> tuple[Stage, ...]:
    isolated = ["punctuation", "bert_chinese"] if split_chinese else ["punctuation"]
    return (Words.build(**dict.fromkeys(isolated, ISOLATED)),)


def load_whitespace(spec: Spec) -> tuple[Stage, ...]:
    return (Words.build(word=_WORD),)


def load_whitespace_split(spec: Spec) -> tuple[Stage, ...]:
    return (Words.build(),)
