"""Rank files, tiktoken's format: a line for each token, with its bytes in base64 and its rank."""

import base64
import binascii
import reprlib
from collections.abc import Mapping

from jaxops.text.load.formats import JsonObject
from jaxops.text.load.reading import TextFile
from jaxops.text.tables import byte_alphabet


def from_tiktoken(file: TextFile, pattern: str, special_tokens: Mapping[str, int]) -> JsonObject:
    path = file.path
    vocab: dict[str, int] = {}
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token = byte_alphabet.from_bytes(base64.b64decode(encoded, validate=True))
            is_new = vocab.setdefault(token, int(rank)) == int(rank)
        except (binascii.Error, ValueError):
            found = reprlib.repr(line)
            raise ValueError(
                f"{path}, line {number}: expected base64 and a rank, found {found}"
            ) from None
        if not is_new:
            raise ValueError(f"{path}, line {number}: {encoded:.40} already has another rank")
    if missing := [byte for byte, c in enumerate(byte_alphabet.ALPHABET) if c not in vocab]:
        raise ValueError(f"{path} has no token for the byte 0x{missing[0]:02X}; is it cut off?")
    split = {
        "type": "Split",
        "pattern": {"Tiktoken": pattern},
        "behavior": "Removed",
        "invert": True,
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    return {
        "added_tokens": [
            {"content": token, "id": token_id, "special": True}
            for token, token_id in special_tokens.items()
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "model": {"type": "Tiktoken", "vocab": vocab, "ignore_merges": True},
        "decoder": byte_level,
    }
