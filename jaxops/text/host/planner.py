"""Dividing many texts into chunks.

A chunk is one row of bytes with texts end to end, so no work is spent on padding each text. Chunks
have a few fixed sizes, so that only a few programs are compiled.
"""

import collections
import math
import threading
from typing import NamedTuple

import numpy as np

from jaxops.batching.padding import round_up
from jaxops.batching.ragged import Ragged
from jaxops.text.host.texts import Blocks, Strings, Utf8, rows_of, rows_within, size_of, splits_of

# Each size is one compiled program. The large ones are for accelerators, and the last is the limit.
CHUNK_SIZES = tuple(1 << bits for bits in (12, 16, 19, 21, 24, 27))
# The size for large calls. On a CPU a smaller chunk spends more of its time in Python, and a larger
# one's scratch memory is mapped afresh for every call.
PREFERRED_SIZE = {"cpu": 1 << 19, "other": 1 << 24}
# Memory follows the size of a chunk, so from here on a long text gets the next power of two.
_LONG_TEXT = 1 << 19
_MIN_PARALLEL_SIZE = CHUNK_SIZES[1]  # Splitting work into smaller chunks costs more than it saves.
# Text that normalizing lengthens more than this is an outlier, which must not slow the rest.
_USUAL_GROWTH = 3
_RETRY_MARGIN = 1.1  # A chunk that overflowed is tried again with this much more than it needed.
_SAMPLES = 32  # The number of strings that are encoded to estimate the size of all of them.


