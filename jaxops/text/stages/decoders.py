"""Decoders turn tokens back into text.

Most act on each token separately, so they are applied to the vocabulary at load time, and the
device only concatenates the results.
"""

import dataclasses
import re
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np

from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.pre_tokenizers.metaspace import prepend_scheme
from jaxops.text.tables.byte_alphabet import ALPHABET

MAX_CHARACTERS = 1 << 24  # In all the decoded tokens together, for one `Position`.


class Position(NamedTuple):
    """Whether a token is the first of its row, and the last. Some decoders depend on that."""

    first: bool
    last: bool


# Indexed by `first + 2 * last`.
POSITIONS = (
    Position(False, False),
    Position(True, False),
    Position(False, True),
    Position(True, True),
)


class Strip(NamedTuple):
    """Removes up to `start` copies of `content` from the start, and `stop` from the end."""

    content: str
    start: int
    stop: int

    def apply(self, text: str) -> str:
        leading = len(text) - len(text.lstrip(self.content))
        trailing = len(text) - len(text.rstrip(self.content))
        return text[min(leading, self.start) : len(text) - min(trailing, self.stop)]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The effect of the decoders so far: each token's text, and what is left for the device."""

    texts: tuple[
        list[str], ...
    ]  # For each of `POSITIONS`, each token's text. Equal lists are shared.
    byte_level: bool = False  # The texts are spelled in the byte alphabet.
    byte_fallback: bool = False  # `<0x41>` is a byte, and a run of them must be UTF-8.
    fused: bool = False  # The tokens have been joined, so later decoders see one text.
    strip: Strip | None = None  # Applies to that joined text.

    def check_not_joined(self) -> None:
        if self.fused or self.byte_fallback:
            raise ValueError("is not supported after ByteFallback, ByteLevel or Fuse")

    def map(
        self,
        change: Callable[[list[str], bool], list[str]],
        when: Callable[[Position], bool] = lambda position: False,
    ) -> "Plan":
        """Apply `change(texts, when(position))` for each position."""
        self.check_not_joined()
        results: dict[tuple[int, bool], list[str]] = {}
        keys = [
            (id(texts), when(position))
            for texts, position in zip(self.texts, POSITIONS, strict=True)
        ]
        for key, texts in zip(keys, self.texts, strict=True):
            if key not in results:
                results[key] = change(texts, key[1])
        return dataclasses.replace(self, texts=tuple(results[key] for key in keys))


def replace_all(texts: list[str], old: str, new: str) -> list[str]:
    """`str.replace` on each text. The result's size is checked before it is built."""
    if not old:
        raise ValueError("replacing the empty string is not supported")
    if old not in "".join(texts):
        return texts
    if len(new) > len(old):
        total = sum(len(text) + text.count(old) * (len(new) - len(old)) for text in texts)
        if total > MAX_CHARACTERS:
            raise ValueError(
                f"makes {total} characters of the tokens; the limit is {MAX_CHARACTERS}"
            )
    return [text.replace(old, new) for text in texts]


_MAX_STRIP = 16

# The replacements of WordPiece's `cleanup`, in order. `tokenizers` applies them to each token.
_CLEANUP = {f" {text}": text for text in (".", "?", "!", ",")}
_CLEANUP |= {" ' ": "'", " n't": "n't", " 'm": "'m", " do not": " don't"}
_CLEANUP |= {f" {text}": text for text in ("'s", "'ve", "'re")}


def add_spaces(plan: Plan, prefix: str | None = None) -> Plan:
    """Put a space before each token but the first. One with `prefix` loses that instead."""

    def change(texts: list[str], first: bool) -> list[str]:
        if first:
            return texts
        if prefix is None:
            return [" " + text for text in texts]
        return [text[len(prefix) :] if text.startswith(prefix) else " " + text for text in texts]

    return plan.map(change, when=lambda position: position.first)


def load_word_piece(spec: Spec, plan: Plan) -> Plan:
    plan = add_spaces(plan, spec.get("prefix", str, "##"))
    if spec.get("cleanup", bool, True):
        for old, new in _CLEANUP.items():
            plan = _replaced(plan, old, new)
    return plan


def load_bpe(spec: Spec, plan: Plan) -> Plan:
    suffix = spec.get("suffix", str, "</w>")
    return plan.map(
        lambda texts, last: replace_all(texts, suffix, "" if last else " "),
        when=lambda position: position.last,
    )


def load_metaspace(spec: Spec, plan: Plan) -> Plan:
    replacement, prepends = spec.character("replacement"), prepend_scheme(spec) != "never"
    return plan.map(
        lambda texts, drop: replace_all(texts, replacement, "" if drop else " "),
        when=lambda position: position.first and prepends,
    )


def load_replace(spec: Spec, plan: Plan) -> Plan:
    if spec["pattern"]["String"].value is None:
        spec["pattern"].refuse("a decoder can replace a String, but a Regex is not supported")
    return _replaced(plan, spec["pattern"].get("String", str), spec.get("content", str))


def _replaced(plan: Plan, old: str, new: str) -> Plan:
    return plan.map(lambda texts, _: replace_all(texts, old, new))


def load_strip(spec: Spec, plan: Plan) -> Plan:
    counts = spec.count("start", _MAX_STRIP), spec.count("stop", _MAX_STRIP)
    rule = Strip(spec.character("content"), *counts)
    if plan.fused and plan.strip is None and rule.content != "\ufffd":
        return dataclasses.replace(plan, strip=rule)
    return plan.map(lambda texts, _: list(map(rule.apply, texts)))


def load_byte_level(spec: Spec, plan: Plan) -> Plan:
    plan.check_not_joined()
    return dataclasses.replace(plan, byte_level=True, fused=True)


def load_byte_fallback(spec: Spec, plan: Plan) -> Plan:
    plan.check_not_joined()
    return dataclasses.replace(plan, byte_fallback=True)


def load_fuse(spec: Spec, plan: Plan) -> Plan:
    return dataclasses.replace(plan, fused=True)


LOADERS: dict[str, Callable[[Spec, Plan], Plan]] = {
    "BPEDecoder": load_bpe,
    "ByteFallback": load_byte_fallback,
    "ByteLevel": load_byte_level,
    "Fuse": load_fuse,
    "Metaspace": load_metaspace,
    "Replace": load_replace,
    "Strip": load_strip,
    "WordPiece": load_word_piece,
}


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
            plan = component.load(LOADERS, plan)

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
