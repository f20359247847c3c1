"""How `fuse` tells `explain` what it did: through the names of scopes.

An equation keeps its scopes under every transformation and in every cache, so `explain` finds these
notes however deeply the fused function is wrapped. To a profiler they are ordinary names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxops import _jax_compat

# Set on a fused function, whose arguments are static unless they are arrays.
FUSED = "_jaxops_fused"


@dataclass(frozen=True, eq=False)
class Fusion:
    """One group. The attributes are those of `Group`; only a group with no op has `operands`."""

    op: str
    parts: tuple[str, ...]
    saved_bytes: int
    source: Callable[[], str]
    operands: dict[str, jax.ShapeDtypeStruct] | None


@dataclass(frozen=True)
class NearMiss:
    """Code that resembles a pattern of `fuse` and was left as it is: which, where and why."""

    pattern: str
    source: str
    reason: str

    def __str__(self) -> str:
        return f"near miss: {self.pattern}\n  {self.source}: {self.reason}"


class Note(str):
    """A scope's name. Its `subject` is a `Fusion`, or the report on a whole fused function."""

    subject: Any

    def __new__(cls, name: str, subject: Any = None) -> "Note":
        note = super().__new__(cls, name)
        note.subject = subject
        return note


def notes_on(equation: Any) -> list[Any]:
    """The subjects of the notes on an equation, outermost first."""
    return [name.subject for name in _jax_compat.scope_names(equation) if isinstance(name, Note)]
