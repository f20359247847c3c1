"""A parsed regex as instructions, and what each of them does with the next character."""

import graphlib
from typing import NamedTuple

import numpy as np

from jaxops.text.regex.tree import (
    Characters,
    Choice,
    Concat,
    Lookahead,
    Lookbehind,
    Node,
    Repeat,
    can_be_empty,
)
from jaxops.text.tables.character_table import CODE_POINTS

MAX_INSTRUCTIONS = 8192
MAX_CLASSES = 120
MAX_CONTEXTS = 16

FAIL, MATCH = 0, 1  # The first two instructions, which are also their own outcomes.


class Consume(NamedTuple):
    """Take a character of the set with this index, and go on to instruction `then`."""

    characters: int
    then: int
    in_lookahead: bool


class _Behind(NamedTuple):
    """Match if the previous character is in the set with this index, and otherwise fail."""

    characters: int


class _If(NamedTuple):
    """Go on to `then` if instruction `test` leads to a match from here, else to `otherwise`."""

    test: int
    then: int
    otherwise: int


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"the pattern needs more than {limit} {what}, which is the limit")


class Program:
    """An expression as instructions for a backtracking engine.

    Characters of one *class* are alike to the pattern. A *context* is all that lookbehinds can tell
    about the previous character. Context 0 is that of the start of the text, and is the only one
    if there is no lookbehind.

    Attributes:
        start: the first instruction.
        consumers: the instructions that take a character.
        classes: uint8[CODE_POINTS].
        members: bool[consumer, class], which classes each takes.
        context_of: int[class].
        cost: roughly how many array entries a call of `outcomes` is worth.
    """

    def __init__(self, node: Node) -> None:
        self._instructions: list[Consume | _Behind | _If | None] = [None, None]
        self._emitted = 0  # Counts nodes, so that the limit also covers those with no instruction.
        self._sets: dict[Characters, int] = {}
        self.start = self._emit(node, MATCH, in_lookahead=False)

        numbered = list(enumerate(self._instructions))
        consumers = {index: each for index, each in numbered if isinstance(each, Consume)}
        behind = {index: each.characters for index, each in numbered if isinstance(each, _Behind)}
        self.classes, members = _classes(list(self._sets) or [Characters(())])
        self.consumers = list(consumers.values())
        self.members = members[[each.characters for each in self.consumers]]
        self._consumer_rows = np.array(list(consumers), int)
        self._resumed = np.array([each.then + 2 for each in self.consumers], np.int16)

        # The column in front is for the start of the text, where every lookbehind fails.
        seen = np.pad(members[list(behind.values())], ((0, 0), (1, 0)))
        contexts: dict[bytes, int] = {}
        numbers = np.array([contexts.setdefault(each.tobytes(), len(contexts)) for each in seen.T])
        check_limit(len(contexts), MAX_CONTEXTS, "kinds of character to look behind at")
        self.context_of, self.contexts = numbers[1:], len(contexts)
        self._constants = np.full((len(self), self.contexts, 1), FAIL, np.int16)
        self._constants[MATCH] = MATCH
        self._constants[list(behind), :, 0] = seen[:, np.unique(numbers, return_index=True)[1]]

        self._levels = _levels({index: each for index, each in numbered if isinstance(each, _If)})
        self.cost = len(self) * self.contexts * members.shape[1] + 512 * len(self._levels)

    def __len__(self) -> int:
        return len(self._instructions)

    def outcomes(self, taken: np.ndarray) -> np.ndarray:
        """int[instruction, context, column]: what an engine at each instruction does next.

        An entry is `FAIL`, `MATCH` if a match ends before the next character, or else two plus the
        instruction at which the engine resumes after consuming it.

        Args:
            taken: bool[consumer, column]. Each column stands for a next character, and says which
                consumers can take it and then complete a match.
        """
        table = np.repeat(self._constants, taken.shape[1], axis=2)
        table[self._consumer_rows] = (taken * self._resumed[:, None])[:, None]
        for rows, operands in self._levels:
            test, then, otherwise = table[operands]
            table[rows] = np.where(test, then, otherwise)
        return table

    def _emit(self, node: Node, then: int, in_lookahead: bool) -> int:
        """Add instructions that match `node` and go on to `then`; return the first."""
        self._emitted += 1
        check_limit(self._emitted, MAX_INSTRUCTIONS, "instructions")
        match node:
            case Characters():
                return self._add(Consume(self._index_of(node), then, in_lookahead))
            case Lookbehind(characters):
                return self._add(_If(self._add(_Behind(self._index_of(characters))), then, FAIL))
            case Lookahead(body, positive):
                test = self._emit(body, MATCH, in_lookahead=True)
                return self._add(_If(test, then, FAIL) if positive else _If(test, FAIL, then))
            case Concat(parts):
                for part in reversed(parts):
                    then = self._emit(part, then, in_lookahead)
                return then
            case Choice(options):
                return self._first_of([self._emit(each, then, in_lookahead) for each in options])
            case Repeat():
                return self._repeat(node, then, in_lookahead)

    def _first_of(self, options: list[int]) -> int:
        """Go on to the first option that leads to a match. A balanced tree has few levels."""
        if (half := len(options) // 2) == 0:
            return options[0]
        first = self._first_of(options[:half])
        return self._add(_If(first, first, self._first_of(options[half:])))

    def _repeat(self, node: Repeat, then: int, in_lookahead: bool) -> int:
        if node.max_count != 1 and can_be_empty(node.part):
            raise ValueError("repeating something that can match the empty string is not supported")

        def repeat_or_exit(after: int) -> _If:
            once_more = self._emit(node.part, after, in_lookahead)
            return _If(then, then, once_more) if node.lazy else _If(once_more, once_more, then)

        if node.max_count is None:
            entry = self._add(None)  # The loop's body needs its address first.
            self._instructions[entry] = repeat_or_exit(entry)
        else:
            entry = then
            for _ in range(node.max_count - node.min_count):
                entry = self._add(repeat_or_exit(entry))
        for _ in range(node.min_count):
            entry = self._emit(node.part, entry, in_lookahead)
        return entry

    def _add(self, instruction: Consume | _Behind | _If | None) -> int:
        self._instructions.append(instruction)
        return len(self) - 1

    def _index_of(self, characters: Characters) -> int:
        return self._sets.setdefault(characters, len(self._sets))


def _levels(branches: dict[int, _If]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Groups of instructions that depend only on earlier groups: int[n], and operands int[3, n].

    There is no cycle, because nothing that can match the empty string is repeated.
    """
    graph = {
        index: [each for each in branch if each in branches] for index, branch in branches.items()
    }
    sorter = graphlib.TopologicalSorter(graph)
    sorter.prepare()
    levels = []
    while ready := sorter.get_ready():
        levels.append((np.array(ready), np.array([branches[index] for index in ready]).T))
        sorter.done(*ready)
    return levels


def _classes(sets: list[Characters]) -> tuple[np.ndarray, np.ndarray]:
    """Group code points that are in the same sets: uint8[CODE_POINTS], and bool[set, class]."""
    starts = np.unique([0, *(edge for each in sets for edge in each.edges if edge < CODE_POINTS)])
    inside = np.stack([np.searchsorted(each.edges, starts, side="right") % 2 == 1 for each in sets])
    members, run_classes = np.unique(inside, axis=1, return_inverse=True)
    check_limit(members.shape[1], MAX_CLASSES, "character classes")
    lengths = np.diff(starts, append=CODE_POINTS)
    return np.repeat(run_classes.reshape(-1).astype(np.uint8), lengths), members
