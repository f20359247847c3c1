"""`StreamDecoder`: from ids to text one token at a time, as a model generates them."""

import codecs
from typing import SupportsIndex

import jax
import numpy as np

from jaxops import _checks
from jaxops.text.host.token_bytes import EMPTY, FALLBACK, host_decoder
from jaxops.text.stages.decoders.edits import POSITIONS, Replace, Strip
from jaxops.text.tokenizer import Tokenizer


class StreamDecoder:
    """Decodes one sequence as its ids arrive, in constant time for each.

    What `push` and then `flush` return adds up to `detokenize` of all the ids. So text is held back
    while a later token could change it: half a character, a run of byte-fallback tokens, or an
    ending that the decoder may strip or replace. Ids that have no token, such as -100, are skipped.
    """

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True) -> None:
        self._decoder = host_decoder("StreamDecoder", tokenizer, skip_special_tokens)
        self._reset()

    def _reset(self) -> None:
        # The next token's bytes if another token follows it, and if none does.
        by_position = self._decoder.by_position
        self._variants, self._later_variants = by_position[1::2], by_position[::2]
        self._ending: tuple[bytes, bytes] | None = None  # The rest of the newest token, both ways.
        self._partial = b""  # The start of a character.
        self._run = bytearray()  # Fallback bytes.
        self._run_is_first = True
        self._edits = [
            _Replacing(edit) if isinstance(edit, Replace) else _Stripping(edit)
            for edit in self._decoder.text_edits
        ]

    def push(self, id: SupportsIndex) -> str:
        """Add one id, and return the text that is now certain, which may be empty."""
        if type(id) is not int:
            id = _as_int(id)
        decoder = self._decoder
        if not (0 <= id < len(decoder.shown) and decoder.shown[id]):
            ends_run = self._run and decoder.by_character and self._variants[0][id] == EMPTY
            return self._end_run(is_last=False) if ends_run else ""
        inner, last = self._variants
        if id not in decoder.keeps_first:
            self._variants = self._later_variants
        text = ""
        if self._ending is not None:
            text, self._ending = self._add(self._ending[0]), None
        data = inner[id]
        if last is not inner and (if_last := last[id]) != data:
            certain = b"" if FALLBACK in data + if_last else _common_start(data, if_last)
            self._ending, data = (data[len(certain) :], if_last[len(certain) :]), certain
        text += self._add(data)
        for edit in self._edits:
            if not text:
                break
            text = edit.push(text)
        return text

    def flush(self) -> str:
        """End the sequence, and return what was held back. The next id starts a new one."""
        text = "" if self._ending is None else self._add(self._ending[1])
        if self._run:
            text += self._end_run(is_last=True)
        text += self._partial.decode(errors="replace")
        for edit in self._edits:
            text = edit.push(text) + edit.held
        self._reset()
        return text

    def _add(self, data: bytes) -> str:
        """Append all or some of a token's bytes, and return the text that they complete."""
        text = ""
        if data and self._decoder.has_fallback:
            if data[0] == FALLBACK:
                self._run.append(data[1])
                return ""
            if self._run:
                text = self._end_run(is_last=False)
            self._run_is_first = False
            if data == EMPTY:
                return text
        data = self._partial + data
        complete, size = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[size:]
        return text + complete

    def _end_run(self, is_last: bool) -> str:
        run, self._run = self._run, bytearray()
        return self._decoder.decode_run(run, POSITIONS[self._run_is_first + 2 * is_last])


def _as_int(id: object) -> int:
    if isinstance(id, np.integer):
        return int(id)
    if isinstance(id, np.ndarray | jax.Array) and not isinstance(id, jax.core.Tracer):
        id = np.asarray(id)[()] if id.ndim == 0 else id
    return _checks.integer("StreamDecoder.push", "id", id, fix="Push one id at a time.")


def _common_start(first: bytes, second: bytes) -> bytes:
    while not first.startswith(second):
        second = second[:-1]
    return second


class _Replacing:
    """`Replace` on a text that arrives in parts. It holds back an ending that may begin a match."""

    def __init__(self, edit: Replace) -> None:
        self._old, self._new = edit
        self._starts = tuple(self._old[:size] for size in range(len(self._old) - 1, 0, -1))
        self.held = ""

    def push(self, text: str) -> str:
        text, self.held = self.held + text, ""
        if not text.endswith(self._starts):
            return text.replace(self._old, self._new)
        parts = text.split(self._old)
        self.held = next(filter(parts[-1].endswith, self._starts), "")
        parts[-1] = parts[-1].removesuffix(self.held)
        return self._new.join(parts)


class _Stripping:
    """`Strip` on a text that arrives in parts. It holds back the copies that may be trailing."""

    held = ""  # What is held back at the end is stripped.

    def __init__(self, edit: Strip) -> None:
        self._content, self._leading, self._stop = edit
        self._trailing = ""

    def push(self, text: str) -> str:
        if self._leading:
            count = min(self._leading, len(text) - len(text.lstrip(self._content)))
            text = text[count:]
            self._leading = 0 if text else self._leading - count
        if not self._stop:
            return text
        text = self._trailing + text
        end = max(len(text.rstrip(self._content)), len(text) - self._stop)
        self._trailing = text[end:]
        return text[:end]
