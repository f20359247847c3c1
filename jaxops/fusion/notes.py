"""How `fuse` tells `explain` what it did: by attaching notes to the names of scopes.

An equation keeps its `jax.named_scope`s under every transformation and in every cache, so `explain`
finds the notes however the fused function is wrapped. A profiler sees ordinary names.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax.extend.core import JaxprEqn

from jaxops import _jax_compat

# An attribute of fused functions. It tells `explain` that arguments other than arrays are static.
FUSED_ATTRIBUTE = "_jaxops_fused"


@dataclass(frozen=True, eq=False)
class FusedGroup:
    """What `explain` reports about a match. See `explain.Group` for the attributes.

    `operands` is set only for a group that is left to XLA, and so has no op to read them from.
    """

    op: str
    parts: tuple[str, ...]
    saved_bytes: int
    source: Callable[[], str]
    operands: dict[str, jax.ShapeDtypeStruct] | None


@dataclass(frozen=True)
class NearMiss:
    """Code that almost matches a pattern of `fuse`, and was left unchanged.

    Attributes:
        pattern: the name of the pattern.
        source: the file and line of the code.
        reason: why it does not match.
    """

    pattern: str
    source: str
    reason: str

    def __str__(self) -> str:
        return f"near miss: {self.pattern}\n  {self.source}: {self.reason}"


class Note(str):
    """A scope's name that carries a `FusedGroup`, or the `Report` on a whole fused function."""

    payload: object

    def __new__(cls, name: str, payload: object = None) -> "Note":
        note = super().__new__(cls, name)
        note.payload = payload
        return note


def notes_on(equation: JaxprEqn) -> list[object]:
    """The payloads of the notes on an equation, outermost first."""
    return [name.payload for name in _jax_compat.scope_names(equation) if isinstance(name, Note)]
