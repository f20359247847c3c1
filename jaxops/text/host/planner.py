"""Laying texts end to end in chunks of a few fixed sizes, for several threads to take."""

import collections
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxops.batching.padding import round_up
from jaxops.text.core.stream import GAP, SEPARATOR

# Each is one compiled program. The large ones are for accelerators and for long documents.
CHUNK_SIZES = tuple(1 << bits for bits in (12, 16, 19, 21, 24, 27))
_SMALL = CHUNK_SIZES[1]  # Below this, handing a chunk to a thread costs more than it holds.
_SAMPLES = 32  # So many texts are encoded at once, to guess the size of all.


class Chunk(NamedTuple):
    """The texts from `first` to `stop`, each followed by a separator, and then gaps."""

    first: int
    stop: int
    data: np.ndarray


class Planner:
    """Hands out chunks. It encodes texts only as they are needed, while other threads compute.

    Normalizing can lengthen text. If it `may_grow`, chunks leave room for that, and more of it once
    one has proved too full, whose texts are then handed out again.
    """

    def __init__(
        self,
        texts: list[Any],
        usual_size: int,
        batch_size: int | None,
        workers: int,
        like: int,
        may_grow: bool,
    ) -> None:
        """`texts` are all strings, or all bytes. `workers` threads could take chunks.

        Chunks are no smaller than for `like` bytes, whose program a caller may have compiled.
        """
        self.texts = list(texts)
        self.encode: Callable[[Any], bytes] = str.encode if isinstance(texts[0], str) else bytes
        self.encoded = 0  # So many texts are bytes, and `offsets` holds for them.
        self.characters = _offsets(texts)
        self.offsets = np.zeros_like(self.characters)
        self.pending = collections.deque([(0, len(texts), 1.0)])
        self.growth = 1.02 if may_grow else 1.0
        self.lock = threading.Lock()

        sample = [text[:1024] for text in texts[:: -(-len(texts) // _SAMPLES)]]
        self.density = (sum(map(len, map(self.encode, sample))) + 1) / (sum(map(len, sample)) + 1)
        total = int(int(self.characters[-1]) * self.density)
        self.batch_size = batch_size or len(texts)
        if batch_size:
            self.size = _size_for(total * batch_size // len(texts))
        else:  # Several small chunks beat one that is mostly empty, and they can run side by side.
            self.size = min(_size_for((like := max(total, like)) // 2), usual_size)
            if self.size > _SMALL and 4 * like < self.size * workers:
                self.size = CHUNK_SIZES[CHUNK_SIZES.index(self.size) - 1]
        count = max(math.ceil(total * self.growth / self.size), -(-len(texts) // self.batch_size))
        self.workers = min(workers, count)
        # Chunks of equal fill, as many for each worker, so that none waits long for the last.
        self.fill = math.inf if batch_size else 1.03 * total / round_up(count, self.workers)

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
            size = max(self.size, _size_for(int(own * growth)))
            room = size / growth
            if size == self.size and self.workers > 1:
                room = min(room, self.fill)
            limit = self.offsets[first] + room
            while self.encoded < stop and (missing := limit - self.offsets[self.encoded]) > 0:
                wanted = self.characters[self.encoded] + math.ceil(missing / self.density)
                self._encode_until(int(self.characters.searchsorted(wanted)))
            fits = int(self.offsets[: self.encoded + 1].searchsorted(math.ceil(limit))) - 1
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

    def _encode_until(self, stop: int) -> None:
        first, stop = self.encoded, min(stop, len(self.texts))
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
    return next((size for size in CHUNK_SIZES if size > length), CHUNK_SIZES[-1])
