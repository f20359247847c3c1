"""The printable characters that stand for bytes in a byte-level vocabulary."""

import itertools

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_spare = itertools.count(0x100)

# ALPHABET[byte] stands for that byte: itself if it is printable, or else the next spare letter.
ALPHABET = "".join(chr(byte if byte in _PRINTABLE else next(_spare)) for byte in range(256))

# A character outside the alphabet must not pass for a byte, so it leaves Latin-1.
_TO_LATIN_1 = dict.fromkeys(range(256), 0xFFFD) | {ord(c): byte for byte, c in enumerate(ALPHABET)}


def to_bytes(token: str) -> bytes | None:
    """The bytes that `token` spells, or None if it has a character outside the alphabet."""
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return None


def from_bytes(data: bytes) -> str:
    return data.decode("latin-1").translate(ALPHABET)
