"""The arrays that go into the tokenizer and come out of it."""

from typing import Any

import numpy as np

from jaxops.text.core.struct import struct


@struct
class TextBatch:
    """UTF-8 text in rows of equal width. A pytree.

    Attributes:
        data: uint8 `[..., width]`. What follows a row's text is ignored.
        lengths: int32 `[...]`: the bytes of text in each row.
        truncated: bool `[...]`, from `decode`: the row's text was longer than `width`.
    """

    data: Any
    lengths: Any
    truncated: Any = None


@struct
class Encoding:
    """Token ids and what is known of them. A pytree.

    `encode` gives JAX arrays and `tokenize` NumPy arrays, of shape `[..., length]` for each token
    and `[...]` for each row. From `tokenize_ragged` the per-token fields are `batching.Ragged`.

    Attributes:
        ids: int32, for each token.
        mask: bool, for each token: false for padding.
        type_ids: int32, for each token: the model's segment id.
        lengths: int32, for each row: its tokens, special ones included.
        truncated: bool, for each row: something did not fit.
        valid: bool, for each row: its bytes were UTF-8. If not, the row is encoded as empty.
        offsets: int32 `[..., length, 2]`: each token's span of characters in its own text; `(0, 0)`
            for special tokens and padding. This and the next two come with `return_offsets=True`.
        word_ids: int32, for each token: which word of its text it is part of, or -1.
        sequence_ids: int32, for each token: 0 for the first text, 1 for its pair, or -1.
        source_rows: int32, for each row: the input that this window came from. Comes with `stride`.
    """

    ids: Any
    mask: Any
    type_ids: Any
    lengths: Any
    truncated: Any
    valid: Any
    offsets: Any = None
    word_ids: Any = None
    sequence_ids: Any = None
    source_rows: Any = None


def check_batch(batch: Any, name: str) -> None:
    if not isinstance(batch, TextBatch):
        raise TypeError(
            f"{name} must be a TextBatch, but it is a {type(batch).__name__}. "
            "Make one with from_strings, or pass strings to tokenize."
        )
    data, lengths = batch.data, batch.lengths
    if getattr(data, "dtype", None) != np.uint8:
        found = getattr(data, "dtype", type(data).__name__)
        raise TypeError(f"{name}.data must be an array of uint8, but it is {found}")
    if not np.issubdtype(found := getattr(lengths, "dtype", type(lengths)), np.integer):
        raise TypeError(f"{name}.lengths must be an array of integers, but it is {found}")
    if data.ndim == 0 or np.shape(lengths) != data.shape[:-1]:
        raise ValueError(
            f"{name}.data must be [..., width] and {name}.lengths [...], "
            f"but their shapes are {data.shape} and {np.shape(lengths)}"
        )
