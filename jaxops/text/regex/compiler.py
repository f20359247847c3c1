"""From a parsed expression to two automata that find what a backtracking engine would.

The first runs backwards and knows, at each character, from which places in the expression the rest
of the text can still complete a match. The second runs forwards and takes, at each choice, the
first branch that can. Neither ever backs up.
"""

import dataclasses
import functools
import graphlib
from typing import NamedTuple

import numpy as np

from jaxops.text.regex.syntax import Chain, Characters, Choice, Node, Peek, Repeat, can_be_empty
from jaxops.text.tables.character_table import CODE_POINTS

MAX_INSTRUCTIONS = 1024

MATCH, FAIL = 0, -1  # Instruction 0 ends a match.


class _Consume(NamedTuple):
    """Take a character of the set with this index, and go on to instruction `then`."""

    characters: int
    then: int


class _Look(NamedTuple):
    """Go on to `then` if the next character is (or is not) in the set, without taking it."""

    characters: int
    then: int
    wanted: bool


class _Try(NamedTuple):
    """Go on to the first of these instructions that leads to a match."""

    branches: list[int]


_Instruction = _Consume | _Look | _Try


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"the pattern needs more than {limit} {what}, which is the limit")


class Program:
    """The instructions of one expression.

    Attributes:
        start: the first instruction.
        sets: the sets of characters that it tests, each with its index.
    """

    def __init__(self, node: Node) -> None:
        self._instructions: list[_Instruction | None] = [None]  # In the place of `MATCH`.
        self._emitted = 0  # Counts nodes, so that even those that add nothing are bounded.
        self.sets: dict[Characters, int] = {}
        self.start = self._emit(node, MATCH)

    def __len__(self) -> int:
        return len(self._instructions)

    def after_characters(self) -> list[int]:
        """The instructions at which an engine can stand just after it has taken a character."""
        return sorted({each.then for each in self._instructions if isinstance(each, _Consume)})

    def outcomes(self, members: np.ndarray, live: frozenset[int]) -> np.ndarray:
        """What an engine at each instruction does with a character of each class.

        `members[set, class]` describes the classes, and `live` holds the instructions that lead to
        a match after this character. Gives `FAIL`, `MATCH` for a match that ends before the
        character, or one more than the instruction that follows it.
        """
        table = np.full((len(self), members.shape[1]), FAIL)
        table[MATCH] = MATCH
        for index in self._order:
            match self._instructions[index]:
                case _Consume(characters, then) if then in live:
                    table[index] = np.where(members[characters], then + 1, FAIL)
                case _Look(characters, then, wanted):
                    table[index] = np.where(members[characters] == wanted, table[then], FAIL)
                case _Try(branches):
                    tried = table[branches]
                    first = (tried != FAIL).argmax(axis=0)
                    table[index] = tried[first, np.arange(len(first))]
        return table

    @functools.cached_property
    def _order(self) -> list[int]:
        """Each instruction after those that it reaches without consuming.

        There is such an order because nothing that can match the empty string is repeated.
        """

        def reached(instruction: _Instruction | None) -> list[int]:
            if isinstance(instruction, _Try):
                return instruction.branches
            return [instruction.then] if isinstance(instruction, _Look) else []

        graph = dict(enumerate(map(reached, self._instructions)))
        return list(graphlib.TopologicalSorter(graph).static_order())

    def _emit(self, node: Node, then: int) -> int:
        """Add instructions that match `node` and go on to `then`; return the first."""
        self._emitted += 1
        check_limit(self._emitted, MAX_INSTRUCTIONS, "instructions")
        match node:
            case Characters():
                return self._add(_Consume(self._index_of(node), then))
            case Peek(characters, wanted):
                return self._add(_Look(self._index_of(characters), then, wanted))
            case Chain(parts):
                for part in reversed(parts):
                    then = self._emit(part, then)
                return then
            case Choice(options):
                return self._add(_Try([self._emit(option, then) for option in options]))
            case Repeat():
                return self._repeat(node, then)

    def _repeat(self, node: Repeat, then: int) -> int:
        if node.most != 1 and can_be_empty(node.part):
            raise ValueError("repeating something that can match the empty string is not supported")

        def once_more_or_on(after: int) -> _Try:
            once_more = self._emit(node.part, after)
            return _Try([then, once_more] if node.lazy else [once_more, then])

        if node.most is None:
            entry = self._add(_Try([]))  # The loop's body needs its address first.
            self._instructions[entry] = once_more_or_on(entry)
        else:
            entry = then
            for _ in range(node.most - node.least):
                entry = self._add(once_more_or_on(entry))
        for _ in range(node.least):
            entry = self._emit(node.part, entry)
        return entry

    def _add(self, instruction: _Instruction) -> int:
        self._instructions.append(instruction)
        return len(self) - 1

    def _index_of(self, characters: Characters) -> int:
        return self.sets.setdefault(characters, len(self.sets))


