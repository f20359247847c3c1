"""What a chain of decoders has made of each token so far."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jaxops.text.load.spec import Spec
from jaxops.text.stages.pre_tokenizers.metaspace import prepend_scheme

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


_MAX_STRIP = 16

# WordPiece's clean-up, in order. It too sees one token at a time.
_CLEANUP = {f" {text}": text for text in (".", "?", "!", ",")}
_CLEANUP |= {" ' ": "'", " n't": "n't", " 'm": "'m", " do not": " don't"}
_CLEANUP |= {f" {text}": text for text in ("'s", "'ve", "'re")}


def spaced(plan: Plan, prefix: str | None = None) -> Plan:
    """A space before each token but the first, or else its `prefix` removed."""

    def change(texts: list[str], first: bool) -> list[str]:
        if first:
            return texts
        if prefix is None:
            return [" " + text for text in texts]
        return [text[len(prefix) :] if text.startswith(prefix) else " " + text for text in texts]

    return plan.map(change, when=lambda place: place.first)


def word_piece(spec: Spec, plan: Plan) -> Plan:
    plan = spaced(plan, spec.get("prefix", str, "##"))
    if spec.get("cleanup", bool, True):
        for old, new in _CLEANUP.items():
            plan = _replaced(plan, old, new)
    return plan


def bpe(spec: Spec, plan: Plan) -> Plan:
    suffix = spec.get("suffix", str, "</w>")
    return plan.map(
        lambda texts, last: replace_all(texts, suffix, "" if last else " "),
        when=lambda place: place.last,
    )


def metaspace(spec: Spec, plan: Plan) -> Plan:
    replacement, prepends = spec.character("replacement"), prepend_scheme(spec) != "never"
    return plan.map(
        lambda texts, drop: replace_all(texts, replacement, "" if drop else " "),
        when=lambda place: place.first and prepends,
    )


def replace(spec: Spec, plan: Plan) -> Plan:
    if spec["pattern"]["String"].value is None:
        spec["pattern"].refuse("a decoder can replace a String, but a Regex is not supported")
    return _replaced(plan, spec["pattern"].get("String", str), spec.get("content", str))


def _replaced(plan: Plan, old: str, new: str) -> Plan:
    return plan.map(lambda texts, _: replace_all(texts, old, new))


def strip(spec: Spec, plan: Plan) -> Plan:
    counts = spec.count("start", _MAX_STRIP), spec.count("stop", _MAX_STRIP)
    rule = Strip(spec.character("content"), *counts)
    if plan.fused and plan.strip is None and rule.content != "\ufffd":
        return dataclasses.replace(plan, strip=rule)
    return plan.map(lambda texts, _: list(map(rule.apply, texts)))


def byte_level(spec: Spec, plan: Plan) -> Plan:
    return dataclasses.replace(_unchanged(plan), byte_level=True, fused=True)


def byte_fallback(spec: Spec, plan: Plan) -> Plan:
    return dataclasses.replace(_unchanged(plan), byte_fallback=True)


def _unchanged(plan: Plan) -> Plan:
    """`plan`, if its tokens still stand alone."""
    return plan.map(lambda texts, _: texts)


def fuse(spec: Spec, plan: Plan) -> Plan:
    return dataclasses.replace(plan, fused=True)
