"""Deterministic automata over bytes: for the whole matches of a regex, and for stop strings.

A regex is first made deterministic over classes of characters, and then spelled out in UTF-8. In
both automata state `FAILED` is the only one from which no match can be completed.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxops.text.generation.rules import DONE, FAILED, START
from jaxops.text.regex.program import check_limit
from jaxops.text.regex.tree import (
    TEXT_END,
    TEXT_START,
    Characters,
    Choice,
    Concat,
    Node,
    Repeat,
)
from jaxops.text.tables.character_table import CODE_POINTS

MAX_STATES = 16384
_MAX_NODES = 200_000
_MAX_CLASSES = 4096
_MAX_STEPS = 5_000_000  # Of the subset construction, which then takes a few seconds.

_SURROGATES = Characters.between(0xD800, 0xDFFF)  # UTF-8 has none.
_ACCEPT = 0  # The node at which a match ends.


class ByteAutomaton(NamedTuple):
    transitions: np.ndarray  # int16[states, 256]
    accepts: np.ndarray  # bool[states]


def whole_matches(node: Node) -> ByteAutomaton:
    """Raises `ValueError` for a lookaround, for a regex with no match, and past a limit."""
    nfa = _Nfa(node)
    classes, classes_of_set = _character_classes(list(nfa.sets))
    transitions, accepts = _without_dead_ends(*nfa.determinized(classes_of_set, classes.max() + 1))
    return _in_utf8(transitions, accepts, classes)


def first_occurrence(strings: Sequence[bytes]) -> np.ndarray:
    """int16[states, 256] that reach `DONE` at the end of any of `strings`: Aho-Corasick's."""
    children: list[dict[int, int]] = [{} for _ in range(START + 1)]
    for string in sorted(strings, key=len):
        state = START
        for byte in string[:-1]:
            if state != DONE and byte not in children[state]:
                children[state][byte] = len(children)
                children.append({})
                check_limit(len(children), MAX_STATES, "automaton states")
            state = children[state].get(byte, DONE)
        if state != DONE:
            children[state][string[-1]] = DONE

    table = np.repeat(np.arange(len(children), dtype=np.int16)[:, None], 256, 1)
    # Each state, with that of its longest proper suffix that is also a prefix. Shorter ones first.
    queue = [(START, START)]
    for state, suffix in queue:
        inherited = table[suffix].copy()
        table[state] = inherited
        for byte, child in children[state].items():
            if DONE not in (inherited[byte], child):
                queue.append((child, int(inherited[byte])))
            table[state, byte] = DONE if inherited[byte] == DONE else child
    return table


