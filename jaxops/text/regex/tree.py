"""A regular expression as a tree. `syntax.py` parses a pattern into one."""

import dataclasses
from collections.abc import Callable

from jaxops.text.tables.character_table import CODE_POINTS


@dataclasses.dataclass(frozen=True)
class Characters:
    """Matches one character of a set: `range(edges[0], edges[1])`, and so on in pairs."""

    edges: tuple[int, ...]

    @classmethod
    def between(cls, first: int, last: int) -> "Characters":
        return cls((first, last + 1))

    @classmethod
    def of(cls, text: str) -> "Characters":
        return cls.union([cls.between(ord(c), ord(c)) for c in text])

    @classmethod
    def union(cls, sets: list["Characters"]) -> "Characters":
        edges: list[int] = []
        for start, stop in sorted({run for each in sets for run in each.ranges()}):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], stop)
            else:
                edges += [start, stop]
        return cls(tuple(edges))

    def ranges(self) -> list[tuple[int, int]]:
        return list(zip(self.edges[::2], self.edges[1::2], strict=True))

    def __invert__(self) -> "Characters":
        return Characters(tuple(sorted(set(self.edges) ^ {0, CODE_POINTS})))

    def __and__(self, other: "Characters") -> "Characters":
        return ~Characters.union([~self, ~other])


@dataclasses.dataclass(frozen=True)
class Lookahead:
    """`(?=body)` if `positive`, else `(?!body)`. It consumes nothing."""

    body: "Node"
    positive: bool


@dataclasses.dataclass(frozen=True)
class Lookbehind:
    """`(?<=[...])`: the previous character is in the set. It consumes nothing."""

    characters: Characters


@dataclasses.dataclass(frozen=True)
class Concat:
    parts: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class Choice:
    """The first of `options` that leads to a match."""

    options: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
    part: "Node"
    min_count: int
    max_count: int | None
    lazy: bool = False


Node = Characters | Lookahead | Lookbehind | Concat | Choice | Repeat

ANY = ~Characters(())
TEXT_START = Lookahead(Lookbehind(ANY), positive=False)
TEXT_END = Lookahead(ANY, positive=False)


def can_be_empty(node: Node) -> bool:
    match node:
        case Concat(parts):
            return all(map(can_be_empty, parts))
        case Choice(options):
            return any(map(can_be_empty, options))
        case Repeat(part, min_count):
            return min_count == 0 or can_be_empty(part)
    return not isinstance(node, Characters)


def as_literal(node: Node) -> str | None:
    """The text that `node` matches, if it is a plain run of single characters."""
    match node:
        case Characters((first, stop)) if stop == first + 1 and not 0xD800 <= first <= 0xDFFF:
            return chr(first)
        case Concat(parts):
            texts = list(map(as_literal, parts))
            return None if None in texts else "".join(filter(None, texts))
    return None


def with_characters_replaced(node: Node, replace: Callable[[Characters], Node]) -> Node:
    """Lookarounds stay as they are."""
    match node:
        case Characters():
            return replace(node)
        case Concat(parts) | Choice(parts):
            return type(node)(tuple(with_characters_replaced(each, replace) for each in parts))
        case Repeat(part):
            return dataclasses.replace(node, part=with_characters_replaced(part, replace))
    return node


def has_no_choice(node: Node) -> bool:
    """Whether `node` can match in only one way, so that making it atomic changes nothing."""
    match node:
        case Concat(parts):
            return all(map(has_no_choice, parts))
        case Repeat(part, min_count, max_count):
            return min_count == max_count and has_no_choice(part)
    return not isinstance(node, Choice)
