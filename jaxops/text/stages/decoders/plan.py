"""Each decoder, as a change to a `Plan`: the text that every token decodes to."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jaxops.text.load.spec import Spec
from jaxops.text.stages.pre_tokenizers.metaspace import prepend_scheme

MAX_CHARACTERS = 1 << 24  # In all the decoded tokens together, for one `Position`.


class Position(NamedTuple):
    """Whether a token is the first of its row, and the last. Some decoders depend on that."""

    first: bool
    last: bool


# Indexed by `first + 2 * last`.
POSITIONS = (
    Position(False, False),
    Position(True, False),
    Position(False, True),
    Position(True, True),
)


class Strip(NamedTuple):
    """Removes up to `start` copies of `content` from the start, and `stop` from the end."""

    content: str
    start: int
    stop: int

    def apply(self, text: str) -> str:
        leading = len(text) - len(text.lstrip(self.content))
        trailing = len(text) - len(text.rstrip(self.content))
        return text[min(leading, self.start) : len(text) - min(trailing, self.stop)]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The effect of the decoders so far: each token's text, and what is left for the device."""

    texts: tuple[
        list[str], ...
    ]  # For each of `POSITIONS`, each token's text. Equal lists are shared.
    byte_level: bool = False  # The texts are spelled in the byte alphabet.
    byte_fallback: bool = False  # `<0x41>` is a byte, and a run of them must be UTF-8.
    fused: bool = False  # The tokens have been joined, so later decoders see one text.
    strip: Strip | None = None  # Applies to that joined text.

    def check_not_joined(self) -> None:
        if self.fused or self.byte_fallback:
            raise ValueError("is not supported after ByteFallback, ByteLevel or Fuse")

    def map(
        self,
        change: Callable[[list[str], bool], list[str]],
        when: Callable[[Position], bool] = lambda position: False,
    ) -> "Plan":
        """Apply `change(texts, when(position))` for each position."""
        self.check_not_joined()
        results: dict[tuple[int, bool], list[str]] = {}
        keys = [
            (id(texts), when(position))
            for texts, position in zip(self.texts, POSITIONS, strict=True)
        ]
        for key, texts in zip(keys, self.texts, strict=True):
            if key not in results:
                results[key] = change(texts, key[1])
        return dataclasses.replace(self, texts=tuple(results[key] for key in keys))


def replace_all(texts: list[str], old: str, new: str) -> list[str]:
    """`str.replace` on each text. The result's size is checked before it is built."""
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

# The replacements of WordPiece's `cleanup`, in order. `tokenizers` applies them to each token.
_CLEANUP = {f" {text}": text for text in (".", "?", "!", ",")}
_CLEANUP |= {" ' ": "'", " n't": "n't", " 'm": "'m", " do not": " don't"}
_CLEANUP |= {f" {text}": text for text in ("'s", "'ve", "'re")}


def add_spaces(plan: Plan, prefix: str | None = None) -> Plan:
    """Put a space before each token but the first. One with `prefix` loses that instead."""

    def change(texts: list[str], first: bool) -> list[str]:
        if first:
            return texts
        if prefix is None:
            return [" " + text for text in texts]
        return [text[len(prefix) :] if text.startswith(prefix) else " " + text for text in texts]

    return plan.map(change, when=lambda position: position.first)


def load_word_piece(spec: Spec, plan: Plan) -> Plan:
    plan = add_spaces(plan, spec.get("prefix", str, "##"))
    if spec.get("cleanup", bool, True):
        for old, new in _CLEANUP.items():
            plan = _replaced(plan, old, new)
    return plan


def load_bpe(spec: Spec, plan: Plan) -> Plan:
    suffix = spec.get("suffix", str, "</w>")
    return plan.map(
        lambda texts, last: replace_all(texts, suffix, "" if last else " "),
        when=lambda position: position.last,
    )


def load_metaspace(spec: Spec, plan: Plan) -> Plan:
    replacement, prepends = spec.character("replacement"), prepend_scheme(spec) != "never"
    return plan.map(
        lambda texts, drop: replace_all(texts, replacement, "" if drop else " "),
        when=lambda position: position.first and prepends,
    )


def load_replace(spec: Spec, plan: Plan) -> Plan:
    if spec["pattern"]["String"].value is None:
        spec["pattern"].refuse("a decoder can replace a String, but a Regex is not supported")
    return _replaced(plan, spec["pattern"].get("String", str), spec.get("content", str))


def _replaced(plan: Plan, old: str, new: str) -> Plan:
    return plan.map(lambda texts, _: replace_all(texts, old, new))


def load_strip(spec: Spec, plan: Plan) -> Plan:
    counts = spec.count("start", _MAX_STRIP), spec.count("stop", _MAX_STRIP)
    rule = Strip(spec.character("content"), *counts)
    if plan.fused and plan.strip is None and rule.content != "\ufffd":
        return dataclasses.replace(plan, strip=rule)
    return plan.map(lambda texts, _: list(map(rule.apply, texts)))


def load_byte_level(spec: Spec, plan: Plan) -> Plan:
    plan.check_not_joined()
    return dataclasses.replace(plan, byte_level=True, fused=True)


def load_byte_fallback(spec: Spec, plan: Plan) -> Plan:
    plan.check_not_joined()
    return dataclasses.replace(plan, byte_fallback=True)


def load_fuse(spec: Spec, plan: Plan) -> Plan:
    return dataclasses.replace(plan, fused=True)
