"""A decoder's tables as Python objects, which `detokenize` and `StreamDecoder` share.

For a few ids, a call to NumPy costs more than looking each of them up in a dict. The dicts are
filled as ids occur. Long rows are gathered by NumPy.
"""

import re
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from jaxops.batching.ragged import run_indices
from jaxops.text.stages.decoders import POSITIONS, SPECIAL, DecoderTables, are_shown
from jaxops.text.stages.decoders.edits import Position, apply_rules
from jaxops.text.tokenizer import Tokenizer, check_tokenizer

# With byte fallback all other tokens are UTF-8, which leaves these bytes free to be marks.
FALLBACK = 0xFF  # Comes before each fallback byte.
EMPTY = b"\xfe"  # Stands for a token with no text, which still ends a run of fallback bytes.
_MARKS = b"".join(bytes([FALLBACK, byte]) for byte in range(256)) + EMPTY
_MARKED = re.compile(rb"\xff.(?:\xff.)*|\xfe", re.DOTALL)  # `re` skips fast to a plain first byte.
_ESCAPED_TO_REPLACEMENT = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")
_LONG_ROW = 256  # From about this many ids, NumPy is faster than the dict.


class TokenBytes(dict[int, bytes]):
    """From any id to its bytes in one variant, with the marks above. A skipped id has none."""

    def __init__(self, tables: DecoderTables, variant: int, shown: np.ndarray) -> None:
        super().__init__()
        entries = slice(variant * len(shown), (variant + 1) * len(shown))
        pool, (addresses, sizes) = np.asarray(tables.pool), np.asarray(tables.spans)[entries].T
        sizes = sizes * shown
        if tables.is_byte is not None:
            is_byte = np.asarray(tables.is_byte)[entries] & shown
            is_empty = shown & (sizes == 0)
            if tables.by_character:
                is_empty |= ~shown & (np.asarray(tables.kinds) == SPECIAL)
            marks = np.where(is_byte, 2 * pool.take(addresses, mode="clip").astype(np.int32), 512)
            addresses = np.where(is_byte | is_empty, len(pool) + marks, addresses)
            sizes = sizes + (is_byte | is_empty)
            pool = np.concatenate([pool, np.frombuffer(_MARKS, np.uint8)])
        self._pool, self._addresses, self._sizes = pool, addresses, sizes

    def __missing__(self, id: int) -> bytes:
        if not 0 <= id < len(self._sizes):
            return b""  # Not stored, so that the dict stays within the size of the vocabulary.
        address = self._addresses.item(id)
        self[id] = self._pool[address : address + self._sizes.item(id)].tobytes()
        return self[id]

    def joined(self, ids: Sequence[int]) -> bytes:
        if len(ids) < _LONG_ROW:
            return b"".join(map(self.__getitem__, ids))
        array = np.asarray(ids)
        array = array[(array >= 0) & (array < len(self._sizes))]
        return self._pool[run_indices(self._addresses[array], self._sizes[array])].tobytes()


class HostDecoder:
    """What `decode` does with the same tables, in Python.

    Attributes:
        shown: for each id, whether it is decoded rather than skipped.
        by_position: for each of `POSITIONS`, the bytes of the tokens. Equal ones are shared.
        text_edits: the edits of the joined text.
        keeps_first: the ids that, if they come first, leave the next token first too.
    """

    def __init__(self, tables: DecoderTables, skip_special_tokens: bool) -> None:
        shown = are_shown(np.asarray(tables.kinds), skip_special_tokens)
        self.shown = shown.tobytes()
        variants = {each: TokenBytes(tables, each, shown) for each in set(tables.variants)}
        self.by_position = tuple(variants[each] for each in tables.variants)
        self.has_fallback = tables.is_byte is not None
        self.text_edits = tables.text_edits if tables.strip is None else (tables.strip,)
        self._has_variants = len(variants) > 1
        self._run_rules = tables.run_rules
        self.by_character = tables.by_character
        keeps_first = () if tables.keeps_first is None else np.asarray(tables.keeps_first)
        self.keeps_first = frozenset(np.flatnonzero(keeps_first).tolist())

    def decode(self, row: np.ndarray) -> str:
        ids = row.astype(np.int64).data  # Its items are Python ints.
        inner, parts, done = self.by_position[0], [], 0
        for index, position in self._ends(ids) if self._has_variants else ():
            if index > done:
                parts.append(inner.joined(ids[done:index]))
            parts.append(self.by_position[position][ids[index]])
            done = index + 1
        parts.append(inner.joined(ids[done:]))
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

    def _ends(self, ids: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The index of each token that is first or last, and its index in `POSITIONS`."""
        last = self._first_shown(ids, range(len(ids) - 1, -1, -1))
        if last is None:
            return
        first = -1
        while (found := self._first_shown(ids, range(first + 1, last))) is not None:
            first = found
            yield first, 1
            if ids[first] not in self.keeps_first:
                break
        yield last, 3 if found is None else 2

    def _first_shown(self, ids: Sequence[int], order: range) -> int | None:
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
