"""Decoders turn tokens back into text.

Most act on each token alone, so they are applied to the vocabulary when it loads, and the device
only joins the results.
"""

from collections.abc import Callable

from jaxops.text.load.spec import Spec
from jaxops.text.stages.decoders import steps
from jaxops.text.stages.decoders.plan import Plan

LOADERS: dict[str, Callable[[Spec, Plan], Plan]] = {
    "BPEDecoder": steps.bpe,
    "ByteFallback": steps.byte_fallback,
    "ByteLevel": steps.byte_level,
    "Fuse": steps.fuse,
    "Metaspace": steps.metaspace,
    "Replace": steps.replace,
    "Strip": steps.strip,
    "WordPiece": steps.word_piece,
}