def max_texts(size: int) -> int:
    """The most texts in a chunk. Each has room for an int32 on the way in and on the way out."""
    return max(size // 32, min(size // 4, 1 << 15))


class Chunk(NamedTuple):
    """The texts from number `first` on, which fit in `size` bytes with a separator after each."""

    first: int
    blocks: list[Utf8]
    size: int

    @property
    def text_count(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def used_size(self) -> int:
        return sum(map(size_of, self.blocks)) + self.text_count


class _Stretch(NamedTuple):
    """Consecutive texts that are in no chunk yet."""

    first: int
    blocks: collections.deque[Strings | Utf8]
    growth: float  # How much they are known to grow.


class Planner:
    """Hands out chunks to threads. It encodes strings only when a chunk needs them.

    Normalizing can lengthen text. If it `may_grow`, chunks leave some room for that. When a chunk
    overflows all the same, its texts are handed out again, and later chunks leave more room.

    Attributes:
        size: of a chunk, unless a single text needs a larger one.
        total: the estimated bytes of all texts, with their separators.
        workers: how many threads have work, at most as many as were offered.
    """

    def __init__(
        self,
        blocks: Blocks,
        preferred_size: int,
        batch_size: int | None,
        workers: int,
        usual_bytes: int,
        may_grow: bool,
    ) -> None:
        self._pending = collections.deque([_Stretch(0, collections.deque(blocks), 1.0)])
        self._growth = 1.02 if may_grow else 1.0
        self._lock = threading.Lock()
        self._bytes_per_character = _bytes_per_character(blocks)

        texts = sum(map(len, blocks))
        total = texts + int(sum(size_of(block) * self._unit(block) for block in blocks))
        self.total = total
        self._batch_size = min(batch_size or texts, texts)
        if batch_size:
            self.size = size_to_hold(total * self._batch_size // texts)
        else:  # Several small chunks beat one that is mostly empty, and they can run in parallel.
            usual_bytes = max(total, usual_bytes)
            self.size = min(size_for(usual_bytes // 2), preferred_size)
            if self.size > _MIN_PARALLEL_SIZE and 4 * usual_bytes < self.size * workers:
                self.size = CHUNK_SIZES[CHUNK_SIZES.index(self.size) - 1]
        most_texts = min(self._batch_size, max_texts(self.size))
        count = max(math.ceil(total * self._growth / self.size), -(-texts // most_texts))
        self.workers = min(workers, count)
        # The bytes of text per chunk that give all workers equal work, so that they end together.
        self._fill = math.inf if batch_size else 1.03 * total / round_up(count, self.workers)

    def take(self) -> Chunk | None:
        """The next chunk, with as many texts as fit, or None if no text is left."""
        with self._lock:
            if not self._pending:
                return None
            first, blocks, known_growth = self._pending.popleft()
            growth = max(self._growth, known_growth)
            head = rows_of(blocks[0], 0, 1)
            first_size = 1 + (len(*head.encode()) if isinstance(head, Strings) else size_of(head))
            if first_size * known_growth >= CHUNK_SIZES[-1]:
                raise ValueError(
                    f"text {first} has {first_size - 1} bytes; the limit is {CHUNK_SIZES[-1] - 2}, "
                    "before normalizing and after. Split it into documents."
                )
            size = max(self.size, size_to_hold(int(first_size * growth)))
            room = (size - 1) / growth  # A row ends with a gap.
            if size == self.size and self.workers > 1:
                room = min(room, self._fill)
            most = min(self._batch_size, max_texts(size))
            taken = self._take_rows(blocks, max(int(room), first_size), most, size)
            chunk = Chunk(first, taken, size)
            if blocks:
                self._pending.appendleft(_Stretch(first + chunk.text_count, blocks, known_growth))
            return chunk

    def retry(self, chunk: Chunk, overflow: int) -> None:
        """Queue a chunk's texts again, since `overflow` bytes did not fit after normalizing."""
        growth = _RETRY_MARGIN * (chunk.size + overflow) / chunk.used_size
        with self._lock:
            self._pending.appendleft(_Stretch(chunk.first, collections.deque(chunk.blocks), growth))
            self._growth = max(self._growth, min(growth, _USUAL_GROWTH))

    def cancel(self) -> None:
        with self._lock:
            self._pending.clear()

    def _unit(self, block: Strings | Utf8) -> float:
        """The bytes that one step of the block's `row_splits` stands for."""
        return self._bytes_per_character if isinstance(block, Strings) else 1

    def _take_rows(
        self, blocks: collections.deque[Strings | Utf8], room: int, most: int, size: int
    ) -> list[Utf8]:
        """Remove from `blocks` up to `most` texts that fit in `room` bytes, with separators."""
        taken: list[Utf8] = []
        while blocks and most:
            block = blocks.popleft()
            if isinstance(block, Strings):
                rows = self._encode(rows_of(block, 0, most), room, 0 if taken else size)
            else:
                rows = rows_of(block, 0, min(rows_within(block.row_splits, room), most))
            if len(rows):
                taken.append(rows)
                room, most = room - size_of(rows) - len(rows), most - len(rows)
            if len(rows) < len(block):
                blocks.appendleft(rows_of(block, len(rows)))
                break
        return taken

    def _encode(self, strings: Strings, room: int, size: int) -> Utf8:
        """As many as fit in `room`. Their bytes are padded to `size`, to serve as a chunk."""
        encoded: list[bytes] = []
        splits = np.zeros(1, np.int64)
        while len(encoded) < len(strings) and (used := splits[-1] + len(encoded)) < room:
            rest = rows_of(strings, len(encoded))
            likely = rows_within(rest.row_splits, int((room - used) / self._bytes_per_character))
            encoded += (more := rows_of(rest, 0, likely + 1).encode())
            splits = np.append(splits, splits[-1] + splits_of(more)[1:])
        count = rows_within(splits, room)
        data = b"".join([*encoded[:count], bytes(max(size - int(splits[count]), 0))])
        return Ragged(np.frombuffer(data, np.uint8), splits[: count + 1])


def _bytes_per_character(blocks: Blocks) -> float:
    sample = "".join(
        string[:1024]
        for block in blocks
        if isinstance(block, Strings)
        for string in block.strings[:: -(-len(block.strings) // _SAMPLES)]
    )
    return (len(sample.encode()) + 1) / (len(sample) + 1)


def sizes_for_calls(max_bytes: int, preferred_size: int, may_grow: bool) -> set[int]:
    """The sizes of chunk that a `Planner` can choose for up to `max_bytes` of text."""
    most = int((max_bytes + 1) * (_USUAL_GROWTH * _RETRY_MARGIN if may_grow else 1))
    sizes = {size_to_hold(most >> bits) for bits in range(most.bit_length() + 1)}
    return sizes | {min(size_for(max_bytes // 2), preferred_size)}


def size_for(length: int) -> int:
    return next((size for size in CHUNK_SIZES if size > length), CHUNK_SIZES[-1])


def size_to_hold(length: int) -> int:
    return min(size_for(length), max(1 << length.bit_length(), _LONG_TEXT))
