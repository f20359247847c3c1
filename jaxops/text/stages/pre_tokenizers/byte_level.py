"""ByteLevel, GPT-2's pre-tokenizer: a space in front, a split, and bytes written as letters."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text import unicode
from jaxops.text.core import utf8
from jaxops.text.core.arrays import materialize, neighbours, take
from jaxops.text.core.rewrite import KEEP, build_pool, rewrite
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

    Whether this pattern splits at a byte depends only on a few bytes around it, so it needs no
    automaton. `byte(k)` and `kind(k)` are the byte `k` places ahead and its character's kind.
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

        # Split where the kind changes, except after a space, which joins what follows it. Also
        # split before the last character of a run of whitespace, if other text follows.
        after_space = byte(-1) == _SPACE
        is_whitespace = kind(0) == _WHITESPACE
        kind_changes = (kind(0) != kind(-1)) & ~after_space
        before_word = joined(3) & (kind(3) != _WHITESPACE)  # Whitespace has at most three bytes.
        for size in (2, 1):
            ends_run = joined(size) & (kind(size) != _WHITESPACE)
            before_word = jnp.where(utf8.is_continuation(byte(size)), before_word, ends_run)
        splits = kind_changes | (is_whitespace & before_word & stream.is_lead)

        def followed_by(letters: str) -> jax.Array:
            found = joined(1) & (byte(1) == ord(letters[0]))
            return found if len(letters) == 1 else found & joined(2) & (byte(2) == ord(letters[1]))

        # A contraction such as 'll counts only where a piece would start anyway. It removes the
        # split after its apostrophe, and adds one at its end.
        apostrophe = (byte(0) == ord("'")) & (kind_changes | ~joined(0))
        short = followed_by("s") | followed_by("t") | followed_by("m") | followed_by("d")
        long = followed_by("re") | followed_by("ve") | followed_by("ll")
        sizes = jnp.where(short, jnp.uint8(2), jnp.where(long, jnp.uint8(3), 0))
        contraction = neighbours(jnp.where(apostrophe, sizes, 0), 0)
        splits = (splits & (contraction(-1) == 0)) | (contraction(-2) == 2) | (contraction(-3) == 3)
        return stream.split_at(materialize(splits))


@struct
class SpellBytes:
    """Replaces each byte by its letter of `ALPHABET`. Byte-level BPE skips this stage."""

    pool: Array
    edits: Array  # int32[256]

    def __call__(self, stream: Stream) -> Stream:
        edits = jnp.where(stream.is_text, take(self.edits, stream.data.astype(jnp.int32)), KEEP)
        return rewrite(stream, edits, self.pool, growth=2)


def load(spec: Spec) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    if spec.get("add_prefix_space", bool):
        stages.append(Prepend.build(" ", skip_if_present=True))
    if spec.get("use_regex", bool, True):
        stages.append(Gpt2Split.build())
    return *stages, SpellBytes(*build_pool([letter.encode() for letter in ALPHABET]))