MAX_CLASSES = 120
MAX_STATES = 256

# What the forward automaton reports of a character.
OUTSIDE, BEGINS, CONTINUES = 0, 1, 2


@dataclasses.dataclass(frozen=True)
class Automata:
    """A symbol is `2 * class`, plus one for a piece's last character. State 0 starts each pass."""

    classes: np.ndarray  # uint8[CODE_POINTS]
    backward: np.ndarray  # [state, symbol]: the next state
    actions: np.ndarray  # [backward state, symbol]: what the forward automaton reads
    forward: np.ndarray  # [state, action]: the next state
    reports: np.ndarray  # [forward state, action]: OUTSIDE, BEGINS or CONTINUES


def compile_expression(node: Node) -> Automata:
    if can_be_empty(node):
        raise ValueError("a pattern that can match the empty string is not supported")
    program = Program(node)
    classes, members = _classes(list(program.sets))
    # The forward states: between matches, or just after some character of the expression.
    places = np.array([program.start, *program.after_characters()])
    check_limit(len(places), MAX_STATES, "automaton states")
    state_of = np.zeros(len(program) + 1, int)
    state_of[places[1:]] = range(1, len(places))

    def viable(outcome: np.ndarray) -> frozenset[int]:
        """A backward state: the places from which a match can still be completed."""
        return frozenset(places[1:][outcome[places[1:]] != FAIL].tolist())

    at_end = viable(program.outcomes(np.zeros((len(members), 1), bool), frozenset())[:, 0])
    states = {at_end: 0}
    queue = [at_end]
    actions: dict[tuple[bytes, bytes], int] = {}
    backward, action_rows = [], []

    def action(outcome: np.ndarray, is_last: bool) -> int:
        """The number of a column of the forward tables. Equal columns share one."""
        ahead = outcome[places]
        continues = (ahead > MATCH) & (np.arange(len(places)) > 0)
        ahead = np.where(continues, ahead, ahead[0])
        reports = np.where(continues, CONTINUES, np.where(ahead > MATCH, BEGINS, OUTSIDE))
        targets = state_of[np.where(is_last, FAIL, ahead - 1).clip(FAIL)]
        key = targets.astype(np.int32).tobytes(), reports.astype(np.int32).tobytes()
        return actions.setdefault(key, len(actions))

    for live in queue:
        outcomes = program.outcomes(members, live).T
        followers = list(map(viable, outcomes))
        for following in followers:
            if following not in states:
                check_limit(len(states) + 1, MAX_STATES, "automaton states")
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
    """Group the code points that no set tells apart: their classes, and bool[set, class]."""
    starts = np.unique([0, *(edge for each in sets for edge in each.edges if edge < CODE_POINTS)])
    inside = np.stack([np.searchsorted(each.edges, starts, side="right") % 2 == 1 for each in sets])
    members, run_classes = np.unique(inside, axis=1, return_inverse=True)
    check_limit(members.shape[1], MAX_CLASSES, "character classes")
    lengths = np.diff(starts, append=CODE_POINTS)
    return np.repeat(run_classes.reshape(-1).astype(np.uint8), lengths), members
