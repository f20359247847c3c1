"""The three edits that decoders are made of, on Python strings."""

from typing import NamedTuple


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
ONLY = POSITIONS[-1]  # Of the one token that `Fuse` makes.


class Replace(NamedTuple):
    old: str
    new: str

    def apply(self, text: str) -> str:
        return text.replace(self.old, self.new)


class Strip(NamedTuple):
    """Removes up to `start` copies of `content` from the start, and `stop` from the end."""

    content: str
    start: int
    stop: int

    def apply(self, text: str) -> str:
        leading = len(text) - len(text.lstrip(self.content))
        trailing = len(text) - len(text.rstrip(self.content))
        return text[min(leading, self.start) : len(text) - min(trailing, self.stop)]


class AddSpace(NamedTuple):
    """Puts a space in front. A text that starts with `prefix` loses that instead."""

    prefix: str | None

    def apply(self, text: str) -> str:
        if self.prefix is not None and text.startswith(self.prefix):
            return text[len(self.prefix) :]
        return " " + text


Edit = Replace | Strip | AddSpace


class Rule(NamedTuple):
    """An edit for the tokens at some positions. None stands for either value."""

    edit: Edit
    first: bool | None = None
    last: bool | None = None

    def holds_at(self, position: Position) -> bool:
        return self.first in (None, position.first) and self.last in (None, position.last)


def apply_rules(rules: tuple[Rule, ...], text: str, position: Position) -> str:
    for rule in rules:
        if rule.holds_at(position):
            text = rule.edit.apply(text)
    return text


def growth(edit: Edit) -> int:
    """How many times more bytes the edit can make of a text and one byte that ends it."""
    if isinstance(edit, Replace):
        return max(1, -(-len(edit.new.encode()) // len(edit.old.encode())))
    return 2 if isinstance(edit, AddSpace) else 1
