"""From a parsed expression to two automata that find what a backtracking engine would.

The first runs backwards and knows, at each character, from which places in the expression the rest
of the text can still complete a match. The second runs forwards and takes, at each choice, the
first branch that can. Neither ever backs up.
"""

import dataclasses
import functools
import graphlib

import numpy as np

from jaxops.text.regex.syntax import Chain, Characters, Choice, Node, Peek, Repeat
from jaxops.text.tables.character_table import CODE_POINTS

MAX_INSTRUCTIONS = 1024
MAX_CLASSES = 120
MAX_STATES = 256

# What the forward automaton reports of a character.
OUTSIDE, BEGINS, CONTINUES = 0, 1, 2

_MATCH, _FAIL = 0, -1  # Instruction 0 ends a match.


@dataclasses.dataclass(frozen=True)
class Automata:
    """A symbol is `2 * class`, plus one for a piece's last character. State 0 starts each pass."""

    classes: np.ndarray  # uint8[CODE_POINTS]
    backward: np.ndarray  # [state, symbol]: the next state
    actions: np.ndarray  # [backward state, symbol]: what the forward automaton reads
    forward: np.ndarray  # [state, action]: the next state
    reports: np.ndarray  # [forward state, action]: OUTSIDE, BEGINS or CONTINUES


def compile_expression(node: Node) -> Automata:
    if _can_be_empty(node):
        raise ValueError("a pattern that can match the empty string is not supported")
    program = _Program()
    start = program.emit(node, _MATCH)
    classes, members = _classes(list(program.sets))
    # The forward states: between matches, or just after some character of the expression.
    places = np.array([start, *sorted({step[2] for step in program.steps if step[0] == "consume"})])
    _check(len(places) - 1, MAX_STATES, "automaton states")
    state_of = np.zeros(len(program.steps) + 1, int)
    state_of[places[1:]] = range(1, len(places))

    def viable(outcome: np.ndarray) -> frozenset[int]:
        return frozenset(places[1:][outcome[places[1:]] != _FAIL].tolist())

    at_end = viable(program.outcomes(np.zeros((len(members), 1), bool), frozenset())[:, 0])
    states = {at_end: 0}
    queue = [at_end]
    actions: dict[tuple[bytes, bytes], int] = {}
    backward, action_rows = [], []

    def action(outcome: np.ndarray, is_last: bool) -> int:
        ahead = outcome[places]
        continues = (ahead > _MATCH) & (np.arange(len(places)) > 0)
        ahead = np.where(continues, ahead, ahead[0])
        reports = np.where(continues, CONTINUES, np.where(ahead > _MATCH, BEGINS, OUTSIDE))
        targets = state_of[np.where(is_last, _FAIL, ahead - 1).clip(_FAIL)]
        key = targets.astype(np.int32).tobytes(), reports.astype(np.int32).tobytes()
        return actions.setdefault(key, len(actions))

    for live in queue:
        outcomes = program.outcomes(members, live).T
        followers = list(map(viable, outcomes))
        for following in followers:
            if following not in states:
                _check(len(states), MAX_STATES, "automaton states")
                states[following] = len(states)
                queue.append(following)
        backward.append([states[following] for following in followers])
        action_rows.append([action(outcome, is_last=False) for outcome in outcomes])
    last_actions = [action(outcome, True) for outcome in program.outcomes(members, at_end).T]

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


def _check(count: int, limit: int, what: str) -> None:
    if count >= limit:
        raise ValueError(f"the pattern needs more than {limit} {what}, which is the limit")


def _can_be_empty(node: Node) -> bool:
    match node:
        case Chain(parts):
            return all(map(_can_be_empty, parts))
        case Choice(options):
            return any(map(_can_be_empty, options))
        case Repeat(part, least):
            return least == 0 or _can_be_empty(part)
    return isinstance(node, Peek)


class _Program:
    """The expression as instructions for a backtracking engine."""

    def __init__(self) -> None:
        self.steps: list[tuple] = [("match",)]
        self.sets: dict[Characters, int] = {}
        self.emitted = 0

    def emit(self, node: Node, then: int) -> int:
        """Add instructions that match `node` and go on to `then`; return the first."""
        self.emitted += 1
        _check(self.emitted, MAX_INSTRUCTIONS, "instructions")
        match node:
            case Characters():
                return self._add("consume", self.sets.setdefault(node, len(self.sets)), then)
            case Peek(characters, wanted):
                index = self.sets.setdefault(characters, len(self.sets))
                return self._add("peek", index, then, wanted)
            case Chain(parts):
                for part in reversed(parts):
                    then = self.emit(part, then)
                return then
            case Choice(options):
                return self._add("try", [self.emit(option, then) for option in options])
            case Repeat():
                return self._repeat(node, then)

    def _repeat(self, node: Repeat, then: int) -> int:
        order = -1 if node.lazy else 1
        if node.most != 1 and _can_be_empty(node.part):
            raise ValueError("repeating something that can match the empty string is not supported")
        if node.most is None:
            entry = self._add("try", [])
            self.steps[entry] = "try", [self.emit(node.part, entry), then][::order]
        else:
            entry = then
            for _ in range(node.most - node.least):
                entry = self._add("try", [self.emit(node.part, entry), then][::order])
        for _ in range(node.least):
            entry = self.emit(node.part, entry)
        return entry

    def _add(self, *step: object) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    @functools.cached_property
    def order(self) -> list[int]:
        """Each instruction after those that it reaches without consuming.

        There is such an order because nothing that can match the empty string is repeated.
        """
        reached = {
            index: step[1] if step[0] == "try" else [step[2]] if step[0] == "peek" else []
            for index, step in enumerate(self.steps)
        }
        return list(graphlib.TopologicalSorter(reached).static_order())

    def outcomes(self, members: np.ndarray, live: frozenset[int]) -> np.ndarray:
        """What an engine at each instruction does with a character of each class.

        `members[set, class]` describes the classes, and `live` holds the instructions that lead to
        a match after this character. Gives `_FAIL`, `_MATCH` for a match that ends before the
        character, or one more than the instruction that follows it.
        """
        table = np.full((len(self.steps), members.shape[1]), _FAIL)
        table[_MATCH] = _MATCH
        for index in self.order:
            kind, *operands = self.steps[index]
            if kind == "consume" and operands[1] in live:
                table[index] = np.where(members[operands[0]], operands[1] + 1, _FAIL)
            elif kind == "peek":
                passes = members[operands[0]] == operands[2]
                table[index] = np.where(passes, table[operands[1]], _FAIL)
            elif kind == "try":
                branches = table[operands[0]]
                first = (branches != _FAIL).argmax(axis=0)
                table[index] = branches[first, np.arange(len(first))]
        return table


def _classes(sets: list[Characters]) -> tuple[np.ndarray, np.ndarray]:
    """Group the code points that no set tells apart: their classes, and bool[set, class]."""
    starts = np.unique([0, *(edge for each in sets for edge in each.edges if edge < CODE_POINTS)])
    inside = np.stack([np.searchsorted(each.edges, starts, side="right") % 2 == 1 for each in sets])
    members, run_classes = np.unique(inside, axis=1, return_inverse=True)
    _check(members.shape[1] - 1, MAX_CLASSES, "character classes")
    lengths = np.diff(starts, append=CODE_POINTS)
    return np.repeat(run_classes.reshape(-1).astype(np.uint8), lengths), members
