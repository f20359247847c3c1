"""GPT-2's pre-tokenizer: an optional space in front, its split pattern, and bytes as letters."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text import unicode
from jaxops.text.core import utf8
from jaxops.text.core.arrays import neighbours, once, take
from jaxops.text.core.rewrite import KEEP, pool_of, rewrite
from jaxops.text.core.stream import GAP, Stage, Stream
from jaxops.text.core.struct import Array, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.normalizers.prepend import Prepend
from jaxops.text.tables.byte_alphabet import ALPHABET
from jaxops.text.tables.character_table import CharacterTable

_OTHER, _LETTER, _NUMBER, _WHITESPACE = range(4)
_SPACE = ord(" ")


@struct
class Gpt2Split:
    r"""`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`.

    Where this pattern splits depends only on nearby characters, so it needs no automaton.
    """

    kinds: CharacterTable

    @classmethod
    def build(cls) -> "Gpt2Split":
        kinds = unicode.members(r"\p{L}").astype(np.uint8) * np.uint8(_LETTER)
        kinds[unicode.members(r"\p{N}")] = _NUMBER
        kinds[unicode.members(r"\s")] = _WHITESPACE
        return cls(CharacterTable.build(kinds))

    def __call__(self, stream: Stream) -> Stream:
        byte = neighbours(stream.data, GAP)
        kind = neighbours(self.kinds.of_bytes(stream.data), _OTHER)
        split = None if stream.splits is None else neighbours(stream.splits, False)

        def joined(k: int) -> jax.Array:
            """Whether the bytes at `k - 1` and `k` are in one piece."""
            both_text = jnp.maximum(byte(k - 1), byte(k)) < utf8.FIRST_MARKER
            return both_text if split is None else both_text & ~split(k)

        # A space joins what follows it, and a run of whitespace gives up its last character.
        after_space = byte(-1) == _SPACE
        is_whitespace = kind(0) == _WHITESPACE
        changes = (kind(0) != kind(-1)) & ~after_space
        before_word = joined(3) & (kind(3) != _WHITESPACE)  # Whitespace has at most three bytes.
        for size in (2, 1):
            ends_run = joined(size) & (kind(size) != _WHITESPACE)
            before_word = jnp.where(utf8.is_continuation(byte(size)), before_word, ends_run)
        splits = changes | (is_whitespace & before_word & stream.is_lead)

        def spells(letters: str) -> jax.Array:
            found = joined(1) & (byte(1) == ord(letters[0]))
            return found if len(letters) == 1 else found & joined(2) & (byte(2) == ord(letters[1]))

        # A contraction counts only where a match would begin anyway.
        apostrophe = (byte(0) == ord("'")) & (changes | ~joined(0))
        short = spells("s") | spells("t") | spells("m") | spells("d")
        long = spells("re") | spells("ve") | spells("ll")
        sizes = jnp.where(short, jnp.uint8(2), jnp.where(long, jnp.uint8(3), 0))
        contraction = neighbours(jnp.where(apostrophe, sizes, 0), 0)
        splits = (splits & (contraction(-1) == 0)) | (contraction(-2) == 2) | (contraction(-3) == 3)
        return stream.split_at(once(splits))


@struct
class SpellBytes:
    """Writes each byte as its letter. Byte-level BPE reads the bytes themselves and skips this."""

    pool: Array
    edits: Array  # int32[256]

    def __call__(self, stream: Stream) -> Stream:
        edits = jnp.where(stream.is_text, take(self.edits, stream.data.astype(jnp.int32)), KEEP)
        return rewrite(stream, edits, self.pool, growth=2)


def load(spec: Spec) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    if spec.get("add_prefix_space", bool):
        stages.append(Prepend.build(" ", unless_there=True))
    if spec.get("use_regex", bool, True):
        stages.append(Gpt2Split.build())
    return *stages, SpellBytes(*pool_of([letter.encode() for letter in ALPHABET]))
