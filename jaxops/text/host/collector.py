"""Collecting the chunks' tokens, which arrive in any order, into one array for each field."""

import bisect
import dataclasses
import itertools
import threading
from typing import Any, NamedTuple

import numpy as np

from jaxops.text.host.chunk_programs import Slices
from jaxops.text.host.threads import core_count, empty_on_huge_pages

_ESTIMATE_MARGIN = 1.3  # Memory that is never written to is not mapped, so a margin costs little.

HostFields = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """The tokens of many texts. Text `i` has `lengths[i]` of them, from `starts[i]` on.

    A field that was left on the device is a list of arrays, which count as if they were joined.
    """

    fields: dict[str, Any]
    starts: np.ndarray
    lengths: np.ndarray
    valid: np.ndarray  # bool[texts]. A text that is not UTF-8 has no tokens.

    @classmethod
    def of_rows(cls, fields: HostFields, splits: np.ndarray) -> "Tokenized":
        """From the tokens of all texts end to end, and int[texts + 1], where each text begins."""
        return cls(fields, splits[:-1], np.diff(splits), np.ones(len(splits) - 1, bool))


class Part(NamedTuple):
    """What the device found for the texts of one chunk."""

    fields: Slices
    entries: int  # How many entries of each field are in use.
    ends: np.ndarray  # int32[texts]: where each text's tokens end.
    size: int  # The bytes of the texts, with one more for each.


class Collector:
    """Puts the tokens of all texts end to end, with `spacing` unused entries around each text.

    Fresh memory is most of what a copy costs, so each token is copied only once, to where the
    caller can keep it. A part's place is known only when all earlier ones are in, so it may wait.

    Args:
        size: the estimated bytes of all texts, with one more for each.
        fetch: whether to copy the tokens to the host.
    """

    def __init__(self, texts: int, size: int, spacing: int, fetch: bool) -> None:
        self.valid = np.ones(texts, bool)
        self._starts, self._lengths = np.empty(texts, np.int64), np.empty(texts, np.int64)
        self._size, self._spacing, self._fetch = size, spacing, fetch
        self._waiting: dict[int, Part] = {}  # By the number of its first text.
        self._placed_texts = self._placed_size = 0
        self._placed_entries = spacing if fetch else 0
        # Each field's arrays in order. On the host there is one, unless the estimate was too low.
        self._arrays: dict[str, list[Any]] = {}
        self._free = 0  # The entries that are left at the end of the last of them.
        self._lock = threading.Lock()

    def add(self, first: int, part: Part) -> None:
        """Take the part whose first text has this number. Any thread may call it."""
        used = {name: _in_use(slices, part.entries) for name, slices in part.fields.items()}
        if self._fetch and len(self._waiting) > 2 * core_count():
            # Many parts wait for a slow one, so they give up their larger buffers.
            used = {
                name: [np.concatenate(each)[: part.entries].copy()] for name, each in used.items()
            }
        ready = []
        with self._lock:
            self._waiting[first] = part._replace(fields=used)
            while (following := self._waiting.pop(self._placed_texts, None)) is not None:
                ready.append((following, self._placed_texts, *self._place(following)))
                self._placed_texts += len(following.ends)
        for each in ready:
            self._write(*each)

    def result(self) -> Tokenized:
        fields: dict[str, Any] = self._arrays
        if self._fetch:
            # A result must not keep far more memory alive than it uses.
            fits = len(self._arrays["ids"]) == 1 and self._free <= self._placed_entries
            self._trim()
            fields = {
                name: each[0] if fits else np.concatenate(each) for name, each in fields.items()
            }
        return Tokenized(fields, self._starts, self._lengths, self.valid)

    def _place(self, part: Part) -> tuple[int, HostFields]:
        """The index of the next part's first entry, and the memory that its fields go to."""
        start = self._placed_entries
        if not self._fetch:
            for name, slices in part.fields.items():
                self._arrays.setdefault(name, []).extend(slices)
            self._placed_entries += sum(each.size for each in part.fields["ids"])
            return start, {}
        self._placed_entries += part.entries
        self._placed_size += part.size
        if part.entries > self._free or not self._arrays:
            self._allocate(part)
        self._free -= part.entries
        return start, {
            name: arrays[-1][len(arrays[-1]) - self._free - part.entries :][: part.entries]
            for name, arrays in self._arrays.items()
        }

    def _allocate(self, part: Part) -> None:
        """Make room for `part`, and for the texts after it if they have as many tokens a byte."""
        is_last = self._placed_texts + len(part.ends) == len(self.valid)
        rest = max(self._size - self._placed_size, self._placed_size // 4) * (not is_last)
        lead = 0 if self._arrays else self._spacing
        self._trim()
        self._free = part.entries + int(_ESTIMATE_MARGIN * rest * part.entries / part.size)
        for name in part.fields:
            array = empty_on_huge_pages((lead + self._free,), np.int32)
            self._arrays.setdefault(name, []).append(array)

    def _trim(self) -> None:
        for arrays in self._arrays.values():
            arrays[-1] = arrays[-1][: len(arrays[-1]) - self._free]
        self._free = 0

    def _write(self, part: Part, first: int, start: int, targets: HostFields) -> None:
        rows = slice(first, first + len(part.ends))
        starts, lengths = self._starts[rows], self._lengths[rows]
        starts[0], starts[1:] = 0, part.ends[:-1] + self._spacing
        np.subtract(part.ends, starts, out=lengths)
        starts += start
        for name, target in targets.items():
            for each in part.fields[name]:
                written, target = target[: each.size], target[each.size :]
                written[:] = np.asarray(each)[: len(written)]


def _in_use(slices: list[Any], entries: int) -> list[Any]:
    ends = list(itertools.accumulate(each.size for each in slices))
    return slices[: bisect.bisect_left(ends, entries) + 1]
