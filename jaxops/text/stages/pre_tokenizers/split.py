"""Splitting at the matches of a pattern."""

import jax.numpy as jnp

from jaxops.text import unicode
from jaxops.text.core.arrays import neighbours
from jaxops.text.core.stream import GAP, Stage, Stream
from jaxops.text.core.struct import static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.regex.pattern import AnyOf, Pattern, load_pattern

# Whether two neighbouring spans are kept apart, given which of them are delimiters.
_KEPT_APART = {
    "Removed": lambda left, right: True,
    "Isolated": lambda left, right: True,
    "Contiguous": lambda left, right: left != right,
    "MergedWithPrevious": lambda left, right: left | ~right,
    "MergedWithNext": lambda left, right: ~left | right,
}


@struct
class Split:
    """Each match, and each stretch between matches, is a span; `behavior` makes pieces of them."""

    pattern: Pattern
    behavior: str = static()
    invert: bool = static(default=False)  # The delimiters are the stretches between matches.

    def __call__(self, stream: Stream) -> Stream:
        begins, inside = self.pattern.find(stream)
        after_match = neighbours(inside, False)(-1)
        is_delimiter, after_delimiter = inside ^ self.invert, after_match ^ self.invert
        apart = _KEPT_APART[self.behavior](after_delimiter, is_delimiter)
        stream = stream.split_at((begins | (after_match & ~inside)) & apart)
        if self.behavior == "Removed":
            return stream.replace(data=jnp.where(is_delimiter & stream.is_text, GAP, stream.data))
        return stream


def _behavior(spec: Spec, *default: str) -> str:
    return spec.choice("behavior", {name: name for name in _KEPT_APART}, *default)


def load(spec: Spec) -> tuple[Stage, ...]:
    return (Split(load_pattern(spec["pattern"]), _behavior(spec), spec.get("invert", bool, False)),)


def load_punctuation(spec: Spec) -> tuple[Stage, ...]:
    return (Split(AnyOf.build(unicode.members("punctuation")), _behavior(spec, "Isolated")),)


def load_digits(spec: Spec) -> tuple[Stage, ...]:
    behavior = "Isolated" if spec.get("individual_digits", bool, False) else "Contiguous"
    return (Split(AnyOf.build(unicode.members("numeric")), behavior),)
