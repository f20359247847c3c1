"""`tokenize` and `tokenize_ragged`: from Python strings to NumPy arrays.

This module checks the arguments and reads the inputs. `chunks.py` runs the texts through the
tokenizer's pipeline on a device, and `assembly.py` arranges the tokens in rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_default_device

from jaxops import _checks, _fork
from jaxops.batching.padding import Strategy, padded_length, round_up
from jaxops.batching.ragged import Ragged, run_indices
from jaxops.text.host.assembly import Sequences, assemble, index_of_runs
from jaxops.text.host.chunks import Tokenized, tokenize_texts
from jaxops.text.host.strings import as_list, to_utf8
from jaxops.text.layout import INT32_MAX, Layout, Padding, Side, Truncation
from jaxops.text.tokenizer import Tokenizer, check_tokenizer
from jaxops.text.types import Encoding

Texts = Iterable[str | bytes] | Iterable[Iterable[str | bytes]]


def tokenize(
    tokenizer: Tokenizer,
    strings: Texts,
    pairs: Texts | None = None,
    *,
    padding: Strategy = "longest",
    pad_to_multiple_of: int | None = None,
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
) -> Encoding[np.ndarray, np.ndarray]:
    """Tokenize a list of strings to padded NumPy arrays. Call it outside `jit`.

    Args:
        tokenizer: from `load_tokenizer`.
        strings: the texts; with `is_split_into_words`, a list of words for each. Bytes that are
            not UTF-8 give a row that is empty and not `valid`.
        pairs: a second text for each row.
        padding: `"longest"`, `"power_of_two"`, `"max_length"`, a length, or a list of lengths of
            which the shortest that fits is taken. It never cuts a row.
        pad_to_multiple_of: round that length up to a multiple of this. It must divide `max_length`.
        max_length: cut rows to this many tokens. By default nothing is cut.
        stride: keep what is cut as further rows, which overlap by this many tokens. `source_rows`
            then gives each row's input.
        device: where to run, by default JAX's default device.
        batch_size: the most strings to send to the device at once. By default jaxops chooses.

    The other arguments are those of `encode`.
    """
    check_tokenizer("tokenize", tokenizer)
    pad = Padding.from_arguments("tokenize", tokenizer, padding_side, pad_id)
    width_for = width_rule("tokenize", padding, max_length, pad_to_multiple_of)
    return _tokenize(
        "tokenize",
        tokenizer,
        strings,
        pairs,
        functools.partial(assemble, padding=pad, width_for=width_for),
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
) -> Encoding[Ragged[np.ndarray], np.ndarray]:
    """`tokenize` with no padding: the per-token fields are `batching.Ragged`."""
    check_tokenizer("tokenize_ragged", tokenizer)
    return _tokenize(
        "tokenize_ragged",
        tokenizer,
        strings,
        pairs,
        assemble,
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


def tokenize_documents(
    tokenizer: Tokenizer,
    documents: list[bytes],
    device: jax.Device,
    *,
    separator_id: int | None,
    split_special_tokens: bool,
    usual_bytes: int = 0,
) -> Ragged[np.ndarray]:
    """The ids of each document and then `separator_id`, if there is one. This is for `corpus`.

    It does less than `tokenize_ragged`: the documents must be valid UTF-8, and nothing is checked.

    Args:
        usual_bytes: the size of the caller's other calls. A smaller call then reuses their
            compiled program.
    """
    if not documents:
        return Ragged(np.zeros(0, np.int32), np.zeros(1, np.int64))
    options = {"split_special_tokens": bool(split_special_tokens), "offsets": False}
    tokenized = tokenize_texts(tokenizer._pipeline, documents, device, None, usual_bytes, **options)
    # One unused entry follows each document's ids. It becomes the separator, or is deleted.
    ids = np.concatenate([part["ids"] for part in tokenized.parts])
    splits = np.append(0, (tokenized.lengths + 1).cumsum())
    if separator_id is None:
        return Ragged(np.delete(ids, splits[1:] - 1), splits - np.arange(len(splits)))
    ids[splits[1:] - 1] = separator_id
    return Ragged(ids, splits)


def width_rule(
    function: str, padding: Strategy, max_length: int | None, multiple: int | None
) -> Callable[[int], int]:
    """Check the arguments that decide the padded length, and return it given the longest row's."""
    if isinstance(padding, str) and padding == "max_length":
        if max_length is None:
            rule = "be given with padding='max_length'"
            raise ValueError(_checks.message(function, "max_length", "is None", rule))
        padding = max_length
    padded_length(function, "padding", padding, 0)  # Refuse a bad strategy before tokenizing.
    if multiple is not None:
        _checks.integer(function, "pad_to_multiple_of", multiple, least=1, most=INT32_MAX)
        if (
            max_length is not None
            and _checks.integer(function, "max_length", max_length) % multiple
        ):
            rule = f"be a multiple of pad_to_multiple_of={multiple}"
            fix = "A row of that length would be padded beyond it."
            raise ValueError(_checks.message(function, "max_length", f"is {max_length}", rule, fix))

    def width_for(longest: int) -> int:
        width = padded_length(function, "padding", padding, longest, "Pass max_length to cut it.")
        width = min(width, max_length) if isinstance(padding, str) and max_length else width
        return round_up(width, multiple or 1)

    return width_for


