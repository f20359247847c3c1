"""Compiling a parsed regex to two automata that find the matches a backtracking engine would.

The first runs backwards over the text. At each character it knows the instructions from which the
rest of the text can still complete a match. The second runs forwards and takes, at each choice, the
first branch that can. So neither ever backtracks.
"""

import dataclasses
import functools
import graphlib
from typing import NamedTuple

import numpy as np

from jaxops.text.regex.syntax import (
    Characters,
    Choice,
    Concat,
    Lookahead,
    Node,
    Repeat,
    can_be_empty,
)
from jaxops.text.tables.character_table import CODE_POINTS

MAX_INSTRUCTIONS = 1024
MAX_CLASSES = 120
MAX_STATES = 256

# What the forward automaton reports for a character: where it is with respect to a match.
OUTSIDE, BEGINS, CONTINUES = 0, 1, 2

MATCH, FAIL = 0, -1  # Instruction 0 ends a match.


class _Consume(NamedTuple):
    """Take a character of the set with this index, and go on to instruction `then`."""

    characters: int
    then: int


class _Look(NamedTuple):
    """Go on to `then` if the next character is (or is not) in the set, without taking it."""

    characters: int
    then: int
    positive: bool


class _Branch(NamedTuple):
    """Go on to the first of these instructions that leads to a match."""

    branches: list[int]


_Instruction = _Consume | _Look | _Branch


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"the pattern needs more than {limit} {what}, which is the limit")


class _Program:
    """An expression as instructions for a backtracking engine.

    Attributes:
        start: the first instruction.
        sets: the sets of characters that it tests, each with its index.
    """

    def __init__(self, node: Node) -> None:
        self._instructions: list[_Instruction | None] = [None]  # Index 0 is `MATCH`.
        self._emitted = 0  # Counts nodes, so that the limit also covers those with no instruction.
        self.sets: dict[Characters, int] = {}
        self.start = self._emit(node, MATCH)

    def __len__(self) -> int:
        return len(self._instructions)

    def after_characters(self) -> list[int]:
        """The instructions that can come right after a character is consumed."""
        return sorted({each.then for each in self._instructions if isinstance(each, _Consume)})

    def outcomes(self, members: np.ndarray, live: frozenset[int]) -> np.ndarray:
        """int[instruction, class]: what an engine at each instruction does with the next character.

        An entry is `FAIL`, `MATCH` if a match ends before the character, or else one plus the
        instruction at which the engine resumes after consuming it.

        Args:
            members: bool[set, class], which classes of characters each set holds.
            live: the instructions from which the text after this character leads to a match.
        """
        table = np.full((len(self), members.shape[1]), FAIL)
        table[MATCH] = MATCH
        for index in self._order:
            match self._instructions[index]:
                case _Consume(characters, then) if then in live:
                    table[index] = np.where(members[characters], then + 1, FAIL)
                case _Look(characters, then, positive):
                    table[index] = np.where(members[characters] == positive, table[then], FAIL)
                case _Branch(branches):
                    tried = table[branches]
                    first = (tried != FAIL).argmax(axis=0)
                    table[index] = tried[first, np.arange(len(first))]
        return table

    @functools.cached_property
    def _order(self) -> list[int]:
        """The instructions, each after all those that it reaches without consuming a character.

        This order exists because nothing that can match the empty string is repeated.
        """

        def reached(instruction: _Instruction | None) -> list[int]:
            if isinstance(instruction, _Branch):
                return instruction.branches
            return [instruction.then] if isinstance(instruction, _Look) else []

        graph = dict(enumerate(map(reached, self._instructions)))
        return list(graphlib.TopologicalSorter(graph).static_order())

    def _emit(self, node: Node, then: int) -> int:
        """Add instructions that match `node` and go on to `then`; return the first."""
        self._emitted += 1
        _check_limit(self._emitted, MAX_INSTRUCTIONS, "instructions")
        match node:
            case Characters():
                return self._add(_Consume(self._index_of(node), then))
            case Lookahead(characters, positive):
                return self._add(_Look(self._index_of(characters), then, positive))
            case Concat(parts):
                for part in reversed(parts):
                    then = self._emit(part, then)
                return then
            case Choice(options):
                return self._add(_Branch([self._emit(option, then) for option in options]))
            case Repeat():
                return self._repeat(node, then)

    def _repeat(self, node: Repeat, then: int) -> int:
        if node.max_count != 1 and can_be_empty(node.part):
            raise ValueError("repeating something that can match the empty string is not supported")

        def repeat_or_exit(after: int) -> _Branch:
            once_more = self._emit(node.part, after)
            return _Branch([then, once_more] if node.lazy else [once_more, then])

        if node.max_count is None:
            entry = self._add(_Branch([]))  # The loop's body needs its address first.
            self._instructions[entry] = repeat_or_exit(entry)
        else:
            entry = then
            for _ in range(node.max_count - node.min_count):
                entry = self._add(repeat_or_exit(entry))
        for _ in range(node.min_count):
            entry = self._emit(node.part, entry)
        return entry

    def _add(self, instruction: _Instruction) -> int:
        self._instructions.append(instruction)
        return len(self) - 1

    def _index_of(self, characters: Characters) -> int:
        return self.sets.setdefault(characters, len(self.sets))


