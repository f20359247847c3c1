"""The wire format of Protocol Buffers: enough to read the fields of a message by number.

The `protobuf` package would need a generated schema, and its versions conflict between libraries.
"""

from collections.abc import Iterator

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5  # Wire types.
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}


class WireError(ValueError):
    """The bytes are not a whole message."""


def fields(message: bytes) -> Iterator[tuple[int, int, int | bytes]]:
    """Each field's number, wire type and value. A varint is an integer, and all else is bytes."""
    at, size = 0, len(message)
    while at < size:
        tag, at = _varint(message, at)
        number, kind = tag >> 3, tag & 7
        if number == 0 or kind not in (VARINT, BYTES, FIXED32, FIXED64):
            raise WireError(f"a field has the number {number} and the wire type {kind}")
        if kind == VARINT:
            value, at = _varint(message, at)
            yield number, kind, value
            continue
        length, at = _varint(message, at) if kind == BYTES else (_FIXED_SIZES[kind], at)
        if length > size - at:
            raise WireError(f"a field of {length} bytes has only {size - at} left")
        yield number, kind, message[at : at + length]
        at += length


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """The integer that starts at `at`, and where it ends."""
    if at < len(message) and message[at] < 0x80:
        return message[at], at + 1
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise WireError("an integer has no end")