def checked_device(function: str, device: jax.Device | None) -> jax.Device:
    """`device`, or JAX's default device."""
    _fork.check_backend(function)
    if device is not None and not isinstance(device, jax.Device):
        rule = "be one of jax.devices()"
        raise TypeError(_checks.message(function, "device", f"is {device!r}", rule))
    return get_default_device() if device is None else device


def _tokenize(
    function: str,
    tokenizer: Tokenizer,
    strings: Texts,
    pairs: Texts | None,
    arrange: Callable[..., Encoding[Any, np.ndarray]],
    *,
    max_length: int | None,
    stride: int | None,
    device: jax.Device | None,
    batch_size: int | None,
    add_special_tokens: bool,
    split_special_tokens: bool,
    truncation: Truncation,
    truncation_side: Side,
    return_offsets: bool,
    is_split_into_words: bool,
) -> Encoding[Any, np.ndarray]:
    """What `tokenize` and `tokenize_ragged` share. `arrange` is `assemble`, with any padding."""
    layout = Layout(
        tokenizer._post_processor,
        is_pair=pairs is not None,
        max_length=max_length,
        add_special_tokens=add_special_tokens,
        truncation=truncation,
        truncation_side=truncation_side,
        is_split_into_words=is_split_into_words,
    )
    check_rows(function, layout, stride, batch_size)
    device = checked_device(function, device)
    options = {"split_special_tokens": bool(split_special_tokens), "offsets": bool(return_offsets)}

    given = {"strings": strings} if pairs is None else {"strings": strings, "pairs": pairs}
    read = _read_words if layout.is_split_into_words else _read_texts
    inputs = [read(function, name, texts) for name, texts in given.items()]
    first, last = inputs[0], inputs[-1]
    if len(first.valid) != len(last.valid):
        found = f"has {len(last.valid)} items"
        rule = f"have {len(first.valid)}, as `strings` has"
        raise ValueError(_checks.message(function, "pairs", found, rule))
    try:
        texts = _all_texts(function, inputs)
        tokenized = tokenize_texts(tokenizer._pipeline, texts, device, batch_size, **options)
    except UnicodeEncodeError:
        for each in inputs:
            each.as_bytes(function)  # Raises an error that says which string it was.
        raise
    starts = 0, len(first.texts)
    sequences = [each.sequences(tokenized, at) for each, at in zip(inputs, starts, strict=False)]
    return arrange(function, sequences, first.valid & last.valid, layout, stride)


def check_rows(function: str, layout: Layout, stride: int | None, batch_size: int | None) -> None:
    """Check the arguments that say how texts are batched and cut into rows."""
    layout.check(function)
    if stride is not None:
        _check_stride(function, stride, layout)
    if batch_size is not None:
        _checks.integer(function, "batch_size", batch_size, least=1, most=INT32_MAX)


