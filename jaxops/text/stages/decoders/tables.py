"""`DecoderTables`: the bytes of every token, and the edits that are left for decoding."""

from collections.abc import Container, Sequence
from typing import TypeVar, cast

import numpy as np

from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec, SpecError
from jaxops.text.stages.decoders import sentencepiece
from jaxops.text.stages.decoders.edits import POSITIONS, Replace, Rule, Strip
from jaxops.text.stages.decoders.plan import Plan, Variant, load_plan
from jaxops.text.tables.byte_alphabet import ALPHABET

ABSENT, ORDINARY, SPECIAL = range(3)  # The kinds of id.
Kinds = TypeVar("Kinds", bound=Array)
REPLACEMENT = "\ufffd".encode()  # At address 0 of the pool.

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
    strip: Strip | None = static()  # For the joined text, if that is its only edit.
    run_rules: tuple[Rule, ...] = static(default=())  # For the tokens that runs of bytes become.
    text_edits: tuple[Replace | Strip, ...] = static(default=())  # For the joined text.
    refusal: str | None = static(default=None)  # Why it cannot decode. Only `kinds` is then valid.
    # As in `sentencepiece`: an invalid fallback byte does not spoil the rest of its run, and a
    # special token ends a run even if it is skipped.
    by_character: bool = static(default=False)
    keeps_first: Array | None = None  # bool[ids]: if it is first, so is the token after it

    def check_supported(self, function: str) -> None:
        if self.refusal is not None:
            raise ValueError(
                f"{function}: this tokenizer can encode, but not decode. {self.refusal}"
            )

    @classmethod
    def build(
        cls, spec: Spec, tokens: Sequence[str | None], special: Container[str]
    ) -> "DecoderTables":
        """From the `decoder` field, and the token of each id.

        A decoder that is not supported raises nothing here, since encoding does not need it.
        """
        # Skip unused ids, since even a small file can have an id in the millions.
        present = [token for token in tokens if token is not None]
        components = None if spec.value is None else spec.components("decoders")
        try:
            if spec.value is not None and spec["type"].value == "SentencePiece":
                plan = sentencepiece.load(spec, present)
            else:
                plan = load_plan(components, present)
            refusal = None
        except SpecError as error:
            plan, refusal = Plan((Variant([""] * len(present)),) * len(POSITIONS)), str(error)

        distinct = list(dict.fromkeys(plan.variants))
        pools, sizes, is_byte = zip(*(_to_bytes(each, plan) for each in distinct), strict=True)
        kinds = np.array(
            [ABSENT if t is None else SPECIAL if t in special else ORDINARY for t in tokens],
            np.uint8,
        )
        in_use = np.tile(kinds != ABSENT, len(distinct))

        def by_id(parts: tuple[np.ndarray, ...]) -> np.ndarray:
            spread = np.zeros(len(in_use), parts[0].dtype)
            spread[in_use] = np.concatenate(parts)
            return spread

        keeps_first = np.zeros(len(kinds), bool)
        keeps_first[np.flatnonzero(kinds != ABSENT)[list(plan.keep_first)]] = True
        lengths = by_id(sizes)
        return cls(
            kinds,
            np.frombuffer(b"".join([REPLACEMENT, *pools]), np.uint8),
            np.column_stack([len(REPLACEMENT) + lengths.cumsum(dtype=np.int32) - lengths, lengths]),
            by_id(is_byte) if plan.byte_fallback else None,
            variants=tuple(map(distinct.index, plan.variants)),
            strip=cast(Strip, plan.text_edits[0]) if plan.only_strips else None,
            run_rules=plan.run_rules,
            text_edits=() if plan.only_strips else plan.text_edits,
            refusal=refusal,
            by_character=plan.by_character,
            keeps_first=keeps_first if plan.keep_first else None,
        )


def _to_bytes(variant: Variant, plan: Plan) -> tuple[bytes, np.ndarray, np.ndarray]:
    """The bytes of all tokens concatenated, the size of each, and which are fallback bytes."""
    is_byte = np.zeros(len(variant.texts), bool)
    if plan.byte_level:
        return *_from_byte_alphabet(variant.texts), is_byte
    encoded = list(map(str.encode, variant.texts))
    for index, byte in variant.fallback_bytes.items():
        is_byte[index], encoded[index] = True, bytes([byte])
    return b"".join(encoded), np.fromiter(map(len, encoded), np.int32, len(encoded)), is_byte


def _from_byte_alphabet(texts: list[str]) -> tuple[bytes, np.ndarray]:
    """The bytes and sizes of byte-level tokens. One with other characters is kept as UTF-8."""
    sizes = np.fromiter(map(len, texts), np.int32, len(texts))
    points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
    letters, ends = _BYTE_OF_LETTER.take(points, mode="clip"), sizes.cumsum()
    data, parts, done = letters.astype(np.uint8).tobytes(), [], 0
    for index in np.unique(np.searchsorted(ends, np.flatnonzero(letters < 0), side="right")):
        parts += [data[done : ends[index] - sizes[index]], texts[index].encode()]
        done, sizes[index] = int(ends[index]), len(parts[-1])
    return b"".join([*parts, data[done:]]), sizes
