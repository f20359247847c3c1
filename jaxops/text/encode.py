"""`encode`: from bytes to padded ids, as a pure JAX function."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops import _checks, _fork
from jaxops.text.core import utf8
from jaxops.text.core.arrays import indices, take
from jaxops.text.core.rowwise import map_rows
from jaxops.text.core.scans import positions_of, running_sum
from jaxops.text.core.stream import GAP, NO_TOKEN, SEPARATOR, padded_width
from jaxops.text.core.struct import on_device
from jaxops.text.layout import FILL_VALUES, Layout, Padding, Side, Truncation
from jaxops.text.stages.pipeline import Fields, Pipeline
from jaxops.text.tokenizer import Tokenizer, check_tokenizer
from jaxops.text.types import Encoding, TextBatch, check_batch

MAX_WIDTH = 1 << 27  # Bytes in a row. Positions must still fit in int32 after normalizing.
_PREFIX_ROOM = 64  # Bytes beyond `max_growth`, since a prefix can more than triple a short text.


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
) -> Encoding[jax.Array, jax.Array]:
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
        is_split_into_words: whether the data is `[..., words, width]`. `word_ids` then index the
            axis of words, and offsets count from the start of each word.
        max_growth: how many times its width a row may grow when it is normalized. One that grows
            more is cut there and flagged. If the tokenizer can lengthen text, time and memory
            rise with this.
    """
    check_tokenizer("encode", tokenizer)
    _fork.check_backend("encode")
    texts = {"batch": batch} if pair is None else {"batch": batch, "pair": pair}
    rank = _check_texts(texts, is_split_into_words)
    if not isinstance(max_growth, int | float) or not max_growth >= 1:
        rule = "be a number of at least 1"
        raise ValueError(_checks.message("encode", "max_growth", f"is {max_growth!r}", rule))
    layout = Layout(
        tokenizer._post_processor,
        is_pair=pair is not None,
        max_length=_checks.integer("encode", "max_length", max_length),
        add_special_tokens=add_special_tokens,
        truncation=truncation,
        truncation_side=truncation_side,
        is_split_into_words=is_split_into_words,
    )
    layout.check("encode")
    padding = Padding.from_arguments("encode", tokenizer, padding_side, pad_id)
    function = _Encode(
        layout, padding, bool(split_special_tokens), bool(return_offsets), max_growth
    )
    rows = [(jnp.asarray(text.data), _int32_lengths(text)) for text in texts.values()]
    return map_rows(function, on_device(tokenizer._pipeline), rows, function.row_result(), rank)


def _check_texts(texts: dict[str, TextBatch], is_split_into_words: bool) -> int:
    """Check `batch` and any `pair`, and return the number of leading axes that index rows."""
    for name, text in texts.items():
        check_batch("encode", name, text)
    shape = texts["batch"].data.shape
    rank = len(shape) - 1 - is_split_into_words
    for name, text in texts.items():
        if rank < 0:
            rule = "be [..., words, width] with is_split_into_words"
        elif text.data.ndim != len(shape) or text.data.shape[:rank] != shape[:rank]:
            rule = f"have the same leading axes as `batch.data`, whose shape is {shape}"
        elif math.prod(text.data.shape[rank:]) > MAX_WIDTH:
            rule = f"have at most {MAX_WIDTH} bytes in a row"
        else:
            continue
        found = f"has shape {text.data.shape}"
        raise ValueError(_checks.message("encode", f"{name}.data", found, rule))
    return rank


def _int32_lengths(text: TextBatch) -> jax.Array:
    """Clipped before the cast, so that a length that is out of range cannot wrap into range."""
    lengths = jnp.asarray(text.lengths)
    if lengths.dtype.itemsize >= 4:
        lengths = jnp.clip(lengths, max(jnp.iinfo(lengths.dtype).min, -1), MAX_WIDTH + 1)
    return lengths.astype(jnp.int32)


