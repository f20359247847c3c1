"""Decoders turn tokens back into text.

Most act on each token alone, so they are applied to the vocabulary when it loads, and the device
only joins the results.
"""

from collections.abc import Callable

from jaxops.text.load.spec import Spec
from jaxops.text.stages.decoders import plan
from jaxops.text.stages.decoders.plan import Plan

LOADERS: dict[str, Callable[[Spec, Plan], Plan]] = {
    "BPEDecoder": plan.bpe,
    "ByteFallback": plan.byte_fallback,
    "ByteLevel": plan.byte_level,
    "Fuse": plan.fuse,
    "Metaspace": plan.metaspace,
    "Replace": plan.replace,
    "Strip": plan.strip,
    "WordPiece": plan.word_piece,
}
