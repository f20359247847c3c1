"""Small vocabularies whose tokens begin and end anywhere, even inside a character."""

import functools
import random

from jaxops.text.tables.byte_alphabet import ALPHABET
from tests.text.reference import from_json

SAMPLE = (
    '{"name": "Zoë \\"中文\\" 😀", "ids": [10, -2.5e+3, 007], "ok": true}\nyes no abc ababab é\t'
)
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def _pieces(data):
    pick = random.Random(0).randrange
    starts = (pick(len(data)) for _ in range(400))
    return sorted({data[at : at + pick(2, 6)] for at in starts} | {data[:40], data[:19]})


def _tokenizer(tokens, model, decoder):
    vocab = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    special = [
        {"id": len(vocab) + at, "content": content, "special": True, **FLAGS}
        for at, content in enumerate(["<s>", "</s>"])
    ]
    model = {"type": "BPE", "vocab": vocab, "merges": [], **model}
    return from_json({"added_tokens": special, "model": model, "decoder": decoder})


@functools.cache
def byte_level():
    pieces = [bytes([byte]) for byte in range(256)] + _pieces(SAMPLE.encode())
    options = dict.fromkeys(["add_prefix_space", "trim_offsets"], False)
    tokens = ("".join(ALPHABET[byte] for byte in piece) for piece in pieces)
    return _tokenizer(tokens, {}, {"type": "ByteLevel", **options})


@functools.cache
def sentencepiece():
    """As Llama 2's: `▁` for a space, and tokens for the bytes of other characters."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens += [piece.replace(" ", "▁") for piece in (*SAMPLE, *_pieces(SAMPLE))]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return _tokenizer(tokens, {"byte_fallback": True}, {"type": "Sequence", "decoders": decoders})


def bytes_of(tokenizer):
    return [tokenizer.id_to_bytes(id) for id in range(tokenizer.vocab_size)]
