"""The layout of a row: truncation, special tokens and padding.

`encode` applies these rules to JAX arrays and `tokenize` to NumPy arrays, so both give the same
rows. A "sequence" is the tokens of one text: a row has one, or two if it is a pair.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar, get_args

import jax
import numpy as np

from jaxops import _checks
from jaxops.text.stages.post_processors import Part, PostProcessor
from jaxops.text.tokenizer import Tokenizer

Side = Literal["right", "left"]
Truncation = Literal["longest_first", "only_first", "only_second"]
ArrayT = TypeVar("ArrayT", jax.Array, np.ndarray)

INT32_MAX = (1 << 31) - 1
# The per-token values of padding, and of special tokens except for their type ids.
FILL_VALUES = {"type_ids": 0, "start": 0, "end": 0, "word_ids": -1, "sequence_ids": -1}


@dataclasses.dataclass(frozen=True)
class Padding:
    side: Side
    id: int

    @classmethod
    def from_arguments(
        cls, function: str, tokenizer: Tokenizer, side: Side, pad_id: int | None
    ) -> "Padding":
        pad_id = tokenizer.pad_id if pad_id is None else pad_id
        _checks.choice(function, "padding_side", side, get_args(Side))
        _checks.integer(function, "pad_id", pad_id, least=-INT32_MAX - 1, most=INT32_MAX)
        return cls(side, pad_id)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The tokenizer's template, with the arguments of `encode` that decide what a row holds."""

    post_processor: PostProcessor
    is_pair: bool
    max_length: int | None
    add_special_tokens: bool
    truncation: Truncation
    truncation_side: Side
    is_split_into_words: bool

    def check(self, function: str) -> None:
        _checks.choice(function, "truncation", self.truncation, get_args(Truncation))
        _checks.choice(function, "truncation_side", self.truncation_side, get_args(Side))
        if self.truncation == "only_second" and not self.is_pair:
            found, rule = "is 'only_second'", "name a text that was given"
            fix = "It needs a second text for each row."
            raise ValueError(_checks.message(function, "truncation", found, rule, fix))
        if self.max_length is not None:
            _checks.integer(function, "max_length", self.max_length, least=1, most=INT32_MAX)
            fix = (
                f"The special tokens alone take {self.special_count}. "
                "Raise it, or pass add_special_tokens=False."
            )
            least = self.special_count
            _checks.integer(function, "max_length", self.max_length, least=least, fix=fix)

    @property
    def template(self) -> tuple[Part, ...]:
        """The special tokens and sequences of a row, in order."""
        return self.post_processor.template(self.is_pair, self.add_special_tokens)

    @property
    def special_count(self) -> int:
        return sum(part.token is not None for part in self.template)

    def kept_lengths(self, lengths: Sequence[ArrayT]) -> list[ArrayT]:
        """The length of each sequence after truncation, from `lengths[sequence][rows]`.

        If cutting only the first or only the second is not enough, that one is emptied and the
        other is cut too.
        """
        if self.max_length is None:
            return list(lengths)
        xp, room = lengths[0].__array_namespace__(), self.max_length - self.special_count
        if not self.is_pair:
            return [xp.minimum(lengths[0], room)]
        first, second = lengths
        if self.truncation == "only_first":
            first_room = room - second
        elif self.truncation == "only_second":
            first_room = first
        else:  # Each may keep half. An odd token goes to the longer, or in a tie to the second.
            half = xp.where(first > second, room - room // 2, room // 2)
            first_room = xp.maximum(room - second, half)
        first = xp.minimum(first, xp.clip(first_room, 0, room))
        return [first, xp.minimum(second, room - first)]

    def token_values(
        self, part: Part, fields: Mapping[str, ArrayT], is_first: ArrayT
    ) -> dict[str, ArrayT | int]:
        """The ids and annotations of a sequence's tokens, from the pipeline's `fields` for them.

        `is_first` marks each row's first token, whose offsets may keep a leading space.
        """
        assert part.sequence is not None
        values: dict[str, ArrayT | int] = {"ids": fields["ids"], "type_ids": part.type_id}
        if "start" not in fields:
            return values
        start, end = fields["start"], fields["end"]
        if self.post_processor.trim_offsets:
            xp = start.__array_namespace__()
            leading, trailing = fields["leading"], fields["trailing"]
            if self.post_processor.keep_prefix_space:
                leading = xp.where((is_first | (start == 0)) & (leading == 1), 0, leading)
            start = xp.minimum(start + leading, end)
            end = xp.where(end >= trailing, xp.maximum(end - trailing, start), end)
        words = fields["text" if self.is_split_into_words else "word"]
        return values | {
            "start": start,
            "end": end,
            "word_ids": words,
            "sequence_ids": part.sequence,
        }
