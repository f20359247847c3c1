"""Running the stages in order, from bytes to tokens, and finding each token's offsets."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops.text.core.arrays import neighbours, take
from jaxops.text.core.scans import last_marked, next_marked, running_count
from jaxops.text.core.stream import (
    ADDED,
    AFTER_ADDED,
    BEFORE_ADDED,
    NO_TOKEN,
    SEPARATOR,
    Stage,
    Stream,
    run_stages,
)
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.stages.added_tokens import AddedTokens
from jaxops.text.stages.models.bpe import Bpe, ByteAlphabet
from jaxops.text.stages.normalizers.prepend import Prepend
from jaxops.text.stages.pre_tokenizers.byte_level import SpellBytes
from jaxops.text.stages.pre_tokenizers.metaspace import Metaspace

# Arrays with an entry for each token. There is always "ids". With offsets there are also:
# - "start" and "end": the token's span in its text, in characters;
# - "word": the index of its piece in that text, and "text": the index of the text in its row;
# - "leading" and "trailing", if offsets are trimmed: the characters of whitespace at each end.
Fields = dict[str, jax.Array]


@struct
class Pipeline:
    added: AddedTokens | None
    normalizers: tuple[Stage, ...]
    added_after_normalizing: AddedTokens | None
    pre_tokenizers: tuple[Stage, ...]
    model: Stage
    spaces: Array | None  # int32[ids, 3]: leading spaces, trailing spaces, 1 if it is all spaces
    needs_origins: bool = static()  # Some stage reads `Stream.origins`, even without offsets.
    may_grow: bool = static(default=True)  # Some stage can lengthen text.
    ascii_words: Stage | None = None  # Splits words ahead of the normalizers, for a word cache.

    def run(
        self, rows: jax.Array, max_width: int, *, split_special_tokens: bool, offsets: bool
    ) -> tuple[Stream, Callable[[jax.Array], Fields]]:
        """Tokenize uint8[rows, width].

        Returns the final stream, and a function from the positions of tokens in it to their fields.
        """
        stream = Stream.from_rows(rows, max_width, track_origins=offsets or self.needs_origins)
        stream = run_stages(self._before_model(split_special_tokens), stream)
        if not offsets:
            stream = stream.replace(origins=None)
        stream = self.model(stream)

        def fields(positions: jax.Array) -> Fields:
            ids = take(stream.tokens, positions)
            return {"ids": ids} | (self._offset_fields(stream, positions, ids) if offsets else {})

        return stream, fields

    @property
    def gains_from_word_cache(self) -> bool:
        """Byte-level BPE that cuts words and looks up the pieces is as fast without one."""
        model = self.model
        is_quick = (
            isinstance(model, Bpe)
            and isinstance(model.alphabet, ByteAlphabet)
            and not model.ignore_merges
        )
        return any(map(_splits, self.pre_tokenizers)) and not is_quick

    def around_words(
        self, split_special_tokens: bool
    ) -> tuple[tuple[Stage, ...], tuple[Stage, ...]]:
        """The stages that split text into words, and those that then take each word on its own."""
        if self.ascii_words is not None:
            first = *_extraction(self.added, split_special_tokens), self.ascii_words
            return first, (*self.normalizers, *self.pre_tokenizers, self.model)
        stages = self._before_model(split_special_tokens)
        # Rewriting words that are already split is work that their repeats can skip.
        is_deferred = (
            isinstance(stages[-1], Metaspace | SpellBytes)
            and any(map(_splits, self.pre_tokenizers[:-1]))
            and not self.needs_origins
        )
        count = len(stages) - is_deferred
        return stages[:count], (*stages[count:], self.model)

    def _before_model(self, split_special_tokens: bool) -> tuple[Stage, ...]:
        return (
            *_extraction(self.added, split_special_tokens),
            *self.normalizers,
            *_extraction(self.added_after_normalizing, split_special_tokens),
            *self.pre_tokenizers,
        )

    def _offset_fields(self, stream: Stream, positions: jax.Array, ids: jax.Array) -> Fields:
        assert stream.origins is not None
        origins, data = stream.origins, stream.data
        has_token = stream.tokens != NO_TOKEN
        first, _ = stream.piece_edges()
        is_added = take(data, positions) == ADDED

        # A token ends at the next token, piece or marker. An added token's span also includes the
        # whitespace that it stripped.
        ends = has_token | first | ~(stream.is_text | (data == ADDED))
        own_stop = take(next_marked(ends), positions + 1)
        stop = take(next_marked(data != AFTER_ADDED), own_stop)
        start = take(neighbours(last_marked(data != BEFORE_ADDED), -1)(-1), positions) + 1
        fields = {"start": take(origins, start), "end": take(origins, stop - 1) + 1}

        row_starts = positions // stream.width * stream.width
        text_starts = jnp.maximum(take(last_marked(data == SEPARATOR) + 1, positions), row_starts)

        def count_since(mask: jax.Array, since: jax.Array) -> jax.Array:
            counts = running_count(mask)
            return take(counts, positions) - jnp.where(since > 0, take(counts, since - 1), 0)

        fields["word"] = count_since(first | (has_token & (data == ADDED)), text_starts) - 1
        fields["text"] = count_since(data == SEPARATOR, row_starts)
        if self.spaces is not None:
            leading, trailing, is_all_spaces = jnp.moveaxis(take(self.spaces, ids), -1, 0)
            before = jnp.where(is_added, take(origins, positions) - fields["start"], 0)
            after = jnp.where(is_added, fields["end"] - 1 - take(origins, own_stop - 1), 0)
            fields["leading"] = before + leading + is_all_spaces * after
            fields["trailing"] = after + trailing + is_all_spaces * before
        return fields


def _extraction(tokens: AddedTokens | None, split_special_tokens: bool) -> tuple[Stage, ...]:
    if tokens is None or (split_special_tokens and tokens.all_special):
        return ()
    return (dataclasses.replace(tokens, skip_special=split_special_tokens),)


def _splits(pre_tokenizer: Stage) -> bool:
    if isinstance(pre_tokenizer, Metaspace):
        return pre_tokenizer.split
    return not isinstance(pre_tokenizer, Prepend | SpellBytes)
