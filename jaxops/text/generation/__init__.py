"""Stop strings and structured output, as automata that a compiled generation loop can run."""

from jaxops.text.generation.api import constrain, stop_at
from jaxops.text.generation.rules import Constraint, StopStrings

__all__ = ["Constraint", "StopStrings", "constrain", "stop_at"]
