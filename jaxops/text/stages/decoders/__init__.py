"""Decoders turn tokens back into text.

Most act on each token separately, so they are applied to the vocabulary at load time, and the
device only concatenates the results.
"""

from collections.abc import Callable

from jaxops.text.load.spec import Spec
from jaxops.text.stages.decoders import plan
from jaxops.text.stages.decoders.plan import Plan

LOADERS: dict[str, Callable[[Spec, Plan], Plan]] = {
    "BPEDecoder": plan.load_bpe,
    "ByteFallback": plan.load_byte_fallback,
    "ByteLevel": plan.load_byte_level,
    "Fuse": plan.load_fuse,
    "Metaspace": plan.load_metaspace,
    "Replace": plan.load_replace,
    "Strip": plan.load_strip,
    "WordPiece": plan.load_word_piece,
}
