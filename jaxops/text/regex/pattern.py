"""Finding the matches of a pattern in every piece of a stream."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core import utf8
from jaxops.text.core.arrays import neighbours, once
from jaxops.text.core.stream import Stream
from jaxops.text.core.struct import struct
from jaxops.text.load.spec import Spec
from jaxops.text.regex import compiler, syntax
from jaxops.text.regex.automaton import Automaton
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable


class Matches(NamedTuple):
    begins: jax.Array  # bool[size]: the first byte of a match
    inside: jax.Array  # bool[size]: any byte of a match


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
    """Leftmost matches that do not overlap, with choices tried in order."""

    classes: CharacterTable
    backward: Automaton
    forward: Automaton

    @classmethod
    def build(cls, node: syntax.Node) -> "Regex":
        automata = compiler.compile_expression(node)
        forward = Automaton.build(automata.forward, automata.reports, compiler.OUTSIDE)
        backward = Automaton.build(automata.backward, automata.actions, forward.idle)
        return cls(CharacterTable.build(automata.classes), backward, forward)

    def find(self, stream: Stream) -> Matches:
        # The automata step on each character's last byte, where a piece's end is known.
        continues = neighbours(utf8.is_continuation(stream.data), False)
        classes = self.classes.of_bytes(stream.data).astype(jnp.int32)
        symbols = 2 * classes + stream.piece_edges()[1].astype(jnp.int32)
        symbols = jnp.where(stream.is_text & ~continues(1), symbols, self.backward.idle)
        reports = self.forward.run(self.backward.run(symbols, reverse=True))
        report = neighbours(reports.astype(jnp.uint8), 0)
        spread = report(3)
        for k in (2, 1, 0):
            spread = jnp.where(continues(k + 1), spread, report(k))
        spread = once(spread)
        return Matches((spread == compiler.BEGINS) & stream.is_lead, spread != compiler.OUTSIDE)


def one_character(character: str) -> AnyOf:
    return AnyOf.build(np.arange(CODE_POINTS) == ord(character))


def load_pattern(spec: Spec) -> Pattern:
    """From `{"String": ...}` or `{"Regex": ...}`; `{"Tiktoken": ...}` is a regex of tiktoken."""
    with spec.blamed():
        if spec["String"].value is not None:
            text = spec.get("String", str)
            return one_character(text) if len(text) == 1 else Regex.build(syntax.literal(text))
        tiktoken = spec["Tiktoken"].value is not None
        pattern = spec.get("Tiktoken" if tiktoken else "Regex", str)
        return Regex.build(syntax.parse(pattern, tiktoken=tiktoken))
