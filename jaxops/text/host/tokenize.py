"""`tokenize` and `tokenize_ragged`: from Python strings, with the shapes chosen for you."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_default_device

from jaxops.batching.padding import Strategy, padded_length
from jaxops.batching.ragged import run_indices
from jaxops.text.host.assembly import Column, assemble, runs
from jaxops.text.host.chunks import Tokenized, tokenize_texts
from jaxops.text.host.strings import as_list, to_utf8
from jaxops.text.layout import Layout, Padding, Side, Truncation, check_integer
from jaxops.text.tokenizer import Tokenizer, check_tokenizer
from jaxops.text.types import Encoding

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

    def width_for(longest: int) -> int:
        width = padded_length(longest, padding, name="padding", remedy="Pass max_length to cut it.")
        return min(width, max_length) if isinstance(padding, str) and max_length else width

    layout = Layout(
        tokenizer._post_processor,
        is_pair=pairs is not None,
        max_length=max_length,
        add_special_tokens=add_special_tokens,
        truncation=truncation,
        truncation_side=truncation_side,
        words_are_given=is_split_into_words,
    )
    options = {"split_special_tokens": bool(split_special_tokens), "offsets": bool(return_offsets)}
    columns, valid = _columns(
        tokenizer, strings, pairs, layout, stride, device, batch_size, options
    )
    return assemble(columns, valid, layout, stride, pad, width_for)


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
    options = {"split_special_tokens": bool(split_special_tokens), "offsets": bool(return_offsets)}
    columns, valid = _columns(
        tokenizer, strings, pairs, layout, stride, device, batch_size, options
    )
    return assemble(columns, valid, layout, stride)


def _columns(
    tokenizer: Tokenizer,
    strings: Texts,
    pairs: Texts | None,
    layout: Layout,
    stride: int | None,
    device: Any,
    batch_size: int | None,
    options: dict[str, bool],
) -> tuple[list[Column], np.ndarray]:
    """The tokens of the first texts and of the second, and which inputs are valid."""
    _check_stride(stride, layout)
    if batch_size is not None:
        check_integer("batch_size", batch_size, 1)
    if device is not None and not isinstance(device, jax.Device):
        raise TypeError(f"device must be one of jax.devices(), but it is {device!r}")
    device = get_default_device() if device is None else device
    given = {"strings": strings} if pairs is None else {"strings": strings, "pairs": pairs}
    inputs = [Input.read(texts, name, layout.words_are_given) for name, texts in given.items()]
    if len(inputs[0].valid) != len(inputs[-1].valid):
        raise ValueError(
            f"strings and pairs must line up, but they have {len(inputs[0].valid)} and "
            f"{len(inputs[-1].valid)} items"
        )
    try:
        tokenized = tokenize_texts(
            tokenizer._pipeline, joined(inputs), device, batch_size, **options
        )
    except UnicodeEncodeError:
        for each in inputs:
            each.as_bytes()  # This names the string.
        raise
    firsts = 0, len(inputs[0].texts)
    columns = [each.column(tokenized, first) for each, first in zip(inputs, firsts, strict=False)]
    return columns, inputs[0].valid & inputs[-1].valid


def _check_stride(stride: int | None, layout: Layout) -> None:
    if stride is None:
        return
    if layout.max_length is None:
        raise ValueError("stride needs max_length, the size of a window")
    if check_integer("stride", stride, 0) >= (room := layout.max_length - layout.specials):
        raise ValueError(
            f"stride={stride} leaves no room to advance: a window of "
            f"max_length={layout.max_length} holds {room} of the text's tokens"
        )


@dataclasses.dataclass(frozen=True)
class Input:
    """The first texts of all rows, or their second ones."""

    name: str
    texts: list[Any]  # All strings, which are left to be encoded later, or all valid UTF-8.
    word_counts: np.ndarray | None  # Of each row, if the texts are words.
    valid: np.ndarray

    @classmethod
    def read(cls, items: Any, name: str, are_words: bool) -> "Input":
        items = as_list(items, name, "lists of words" if are_words else "strings")
        if not are_words:
            if set(map(type, items)) == {str}:
                return cls(name, items, None, np.ones(len(items), bool))
            texts, valid = _valid_utf8(items, name)
            return cls(name, texts, None, valid)
        rows = [_valid_utf8(words, f"{name}[{index}]") for index, words in enumerate(items)]
        texts = [word for words, valid in rows if valid.all() for word in words]
        valid = np.array([valid.all() for _, valid in rows], bool)
        return cls(
            name, texts, np.array([len(words) for words, _ in rows], np.int64) * valid, valid
        )

    @property
    def has_strings(self) -> bool:
        return bool(self.texts) and isinstance(self.texts[0], str)

    def as_bytes(self) -> list[bytes]:
        return to_utf8(self.texts, self.name) if self.has_strings else self.texts

    def column(self, tokenized: Tokenized, first: int) -> Column:
        """This input's rows, whose texts begin at `first` in `tokenized`."""
        if self.word_counts is None:
            return Column(tokenized, first)
        words = np.arange(first, first + len(self.texts))
        starts, lengths = tokenized.starts[words], tokenized.lengths[words]
        taken = [(part, runs(starts[own], lengths[own])) for part, own in tokenized.by_part(words)]
        fields = {
            name: np.concatenate([field[:0], *(part[name][tokens] for part, tokens in taken)])
            for name, field in tokenized.parts[0].items()
        }
        fields["text"] = np.repeat(run_indices(0 * self.word_counts, self.word_counts), lengths)
        splits = np.append(0, lengths.cumsum())[np.append(0, self.word_counts.cumsum())]
        return Column(Tokenized([fields], np.zeros(1, int), splits[:-1], np.diff(splits)), 0)


def joined(inputs: list[Input]) -> list[Any]:
    """The texts of all inputs, of one type. There is at least one, to take the fields from."""
    are_strings = all(each.has_strings for each in inputs)
    lists = [each.texts if are_strings else each.as_bytes() for each in inputs]
    return [*lists[0], *(lists[1] if len(lists) > 1 else ())] or [b""]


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
