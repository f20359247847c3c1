"""Decoders turn tokens back into text.

Most act on each token separately, so they are applied to the vocabulary at load time, and decoding
only concatenates the results. What depends on neighbouring tokens is left over as *edits*.
"""

from jaxops.text.stages.decoders.edits import POSITIONS, Strip
from jaxops.text.stages.decoders.plan import LOADERS
from jaxops.text.stages.decoders.tables import (
    ABSENT,
    ORDINARY,
    REPLACEMENT,
    SPECIAL,
    DecoderTables,
    are_shown,
)

__all__ = [
    "ABSENT",
    "LOADERS",
    "ORDINARY",
    "POSITIONS",
    "REPLACEMENT",
    "SPECIAL",
    "DecoderTables",
    "Strip",
    "are_shown",
]
