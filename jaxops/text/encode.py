"""`encode`: from bytes to padded ids, as a pure JAX function."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops.text.core import utf8
from jaxops.text.core.arrays import indices, take
from jaxops.text.core.rowwise import map_rows
from jaxops.text.core.scans import positions_of, running_sum
from jaxops.text.core.stream import GAP, NO_TOKEN, SEPARATOR, padded_width
from jaxops.text.layout import BLANK, Layout, Padding, Side, Truncation, check_integer
from jaxops.text.stages.pipeline import Fields, Pipeline
from jaxops.text.tokenizer import Tokenizer, check_tokenizer
from jaxops.text.types import Encoding, TextBatch, check_batch

MAX_WIDTH = 1 << 27  # Of a row, so that positions in it stay well within int32 as it grows.
_SLACK = 64  # Room for what a short text gains by a prefix, beyond its `max_growth`.


def encode(
    tokenizer: Tokenizer,
    batch: TextBatch,
    pair: TextBatch | None = None,
    *,
    max_length: int,
    add_special_tokens: bool = True,
    split_special_tokens: bool = False,
    truncation: Truncation = "longest_first",
    padding_side: Side = "right",
    truncation_side: Side = "right",
    pad_id: int | None = None,
    return_offsets: bool = False,
    is_split_into_words: bool = False,
    max_growth: float = 3,
) -> Encoding:
    """Tokenize `batch`, with any leading axes, to rows of `max_length` ids.

    Args:
        tokenizer: from `load_tokenizer`.
        batch: the texts.
        pair: a second text for each row. Its width may differ.
        max_length: the length of the result. Longer rows are cut and flagged as `truncated`.
        add_special_tokens: whether to add those of the tokenizer's template, such as `[CLS]`.
        split_special_tokens: whether to treat special tokens in the text as ordinary text.
        truncation: which text of a pair is cut. If cutting it is not enough, so is the other.
        padding_side: where padding goes.
        truncation_side: which end of a text is cut off.
        pad_id: what to pad with, by default `tokenizer.pad_id`.
        return_offsets: whether to give `offsets`, `word_ids` and `sequence_ids`.
        is_split_into_words: whether the last leading axis counts the words of a text. `word_ids`
            then index that axis, and offsets count from the start of each word.
        max_growth: how many times its width a row may grow when it is normalized. One that grows
            more is cut there and flagged. Time and memory follow this, if the tokenizer can grow.
    """
    check_tokenizer(tokenizer)
    texts = {"batch": batch} if pair is None else {"batch": batch, "pair": pair}
    for name, text in texts.items():
        check_batch(text, name)
    rank = batch.data.ndim - 1 - is_split_into_words
    if rank < 0:
        raise ValueError("with is_split_into_words, batch.data must be [..., words, width]")
    for name, text in texts.items():
        if text.data.ndim != batch.data.ndim or text.data.shape[:rank] != batch.data.shape[:rank]:
            raise ValueError(
                "batch and pair must have the same leading axes, "
                f"but their data are {batch.data.shape} and {text.data.shape}"
            )
        if math.prod(text.data.shape[rank:]) > MAX_WIDTH:
            raise ValueError(f"{name}.data is {text.data.shape}; a row may have {MAX_WIDTH} bytes")
    if not isinstance(max_growth, int | float) or not max_growth >= 1:
        raise ValueError(f"max_growth must be a number of at least 1, but it is {max_growth!r}")
    layout = Layout(
        tokenizer._post_processor,
        is_pair=pair is not None,
        max_length=check_integer("max_length", max_length, 1),
        add_special_tokens=add_special_tokens,
        truncation=truncation,
        truncation_side=truncation_side,
        words_are_given=is_split_into_words,
    )
    padding = Padding(padding_side, tokenizer.pad_id if pad_id is None else pad_id)
    function = _Encode(
        layout, padding, bool(split_special_tokens), bool(return_offsets), max_growth
    )
    rows = [(jnp.asarray(text.data), _clipped(text)) for text in texts.values()]
    return map_rows(function, tokenizer._pipeline, rows, function.row_result(), rank)


def _clipped(text: TextBatch) -> jax.Array:
    """Lengths in int32. One that is too great stays too great, instead of wrapping around."""
    lengths = jnp.asarray(text.lengths)
    if lengths.dtype.itemsize >= 4:
        lengths = jnp.clip(lengths, max(jnp.iinfo(lengths.dtype).min, -1), MAX_WIDTH + 1)
    return lengths.astype(jnp.int32)


class _Sequences(NamedTuple):
    """One text of each row, tokenized."""

    lengths: jax.Array
    fields_at: Callable[[jax.Array], Fields]  # From [rows, n] indices of tokens in each text.
    cut: jax.Array
    valid: jax.Array


@dataclasses.dataclass(frozen=True)
class _Encode:
    layout: Layout = dataclasses.field(repr=False)
    padding: Padding
    split_special_tokens: bool
    offsets: bool
    max_growth: float

    def row_result(self) -> Encoding:
        def of(dtype: DTypeLike, *shape: int | None) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype)

        length = self.layout.max_length
        ids, flag = of(jnp.int32, length), of(jnp.bool_)
        located = (of(jnp.int32, length, 2), ids, ids) if self.offsets else ()
        return Encoding(ids, of(jnp.bool_, length), ids, of(jnp.int32), flag, flag, *located)

    def __call__(self, pipeline: Pipeline, texts: list[tuple[jax.Array, jax.Array]]) -> Encoding:
        layout = self.layout
        assert layout.max_length is not None
        sequences = [self._tokenize(pipeline, *text) for text in texts]
        kept = layout.kept_lengths([sequence.lengths for sequence in sequences])
        lengths = sum(kept, jnp.int32(layout.specials))

        # `slots` counts from the start of the part at hand.
        shape = len(lengths), layout.max_length
        slots = jnp.broadcast_to(indices(layout.max_length), shape)
        if self.padding.side == "left":
            slots -= layout.max_length - lengths[:, None]
        mask = (slots >= 0) & (slots < lengths[:, None])
        blanks = BLANK | {"ids": self.padding.id}
        result = {name: jnp.full(shape, blank, jnp.int32) for name, blank in blanks.items()}
        for part in layout.template:
            values: dict[str, Any]
            if part.sequence is None:
                size, values = jnp.int32(1), {"ids": part.token, "type_ids": part.type_id}
            else:
                sequence, size = sequences[part.sequence], kept[part.sequence][:, None]
                skipped = (
                    sequence.lengths[:, None] - size if layout.truncation_side == "left" else 0
                )
                values = layout.token_values(part, sequence.fields_at(slots + skipped), slots == 0)
            for name, value in values.items():
                result[name] = jnp.where((slots >= 0) & (slots < size), value, result[name])
            slots -= size

        cut = [each.cut | (size < each.lengths) for each, size in zip(sequences, kept, strict=True)]
        truncated, valid = cut[0] | cut[-1], sequences[0].valid & sequences[-1].valid
        offsets = jnp.stack([result["start"], result["end"]], axis=-1)
        located = (offsets, result["word_ids"], result["sequence_ids"]) if self.offsets else ()
        return Encoding(
            result["ids"], mask, result["type_ids"], lengths, truncated, valid, *located
        )

    def _tokenize(self, pipeline: Pipeline, data: jax.Array, lengths: jax.Array) -> _Sequences:
        if not self.layout.words_are_given:
            data, lengths = data[:, None], lengths[:, None]
        rows, valid = _stream_rows(data, lengths)
        max_width = padded_width(int(min(rows.shape[1] * self.max_growth + _SLACK, 4 * MAX_WIDTH)))
        stream, fields = pipeline.run(
            rows, max_width, split_special_tokens=self.split_special_tokens, offsets=self.offsets
        )
        has_token = stream.tokens != NO_TOKEN
        positions, _ = positions_of(has_token)
        counts = has_token.reshape(len(rows), -1).astype(jnp.int32).sum(axis=1)
        firsts = running_sum(counts) - counts
        cut = (stream.overflow > 0) | (lengths > data.shape[-1]).any(axis=1)
        return _Sequences(
            counts, lambda at: fields(take(positions, firsts[:, None] + at)), cut, valid
        )


def _stream_rows(data: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Mark the ends of the texts in uint8[rows, texts, width], and empty the invalid rows."""
    count, texts, width = data.shape

    def flat(array: jax.Array, fill: int) -> jax.Array:
        size = texts * (width + 1)
        padding = (0, 0), (0, padded_width(size) - size)
        return jnp.pad(array.reshape(count, size), padding, constant_values=jnp.uint8(fill))

    data = jnp.pad(data, ((0, 0), (0, 0), (0, 1)))
    columns = indices(width + 1)[None, None]
    is_text = columns < jnp.minimum(lengths, width)[..., None]
    errors = utf8.errors(flat(jnp.where(is_text, data, 0), 0).reshape(-1)).reshape(count, -1)
    valid = ~errors.any(axis=1) & (lengths >= 0).all(axis=1)
    markers = jnp.where((columns == width) & (texts > 1), jnp.uint8(SEPARATOR), jnp.uint8(GAP))
    return flat(jnp.where(is_text & valid[:, None, None], data, markers), GAP), valid
