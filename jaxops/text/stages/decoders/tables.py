"""The decoded bytes of every token, ready to be concatenated on the device."""

import re
from collections.abc import Container, Sequence
from typing import TypeVar, cast

import numpy as np

from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages import decoders
from jaxops.text.stages.decoders.plan import POSITIONS, Plan, Strip, add_spaces
from jaxops.text.tables.byte_alphabet import ALPHABET

ABSENT, ORDINARY, SPECIAL = range(3)  # The kinds of id.
Kinds = TypeVar("Kinds", bound=Array)
REPLACEMENT = "\ufffd".encode()  # At address 0 of the pool.

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2}|\+[0-9A-Fa-f])>")
_BYTE_OF_LETTER = np.full(ord(max(ALPHABET)) + 2, -1, np.int16)
_BYTE_OF_LETTER[list(map(ord, ALPHABET))] = range(256)


def are_shown(kinds: Kinds, skip_special_tokens: bool) -> Kinds:
    """Whether tokens of these kinds give any text."""
    return cast(Kinds, kinds == ORDINARY if skip_special_tokens else kinds != ABSENT)


@struct
class DecoderTables:
    """A token has several *variants* if its text depends on its `Position` in the row."""

    kinds: Array  # uint8[ids]
    pool: Array  # uint8: the text of all tokens, concatenated
    spans: Array  # int32[variants * ids, 2]: an address in the pool, and a size
    is_byte: Array | None  # bool[variants * ids], with byte fallback
    variants: tuple[int, ...] = static()  # For each of `POSITIONS`, which variant it takes.
    strip: Strip | None = static()

    @classmethod
    def build(
        cls, spec: Spec, tokens: Sequence[str | None], special: Container[str]
    ) -> "DecoderTables":
        """From the `decoder` field, and the token of each id."""
        # Skip unused ids, since even a small file can have an id in the millions.
        present = [token for token in tokens if token is not None]
        plan = Plan((present,) * len(POSITIONS))
        if spec.value is None:
            plan = add_spaces(plan)
        for component in spec.components("decoders"):
            plan = component.load(decoders.LOADERS, plan)

        distinct = {id(texts): texts for texts in plan.texts}
        pool, sizes, is_byte = _to_bytes([t for texts in distinct.values() for t in texts], plan)
        kinds = np.array(
            [ABSENT if t is None else SPECIAL if t in special else ORDINARY for t in tokens],
            np.uint8,
        )
        in_use = np.tile(kinds != ABSENT, len(distinct))

        def by_id(values: np.ndarray) -> np.ndarray:
            spread = np.zeros(len(in_use), values.dtype)
            spread[in_use] = values
            return spread

        sizes = by_id(sizes)
        return cls(
            kinds,
            np.frombuffer(REPLACEMENT + pool, np.uint8),
            np.column_stack([len(REPLACEMENT) + sizes.cumsum(dtype=np.int32) - sizes, sizes]),
            by_id(is_byte) if plan.byte_fallback else None,
            variants=tuple(list(distinct).index(id(variant)) for variant in plan.texts),
            strip=plan.strip,
        )


def _to_bytes(texts: list[str], plan: Plan) -> tuple[bytes, np.ndarray, np.ndarray]:
    """The bytes of all `texts` concatenated, the size of each, and which are fallback bytes."""
    is_byte = np.zeros(len(texts), bool)
    if plan.byte_level:
        return *_from_byte_alphabet(texts), is_byte
    encoded = list(map(str.encode, texts))
    if plan.byte_fallback:
        for index, text in enumerate(texts):
            if match := _BYTE_TOKEN.fullmatch(text):
                is_byte[index], encoded[index] = True, bytes([int(match[1], 16)])
    return b"".join(encoded), np.fromiter(map(len, encoded), np.int32, len(encoded)), is_byte


def _from_byte_alphabet(texts: list[str]) -> tuple[bytes, np.ndarray]:
    """The bytes and sizes of byte-level tokens. One with other characters is kept as UTF-8."""
    sizes = np.fromiter(map(len, texts), np.int32, len(texts))
    points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
    letters, ends = _BYTE_OF_LETTER.take(points, mode="clip"), sizes.cumsum()
    data, parts, done = letters.astype(np.uint8).tobytes(), [], 0
    for index in np.unique(np.searchsorted(ends, np.flatnonzero(letters < 0), side="right")):
        parts += [data[done : ends[index] - sizes[index]], texts[index].encode()]
        done, sizes[index] = ends[index], len(parts[-1])
    return b"".join([*parts, data[done:]]), sizes
