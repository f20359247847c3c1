"""A regular expression as a tree."""

import dataclasses

from jaxops.text.tables.character_table import CODE_POINTS


@dataclasses.dataclass(frozen=True)
class Characters:
    """Any one character of a set, given by the code points at which membership changes."""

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
        for start, stop in sorted({run for each in sets for run in each.runs()}):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], stop)
            else:
                edges += [start, stop]
        return cls(tuple(edges))

    def runs(self) -> list[tuple[int, int]]:
        return list(zip(self.edges[::2], self.edges[1::2], strict=True))

    def __invert__(self) -> "Characters":
        return Characters(tuple(sorted(set(self.edges) ^ {0, CODE_POINTS})))


@dataclasses.dataclass(frozen=True)
class Peek:
    """Matches nothing, if the next character is (or is not) one of a set."""

    characters: Characters
    wanted: bool


@dataclasses.dataclass(frozen=True)
class Chain:
    parts: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class Choice:
    """The first of `options` that leads to a match."""

    options: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
    part: "Node"
    least: int
    most: int | None
    lazy: bool = False


Node = Characters | Peek | Chain | Choice | Repeat


def can_be_empty(node: Node) -> bool:
    match node:
        case Chain(parts):
            return all(map(can_be_empty, parts))
        case Choice(options):
            return any(map(can_be_empty, options))
        case Repeat(part, least):
            return least == 0 or can_be_empty(part)
    return isinstance(node, Peek)
