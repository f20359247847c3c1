"""The arrays that go into the tokenizer and come out of it."""

from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from jaxops import _checks
from jaxops.text.core.struct import struct

if TYPE_CHECKING:  # With these defaults a bare `Encoding` takes any kind. Needs 3.13 to run.
    from typing_extensions import TypeVar

    PerToken = TypeVar("PerToken", covariant=True, default=Any)
    PerRow = TypeVar("PerRow", covariant=True, default=Any)
else:
    from typing import TypeVar

    PerToken = TypeVar("PerToken", covariant=True)
    PerRow = TypeVar("PerRow", covariant=True)


@struct
class TextBatch(Generic[PerRow]):
    """UTF-8 text in rows of equal width. A pytree.

    `from_strings` gives a `TextBatch[np.ndarray]`, and `decode` a `TextBatch[jax.Array]`.

    Attributes:
        data: uint8 `[..., width]`. The bytes after a row's text are ignored.
        lengths: int32 `[...]`, the number of bytes of text in each row.
        truncated: bool `[...]`, true where the text was longer than `width`. Only `decode` sets it.
    """

    data: PerRow
    lengths: PerRow
    truncated: PerRow | None = None


@struct
class Encoding(Generic[PerToken, PerRow]):
    """Token ids, with their mask and other annotations. A pytree.

    The type parameters are the types of the per-token fields and of the per-row fields. `encode`
    gives an `Encoding[jax.Array, jax.Array]`, and `tokenize_ragged` an
    `Encoding[batching.Ragged[np.ndarray], np.ndarray]`. `tokenize` gives NumPy arrays, or with
    `on_device` JAX arrays.

    Attributes:
        ids: int32 `[..., length]`.
        mask: bool `[..., length]`, false for padding.
        type_ids: int32 `[..., length]`, the model's segment ids.
        lengths: int32 `[...]`, the number of tokens in each row, including special tokens.
        truncated: bool `[...]`, true where some of the text did not fit.
        valid: bool `[...]`, false where the bytes were not UTF-8. Such a row is encoded as empty.
        offsets: int32 `[..., length, 2]`, each token's span of characters in its own text, or
            `(0, 0)` for special tokens and padding. This and the next two need `return_offsets`.
        word_ids: int32 `[..., length]`, the word of its text that each token is part of, or -1.
        sequence_ids: int32 `[..., length]`, 0 for the first text, 1 for its pair, and otherwise -1.
        source_rows: int32 `[...]`, the input that each window came from. It needs `stride`.
    """

    ids: PerToken
    mask: PerToken
    type_ids: PerToken
    lengths: PerRow
    truncated: PerRow
    valid: PerRow
    offsets: PerToken | None = None
    word_ids: PerToken | None = None
    sequence_ids: PerToken | None = None
    source_rows: PerRow | None = None


def check_batch(function: str, name: str, batch: object) -> None:
    if not isinstance(batch, TextBatch):
        found = f"is of type {type(batch).__name__}"
        fix = "Make one with from_strings, or pass strings to tokenize."
        raise TypeError(_checks.message(function, name, found, "be a TextBatch", fix))
    data, lengths = batch.data, batch.lengths
    if (dtype := getattr(data, "dtype", None)) != np.uint8:
        found = f"is of type {type(data).__name__}" if dtype is None else f"has dtype {dtype}"
        raise TypeError(_checks.message(function, f"{name}.data", found, "be an array of uint8"))
    if not np.issubdtype(kind := getattr(lengths, "dtype", type(lengths)), np.integer):
        rule = "be an array of integers"
        raise TypeError(_checks.message(function, f"{name}.lengths", f"is {kind}", rule))
    if data.ndim == 0 or np.shape(lengths) != data.shape[:-1]:
        found = f"has data and lengths of shapes {data.shape} and {np.shape(lengths)}"
        raise ValueError(_checks.message(function, name, found, "have [..., width] and [...]"))
