"""`tokenize` and `tokenize_ragged`: from lists and columns of text to arrays of ids.

This module checks the arguments. `texts.py` reads the inputs, `chunks.py` runs them through the
tokenizer's pipeline on a device, and `assembly.py` arranges the tokens in rows.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_default_device

from jaxops import _checks, _fork
from jaxops.batching.padding import Strategy, padded_length, round_up
from jaxops.batching.ragged import EitherArray, Ragged, run_indices
from jaxops.text.host.assembly import Sequences, assemble
from jaxops.text.host.chunks import platform_of, tokenize_texts
from jaxops.text.host.collector import Tokenized
from jaxops.text.host.device_assembly import assemble_on_device
from jaxops.text.host.runs import index_of_runs
from jaxops.text.host.texts import (
    Blocks,
    Texts,
    Utf8,
    encoded,
    from_bytes,
    is_utf8,
    read_texts,
    read_words,
)
from jaxops.text.layout import INT32_MAX, Layout, Padding, Side, Truncation
from jaxops.text.tokenizer import Tokenizer, check_tokenizer
from jaxops.text.types import Encoding

Words = Iterable[Iterable[str | bytes]]

_MOST_SPACING = 8  # Room for the special tokens of a longer template would crowd a chunk.


def tokenize(
    tokenizer: Tokenizer,
    strings: Texts | Words,
    pairs: Texts | Words | None = None,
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
    on_device: bool = False,
) -> Encoding[EitherArray, EitherArray]:
    """Tokenize a list or a column of strings to padded NumPy arrays. Call it outside `jit`.

    Args:
        tokenizer: from `load_tokenizer`.
        strings: the texts, as a list, an Arrow array, a column of pandas or `datasets`, or a
            `Ragged` of bytes; with `is_split_into_words`, a list of words for each. Bytes that are
            not UTF-8 give a row that is empty and not `valid`. A null is an error.
        pairs: a second text for each row.
        padding: `"longest"`, `"power_of_two"`, `"max_length"`, a length, or a list of lengths of
            which the shortest that fits is taken. It never cuts a row.
        pad_to_multiple_of: round that length up to a multiple of this. It must divide `max_length`.
        max_length: cut rows to this many tokens. By default nothing is cut.
        stride: keep what is cut as further rows, which overlap by this many tokens. `source_rows`
            then gives each row's input.
        device: where to run, by default JAX's default device.
        batch_size: the most strings to send to the device at once. By default jaxops chooses.
        on_device: return JAX arrays on `device`. An accelerator's ids then never visit the host,
            unless there are offsets or words. Each new shape of result compiles a small program.

    The other arguments are those of `encode`.
    """
    check_tokenizer("tokenize", tokenizer)
    pad = Padding.from_arguments("tokenize", tokenizer, padding_side, pad_id)
    width_for = width_rule("tokenize", padding, max_length, pad_to_multiple_of)
    on_device, device = (
        _checks.flag("tokenize", "on_device", on_device),
        checked_device("tokenize", device),
    )
    # A CPU's memory is the host's, where NumPy arranges rows with nothing to compile.
    stays = (
        on_device and platform_of(device) != "cpu" and not (return_offsets or is_split_into_words)
    )
    encoding = _tokenize(
        "tokenize",
        tokenizer,
        strings,
        pairs,
        functools.partial(
            assemble_on_device if stays else assemble, padding=pad, width_for=width_for
        ),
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
        fetch=not stays,
    )
    return jax.device_put(encoding, device) if on_device else encoding


def tokenize_ragged(
    tokenizer: Tokenizer,
    strings: Texts | Words,
    pairs: Texts | Words | None = None,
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
    documents: list[Utf8],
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
    spacing = int(separator_id is not None)
    tokenized = tokenize_texts(
        tokenizer._pipeline,
        [*documents],
        device,
        None,
        split_special_tokens=bool(split_special_tokens),
        offsets=False,
        spacing=spacing,
        usual_bytes=usual_bytes,
    )
    ids = tokenized.fields["ids"][spacing:]
    splits = np.append(0, (tokenized.lengths + spacing).cumsum())
    if separator_id is not None:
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
    strings: Texts | Words,
    pairs: Texts | Words | None,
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
    fetch: bool = True,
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
    given = {"strings": strings} if pairs is None else {"strings": strings, "pairs": pairs}
    inputs = [_Input.read(function, *each, is_split_into_words) for each in given.items()]
    first, last = inputs[0], inputs[-1]
    if first.row_count != last.row_count:
        found, rule = f"has {last.row_count} items", f"have {first.row_count}, as `strings` has"
        raise ValueError(_checks.message(function, "pairs", found, rule))
    try:
        tokenized = tokenize_texts(
            tokenizer._pipeline,
            [block for each in inputs for block in each.blocks],
            device,
            batch_size,
            split_special_tokens=bool(split_special_tokens),
            offsets=bool(return_offsets),
            spacing=0 if is_split_into_words else min(layout.special_count, _MOST_SPACING),
            fetch=fetch,
        )
    except UnicodeEncodeError:
        for each in inputs:
            encoded(function, each.name, each.blocks)  # Its error says which string it was.
        raise
    placed = list(zip(inputs, (0, first.text_count), strict=False))
    valid = np.logical_and.reduce([each.valid(tokenized, at) for each, at in placed])
    sequences = [each.sequences(tokenized, at) for each, at in placed]
    return arrange(function, sequences, valid, layout, stride)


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
    blocks: Blocks
    word_counts: np.ndarray | None = None  # int64[rows], if the texts are words.
    valid_words: np.ndarray | None = None  # bool[rows], likewise.

    @classmethod
    def read(cls, function: str, name: str, texts: Any, are_words: bool) -> "_Input":
        """A row with any word that is not UTF-8 is invalid, and keeps none of its words."""
        if not are_words:
            return cls(name, read_texts(function, name, texts))
        rows = read_words(function, name, texts)
        valid = np.array([is_utf8(b" ".join(row)) for row in rows], bool)
        words = [word for row in itertools.compress(rows, valid) for word in row]
        counts = np.array([len(row) for row in rows], np.int64) * valid
        return cls(name, [from_bytes(words)] if words else [], counts, valid)

    @property
    def text_count(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def row_count(self) -> int:
        return self.text_count if self.word_counts is None else len(self.word_counts)

    def valid(self, tokenized: Tokenized, first: int) -> np.ndarray:
        """bool[rows], given that this input's texts begin at `first` in `tokenized`."""
        if self.valid_words is None:
            return tokenized.valid[first : first + self.text_count]
        return self.valid_words

    def sequences(self, tokenized: Tokenized, first: int) -> Sequences:
        """The tokens of each row, given the same."""
        if self.word_counts is None:
            return Sequences(tokenized, first)
        # Join the tokens of each row's words, and record which word each token came from.
        words = slice(first, first + self.text_count)
        lengths = tokenized.lengths[words]
        tokens = index_of_runs(tokenized.starts[words], lengths)
        fields = {name: field[tokens] for name, field in tokenized.fields.items()}
        if "text" in fields:
            fields["text"] = np.repeat(run_indices(0 * self.word_counts, self.word_counts), lengths)
        splits = np.append(0, lengths.cumsum())[np.append(0, self.word_counts.cumsum())]
        return Sequences(Tokenized.of_rows(fields, splits), 0)
