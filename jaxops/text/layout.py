"""How sequences are cut and arranged in a row: the rules that the device and the host share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from jaxops.batching.arguments import check_choice
from jaxops.text.stages.post_processors import Part, PostProcessor

Side = Literal["right", "left"]
Truncation = Literal["longest_first", "only_first", "only_second"]

# What special tokens and padding have in place of each per-token value.
BLANK = {"type_ids": 0, "start": 0, "end": 0, "word_ids": -1, "sequence_ids": -1}


def check_integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(
            f"{name} must be a Python integer, but it is a {type(value).__name__}. "
            "Under jit, make it a static argument."
        )
    if not least <= value < 1 << 31:
        raise ValueError(f"{name} must be at least {least} and fit in int32, but it is {value}")
    return int(value)


@dataclasses.dataclass(frozen=True)
class Padding:
    side: Side
    id: int

    def __post_init__(self) -> None:
        check_choice("padding_side", self.side, get_args(Side))
        check_integer("pad_id", self.id, -(1 << 31))


@dataclasses.dataclass(frozen=True)
class Layout:
    post_processor: PostProcessor
    is_pair: bool
    max_length: int | None
    add_special_tokens: bool
    truncation: Truncation
    truncation_side: Side
    words_are_given: bool

    def __post_init__(self) -> None:
        check_choice("truncation", self.truncation, get_args(Truncation))
        check_choice("truncation_side", self.truncation_side, get_args(Side))
        if self.truncation == "only_second" and not self.is_pair:
            raise ValueError("truncation='only_second' needs a second sequence, but none was given")
        if (
            self.max_length is not None
            and check_integer("max_length", self.max_length, 1) < self.specials
        ):
            raise ValueError(
                f"max_length is {self.max_length}, but the special tokens alone take "
                f"{self.specials}. Raise it, or pass add_special_tokens=False."
            )

    @property
    def template(self) -> tuple[Part, ...]:
        return self.post_processor.template(self.is_pair, self.add_special_tokens)

    @property
    def specials(self) -> int:
        return sum(part.token is not None for part in self.template)

    def kept_lengths(self, lengths: Sequence[Any]) -> list[Any]:
        """How many tokens of each sequence stay, for arrays of either NumPy or JAX.

        If the only sequence that may be cut cannot make room, it keeps nothing and both are cut.
        """
        if self.max_length is None:
            return list(lengths)
        xp, room = lengths[0].__array_namespace__(), self.max_length - self.specials
        if not self.is_pair:
            return [xp.minimum(lengths[0], room)]
        first, second = lengths
        if self.truncation == "only_first":
            share = room - second
        elif self.truncation == "only_second":
            share = first
        else:  # Each has a right to half, and the odd token goes to the longer, or else the second.
            share = xp.maximum(room - second, xp.where(first > second, room - room // 2, room // 2))
        first = xp.minimum(first, xp.clip(share, 0, room))
        return [first, xp.minimum(second, room - first)]

    def token_values(self, part: Part, fields: Mapping[str, Any], is_first: Any) -> dict[str, Any]:
        """The values of a sequence's tokens, from their fields in the pipeline."""
        values = {"ids": fields["ids"], "type_ids": part.type_id}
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
        words = fields["text" if self.words_are_given else "word"]
        return values | {
            "start": start,
            "end": end,
            "word_ids": words,
            "sequence_ids": part.sequence,
        }
