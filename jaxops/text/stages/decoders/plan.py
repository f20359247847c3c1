"""What a chain of decoders has made of each token so far."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

MAX_CHARACTERS = 1 << 24  # Of all the tokens in one place, once decoded.


class Place(NamedTuple):
    """Where a token stands among those that are decoded."""

    first: bool
    last: bool


# In the order of `first + 2 * last`.
PLACES = Place(False, False), Place(True, False), Place(False, True), Place(True, True)


class Strip(NamedTuple):
    """Up to so many of a character, from each end."""

    content: str
    start: int
    stop: int

    def apply(self, text: str) -> str:
        leading = len(text) - len(text.lstrip(self.content))
        trailing = len(text) - len(text.rstrip(self.content))
        return text[min(leading, self.start) : len(text) - min(trailing, self.stop)]


@dataclasses.dataclass(frozen=True)
class Plan:
    texts: tuple[list[str], ...]  # By place, then by id. Places that agree share one list.
    byte_level: bool = False  # The texts are spelled in the byte alphabet.
    byte_fallback: bool = False  # `<0x41>` is a byte, and a run of them must be UTF-8.
    fused: bool = False  # The tokens have become one text.
    strip: Strip | None = None  # Of that one text.

    def map(
        self,
        change: Callable[[list[str], bool], list[str]],
        when: Callable[[Place], bool] = lambda place: False,
    ) -> "Plan":
        """Apply `change(texts, when(place))` for each place."""
        if self.fused or self.byte_fallback:
            raise ValueError("is not supported after ByteFallback, ByteLevel or Fuse")
        results: dict[tuple[int, bool], list[str]] = {}
        keys = [(id(texts), when(place)) for texts, place in zip(self.texts, PLACES, strict=True)]
        for key, texts in zip(keys, self.texts, strict=True):
            if key not in results:
                results[key] = change(texts, key[1])
        return dataclasses.replace(self, texts=tuple(results[key] for key in keys))


def replace_all(texts: list[str], old: str, new: str) -> list[str]:
    """`str.replace` on each text, refusing first if the result would be too large."""
    if not old:
        raise ValueError("replacing the empty string is not supported")
    if old not in "".join(texts):
        return texts
    if len(new) > len(old):
        total = sum(len(text) + text.count(old) * (len(new) - len(old)) for text in texts)
        if total > MAX_CHARACTERS:
            raise ValueError(
                f"makes {total} characters of the tokens; the limit is {MAX_CHARACTERS}"
            )
    return [text.replace(old, new) for text in texts]