def _check_stride(function: str, stride: int, layout: Layout) -> None:
    if layout.max_length is None:
        rule = "be given with `stride`, as the size of a window"
        raise ValueError(_checks.message(function, "max_length", "is None", rule))
    room = layout.max_length - layout.special_count
    if _checks.integer(function, "stride", stride, least=0) >= room:
        rule = f"be less than the {room} tokens of text in a row of max_length={layout.max_length}"
        fix = "It leaves no room to advance."
        raise ValueError(_checks.message(function, "stride", f"is {stride}", rule, fix))


@dataclasses.dataclass(frozen=True)
class _Input:
    """The argument `strings` or `pairs`, as a flat list of texts."""

    name: str
    texts: list[Any]  # Either all strings, or all bytes of valid UTF-8.
    valid: np.ndarray  # bool[rows]
    word_counts: np.ndarray | None = None  # int64[rows], if the texts are words.

    @property
    def has_strings(self) -> bool:
        return bool(self.texts) and isinstance(self.texts[0], str)

    def as_bytes(self, function: str) -> list[bytes]:
        return to_utf8(function, self.name, self.texts) if self.has_strings else self.texts

    def sequences(self, tokenized: Tokenized, first: int) -> Sequences:
        """The tokens of each row, given that this input's texts begin at `first` in `tokenized`."""
        if self.word_counts is None:
            return Sequences(tokenized, first)
        # Join the tokens of each row's words, and record which word each token came from.
        words = np.arange(first, first + len(self.texts))
        starts, lengths = tokenized.starts[words], tokenized.lengths[words]
        taken = [
            (part, index_of_runs(starts[inside], lengths[inside]))
            for part, inside in tokenized.by_part(words)
        ]
        fields = {
            name: np.concatenate([field[:0], *(part[name][tokens] for part, tokens in taken)])
            for name, field in tokenized.parts[0].items()
        }
        fields["text"] = np.repeat(run_indices(0 * self.word_counts, self.word_counts), lengths)
        splits = np.append(0, lengths.cumsum())[np.append(0, self.word_counts.cumsum())]
        return Sequences(Tokenized([fields], np.zeros(1, int), splits[:-1], np.diff(splits)), 0)


def _read_texts(function: str, name: str, items: Iterable[Any]) -> _Input:
    """Strings are not encoded yet: that is done chunk by chunk, while other threads compute."""
    items = as_list(function, name, items, "strings")
    if set(map(type, items)) == {str}:
        return _Input(name, items, np.ones(len(items), bool))
    return _Input(name, *_valid_utf8(function, name, items))


def _read_words(function: str, name: str, items: Iterable[Any]) -> _Input:
    """A row with any word that is not UTF-8 is invalid, and keeps none of its words."""
    items = as_list(function, name, items, "lists of words")
    rows = [_valid_utf8(function, f"{name}[{index}]", words) for index, words in enumerate(items)]
    texts = [word for words, valid in rows if valid.all() for word in words]
    valid = np.array([valid.all() for _, valid in rows], bool)
    return _Input(name, texts, valid, np.array([len(words) for words, _ in rows], np.int64) * valid)


def _all_texts(function: str, inputs: list[_Input]) -> list[str] | list[bytes]:
    """The texts of all inputs, of one type. Never empty, since `tokenize_texts` needs a text."""
    are_strings = all(each.has_strings for each in inputs)
    lists = [each.texts if are_strings else each.as_bytes(function) for each in inputs]
    return [*lists[0], *(lists[1] if len(lists) > 1 else ())] or [b""]


def _valid_utf8(
    function: str, name: str, items: Iterable[str | bytes]
) -> tuple[list[bytes], np.ndarray]:
    """The items as bytes, emptied where they are not UTF-8, and which of them are valid."""
    items = as_list(function, name, items, "strings")
    texts, valid = to_utf8(function, name, items), np.ones(len(items), bool)
    if set(map(type, items)) != {str}:
        for index, text in enumerate(texts):
            try:
                text.decode()
            except UnicodeDecodeError:
                texts[index], valid[index] = b"", False
    return texts, valid
