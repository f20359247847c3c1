"""Split, Punctuation, Digits and CharDelimiterSplit: splitting at the matches of a pattern."""

from typing import Literal, get_args

import jax.numpy as jnp

from jaxops.text import unicode
from jaxops.text.core.arrays import neighbours
from jaxops.text.core.stream import GAP, Stage, Stream
from jaxops.text.core.struct import static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.regex.pattern import (
    AnyOf,
    NullableRegex,
    Pattern,
    load_if_nullable,
    load_pattern,
    one_character,
)

Behavior = Literal["Removed", "Isolated", "Contiguous", "MergedWithPrevious", "MergedWithNext"]

# For each `behavior`: whether to split between two spans, given whether each is a delimiter.
_SPLITS_BETWEEN = {
    "Removed": lambda left, right: True,
    "Isolated": lambda left, right: True,
    "Contiguous": lambda left, right: left != right,
    "MergedWithPrevious": lambda left, right: left | ~right,
    "MergedWithNext": lambda left, right: ~left | right,
}


@struct
class Split:
    """Cuts text into spans, the matches and what lies between, then applies `behavior`."""

    pattern: Pattern | NullableRegex
    behavior: Behavior = static()
    invert: bool = static(default=False)  # The delimiters are the spans between matches.

    def __call__(self, stream: Stream) -> Stream:
        if isinstance(self.pattern, NullableRegex):
            (begins, inside), empty = self.pattern.find(stream)
            stream = stream.split_at(empty.before)  # Under every behavior.
        else:
            begins, inside = self.pattern.find(stream)
        after_match = neighbours(inside, False)(-1)
        is_delimiter, after_delimiter = inside ^ self.invert, after_match ^ self.invert
        apart = _SPLITS_BETWEEN[self.behavior](after_delimiter, is_delimiter)
        stream = stream.split_at((begins | (after_match & ~inside)) & apart)
        if self.behavior == "Removed":
            return stream.replace(data=jnp.where(is_delimiter & stream.is_text, GAP, stream.data))
        return stream


def _behavior(spec: Spec, *default: Behavior) -> Behavior:
    return spec.choice("behavior", {name: name for name in get_args(Behavior)}, *default)


def load(spec: Spec) -> tuple[Stage, ...]:
    pattern = load_if_nullable(spec["pattern"]) or load_pattern(spec["pattern"])
    return (Split(pattern, _behavior(spec), spec.get("invert", bool, False)),)


def load_char_delimiter(spec: Spec) -> tuple[Stage, ...]:
    return (Split(one_character(spec.character("delimiter")), "Removed"),)


def load_punctuation(spec: Spec) -> tuple[Stage, ...]:
    return (Split(AnyOf.build(unicode.members("punctuation")), _behavior(spec, "Isolated")),)


def load_digits(spec: Spec) -> tuple[Stage, ...]:
    behavior: Behavior = "Isolated" if spec.get("individual_digits", bool, False) else "Contiguous"
    return (Split(AnyOf.build(unicode.members("numeric")), behavior),)
