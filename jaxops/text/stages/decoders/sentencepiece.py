"""The decoder of a SentencePiece model, which gives the text that `sentencepiece` gives.

It is no step of a `Sequence`, since no other decoder could follow its rules for bytes.
"""

from jaxops.text.load.spec import Spec
from jaxops.text.stages.decoders.edits import POSITIONS
from jaxops.text.stages.decoders.plan import Plan, Variant
from jaxops.text.stages.normalizers.sentencepiece import SPACE_SYMBOL

_BYTES = {f"<0x{byte:02X}>": byte for byte in range(256)}


def load(spec: Spec, pieces: list[str]) -> Plan:
    """`strip` says how many of a row's first tokens lose a "▁": "one", or all "until_text"."""
    strip = spec.choice("strip", {name: name for name in ("none", "one", "until_text")})
    surfaces = {piece: spec["surfaces"].get(piece, str) for piece in spec.get("surfaces", dict)}
    has_bytes = spec.get("byte_fallback", bool)
    fallback = {at: _BYTES[each] for at, each in enumerate(pieces) if has_bytes and each in _BYTES}

    def variant(prefix: str) -> Variant:
        texts = (piece.removeprefix(prefix).replace(SPACE_SYMBOL, " ") for piece in pieces)
        return Variant(list(map(surfaces.get, pieces, texts)), fallback)

    later = variant("")
    first = later if strip == "none" else variant(SPACE_SYMBOL)
    # A token that gives no text leaves the row at its start, unless it took the one "▁" to strip.
    deciding = first if strip == "until_text" else later
    return Plan(
        variants=tuple(first if position.first else later for position in POSITIONS),
        byte_fallback=has_bytes,
        by_character=has_bytes,
        keep_first=tuple(at for at, text in enumerate(deciding.texts) if not text),
    )
