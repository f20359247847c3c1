"""`Tokenizer`: the tables that `load_tokenizer` builds, and looking up single tokens."""

import dataclasses
import operator

from jaxops import _checks
from jaxops.text.core.struct import static, struct
from jaxops.text.stages.decoders import DecoderTables
from jaxops.text.stages.pipeline import Pipeline
from jaxops.text.stages.post_processors import PostProcessor


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Compared by fingerprint, so that a tokenizer that is loaded again reuses `jit`'s cache."""

    fingerprint: str
    ids: dict[str, int] = dataclasses.field(compare=False, repr=False)
    tokens: list[str | None] = dataclasses.field(compare=False, repr=False)


@struct
class Tokenizer:
    """A pytree of tables, made by `load_tokenizer`.

    Pass it to a jitted function as an argument. Closing over it works too, but makes its tables
    constants of the program, which compiles more slowly.

    Attributes:
        pad_id: what rows are padded with: the padding token, or else the end token, or else 0.
        bos_id: the token that begins a text, or None.
        eos_id: the token that ends a text, or None.
    """

    _pipeline: Pipeline
    _decoder: DecoderTables
    _post_processor: PostProcessor = static()
    _vocabulary: Vocabulary = static()
    pad_id: int = static()
    bos_id: int | None = static()
    eos_id: int | None = static()

    @property
    def vocab_size(self) -> int:
        """One more than the highest id, added tokens included."""
        return len(self._vocabulary.tokens)

    @property
    def fingerprint(self) -> str:
        """A SHA-256, in hexadecimal, of the files and the options that it was loaded from."""
        return self._vocabulary.fingerprint

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it (`"Ġthe"`, `"##ing"`), or None."""
        return self._vocabulary.ids.get(token)

    def id_to_token(self, id: int) -> str | None:
        """The token as the vocabulary spells it, or None."""
        return self._vocabulary.tokens[id] if 0 <= operator.index(id) < self.vocab_size else None

    def __repr__(self) -> str:
        ids = f"pad_id={self.pad_id}, bos_id={self.bos_id}, eos_id={self.eos_id}"
        return f"Tokenizer(vocab_size={self.vocab_size}, {ids})"


def check_tokenizer(function: str, tokenizer: object) -> None:
    if not isinstance(tokenizer, Tokenizer):
        found = f"is of type {type(tokenizer).__module__}.{type(tokenizer).__name__}"
        rule = "come from jaxops.text.load_tokenizer"
        raise TypeError(_checks.message(function, "tokenizer", found, rule))
