"""Rank files, tiktoken's format: a line for each token, with its bytes in base64 and its rank."""

import base64
import binascii
import re
import reprlib
from collections.abc import Mapping

from jaxops.text.load.formats import JsonObject
from jaxops.text.load.reading import TextFile
from jaxops.text.tables import byte_alphabet

_BASE64 = r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)?"
_FIRST_LINES = re.compile(rf"\s*(?:(?:{_BASE64}|=)[ \t]+\d+[ \t]*(?:\n+|\Z)){{2}}")


def is_rank_file(file: TextFile) -> bool:
    """Whether the text begins as a rank file does."""
    return _FIRST_LINES.match(file.text[:4096]) is not None


def from_tiktoken(file: TextFile, pattern: str, special_tokens: Mapping[str, int]) -> JsonObject:
    path = file.path
    vocab: dict[str, int] = {}
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        try:
            # The empty token, which no text makes, is written as nothing or, by Whisper, as "=".
            *words, rank = line.split()
            (encoded,) = words or (["="] if line[0] == " " else [])
            token = "" if encoded == "=" else _letters(encoded)
            is_new = vocab.setdefault(token, int(rank)) == int(rank)
        except (binascii.Error, ValueError):
            found = reprlib.repr(line)
            raise ValueError(
                f"{path}, line {number}: expected base64 and a rank, found {found}"
            ) from None
        if not is_new:
            raise ValueError(f"{path}, line {number}: {encoded:.40} already has another rank")
    if missing := [byte for byte, c in enumerate(byte_alphabet.ALPHABET) if c not in vocab]:
        raise ValueError(
            f"{path} has no token for the byte 0x{missing[0]:02X}, but a rank file needs one for "
            f"each of the 256 bytes. It has {len(vocab)} tokens."
        )
    added = [
        {"content": token, "id": token_id, "special": True}
        for token, token_id in special_tokens.items()
    ]
    return as_tokenizer_json(vocab, pattern) | {"added_tokens": added}


def _letters(encoded: str) -> str:
    return byte_alphabet.from_bytes(base64.b64decode(encoded, validate=True))


def as_tokenizer_json(vocab: dict[str, int], pattern: str) -> JsonObject:
    """tiktoken's pipeline, for tokens that are spelled in the byte alphabet."""
    split = {
        "type": "Split",
        "pattern": {"Tiktoken": pattern},
        "behavior": "Removed",
        "invert": True,
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "model": {"type": "Tiktoken", "vocab": vocab, "ignore_merges": True},
        "decoder": byte_level,
    }
