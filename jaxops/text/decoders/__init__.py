"""Decoders turn tokens back into text.

Most act on each token alone, so they are applied to the vocabulary when it loads, and the device
only joins the results.
"""

from collections.abc import Callable

from jaxops.text.decoders import steps
from jaxops.text.decoders.plan import Plan
from jaxops.text.files.spec import Spec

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
