"""Laying texts end to end in chunks of a few fixed sizes, for several threads to take."""

import collections
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxops.text.core.stream import GAP, SEPARATOR

# Each is one compiled program. The large ones are for accelerators and for long documents.
CHUNK_SIZES = tuple(1 << bits for bits in (12, 15, 18, 21, 24, 27))


class Chunk(NamedTuple):
    """The texts from `first` to `stop`, each followed by a separator, and then gaps."""

    first: int
    stop: int
    data: np.ndarray


class Planner:
    """Hands out chunks. It encodes texts only as they are needed, while other threads compute.

    Normalizing can lengthen text. Chunks leave room for that, and more of it once one has proved
    too full, whose texts are then handed out again.
    """

    def __init__(
        self,
        texts: list[Any],
        encode: Callable[[Any], bytes],
        usual_size: int,
        batch_size: int | None,
    ) -> None:
        self.texts, self.encode = list(texts), encode
        self.encoded = 0  # So many texts are bytes, and `offsets` holds for them.
        self.characters = _offsets(texts)
        self.offsets = np.zeros_like(self.characters)
        self.batch_size = batch_size or len(texts)
        if batch_size:  # The chunk must hold that many, so their true size matters.
            self._encode_until(len(texts))
        total = int((self.offsets if batch_size else self.characters)[-1])
        wanted = total * self.batch_size // max(len(texts), 1)
        # Several small chunks beat one that is mostly empty, and they can run side by side.
        fitting = _size_for(min(wanted if batch_size else wanted // 2, CHUNK_SIZES[-1] - 1))
        self.usual_size = fitting if batch_size else min(fitting, usual_size)
        self.pending = collections.deque([(0, len(texts), 1.0)] if texts else [])
        self.growth = 1.02
        self.lock = threading.Lock()

    @property
    def most_chunks(self) -> int:
        """About how many there are if every character has three bytes."""
        return -(-3 * int(self.characters[-1]) // self.usual_size)

    def take(self) -> Chunk | None:
        with self.lock:
            if not self.pending:
                return None
            first, stop, own_growth = self.pending.popleft()
            growth = max(self.growth, own_growth)
            self._encode_until(first + 1)
            own = int(self.offsets[first + 1] - self.offsets[first])
            if own * own_growth >= CHUNK_SIZES[-1]:
                raise ValueError(
                    f"text {first} has {own - 1} bytes; the limit is {CHUNK_SIZES[-1] - 2}, "
                    "before normalizing and after. Split it into documents."
                )
            size = max(self.usual_size, _size_for(min(int(own * growth), CHUNK_SIZES[-1] - 1)))
            limit = self.offsets[first] + size / growth
            missing = limit - self.offsets[self.encoded]
            self._encode_until(
                self.characters.searchsorted(self.characters[self.encoded] + missing)
            )
            fits = int(self.offsets[: self.encoded + 1].searchsorted(limit)) - 1
            end = min(max(fits, first + 1), stop, first + self.batch_size)
            if end < stop:
                self.pending.appendleft((end, stop, own_growth))
        gaps = bytes([GAP]) * (size - int(self.offsets[end] - self.offsets[first]))
        data = bytes([SEPARATOR]).join([*self.texts[first:end], gaps])
        return Chunk(first, end, np.frombuffer(data, np.uint8))

    def finish(self, chunk: Chunk) -> None:
        """Let go of its texts, so that the next ones reuse their memory."""
        self.texts[chunk.first : chunk.stop] = [b""] * (chunk.stop - chunk.first)

    def give_back(self, chunk: Chunk, overflow: int) -> None:
        with self.lock:
            size = self.offsets[chunk.stop] - self.offsets[chunk.first]
            growth = 1.1 * (chunk.data.size + overflow) / size
            self.pending.appendleft((chunk.first, chunk.stop, growth))
            self.growth = max(self.growth, min(growth, 3))  # One odd text must not slow the rest.

    def cancel(self) -> None:
        with self.lock:
            self.pending.clear()

    def _encode_until(self, stop: Any) -> None:
        first, stop = self.encoded, min(int(stop), len(self.texts))
        if first < stop:
            self.texts[first:stop] = encoded = list(map(self.encode, self.texts[first:stop]))
            self.offsets[first : stop + 1] = self.offsets[first] + _offsets(encoded)
            self.encoded = stop


def _offsets(texts: list[Any]) -> np.ndarray:
    """Where each text begins and the last ends, with a separator after each."""
    offsets = np.zeros(len(texts) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1, out=offsets[1:])
    return offsets


def _size_for(length: int) -> int:
    return next(size for size in CHUNK_SIZES if size > length)