class _Nfa:
    """Thompson's construction. A node takes a character, or leads on to others for free."""

    def __init__(self, node: Node) -> None:
        self.sets: dict[Characters, int] = {}
        self._following: list[list[int]] = [[]]
        self._takes: dict[int, int] = {}  # By node, the index of its set of characters.
        self._anchors: dict[int, Node] = {}
        # Equal paths to one node are shared. An object with optional properties has many.
        self._added: dict[tuple[object, int], int] = {}
        self._forks: dict[tuple[int, ...], int] = {}
        self._work = 0
        self._start = self._add(node, _ACCEPT)

    def _new(self, *following: int) -> int:
        self._following.append(list(following))
        return len(self._following) - 1

    def _fork(self, *following: int) -> int:
        if following not in self._forks:
            self._forks[following] = self._new(*following)
        return self._forks[following]

    def _add(self, node: Node, then: int) -> int:
        """Add nodes that match `node` and go on to `then`. Return the first."""
        key = node if isinstance(node, Characters) else id(node), then
        if key not in self._added:
            self._added[key] = self._build(node, then)
        return self._added[key]

    def _build(self, node: Node, then: int) -> int:
        self._work += 1
        check_limit(self._work, _MAX_NODES, "parts once its repetitions are written out")
        match node:
            case Characters():
                self._takes[entry := self._new(then)] = self.sets.setdefault(node, len(self.sets))
                return entry
            case Concat(parts):
                for part in reversed(parts):
                    then = self._add(part, then)
                return then
            case Choice(options):
                return self._fork(*(self._add(each, then) for each in options))
            case Repeat(part, min_count, max_count):
                entry = then
                if max_count is None:
                    entry = self._new(then)
                    self._following[entry].append(self._add(part, entry))
                for _ in range(min_count, max_count or 0):
                    entry = self._fork(self._add(part, entry), then)
                for _ in range(min_count):
                    entry = self._add(part, entry)
                return entry
        if node not in (TEXT_START, TEXT_END):
            raise ValueError("a lookaround, word boundary or possessive repeat is not supported")
        self._anchors[entry := self._new(then)] = node
        return entry

    def _closure(self, nodes: frozenset[int], anchors: tuple[Node, ...]) -> set[int]:
        """What `nodes` lead to for free, where these anchors hold."""
        reached, pending = set(nodes), list(nodes)
        while pending:
            node = pending.pop()
            if node not in self._takes and self._anchors.get(node) in (None, *anchors):
                pending += (each for each in self._following[node] if each not in reached)
                reached.update(self._following[node])
        self._work += len(reached)
        return reached

    def _subset(self, nodes: frozenset[int], anchors: tuple[Node, ...] = ()) -> frozenset[int]:
        """The nodes that may take the next character, and `_ACCEPT` if a match may end here."""
        reached = self._closure(nodes, anchors)
        at_end = self._closure(nodes, (*anchors, TEXT_END)) if self._anchors else reached
        return frozenset(filter(self._takes.__contains__, reached)) | (at_end & {_ACCEPT})

    def determinized(
        self, classes_of_set: list[list[int]], class_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The subset construction: int[states, classes] and bool[states]. 0 is dead; 1 starts."""
        subsets = [frozenset[int](), self._subset(frozenset({self._start}), (TEXT_START,))]
        numbers, rows = {subsets[1]: 1}, []

        @functools.cache
        def state_after(nodes: frozenset[int]) -> int:
            if (subset := self._subset(nodes)) not in numbers:
                numbers[subset] = len(subsets)
                subsets.append(subset)
            return numbers[subset]

        for subset in subsets:
            by_class: dict[int, list[int]] = {}
            for node in subset - {_ACCEPT}:
                for each in classes_of_set[self._takes[node]]:
                    by_class.setdefault(each, []).append(self._following[node][0])
            rows.append(np.zeros(class_count, np.int16))
            for each, following in by_class.items():
                self._work += len(following)
                rows[-1][each] = state_after(frozenset(following))
                check_limit(self._work, _MAX_STEPS, "steps to compile")
            check_limit(len(subsets), MAX_STATES, "automaton states")
        return np.stack(rows), np.array([_ACCEPT in each for each in subsets])


def _character_classes(sets: list[Characters]) -> tuple[np.ndarray, list[list[int]]]:
    """Group code points that are in the same sets: int16[CODE_POINTS], and each set's classes."""
    check_limit(len(sets), _MAX_CLASSES, "sets of characters")
    edges = [edge for each in (*sets, _SURROGATES) for edge in each.edges]
    starts = np.unique([0, *(edge for edge in edges if edge < CODE_POINTS)])

    def runs_in(characters: Characters) -> np.ndarray:
        return np.searchsorted(characters.edges, starts, side="right") % 2 == 1

    inside = np.stack([*map(runs_in, sets), np.zeros(len(starts), bool)]) & ~runs_in(_SURROGATES)
    examples, run_classes = distinct_rows(np.packbits(inside, axis=0).T)
    check_limit(len(examples), _MAX_CLASSES, "character classes")
    classes = np.repeat(run_classes.astype(np.int16), np.diff(starts, append=CODE_POINTS))
    return classes, [np.flatnonzero(row).tolist() for row in inside[:, examples]]


def _without_dead_ends(
    transitions: np.ndarray, accepts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Renumbered to begin at `START`, with `FAILED` for each state that leads to no match."""
    sources: list[list[int]] = [[] for _ in transitions]
    for state, row in enumerate(transitions):
        for target in np.unique(row).tolist():
            sources[target].append(state)
    is_live, queue = accepts.copy(), np.flatnonzero(accepts).tolist()
    for state in queue:
        queue += (each for each in sources[state] if not is_live[each])
        is_live[sources[state]] = True
    if not is_live[1]:
        raise ValueError("nothing can match it")
    numbers = np.where(is_live, START + np.cumsum(is_live) - 1, FAILED)
    return numbers.astype(np.int16)[transitions[is_live]], accepts[is_live]


def _in_utf8(transitions: np.ndarray, accepts: np.ndarray, classes: np.ndarray) -> ByteAutomaton:
    """Add a state for each place inside a character. Those that behave alike are shared."""
    inner: dict[bytes, int] = {}  # By its targets for the 64 continuation bytes.
    first_inner = START + len(transitions)

    def states_for(targets: np.ndarray) -> np.ndarray:
        states = [
            inner.setdefault(row.tobytes(), first_inner + len(inner)) if row.any() else FAILED
            for row in targets.reshape(-1, 64)
        ]
        check_limit(first_inner + len(inner), MAX_STATES, "automaton states")
        return np.array(states, np.int16)

    # A continuation byte picks one of 64 code points, blocks of them, or groups of blocks.
    blocks = classes.reshape(-1, 64)
    block_examples, block_kinds = distinct_rows(blocks)
    groups = block_kinds.reshape(-1, 64)[16:]  # Those of the characters of four bytes.
    group_examples, group_kinds = distinct_rows(groups)

    def for_lead_bytes(targets: np.ndarray) -> np.ndarray:
        """The states after the bytes 0xC2 to 0xF4. Overlong encodings fail."""
        after_block = states_for(targets[blocks[block_examples]])
        short = after_block[block_kinds[: 16 * 64]]
        of_two, short[:32] = short[2:32].copy(), FAILED
        of_four = np.pad(states_for(after_block[groups[group_examples]])[group_kinds], (16, 48))
        return np.concatenate([of_two, states_for(short), states_for(of_four)])

    examples, kinds = distinct_rows(transitions[:, np.unique(classes[128:])])
    leads = np.stack([for_lead_bytes(transitions[each]) for each in examples])
    table = np.zeros((first_inner + len(inner), 256), np.int16)
    table[:START] = np.arange(START)[:, None]
    table[START:first_inner, :128] = transitions[:, classes[:128]]
    table[START:first_inner, 0xC2:0xF5] = leads[kinds]
    table[first_inner:, 0x80:0xC0] = np.frombuffer(b"".join(inner), np.int16).reshape(-1, 64)
    return ByteAutomaton(table, np.pad(accepts, (START, len(inner))))


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of an example of each distinct row, and for each row which of them it equals."""
    as_bytes = np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
    _, examples, kinds = np.unique(as_bytes, return_index=True, return_inverse=True)
    return examples, kinds
