"""Tokenizing many texts from the host, a chunk at a time on every core."""

import collections
import dataclasses
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _jax_compat
from jaxops.batching.padding import round_up
from jaxops.text.core.arrays import schedule_for
from jaxops.text.core.native import with_whole_loops
from jaxops.text.core.scans import compact, positions_of
from jaxops.text.core.stream import GAP, NO_TOKEN, SEPARATOR
from jaxops.text.stages.pipeline import Pipeline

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


# On a CPU a larger chunk repeats more pieces, until its scratch memory is fresh pages each time.
_USUAL_SIZE = {"cpu": 1 << 19, "other": 1 << 24}
# A chunk has far fewer tokens than bytes, so an accelerator's results come in slices of this many
# entries, and the host fetches only those in use.
_SLICE = 1 << 21
_FEEDERS = 4  # Threads that pack an accelerator's next chunks and unpack its last.

HostFields = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """The tokens of many texts, in parts that are never joined, to spare a copy.

    Part `p` has the texts from `firsts[p]` on. In it, text `i` has `lengths[i]` tokens from
    `starts[i]` on. As they come from `tokenize_texts`, one spare entry follows each text.
    """

    parts: list[HostFields]
    firsts: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def by_part(self, texts: np.ndarray) -> Iterator[tuple[HostFields, slice]]:
        """Each part, with the stretch of the ascending `texts` that is in it, if there is any."""
        bounds = [*texts.searchsorted(self.firsts).tolist(), len(texts)]
        for part, first, stop in zip(self.parts, bounds, bounds[1:], strict=False):
            if first < stop:
                yield part, slice(first, stop)


def _tokenize_chunk(
    pipeline: Pipeline, chunk: jax.Array, platform: str, split_special_tokens: bool, offsets: bool
) -> tuple[dict[str, list[jax.Array]], jax.Array]:
    """The fields of each token and separator; their number, and the bytes that did not fit."""

    def run() -> tuple[dict[str, list[jax.Array]], jax.Array]:
        stream, fields_at = pipeline.run(
            chunk[None], chunk.size, split_special_tokens=split_special_tokens, offsets=offsets
        )
        kept = (stream.tokens != NO_TOKEN) | (stream.data == SEPARATOR)
        if offsets:
            positions, count = positions_of(kept)
            fields = fields_at(positions[: chunk.size])
        else:
            ids, count = compact(stream.tokens, kept)
            fields = {"ids": ids}
        parts = 1 if platform == "cpu" else max(chunk.size // _SLICE, 1)
        slices = {name: jnp.split(field, parts) for name, field in fields.items()}
        return slices, jnp.stack([count, stream.overflow[0]])

    with schedule_for(platform):
        return with_whole_loops(run)


def _fetch(slices: list[jax.Array], count: int) -> np.ndarray:
    """A copy of the first `count` entries of a field."""
    size, field = slices[0].size, empty((count,), slices[0].dtype)
    used = slices[: -(-count // size)]
    for each in used[1:]:  # The first is asked for at once.
        each.copy_to_host_async()
    for index, each in enumerate(used):
        field[index * size : (index + 1) * size] = np.asarray(each)[: count - index * size]
    return field


@functools.cache
def _program(platform: str) -> Callable[..., Any]:
    # Each core has a chunk of its own, so an op that is spread over all of them only waits.
    options = _jax_compat.single_core_options() if platform == "cpu" else {}
    static = "platform", "split_special_tokens", "offsets"
    return jax.jit(_tokenize_chunk, static_argnames=static, compiler_options=options)


def _platform_of(device: Any) -> str:
    return "cpu" if device.platform == "cpu" else "other"


def _on_device(pipeline: Pipeline, device: Any) -> Pipeline:
    table = jax.tree.leaves(pipeline)[0]
    if isinstance(table, jax.core.Tracer):
        raise TypeError("tokenize takes Python strings on the host; inside jit, use encode")
    is_there = isinstance(table, jax.Array) and table.devices() == {device}
    return pipeline if is_there else jax.device_put(pipeline, device)


def tokenize_texts(
    pipeline: Pipeline,
    texts: list[str] | list[bytes],
    device: Any,
    batch_size: int | None,
    like: int = 0,
    **options: bool,
) -> Tokenized:
    """Tokenize one or more strings, or texts of valid UTF-8, without special tokens.

    `like` is the size of other calls, whose compiled program a smaller one should use too.
    """
    platform = _platform_of(device)
    # XLA runs each call on about one core.
    workers = core_count() if platform == "cpu" else _FEEDERS
    planner = Planner(texts, _USUAL_SIZE[platform], batch_size, workers, like, pipeline.may_grow)
    pipeline, program = _on_device(pipeline, device), _program(platform)
    parts: dict[int, HostFields] = {}
    starts, stops = np.zeros((2, len(texts)), np.int64)

    def keep(chunk: Chunk, fields: dict[str, list[jax.Array]], sizes: jax.Array) -> None:
        count, overflow = np.asarray(sizes).tolist()
        if overflow:
            return planner.give_back(chunk, overflow)
        planner.finish(chunk)
        part = {name: _fetch(slices, count) for name, slices in fields.items()}
        parts[chunk.first], separators = part, np.flatnonzero(part["ids"] == NO_TOKEN)
        starts[chunk.first + 1 : chunk.stop] = separators[:-1] + 1
        stops[chunk.first : chunk.stop] = separators

    def work() -> None:
        try:
            with jax.enable_x64(False), jax.disable_jit(False), jax.default_device(device):
                while chunk := planner.take():
                    keep(chunk, *program(pipeline, chunk.data, platform, **options))
        except BaseException:
            planner.cancel()
            raise

    side_by_side([work] * planner.workers)
    firsts = sorted(parts)
    return Tokenized([parts[first] for first in firsts], np.array(firsts), starts, stops - starts)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Kept, since starting a thread takes as long as a small call. A forked process has its own."""
    return ThreadPoolExecutor(max(core_count(), 2), "jaxops.text")


def side_by_side(tasks: Sequence[Callable[[], object]]) -> None:
    """Run every task, the first in this thread, and also those that no other has got to by then."""
    first, *others = tasks
    if not others:
        first()
        return
    try:
        futures = [_pool(os.getpid()).submit(task) for task in others]
    except RuntimeError:  # The interpreter is shutting down, and starts no more work.
        for task in tasks:
            task()
        return
    try:
        first()
        for task, future in zip(others, futures, strict=True):
            if future.cancel():
                task()
            else:
                future.result()
    finally:
        wait([future for future in futures if not future.cancel()])


_HUGE_PAGE = 1 << 21


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, on huge pages where that pays: their faults take a tenth of the time."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE // 2:  # At most half of the memory goes unused.
        return np.empty(shape, dtype)
    # NumPy asks for huge pages from 4 MiB on, and gets them wherever a whole one fits.
    memory = np.empty(size + -size % _HUGE_PAGE + _HUGE_PAGE, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    return memory[start : start + size].view(dtype).reshape(shape)