@dataclasses.dataclass(frozen=True)
class Automata:
    """The tables of both passes, each of which starts in state 0.

    A character's symbol is `2 * class`, plus one if it is the last of its piece.
    """

    classes: np.ndarray  # uint8[CODE_POINTS]: characters of one class are alike to the pattern
    backward: np.ndarray  # [state, symbol]: the next state
    actions: np.ndarray  # [backward state, symbol]: what the forward automaton reads
    forward: np.ndarray  # [state, action]: the next state
    reports: np.ndarray  # [forward state, action]: OUTSIDE, BEGINS or CONTINUES


def compile_expression(node: Node) -> Automata:
    """Build both automata by subset construction. Raises `ValueError` past a limit."""
    if can_be_empty(node):
        raise ValueError("a pattern that can match the empty string is not supported")
    program = _Program(node)
    classes, members = _classes(list(program.sets))
    # Forward state 0 is between matches. The others are inside one, just after a character.
    resume_points = np.array([program.start, *program.after_characters()])
    _check_limit(len(resume_points), MAX_STATES, "automaton states")
    state_of = np.zeros(len(program) + 1, int)
    state_of[resume_points[1:]] = range(1, len(resume_points))

    def viable(outcome: np.ndarray) -> frozenset[int]:
        """A backward state: the resume points from which a match can still be completed."""
        return frozenset(resume_points[1:][outcome[resume_points[1:]] != FAIL].tolist())

    at_end = viable(program.outcomes(np.zeros((len(members), 1), bool), frozenset())[:, 0])
    states = {at_end: 0}
    queue = [at_end]
    actions: dict[tuple[bytes, bytes], int] = {}
    backward, action_rows = [], []

    def action(outcome: np.ndarray, is_last: bool) -> int:
        """The index of this outcome's column in the forward tables. Equal columns are shared."""
        ahead = outcome[resume_points]
        continues = (ahead > MATCH) & (np.arange(len(resume_points)) > 0)
        ahead = np.where(continues, ahead, ahead[0])  # Where a match ends, try to start another.
        reports = np.where(continues, CONTINUES, np.where(ahead > MATCH, BEGINS, OUTSIDE))
        targets = state_of[np.where(is_last, FAIL, ahead - 1).clip(FAIL)]
        key = targets.astype(np.int32).tobytes(), reports.astype(np.int32).tobytes()
        return actions.setdefault(key, len(actions))

    for live in queue:
        outcomes = program.outcomes(members, live).T
        followers = list(map(viable, outcomes))
        for following in followers:
            if following not in states:
                _check_limit(len(states) + 1, MAX_STATES, "automaton states")
                states[following] = len(states)
                queue.append(following)
        backward.append([states[following] for following in followers])
        action_rows.append([action(outcome, is_last=False) for outcome in outcomes])
    last_actions = [
        action(outcome, is_last=True) for outcome in program.outcomes(members, at_end).T
    ]

    def by_symbol(inner: list[list[int]], last: list[int]) -> np.ndarray:
        return np.stack(np.broadcast_arrays(inner, last), axis=-1).reshape(len(inner), -1)

    def by_action(part: int) -> np.ndarray:
        return np.stack([np.frombuffer(key[part], np.int32) for key in actions], axis=1)

    return Automata(
        classes,
        backward=by_symbol(backward, backward[0]),
        actions=by_symbol(action_rows, last_actions),
        forward=by_action(0),
        reports=by_action(1),
    )


def _classes(sets: list[Characters]) -> tuple[np.ndarray, np.ndarray]:
    """Group code points that are in the same sets: uint8[CODE_POINTS], and bool[set, class]."""
    starts = np.unique([0, *(edge for each in sets for edge in each.edges if edge < CODE_POINTS)])
    inside = np.stack([np.searchsorted(each.edges, starts, side="right") % 2 == 1 for each in sets])
    members, run_classes = np.unique(inside, axis=1, return_inverse=True)
    _check_limit(members.shape[1], MAX_CLASSES, "character classes")
    lengths = np.diff(starts, append=CODE_POINTS)
    return np.repeat(run_classes.reshape(-1).astype(np.uint8), lengths), members
