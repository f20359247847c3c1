"""Finding the matches of a pattern in every piece of a stream, by running automata over it."""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import indices, materialize, neighbours, on_cpu, put, take
from jaxops.text.core.stream import Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.regex import compiler, syntax
from jaxops.text.regex.tree import Node, can_be_empty
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable

# Steps that an accelerator composes at a time. More means fewer launches but more to compile.
_BLOCK = 8
# A larger automaton takes longer blocks, so that its composed tables need no more memory.
_STATES_PER_BLOCK = 256


@struct
class Automaton:
    """A finite automaton with an output for each transition.

    A state is stored as its row's offset, `state * symbols`, which saves a multiplication a step.
    """

    transitions: Array  # int32[states * symbols]
    outputs: Array  # int32[states * symbols]
    symbols: int = static()  # How many there are. The last, `idle`, leaves the state unchanged.

    @classmethod
    def build(cls, transitions: np.ndarray, outputs: np.ndarray, idle_output: int) -> "Automaton":
        """From [state, symbol] tables. The idle symbol is added, and gives `idle_output`."""
        states = np.arange(len(transitions))
        transitions = np.column_stack([transitions, states])
        outputs = np.column_stack([outputs, np.full_like(states, idle_output)])
        symbols = transitions.shape[1]
        return cls(
            (transitions * symbols).astype(np.int32).ravel(),
            outputs.astype(np.int32).ravel(),
            symbols,
        )

    @property
    def idle(self) -> int:
        return self.symbols - 1

    def run(self, inputs: jax.Array, reverse: bool = False) -> jax.Array:
        """The output for each of int32[size] `inputs`, starting from state 0."""
        if on_cpu():
            return self._run_serially(inputs, reverse)
        inputs = inputs[::-1] if reverse else inputs
        outputs = take(self.outputs, self._states_before(self.transitions, inputs) + inputs)
        return outputs[::-1] if reverse else outputs

    def _run_serially(self, inputs: jax.Array, reverse: bool) -> jax.Array:
        def step(count: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple:
            index = inputs.size - 1 - count if reverse else count
            cell = carry[0] + take(inputs, index)
            return take(self.transitions, cell), put(carry[1], index, take(self.outputs, cell))

        return lax.fori_loop(0, inputs.size, step, (jnp.int32(0), jnp.zeros_like(inputs)))[1]

    def _states_before(
        self, table: Array, offsets: jax.Array, is_composed: bool = False
    ) -> jax.Array:
        """int32[size]: the state before each step, which maps `state` to `table[offset + state]`.

        This is a parallel prefix scan. Each block of steps is composed into one table, [blocks,
        states], and recursion on those gives the state at the start of each block. The depth is
        logarithmic and there is no loop. `is_composed` says that `table` is such a table, whose
        rows are indexed by state number instead of by offset.
        """
        states = indices(len(self.transitions) // self.symbols) * self.symbols

        def advance(state: jax.Array, offset: jax.Array) -> jax.Array:
            return take(table, offset + (state // self.symbols if is_composed else state))

        size = offsets.size
        block = _BLOCK * (1 if is_composed else math.ceil(states.size / _STATES_PER_BLOCK))
        blocks = jnp.pad(offsets, (0, -size % block)).reshape(-1, block)
        if len(blocks) == 1:
            state = jnp.zeros(1, jnp.int32)
        else:
            composed = jnp.broadcast_to(states, (len(blocks), states.size))
            for step in range(block):
                composed = advance(composed, blocks[:, step, None])
            block_offsets = indices(len(blocks)) * states.size
            state = self._states_before(materialize(composed).reshape(-1), block_offsets, True)
        visited = [materialize(state)]
        for step in range(block - 1):
            visited.append(advance(visited[-1], blocks[:, step]))
        return jnp.stack(visited, axis=1).reshape(-1)[:size]


class Matches(NamedTuple):
    begins: jax.Array  # bool[size]: the first byte of a match
    inside: jax.Array  # bool[size]: any byte of a match


class EmptyMatches(NamedTuple):
    """They never touch another match, so the characters on both sides are outside any."""

    before: jax.Array  # bool[size]: the first byte after an empty match
    after: jax.Array  # bool[size]: the last byte of a piece that ends with an empty match


class Pattern(Protocol):
    def find(self, stream: Stream, /) -> Matches: ...


@struct
class AnyOf:
    """Matches each character of a set on its own."""

    members: CharacterTable

    @classmethod
    def build(cls, members: np.ndarray) -> "AnyOf":
        return cls(CharacterTable.build(members))

    def find(self, stream: Stream) -> Matches:
        inside = self.members.of_bytes(stream.data)
        return Matches(inside & stream.is_lead, inside)


@struct
class Regex:
    """Finds the leftmost matches that do not overlap, trying alternatives in order."""

    classes: CharacterTable
    backward: Automaton
    forward: Automaton

    @classmethod
    def build(cls, node: Node) -> "Regex":
        automata = compiler.compile_expression(node)
        forward = Automaton.build(automata.forward, automata.reports, compiler.OUTSIDE)
        backward = Automaton.build(automata.backward, automata.actions, forward.idle)
        return cls(CharacterTable.build(automata.classes), backward, forward)

    def find(self, stream: Stream) -> Matches:
        return _matches(self.reports(stream), stream)

    def reports(self, stream: Stream) -> jax.Array:
        """uint8[size]: at each byte, what the forward automaton reports for its character."""
        # The automata step at each character's last byte, where the end of a piece shows, and are
        # idle at other bytes.
        continues = neighbours(utf8.is_continuation(stream.data), False)
        classes = self.classes.of_bytes(stream.data).astype(jnp.int32)
        symbols = 2 * classes + stream.piece_edges()[1].astype(jnp.int32)
        symbols = jnp.where(stream.is_text & ~continues(1), symbols, self.backward.idle)
        reports = self.forward.run(self.backward.run(symbols, reverse=True))
        # Copy each character's report from its last byte to all of its bytes.
        report = neighbours(reports.astype(jnp.uint8), 0)
        per_byte = report(3)
        for k in (2, 1, 0):
            per_byte = jnp.where(continues(k + 1), per_byte, report(k))
        return materialize(per_byte)


@struct
class NullableRegex:
    """A regex that can match the empty string, as `^` and a lone lookahead do."""

    regex: Regex

    def find(self, stream: Stream) -> tuple[Matches, EmptyMatches]:
        reports = self.regex.reports(stream)
        before = (reports & compiler.EMPTY_BEFORE != 0) & stream.is_lead
        after = (reports & compiler.EMPTY_AFTER != 0) & stream.piece_edges()[1]
        places = reports & (compiler.BEGINS | compiler.CONTINUES)
        return _matches(places, stream), EmptyMatches(before, after)


def _matches(reports: jax.Array, stream: Stream) -> Matches:
    return Matches((reports == compiler.BEGINS) & stream.is_lead, reports != compiler.OUTSIDE)


def one_character(character: str) -> AnyOf:
    return AnyOf.build(np.arange(CODE_POINTS) == ord(character))


def load_pattern(spec: Spec) -> Pattern:
    """Load `{"String": ...}`, `{"Regex": ...}`, or `{"Tiktoken": ...}` for that regex dialect."""
    with spec.blamed():
        if spec["String"].value is not None:
            text = spec.get("String", str)
            if len(text) == 1:
                return one_character(text)
            node = syntax.literal(text)
        else:
            tiktoken = spec["Tiktoken"].value is not None
            node = syntax.parse(
                spec.get("Tiktoken" if tiktoken else "Regex", str), tiktoken=tiktoken
            )
        if can_be_empty(node):
            raise ValueError("a pattern that can match the empty string is not supported")
        return Regex.build(node)


def load_if_nullable(spec: Spec) -> NullableRegex | None:
    """Load a `{"Regex": ...}` that can match the empty string, which `load_pattern` refuses."""
    if spec["String"].value is not None or spec["Regex"].value is None:
        return None
    with spec.blamed():
        node = syntax.parse(spec.get("Regex", str))
        return NullableRegex(Regex.build(node)) if can_be_empty(node) else None