class _Sequences(NamedTuple):
    """The tokens of the first text of every row, or of the second."""

    lengths: jax.Array  # int32[rows]
    fields_at: Callable[[jax.Array], Fields]  # Takes int32[rows, n] indices into each row's tokens.
    truncated: jax.Array  # bool[rows]: the text did not fit its width, before or after normalizing.
    valid: jax.Array  # bool[rows]


@dataclasses.dataclass(frozen=True)
class _Encode:
    """`encode` for one axis of rows. A dataclass, since `map_rows` needs a hashable function."""

    layout: Layout = dataclasses.field(repr=False)
    padding: Padding
    split_special_tokens: bool
    offsets: bool
    max_growth: float

    def row_result(self) -> Encoding[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """The shapes and dtypes of the result for one row."""

        def of(dtype: DTypeLike, *shape: int | None) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype)

        length = self.layout.max_length
        ids, flag = of(jnp.int32, length), of(jnp.bool_)
        optional = (of(jnp.int32, length, 2), ids, ids) if self.offsets else ()
        return Encoding(ids, of(jnp.bool_, length), ids, of(jnp.int32), flag, flag, *optional)

    def __call__(self, pipeline: Pipeline, texts: list[tuple[jax.Array, jax.Array]]) -> Encoding:
        """`texts` has `uint8[rows, width]` and `int32[rows]` for the batch, and for any pair."""
        layout = self.layout
        assert layout.max_length is not None
        sequences = [self._tokenize(pipeline, *text) for text in texts]
        kept = layout.kept_lengths([sequence.lengths for sequence in sequences])
        lengths = sum(kept, jnp.int32(layout.special_count))

        # Each column's position within the part of the template that is being written.
        shape = len(lengths), layout.max_length
        slots = jnp.broadcast_to(indices(layout.max_length), shape)
        if self.padding.side == "left":
            slots -= layout.max_length - lengths[:, None]
        mask = (slots >= 0) & (slots < lengths[:, None])
        fills = FILL_VALUES | {"ids": self.padding.id}
        result = {name: jnp.full(shape, fill, jnp.int32) for name, fill in fills.items()}
        for part in layout.template:
            values: Mapping[str, jax.Array | int]
            if part.sequence is None:
                assert part.token is not None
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

        cut = [
            each.truncated | (size < each.lengths)
            for each, size in zip(sequences, kept, strict=True)
        ]
        truncated, valid = cut[0] | cut[-1], sequences[0].valid & sequences[-1].valid
        offsets = jnp.stack([result["start"], result["end"]], axis=-1)
        optional = (offsets, result["word_ids"], result["sequence_ids"]) if self.offsets else ()
        return Encoding(
            result["ids"], mask, result["type_ids"], lengths, truncated, valid, *optional
        )

    def _tokenize(self, pipeline: Pipeline, data: jax.Array, lengths: jax.Array) -> _Sequences:
        if not self.layout.is_split_into_words:
            data, lengths = data[:, None], lengths[:, None]
        rows, valid = _stream_rows(data, lengths)
        max_width = padded_width(
            int(min(rows.shape[1] * self.max_growth + _PREFIX_ROOM, 4 * MAX_WIDTH))
        )
        stream, fields = pipeline.run(
            rows, max_width, split_special_tokens=self.split_special_tokens, offsets=self.offsets
        )
        has_token = stream.tokens != NO_TOKEN
        positions, _ = positions_of(has_token)
        counts = has_token.reshape(len(rows), -1).astype(jnp.int32).sum(axis=1)
        firsts = running_sum(counts) - counts
        truncated = (stream.overflow > 0) | (lengths > data.shape[-1]).any(axis=1)
        return _Sequences(
            counts, lambda at: fields(take(positions, firsts[:, None] + at)), truncated, valid
        )


def _stream_rows(data: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The pipeline's input, `uint8[rows, n]`, and which rows are valid, `bool[rows]`.

    `data` is `uint8[rows, texts, width]`, where a row's texts are its words if it has several.
    Unused bytes and the text of invalid rows become `GAP`, and a `SEPARATOR` follows each word.
    """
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
