"""Compiling a parsed regex to two automata that find the matches a backtracking engine would.

The first runs backwards over the text. At each character it knows the instructions from which the
rest of the text can still complete a match, which also answers every lookahead. The second runs
forwards and takes, at each choice, the first branch that can. So neither ever backtracks.

Lookbehind needs no third pass. The backward automaton knows its answers for every context, and the
forward one remembers which context it is in.
"""

import dataclasses

import numpy as np

from jaxops.text.regex.program import FAIL, MATCH, Program, check_limit
from jaxops.text.regex.tree import Node

MAX_STATES = 4096
MAX_TRANSITIONS = 1 << 23
MAX_WORK = 200_000_000  # In array entries. A pattern that needs more is refused in a second or two.

# What the forward automaton reports for a character: where it is with respect to a match.
OUTSIDE, BEGINS, CONTINUES = 0, 1, 2
# Flags on `OUTSIDE`: an empty match is just before the character, or after the last of a piece.
EMPTY_BEFORE, EMPTY_AFTER = 4, 8


@dataclasses.dataclass(frozen=True)
class Automata:
    """The tables of both passes, each of which starts in state 0.

    A character's symbol is `2 * class`, plus one if it is the last of its piece.
    """

    classes: np.ndarray  # uint8[CODE_POINTS]: characters of one class are alike to the pattern
    backward: np.ndarray  # [state, symbol]: the next state
    actions: np.ndarray  # [backward state, symbol]: what the forward automaton reads
    forward: np.ndarray  # [state, action]: the next state
    reports: np.ndarray  # [forward state, action]: OUTSIDE, BEGINS or CONTINUES, and flags


def compile_expression(node: Node) -> Automata:
    """Build both automata by subset construction. Raises `ValueError` past a limit."""
    program = Program(node)
    at_end = program.outcomes(np.zeros((len(program.consumers), 1), bool))
    forward = _Forward(program, empty_at_end=at_end[program.start, :, 0] == MATCH)

    # A backward state says from which resume points a match can still be completed.
    points, contexts = _resume_points(program, with_lookaheads=True)
    point_of = np.zeros((len(program), program.contexts), int)
    point_of[points, contexts] = range(len(points))
    thens = np.array([each.then for each in program.consumers], int)
    resumed = point_of[thens[:, None], program.context_of]

    def outcomes_before(state: bytes) -> np.ndarray:
        viable = np.frombuffer(state + b"\0", bool)  # Never empty, even with no resume points.
        return program.outcomes(program.members & viable[resumed])

    queue = [(at_end[points, contexts, 0] != FAIL).tobytes()]
    states = {queue[0]: 0}
    backward, actions = [], []
    for state in queue:
        outcomes = outcomes_before(state)
        followers = [each.tobytes() for each in (outcomes[points, contexts] != FAIL).T]
        for following in followers:
            if following not in states:
                states[following] = len(states)
                queue.append(following)
        check_limit(len(states), MAX_STATES, "automaton states")
        check_limit(len(states) * program.cost, MAX_WORK, "steps to compile")
        backward.append([states[following] for following in followers])
        actions.append(forward.actions(outcomes, is_last=False))
    last_actions = forward.actions(outcomes_before(queue[0]), is_last=True)

    def by_symbol(inner: list[list[int]], last: list[int]) -> np.ndarray:
        return np.stack(np.broadcast_arrays(inner, last), axis=-1).reshape(len(inner), -1)

    return Automata(
        program.classes,
        by_symbol(backward, backward[0]),
        by_symbol(actions, last_actions),
        *forward.tables(),
    )


def _resume_points(program: Program, with_lookaheads: bool) -> tuple[np.ndarray, np.ndarray]:
    """The instruction and the context of each place where an engine can be after a character."""
    reached = np.zeros((len(program), program.contexts), bool)
    for consumer, members in zip(program.consumers, program.members, strict=True):
        if with_lookaheads or not consumer.in_lookahead:
            reached[consumer.then, program.context_of[members]] = True
    points, contexts = np.nonzero(reached)
    return points, contexts


class _Forward:
    """The forward automaton, whose columns are collected as the backward one is built.

    The first states, one for each context, are between matches. The others are inside a match, at
    a resume point.
    """

    def __init__(self, program: Program, empty_at_end: np.ndarray) -> None:
        """`empty_at_end` is bool[context]: whether the pattern matches at the end of the text."""
        points, contexts = _resume_points(program, with_lookaheads=False)
        between = np.arange(program.contexts)
        self._program, self._empty_at_end = program, empty_at_end[program.context_of]
        self._points = np.concatenate([np.full_like(between, program.start), points])
        self._contexts = np.concatenate([between, contexts])
        check_limit(len(self._points), MAX_STATES, "automaton states")
        self._in_match = (np.arange(len(self._points)) >= len(between))[:, None]
        # By outcome and context. `FAIL` and `MATCH` take no character, and so lead between matches.
        self._state_of = np.tile(between.astype(np.int16), (len(program) + 2, 1))
        self._state_of[points + 2, contexts] = range(len(between), len(self._points))
        self._columns: dict[bytes, int] = {}

    def actions(self, outcomes: np.ndarray, is_last: bool) -> list[int]:
        """For each class, the index of its column in the tables. Equal columns are shared."""
        ahead = outcomes[self._points, self._contexts]  # [state, class]
        continues = (ahead > MATCH) & self._in_match
        # Where a match ends, try to start another. As in Oniguruma, an empty one does not count.
        is_empty = (ahead == MATCH) & ~self._in_match
        ahead = np.where(continues, ahead, outcomes[self._program.start, self._contexts])
        columns = np.zeros((2, *ahead.shape), np.int16)
        columns[1] = np.where(continues, CONTINUES, (ahead > MATCH) * BEGINS)
        columns[1, is_empty] = EMPTY_BEFORE
        if is_last:
            columns[1, (ahead <= MATCH) & self._empty_at_end] |= EMPTY_AFTER
        else:
            columns[0] = self._state_of[ahead, self._program.context_of]
        known = self._columns
        found = [
            known.setdefault(each.tobytes(), len(known)) for each in columns.transpose(2, 0, 1)
        ]
        check_limit(len(known) * len(self._points), MAX_TRANSITIONS, "transitions")
        return found

    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The next state and the report, each int[state, action]."""
        columns = np.frombuffer(b"".join(self._columns), np.int16).reshape(-1, 2, len(self._points))
        targets, reports = columns.astype(np.int32).transpose(1, 2, 0)
        return targets, reports
