"""Which tokens each state of an automaton allows, without trying every token from every state.

Two things save work. Most states take few first bytes. And states that no string of `n` bytes tells
apart, such as most positions in a field with a long maximum, allow the same tokens of that length.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxops.batching.ragged import run_indices
from jaxops.text.generation.automata import ByteAutomaton, distinct_rows
from jaxops.text.generation.rules import FAILED, START
from jaxops.text.regex.program import check_limit

MAX_MASKS = 4096
_MAX_STEPS = 1_000_000_000  # Transitions followed, which take several seconds.
_CELLS_AT_ONCE = 1 << 22  # States times tokens. It bounds the memory.


class Tokens(NamedTuple):
    pool: np.ndarray  # uint8
    spans: np.ndarray  # int32[vocab_size, 2]: an address in the pool, and a size
    is_text: np.ndarray  # bool[vocab_size]: whether it is a token, and not a special one


def token_masks(
    automaton: ByteAutomaton, tokens: Tokens, is_end: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """uint8[masks, vocab_size / 8] with a bit for each token, and each state's index among them."""
    transitions, sizes = automaton.transitions.copy(), tokens.spans[:, 1]
    transitions[:START] = FAILED  # They allow no text.
    can_end = automaton.accepts | (np.arange(len(transitions)) < START)
    is_text, walker = tokens.is_text & ~is_end, _Walker(transitions)

    # For each length: its tokens, their distinct masks, and which of those each state has.
    parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    mask_of_state = can_end.astype(np.int64)
    for size, (examples, kinds) in zip(
        range(sizes[is_text].max(initial=0) + 1), _alike_states(transitions), strict=False
    ):
        ids = np.flatnonzero(is_text & (sizes == size))
        if len(ids):
            spelled = tokens.pool[tokens.spans[ids, :1] + np.arange(size)]
            order = np.argsort(spelled[:, 0], kind="stable") if size else np.arange(len(ids))
            masks, of_example = walker.masks(examples, spelled[order])
            parts.append((ids[order], masks, of_example[kinds]))
            pairs = mask_of_state * len(masks) + of_example[kinds]
            mask_of_state = np.unique(pairs, return_inverse=True)[1]
            check_limit(mask_of_state.max() + 1, MAX_MASKS, "distinct sets of allowed tokens")

    _, states, mask_of_state = np.unique(mask_of_state, return_index=True, return_inverse=True)
    place = np.full(len(is_end), is_text.sum())  # Each token's column, once they are side by side.
    place[np.concatenate([np.zeros(0, int), *(ids for ids, _, _ in parts)])] = range(is_text.sum())
    place[is_end] += 1
    packed = []
    for some in _in_batches(states, len(is_end)):
        columns = [np.unpackbits(masks[which[some]], 1, len(ids)) for ids, masks, which in parts]
        columns.append(np.column_stack([np.zeros(len(some), np.uint8), can_end[some]]))
        packed.append(np.packbits(np.hstack(columns).take(place, 1), 1, bitorder="little"))
    return np.concatenate(packed), mask_of_state


def _alike_states(transitions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For n = 0, 1, 2 and so on, the groups of states that fail on the same strings of n bytes.

    Each is an example of every group, and the group of every state. This is Moore's refinement.
    """
    distinct = transitions[:, distinct_rows(transitions.T)[0]]
    is_live = (np.arange(len(transitions)) >= START).astype(np.int16)[:, None]
    groups, count = distinct_rows(is_live), 0
    while True:
        yield groups
        if len(groups[0]) > count:  # Otherwise no later step would split a group either.
            count, kinds = len(groups[0]), groups[1].astype(np.int16)
            groups = distinct_rows(np.hstack([kinds[:, None], kinds[distinct]]))


class _Walker:
    def __init__(self, transitions: np.ndarray) -> None:
        self._transitions, self._steps = transitions, 0

    def masks(self, states: np.ndarray, spelled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct masks of these states over some tokens, and which each state has."""
        numbers: dict[bytes, int] = {}
        which = []
        for some in _in_batches(states, len(spelled)):
            for row in np.packbits(self._survivors(some, spelled), 1):
                which.append(numbers.setdefault(row.tobytes(), len(numbers)))
            check_limit(len(numbers), MAX_MASKS, "distinct sets of allowed tokens")
        return np.frombuffer(b"".join(numbers), np.uint8).reshape(len(numbers), -1), np.array(which)

    def _survivors(self, states: np.ndarray, spelled: np.ndarray) -> np.ndarray:
        """bool[states, tokens], for `spelled` of `uint8[tokens, size]` in order of first byte."""
        if spelled.shape[1] == 0:
            return np.repeat((states >= START)[:, None], len(spelled), 1)
        counts = np.bincount(spelled[:, 0], minlength=256)
        after_one = self._transitions[states]
        rows, firsts = np.nonzero((after_one != FAILED) & (counts > 0))
        tokens = run_indices((counts.cumsum() - counts)[firsts], counts[firsts])
        reached, rows = (
            np.repeat(each, counts[firsts]) for each in (after_one[rows, firsts], rows)
        )
        for column in np.ascontiguousarray(spelled.T[1:]):
            self._steps += len(tokens)
            check_limit(self._steps, _MAX_STEPS, "steps to find the allowed tokens")
            reached = self._transitions.take(reached.astype(np.int32) * 256 + column.take(tokens))
            if 2 * np.count_nonzero(reached) < len(reached):  # Dropping the failed ones pays.
                rows, tokens, reached = (
                    each[reached != FAILED] for each in (rows, tokens, reached)
                )
        survives = np.zeros((len(states), len(spelled)), bool)
        survives[rows, tokens] = reached != FAILED
        return survives


def _in_batches(states: np.ndarray, tokens: int) -> list[np.ndarray]:
    size = max(_CELLS_AT_ONCE // max(tokens, 256), 1)
    return [states[start : start + size] for start in range(0, len(states), size)]
