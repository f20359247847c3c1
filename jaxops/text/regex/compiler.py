"""From a parsed expression to two automata that find what a backtracking engine would.

The first runs backwards and knows, at each character, from which places in the expression the rest
of the text can still complete a match. The second runs forwards and takes, at each choice, the
first branch that can. Neither ever backs up.
"""

import dataclasses

import numpy as np

from jaxops.text.regex.nodes import Characters, Node, can_be_empty
from jaxops.text.regex.program import FAIL, MATCH, Program, check_limit
from jaxops.text.tables.character_table import CODE_POINTS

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
