"""`tokenize` and `tokenize_ragged`: from Python strings, with the shapes chosen for you."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_default_device

from jaxops.batching.padding import Strategy, padded_length, padding_mask, place
from jaxops.batching.ragged import Ragged, run_indices
from jaxops.text.assembly import assemble, runs
from jaxops.text.batch import as_list, to_utf8
from jaxops.text.chunks import Tokenized, tokenize_texts
from jaxops.text.encoding import Encoding
from jaxops.text.layout import BLANK, Layout, Padding, Side, Truncation, check_integer
from jaxops.text.tokenizer import Tokenizer, check_tokenizer

Texts = Iterable[str | bytes] | Iterable[Iterable[str | bytes]]


def tokenize(
    tokenizer: Tokenizer,
    strings: Texts,
    pairs: Texts | None = None,
    *,
    padding: Strategy = "longest",
    max_length: int | None = None,
    stride: int | None = None,
    device: jax.Device | None = None,
    batch_size: int | None = None,
    add_special_tokens: bool = True,
    split_special_tokens: bool = False,
    truncation: Truncation = "longest_first",
    padding_side: Side = "right",
    truncation_side: Side = "right",
    pad_id: int | None = None,
    return_offsets: bool = False,
    is_split_into_words: bool = False,
) -> Encoding:
    """Tokenize a list of strings to padded NumPy arrays. Call it outside `jit`.

    Args:
        tokenizer: from `load_tokenizer`.
        strings: the texts; with `is_split_into_words`, a list of words for each. Bytes that are
            not UTF-8 give a row that is empty and not `valid`.
        pairs: a second text for each row.
        padding: `"longest"`, `"power_of_two"`, `"max_length"`, a length, or a list of lengths of
            which the shortest that fits is taken. It never cuts a row.
        max_length: cut rows to this many tokens. By default nothing is cut.
        stride: keep what is cut as further rows, each repeating this many tokens of the one before.
            `source_rows` then gives each row's input.
        device: where to run, by default JAX's default device.
        batch_size: the most strings to send to the device at once. By default as many as suit it.

    The other arguments are those of `encode`.
    """
    check_tokenizer(tokenizer)
    pad = Padding(padding_side, tokenizer.pad_id if pad_id is None else pad_id)
    if isinstance(padding, str) and padding == "max_length":
        if max_length is None:
            raise ValueError("padding='max_length' needs max_length")
        padding = max_length
    padded_length(0, padding, name="padding")  # Refuse a bad strategy before the work.
    ragged = tokenize_ragged(
        tokenizer,
        strings,
        pairs,
        max_length=max_length,
        stride=stride,
        device=device,
        batch_size=batch_size,
        add_special_tokens=add_special_tokens,
        split_special_tokens=split_special_tokens,
        truncation=truncation,
        truncation_side=truncation_side,
        return_offsets=return_offsets,
        is_split_into_words=is_split_into_words,
    )
    longest = int(ragged.lengths.max(initial=0))
    length = padded_length(longest, padding, name="padding", remedy="Pass max_length to cut it.")
    if isinstance(padding, str) and max_length is not None:
        length = min(length, max_length)
    mask = padding_mask(ragged.lengths, length, pad.side)
    fills = BLANK | {"ids": pad.id, "offsets": 0}
    padded = {
        name: _padded(field.values, mask, fills[name])
        for name, field in vars(ragged).items()
        if isinstance(field, Ragged) and name != "mask"
    }
    return dataclasses.replace(ragged, mask=mask, **padded)


def tokenize_ragged(
    tokenizer: Tokenizer,
    strings: Texts,
    pairs: Texts | None = None,
    *,
    max_length: int | None = None,
    stride: int | None = None,
    device: jax.Device | None = None,
    batch_size: int | None = None,
    add_special_tokens: bool = True,
    split_special_tokens: bool = False,
    truncation: Truncation = "longest_first",
    truncation_side: Side = "right",
    return_offsets: bool = False,
    is_split_into_words: bool = False,
) -> Encoding:
    """`tokenize` with no padding: the per-token fields are `batching.Ragged`."""
    check_tokenizer(tokenizer)
    layout = Layout(
        tokenizer._post_processor,
        is_pair=pairs is not None,
        max_length=max_length,
        add_special_tokens=add_special_tokens,
        truncation=truncation,
        truncation_side=truncation_side,
        words_are_given=is_split_into_words,
    )
    if stride is not None:
        if max_length is None:
            raise ValueError("stride needs max_length, the size of a window")
        if check_integer("stride", stride, 0) >= max_length - layout.specials:
            raise ValueError(
                f"stride={stride} leaves no room to advance: a window of max_length={max_length} "
                f"holds {max_length - layout.specials} of the text's tokens"
            )
    if batch_size is not None:
        check_integer("batch_size", batch_size, 1)
    inputs = {"strings": strings} if pairs is None else {"strings": strings, "pairs": pairs}
    columns = [_Column.read(texts, name, is_split_into_words) for name, texts in inputs.items()]
    if len(columns[0].valid) != len(columns[-1].valid):
        raise ValueError(
            f"strings and pairs must line up, but they have {len(columns[0].valid)} and "
            f"{len(columns[-1].valid)} items"
        )

    # With an empty text at the end there is always one, and so every field, to take shapes from.
    tokenized = tokenize_texts(
        tokenizer._pipeline,
        [text for column in columns for text in column.texts] + [b""],
        _choose_device(device),
        batch_size,
        split_special_tokens=bool(split_special_tokens),
        offsets=bool(return_offsets),
    )
    firsts = 0, len(columns[0].texts)
    sequences = [
        column.rows(tokenized, first) for column, first in zip(columns, firsts, strict=False)
    ]
    return assemble(sequences, columns[0].valid & columns[-1].valid, layout, stride)


def _padded(values: np.ndarray, mask: np.ndarray, fill: int) -> np.ndarray:
    if fill == 0 and not values.any():  # As type ids mostly are. Fresh zeros take no time.
        return np.zeros(mask.shape + values.shape[1:], values.dtype)
    return place(values, mask, fill)


def _choose_device(device: Any) -> jax.Device:
    if device is not None and not isinstance(device, jax.Device):
        raise TypeError(f"device must be one of jax.devices(), but it is {device!r}")
    return get_default_device() if device is None else device


@dataclasses.dataclass(frozen=True)
class _Column:
    """The first texts of all rows, or their second ones."""

    texts: list[bytes]
    word_counts: np.ndarray | None  # Of each row, if the texts are words.
    valid: np.ndarray

    @classmethod
    def read(cls, items: Any, name: str, are_words: bool) -> "_Column":
        items = as_list(items, name, "lists of words" if are_words else "strings")
        if not are_words:
            texts, valid = _valid_utf8(items, name)
            return cls(texts, None, valid)
        rows = [_valid_utf8(words, f"{name}[{index}]") for index, words in enumerate(items)]
        texts = [word for words, valid in rows if valid.all() for word in words]
        valid = np.array([valid.all() for _, valid in rows], bool)
        return cls(texts, np.array([len(words) for words, _ in rows], np.int64) * valid, valid)

    def rows(self, tokenized: Tokenized, first: int) -> Tokenized:
        """This column's rows, whose texts begin at `first` in `tokenized`."""
        own = slice(first, first + len(self.texts))
        starts, lengths = tokenized.starts[own], tokenized.lengths[own]
        if self.word_counts is None:
            return Tokenized(tokenized.fields, starts, lengths)
        tokens = runs(starts, lengths)
        fields = {name: field[tokens] for name, field in tokenized.fields.items()}
        fields["text"] = np.repeat(run_indices(0 * self.word_counts, self.word_counts), lengths)
        splits = np.concatenate([[0], lengths.cumsum()])[
            np.concatenate([[0], self.word_counts.cumsum()])
        ]
        return Tokenized(fields, splits[:-1], np.diff(splits))


def _valid_utf8(items: Any, name: str) -> tuple[list[bytes], np.ndarray]:
    """The items as bytes, emptied where they are not UTF-8, and which of them are."""
    items = as_list(items, name, "strings")
    texts, valid = to_utf8(items, name), np.ones(len(items), bool)
    if set(map(type, items)) != {str}:
        for index, text in enumerate(texts):
            try:
                text.decode()
            except UnicodeDecodeError:
                texts[index], valid[index] = b"", False
    return texts, valid
