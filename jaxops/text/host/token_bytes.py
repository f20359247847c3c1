"""A decoder's tables as Python objects, which `detokenize` and `StreamDecoder` share.

For a few ids, a call to NumPy costs more than looking each of them up in a dict. The dicts are
filled as ids occur, so a large vocabulary costs nothing up front.
"""

import re
import weakref

import numpy as np

from jaxops.text.stages.decoders import POSITIONS, SPECIAL, DecoderTables, are_shown
from jaxops.text.stages.decoders.edits import Position, apply_rules
from jaxops.text.tokenizer import Tokenizer, check_tokenizer

# With byte fallback all other tokens are UTF-8, which leaves these bytes free to be marks.
FALLBACK = 0xFF  # Comes before each fallback byte.
EMPTY = b"\xfe"  # Stands for a token with no text, which still ends a run of fallback bytes.
_MARKED = re.compile(rb"(?:\xff.)+|\xfe", re.DOTALL)
_ESCAPED_TO_REPLACEMENT = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


class TokenBytes(dict[int, bytes]):
    """From any id to its bytes in one variant, with the marks above. A skipped id has none."""

    def __init__(self, tables: DecoderTables, variant: int, shown: bytes) -> None:
        super().__init__()
        entries = slice(variant * len(shown), (variant + 1) * len(shown))
        self._shown = shown
        self._kinds = np.asarray(tables.kinds).data if tables.by_character else None
        self._pool = np.asarray(tables.pool).data
        self._spans = np.asarray(tables.spans)[entries].data
        self._is_byte = None if tables.is_byte is None else np.asarray(tables.is_byte)[entries].data

    def __missing__(self, id: int) -> bytes:
        if not 0 <= id < len(self._shown):
            return b""  # Not stored, so that the dict stays within the size of the vocabulary.
        data = b""
        if self._shown[id]:
            address = self._spans[id, 0]
            data = self._pool[address : address + self._spans[id, 1]].tobytes()
            if self._is_byte is not None:
                data = bytes([FALLBACK]) + data if self._is_byte[id] else data or EMPTY
        elif self._kinds is not None and self._kinds[id] == SPECIAL:
            data = EMPTY
        self[id] = data
        return data


class HostDecoder:
    """What `decode` does with the same tables, in Python.

    Attributes:
        shown: for each id, whether it is decoded rather than skipped.
        by_position: for each of `POSITIONS`, the bytes of the tokens. Equal ones are shared.
        text_edits: the edits of the joined text.
        keeps_first: the ids that, if they come first, leave the next token first too.
    """

    def __init__(self, tables: DecoderTables, skip_special_tokens: bool) -> None:
        self.shown = are_shown(np.asarray(tables.kinds), skip_special_tokens).tobytes()
        variants = {each: TokenBytes(tables, each, self.shown) for each in set(tables.variants)}
        self.by_position = tuple(variants[each] for each in tables.variants)
        self.has_fallback = tables.is_byte is not None
        self.text_edits = tables.text_edits if tables.strip is None else (tables.strip,)
        self._has_variants = len(variants) > 1
        self._run_rules = tables.run_rules
        self.by_character = tables.by_character
        keeps_first = () if tables.keeps_first is None else np.asarray(tables.keeps_first)
        self.keeps_first = frozenset(np.flatnonzero(keeps_first).tolist())

    def decode(self, ids: list[int]) -> str:
        parts = list(map(self.by_position[0].__getitem__, ids))
        if self._has_variants and (first := self._first_shown(ids, range(len(ids)))) is not None:
            while ids[first] in self.keeps_first:
                if (following := self._first_shown(ids, range(first + 1, len(ids)))) is None:
                    break
                parts[first], first = self.by_position[1][ids[first]], following
            last = self._first_shown(ids, range(len(ids) - 1, first, -1))
            parts[first] = self.by_position[3 if last is None else 1][ids[first]]
            if last is not None:
                parts[last] = self.by_position[2][ids[last]]
        data = b"".join(parts)
        if self.has_fallback:
            data = _MARKED.sub(self._unmarked, data)
        text = data.decode(errors="replace")
        for edit in self.text_edits:
            text = edit.apply(text)
        return text

    def decode_run(self, run: bytes | bytearray, position: Position) -> str:
        """As in `tokenizers`, one error in a run of fallback bytes makes a U+FFFD of each."""
        if self.by_character:  # Only those that are in no character, as in `sentencepiece`.
            return run.decode(errors="surrogateescape").translate(_ESCAPED_TO_REPLACEMENT)
        try:
            return apply_rules(self._run_rules, run.decode(), position)
        except UnicodeDecodeError:
            if len(run) == 1:
                return apply_rules(self._run_rules, "\ufffd", position)
            places = POSITIONS[position.first], POSITIONS[0], POSITIONS[2 * position.last]
            first, inner, last = (apply_rules(self._run_rules, "\ufffd", each) for each in places)
            return first + inner * (len(run) - 2) + last

    def _unmarked(self, match: re.Match[bytes]) -> bytes:
        if match[0] == EMPTY:
            return b""
        position = POSITIONS[(match.start() == 0) + 2 * (match.end() == match.endpos)]
        return self.decode_run(match[0][1::2], position).encode()

    def _first_shown(self, ids: list[int], order: range) -> int | None:
        shown = self.shown
        for index in order:
            if 0 <= ids[index] < len(shown) and shown[ids[index]]:
                return index
        return None


# By `skip_special_tokens`. They are kept apart from the tables, which are pickled and traced.
_DECODERS: dict[bool, weakref.WeakKeyDictionary[DecoderTables, HostDecoder]] = {
    skip: weakref.WeakKeyDictionary() for skip in (False, True)
}


def host_decoder(function: str, tokenizer: Tokenizer, skip_special_tokens: bool) -> HostDecoder:
    check_tokenizer(function, tokenizer)
    tables, known = tokenizer._decoder, _DECODERS[bool(skip_special_tokens)]
    if (decoder := known.get(tables)) is None:
        tables.check_supported(function)
        decoder = known[tables] = HostDecoder(tables, bool(skip_special_tokens))
    return decoder
