"""What every model's loader shares: reading and checking the vocabulary."""

import reprlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxops.text.core.stream import ID_BITS, Stage
from jaxops.text.load.spec import Spec

MAX_ID = (1 << ID_BITS - 1) - 1
MAX_TOKEN_CHARACTERS = 1024
MAX_VOCAB_CHARACTERS = 1 << 23


class Model(NamedTuple):
    """What a model's `load` returns."""

    stage: Stage
    vocab: dict[str, int]
    size: int  # The first id that `tokenizers` gives to an added token.
    reads_bytes: bool = False  # It takes raw bytes instead of letters of the byte alphabet.
    shadowed: tuple[tuple[int, str], ...] = ()  # (id, token) for tokens that also have a later id.
    control: frozenset[str] = frozenset()  # Special tokens that are never found in text.
    roles: tuple[tuple[str, str], ...] = ()  # Those that the model names, as ("eos", "</s>").


def with_type(spec: Spec) -> Spec:
    """`spec` with a `type`. Old files have none, so it is inferred from the other fields."""
    if spec["type"].value is not None:
        return spec
    if spec["merges"].value is not None:
        name = "BPE"
    elif spec["max_input_chars_per_word"].value is not None:
        name = "WordPiece"
    else:
        name = "Unigram" if isinstance(spec["vocab"].value, list) else "WordLevel"
    return Spec(spec.value | {"type": name}, spec.path)


def check_sizes(spec: Spec, tokens: Collection[str]) -> None:
    if len(tokens) > MAX_ID:
        spec.refuse(f"has {len(tokens)} tokens; the limit is {MAX_ID}")
    longest = max(tokens, key=len, default="")
    if len(longest) > MAX_TOKEN_CHARACTERS:
        spec.refuse(
            f"the token {reprlib.repr(longest)} has {len(longest)} characters; "
            f"the limit is {MAX_TOKEN_CHARACTERS}"
        )
    if (total := sum(map(len, tokens))) > MAX_VOCAB_CHARACTERS:
        spec.refuse(f"has {total} characters in all; the limit is {MAX_VOCAB_CHARACTERS}")


def read_vocab(spec: Spec) -> dict[str, int]:
    """Read a JSON object that maps tokens to distinct ids."""
    vocab = spec.expect(dict)
    if not vocab:
        spec.refuse("is empty")
    check_sizes(spec, vocab)
    ids = vocab.values()
    if (
        set(map(type, ids)) == {int}
        and 0 <= min(ids) <= max(ids) <= MAX_ID
        and len(set(ids)) == len(ids)
    ):
        return vocab
    owners: dict[int, str] = {}  # The fast check failed. Find the entry to report.
    for token, token_id in vocab.items():
        if type(token_id) is not int or not 0 <= token_id <= MAX_ID:
            found = reprlib.repr(token_id)
            spec.refuse(f"the id of {token!r} is {found}; expected an integer from 0 to {MAX_ID}")
        if owners.setdefault(token_id, token) is not token:
            spec.refuse(f"duplicate id {token_id}, of both {owners[token_id]!r} and {token!r}")
    return vocab


def unknown_id(spec: Spec, vocab: dict[str, int]) -> int:
    token = spec.get("unk_token", str)
    if token not in vocab:
        spec["unk_token"].refuse(f"{token!r} is not in the vocabulary")
    return vocab[token]


def fallback_ids(spec: Spec, vocab: dict[str, int]) -> np.ndarray | None:
    """int32[256]: the ids of `<0x00>` to `<0xFF>`, if the model has `byte_fallback`."""
    ids = np.array([vocab.get(f"<0x{byte:02X}>", -1) for byte in range(256)], np.int32)
    if not spec.get("byte_fallback", bool, False) or ids.max() < 0:
        return None
    needed = [byte for byte in range(128) if chr(byte) not in vocab]
    needed += [*range(0x80, 0xC0), *range(0xC2, 0xF5)]
    if missing := [byte for byte in needed if ids[byte] < 0]:
        spec["byte_fallback"].refuse(
            f"the vocabulary has some byte tokens but not <0x{missing[0]:02X}>; "
            "it must have all that text can need, or none"
        )
    return ids
