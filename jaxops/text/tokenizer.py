"""`Tokenizer`: the tables that `load_tokenizer` builds, and what can be asked of them."""

import dataclasses
import operator
import os
import types
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal

import jax
import numpy as np

from jaxops import _checks
from jaxops.text.core.struct import on_device
from jaxops.text.stages.added_tokens import AddedToken
from jaxops.text.stages.decoders import DecoderTables
from jaxops.text.stages.pipeline import Pipeline
from jaxops.text.stages.post_processors import PostProcessor

if TYPE_CHECKING:
    from jaxops.text.load.api import Recipe


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Compared by fingerprint, so that a tokenizer that is loaded again reuses `jit`'s cache."""

    fingerprint: str
    ids: dict[str, int] = dataclasses.field(compare=False, repr=False)
    tokens: list[str | None] = dataclasses.field(compare=False, repr=False)
    added: tuple[AddedToken, ...] = dataclasses.field(compare=False, repr=False)
    special_ids: tuple[int, ...] = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the files say that decides no id, and so is no part of the fingerprint.

    It is compared all the same, or `jit` would hand one tokenizer's settings to another.
    """

    named_tokens: tuple[tuple[str, str], ...]
    model_max_length: int | None
    padding_side: Literal["left", "right"]
    chat_template: str | tuple[tuple[str, str], ...] | None
    recipe: "Recipe" = dataclasses.field(compare=False, repr=False)
    # Kept, so that a tokenizer that comes from a cache warns as it did when it was built.
    warnings: tuple[str, ...] = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """A pytree of tables, made by `load_tokenizer`.

    Pass it to a jitted function as an argument. Closing over it works too, but makes its tables
    constants of the program, which compiles more slowly.

    Loading and pickling it do not start JAX's back end. Its tables are copied to the device once,
    when JAX first takes it as a pytree.

    Attributes:
        pad_id: what rows are padded with: the padding token, or else the end token, or else 0.
        bos_id: the token that begins a text, or None.
        eos_id: the token that ends a text, or None.
    """

    _pipeline: Pipeline
    _decoder: DecoderTables
    _post_processor: PostProcessor
    _vocabulary: Vocabulary
    _settings: Settings
    pad_id: int
    bos_id: int | None
    eos_id: int | None
    # False once JAX has rebuilt it from leaves, which may be anything and must stay as they are.
    _as_loaded: bool = True

    @property
    def vocab_size(self) -> int:
        """One more than the highest id, added tokens included."""
        return len(self._vocabulary.tokens)

    @property
    def vocab(self) -> Mapping[str, int]:
        """The id of every token, added ones included. It is read-only."""
        return types.MappingProxyType(self._vocabulary.ids)

    @property
    def added_tokens(self) -> tuple[AddedToken, ...]:
        """The tokens that are found in the text before it is split, in order of id.

        Each has `content`, `id`, `special`, `normalized`, `lstrip`, `rstrip` and `single_word`.
        """
        return self._vocabulary.added

    @property
    def special_ids(self) -> tuple[int, ...]:
        """The ids that `skip_special_tokens` skips, in order."""
        return self._vocabulary.special_ids

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens that have a role, such as `{"eos_token": "</s>"}`."""
        return dict(self._settings.named_tokens)

    @property
    def model_max_length(self) -> int | None:
        """The most tokens that the model takes, or None. Pass it as `max_length` to truncate."""
        return self._settings.model_max_length

    @property
    def padding_side(self) -> Literal["left", "right"]:
        """The side that the files ask for. Calls pad on the right unless it is passed to them."""
        return self._settings.padding_side

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The Jinja chat template; or several by name, such as `"default"`; or None."""
        template = self._settings.chat_template
        return dict(template) if isinstance(template, tuple) else template

    @property
    def fingerprint(self) -> str:
        """A SHA-256, in hexadecimal, of the files and the options that decide its ids."""
        return self._vocabulary.fingerprint

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it (`"Ġthe"`, `"##ing"`), or None."""
        return self._vocabulary.ids.get(token)

    def id_to_token(self, id: int) -> str | None:
        """The token as the vocabulary spells it, or None."""
        return self._vocabulary.tokens[id] if 0 <= operator.index(id) < self.vocab_size else None

    def id_to_bytes(self, id: int) -> bytes | None:
        """What the token decodes to in the middle of a text (`b" the"`, `b"ing"`), or None.

        The bytes may be only part of a character.
        """
        if self.id_to_token(id) is None:
            return None
        tables = self._decoder
        tables.check_supported("id_to_bytes")
        entry = tables.variants[0] * self.vocab_size + operator.index(id)
        start, size = np.asarray(tables.spans)[entry]
        return np.asarray(tables.pool)[start : start + size].tobytes()

    def with_tokens(self, tokens: Iterable[str], *, special: bool = False) -> "Tokenizer":
        """A tokenizer that also finds `tokens` in the text, each as one id. This one is unchanged.

        A token that the vocabulary has keeps its id and, as in `tokenizers`, gets the new flags.
        The others get the next ids, so the model's embeddings must grow to the new `vocab_size`.

        Args:
            tokens: strings, or `tokenizers.AddedToken`s to set flags such as `lstrip`.
            special: match them before normalizing, and let `skip_special_tokens` skip them.
        """
        from jaxops.text.load.api import with_tokens  # Loading imports this module.

        return with_tokens(self, tokens, special)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write files that give the same ids here, in `tokenizers` and in `transformers`.

        Raises:
            ValueError: no `tokenizer.json` gives exactly this tokenizer's ids.
            FileExistsError: the folder holds a chat template that is not this tokenizer's.
        """
        from jaxops.text.load.saving import save  # Loading imports this module.

        save(self, folder)

    def __repr__(self) -> str:
        ids = f"pad_id={self.pad_id}, bos_id={self.bos_id}, eos_id={self.eos_id}"
        return f"Tokenizer(vocab_size={self.vocab_size}, {ids})"


_TABLE_KEYS = jax.tree_util.GetAttrKey("_pipeline"), jax.tree_util.GetAttrKey("_decoder")
_static_fields = operator.attrgetter(
    "_post_processor", "_vocabulary", "_settings", "pad_id", "bos_id", "eos_id"
)


def _flatten(tokenizer: Tokenizer) -> tuple[tuple[Pipeline, DecoderTables], tuple]:
    """`jit` would copy NumPy tables to the device at every call, so it gets their lasting copy."""
    pipeline, decoder = tokenizer._pipeline, tokenizer._decoder
    if tokenizer._as_loaded:
        pipeline, decoder = on_device(pipeline), on_device(decoder)
    return (pipeline, decoder), _static_fields(tokenizer)


def _flatten_with_keys(tokenizer: Tokenizer) -> tuple[list[tuple], tuple]:
    tables, fields = _flatten(tokenizer)
    return list(zip(_TABLE_KEYS, tables, strict=True)), fields


def _unflatten(fields: tuple, tables: Iterable) -> Tokenizer:
    values: tuple = *tables, *fields, False
    return Tokenizer(*values)


jax.tree_util.register_pytree_with_keys(Tokenizer, _flatten_with_keys, _unflatten, _flatten)


def check_tokenizer(function: str, tokenizer: object) -> None:
    if not isinstance(tokenizer, Tokenizer):
        found = f"is of type {type(tokenizer).__module__}.{type(tokenizer).__name__}"
        rule = "come from jaxops.text.load_tokenizer"
        raise TypeError(_checks.message(function, "tokenizer", found, rule))
