"""SentencePiece models for the tests: trained with `sentencepiece`, or written field by field."""

import functools
import io
import itertools
import random
import struct
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece

from jaxops import text
from jaxops.text.stages.models.sentencepiece import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
)
from scripts.compare_tokenizers import PlainReference
from tests.fuzz import descriptions
from tests.text.reference import CODE, PROSE

TRAINER = {"model_type": 3, "suffix": 24, "byte_fallback": 35, "unk_surface": 44, "bos_piece": 46}
NORMALIZER = {"charsmap": 2, "dummy": 3, "remove_extra": 4, "escape": 5}
SPECIAL = [("<unk>", 0.0, UNKNOWN), ("<s>", 0.0, CONTROL), ("</s>", 0.0, CONTROL)]
BYTES = [(f"<0x{byte:02X}>", 0.0, BYTE) for byte in range(256)]
LETTERS = "abcé中▁"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def written(pieces=(), **options):
    """A model's bytes. After those of another model, they add pieces and override options."""
    assert options.keys() <= TRAINER.keys() | NORMALIZER.keys()
    entries = [field(1, b"".join(map(field, (1, 2, 3), piece))) for piece in pieces]
    specs = [
        b"".join(field(number, options[name]) for name, number in spec.items() if name in options)
        for spec in (TRAINER, NORMALIZER)
    ]
    return b"".join([*entries, field(2, specs[0]), field(3, specs[1])])


def charsmap(mapping):
    """A character map whose empty units are marked as no node, which `sentencepiece` needs."""
    blob = descriptions.charsmap(mapping)
    units = np.frombuffer(blob, "<u4", 1 + int.from_bytes(blob[:4], "little") // 4)
    return np.where(units, units, 1 << 31).astype("<u4").tobytes() + blob[units.nbytes :]


@functools.cache
def trained(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*(PROSE + CODE[:4000]).splitlines(), "中文 é да"]),
        model_writer=model,
        vocab_size=600,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def with_odd_pieces(seed, model_type, **options):
    """What no trainer makes: many ties, unused pieces, and characters that are no pieces."""
    rng = random.Random(seed)
    words = ["".join(w) for size in (2, 3, 4) for w in itertools.product(LETTERS, repeat=size)]
    words = [*rng.sample(LETTERS, 5), *rng.sample(words[:36], 24), *rng.sample(words[36:], 300)]
    # Sums of tenths tie or not by their rounding, and soon pass the score at which they are reset.
    scores = (
        [0.0, -0.0, 1.0, -1.0, -2.0, -1e9] if model_type == 2 else [-300.1, -300.2, -600.3, 0.7]
    )
    types = [NORMAL] * 24 + [UNUSED] * 5 + [CONTROL]
    pieces = [(word, rng.choice(scores), rng.choice(types)) for word in words]
    symbols = [(word, 0.0, USER_DEFINED) for word in ("x", "xa", "axb", "▁x", "Ａx")]
    fallback = BYTES if options.get("byte_fallback") else []
    return written([*SPECIAL, *pieces, *symbols, *fallback], model_type=model_type, **options)


def strings_of(letters, count=300, longest=30, seed=0):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(longest, size=count)
    return ["".join(letters[i] for i in rng.integers(len(letters), size=size)) for size in sizes]


def load(data, name="tokenizer.model", **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data)
        return text.load_tokenizer(folder, **options)


@functools.cache
def paired(data):
    model = sentencepiece.SentencePieceProcessor(model_proto=data)
    return load(data), PlainReference(model.encode, model.decode, [])
