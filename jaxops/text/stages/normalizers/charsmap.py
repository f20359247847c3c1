"""Reading SentencePiece's `precompiled_charsmap`: a Darts double-array trie, then strings."""

import base64
import binascii

import numpy as np

MAX_KEYS = 1 << 18  # Short keys and their prefixes. NFKC needs a twentieth of this.
MAX_TRIE_BYTES = 1 << 22


def read_charsmap(encoded: str, longest_key: int) -> dict[str, str]:
    """The replacement for each key of up to `longest_key` bytes.

    Keys that start with another key are left out, since `tokenizers` takes the shortest match.
    """
    try:
        blob = base64.b64decode(encoded, validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("is not base64") from None
    size = int.from_bytes(blob[:4], "little")
    if not 4 <= size <= len(blob) - 4 or size % 4:
        raise ValueError(f"is cut off or corrupt: it has {len(blob)} bytes and a trie of {size}")
    if size > MAX_TRIE_BYTES:
        raise ValueError(f"has a trie of {size} bytes; the limit is {MAX_TRIE_BYTES}")
    units = np.frombuffer(blob, "<u4", size // 4, offset=4).astype(np.int64)
    strings = blob[4 + size :]

    # A unit holds its label in the low byte, a leaf flag in bit 8, and above that the offset of
    # its children. Units with the top bit set hold a leaf's value instead.
    children_of = np.arange(len(units)) ^ (units >> 10 << (units & 512) // 64)
    labels = np.where(units >> 31, 0, units & 255)
    is_child = np.flatnonzero(labels)
    children: dict[int, list[int]] = {}
    for unit, base in zip(is_child.tolist(), (is_child ^ labels[is_child]).tolist(), strict=True):
        children.setdefault(base, []).append(unit)

    mapping, pending, visited = {}, [(b"", 0)], 0
    while pending:
        key, unit = pending.pop()
        base, visited = int(children_of[unit]), visited + 1
        if visited > MAX_KEYS:
            raise ValueError(f"has more than {MAX_KEYS} short keys, which is the limit")
        if key and units[unit] & 256:
            start = int(units[base] & 0x7FFFFFFF) if base < len(units) else len(strings)
            stop = strings.find(b"\0", start, start + 1024)
            try:
                mapping[key.decode()] = strings[start:stop].decode()
            except UnicodeDecodeError:
                stop = -1
            if stop < 0:
                raise ValueError(f"is corrupt at the key {key!r}")
        elif len(key) < longest_key:
            pending += [(key + bytes([labels[child]]), child) for child in children.get(base, ())]
    return mapping
