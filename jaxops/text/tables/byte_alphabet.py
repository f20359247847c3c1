"""The printable characters that stand for bytes in a byte-level vocabulary."""

import itertools

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_spare = itertools.count(0x100)

# ALPHABET[byte] is the byte's own character if that is printable, or else one from U+0100 on.
ALPHABET = "".join(chr(byte if byte in _PRINTABLE else next(_spare)) for byte in range(256))

# Latin-1 characters outside the alphabet become U+FFFD, so that encoding them fails.
_TO_LATIN_1 = dict.fromkeys(range(256), 0xFFFD) | {ord(c): byte for byte, c in enumerate(ALPHABET)}


def to_bytes(token: str) -> bytes | None:
    """The bytes that `token` stands for, or None if it has a character outside the alphabet."""
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return None


def from_bytes(data: bytes) -> str:
    return data.decode("latin-1").translate(ALPHABET)
