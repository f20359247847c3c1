"""`Stream`, the text as every stage sees it: rows of bytes in one flat array."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxops.text.core import utf8
from jaxops.text.core.arrays import indices, materialize, neighbours, take
from jaxops.text.core.native import WORD
from jaxops.text.core.scans import last_marked, running_count
from jaxops.text.core.struct import static, struct

# Markers are bytes that valid UTF-8 never has. Invalid rows are emptied before they get here.
GAP = 0xFF  # Padding, or a delimiter that was removed.
ADDED = 0xFE  # A byte of an added token.
BEFORE_ADDED = 0xFD  # Whitespace that an added token with `lstrip` removed.
AFTER_ADDED = 0xFC  # Whitespace that an added token with `rstrip` removed.
SEPARATOR = 0xFB  # Ends one of several texts that share a row.

NO_TOKEN = -1
ID_BITS = 22  # Models pack an id into an int32 together with a position or a size.


@struct
class Stream:
    """`rows` rows of `width` bytes, flattened to `size = rows * width`.

    Each row is valid UTF-8 mixed with markers, and ends with a `GAP`. A *piece* is a run of text
    with no marker or split inside it: after pre-tokenizing, roughly a word. No stage may look past
    the ends of a piece. That rule alone keeps different texts from affecting each other.
    """

    data: jax.Array  # uint8[size]
    tokens: jax.Array  # int32[size]: each id at the first byte of its token, else NO_TOKEN
    splits: jax.Array | None  # bool[size]: where a pre-tokenizer began a new piece
    origins: jax.Array | None  # int32[size]: the index of each byte's character in the input text
    overflow: jax.Array  # int32[rows]: how many bytes did not fit when a row grew
    max_width: int = static()  # How wide rows may grow.

    @classmethod
    def from_rows(cls, rows: jax.Array, max_width: int, track_origins: bool) -> "Stream":
        """A stream of uint8[rows, width], where `width` is a multiple of 32."""
        data = rows.reshape(-1)
        origins = None
        if track_origins:
            is_text = data < utf8.FIRST_MARKER
            # Count characters from the last marker, so that each text starts at 0.
            seen = running_count(is_text & ~utf8.is_continuation(data))
            marker = last_marked(~is_text)
            origins = seen - 1 - jnp.where(marker < 0, 0, take(seen, marker))
        tokens = jnp.full(data.shape, NO_TOKEN, jnp.int32)
        return cls(data, tokens, None, origins, jnp.zeros(len(rows), jnp.int32), max_width)

    @property
    def size(self) -> int:
        return self.data.shape[0]

    @property
    def rows(self) -> int:
        return self.overflow.shape[0]

    @property
    def width(self) -> int:
        return self.size // self.rows

    @property
    def is_text(self) -> jax.Array:
        return self.data < utf8.FIRST_MARKER

    @property
    def is_lead(self) -> jax.Array:
        """bool[size]: true at the first byte of each character."""
        return self.is_text & ~utf8.is_continuation(self.data)

    def piece_edges(self) -> tuple[jax.Array, jax.Array]:
        """Two bool[size] masks: the first byte of each piece, and the last."""
        byte = neighbours(self.data, GAP)
        first, last = byte(-1) >= utf8.FIRST_MARKER, byte(1) >= utf8.FIRST_MARKER
        if self.splits is not None:
            first, last = first | self.splits, last | neighbours(self.splits, False)(1)
        return materialize((first & self.is_text, last & self.is_text))

    def split_at(self, mask: jax.Array) -> "Stream":
        """Start a new piece wherever bool[size] `mask` is true."""
        return self.replace(splits=mask if self.splits is None else self.splits | mask)

    def grown_width(self, growth: float) -> int:
        """The width that holds a row `growth` times as long, up to `max_width`."""
        return max(self.width, min(self.max_width, padded_width(int((self.width - 1) * growth))))

    def widen(self, width: int) -> "Stream":
        """The same text in wider rows."""

        def pad(array: jax.Array | None, fill: int) -> jax.Array | None:
            if array is None:
                return None
            rows, padding = array.reshape(self.rows, -1), ((0, 0), (0, width - self.width))
            return jnp.pad(rows, padding, constant_values=array.dtype.type(fill)).reshape(-1)

        return self.replace(
            data=pad(self.data, GAP),
            tokens=pad(self.tokens, NO_TOKEN),
            splits=pad(self.splits, False),
            origins=pad(self.origins, 0),
        )

    def positions(self) -> jax.Array:
        return indices(self.size)

    def replace(self, **fields: Any) -> "Stream":
        return dataclasses.replace(self, **fields)


class Stage(Protocol):
    """A normalizer, a pre-tokenizer or a model: a pytree of tables that maps stream to stream."""

    def __call__(self, stream: Stream, /) -> Stream: ...


def padded_width(length: int) -> int:
    """The narrowest row that holds `length` bytes and the closing `GAP`."""
    return (length // WORD + 1) * WORD


def run_stages(stages: tuple[Stage, ...], stream: Stream) -> Stream:
    for stage in stages:
        stream = stage(stream)
    return stream
