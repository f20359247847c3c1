"""The bytes of every token, ready to be joined on the device."""

import re
from collections.abc import Container, Sequence

import numpy as np

from jaxops.text import byte_alphabet, decoders
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.decoders.plan import PLACES, Plan, Strip
from jaxops.text.decoders.steps import spaced
from jaxops.text.files.spec import Spec

ABSENT, ORDINARY, SPECIAL = range(3)
REPLACEMENT = "\ufffd".encode()  # It stands first in the pool.

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2}|\+[0-9A-Fa-f])>")


@struct
class DecoderTables:
    kinds: Array  # uint8[ids]
    pool: Array
    spans: Array  # int32[variants * ids, 2]: an address in the pool, and a size
    is_byte: Array | None  # bool[variants * ids], with byte fallback
    variants: tuple[int, ...] = static()  # By place.
    strip: Strip | None = static()

    @classmethod
    def build(
        cls, spec: Spec, tokens: Sequence[str | None], special: Container[str]
    ) -> "DecoderTables":
        """From the `decoder` field, and the token of each id."""
        plan = Plan(([token or "" for token in tokens],) * len(PLACES))
        if spec.value is None:
            plan = spaced(plan)
        for component in spec.components("decoders"):
            plan = component.load(decoders.LOADERS, plan)

        distinct = {id(texts): texts for texts in plan.texts}
        texts = [text for variant in distinct.values() for text in variant]
        is_byte = None
        if plan.byte_level:  # A token with other letters, such as an added one, is taken as it is.
            encoded = [byte_alphabet.to_bytes(text) or text.encode() for text in texts]
        else:
            encoded = list(map(str.encode, texts))
        if plan.byte_fallback:
            is_byte = np.zeros(len(texts), bool)
            for index, text in enumerate(texts):
                if match := _BYTE_TOKEN.fullmatch(text):
                    is_byte[index], encoded[index] = True, bytes([int(match[1], 16)])

        sizes = np.fromiter(map(len, encoded), np.int32, len(encoded))
        addresses = len(REPLACEMENT) + sizes.cumsum(dtype=np.int32) - sizes
        kinds = [ABSENT if t is None else SPECIAL if t in special else ORDINARY for t in tokens]
        return cls(
            np.array(kinds, np.uint8),
            np.frombuffer(REPLACEMENT + b"".join(encoded), np.uint8),
            np.column_stack([addresses, sizes]),
            is_byte,
            variants=tuple(list(distinct).index(id(variant)) for variant in plan.texts),
            strip=plan.strip,
        )
