"""Running many texts through the tokenizer's pipeline, a chunk at a time on every core.

A chunk is one row of bytes with texts end to end, so no work is spent on padding each text. Chunks
have a few fixed sizes, so that only a few programs are compiled. Each thread takes a chunk from the
`Planner`, runs it on the device, and copies its tokens back.
"""

import collections
import contextlib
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
from numpy.typing import DTypeLike

from jaxops import _fork, _jax_compat
from jaxops.batching.padding import round_up
from jaxops.text.core.arrays import schedule_for
from jaxops.text.core.native import with_whole_loops
from jaxops.text.core.scans import compact, positions_of
from jaxops.text.core.stream import GAP, NO_TOKEN, SEPARATOR
from jaxops.text.host.programs import Programs, tables_on
from jaxops.text.stages.pipeline import Pipeline

# Each size is one compiled program. The large ones are for accelerators, and the last is the limit.
CHUNK_SIZES = tuple(1 << bits for bits in (12, 16, 19, 21, 24, 27))
# Memory follows the size of a chunk, so from here on a long text gets the next power of two.
_LONG_TEXT = 1 << 19
_USUAL_GROWTH = (
    3  # Text that normalizing lengthens more is an outlier, which must not slow the rest.
)
_RETRY_MARGIN = 1.1  # A chunk that overflowed is tried again with this much more than it needed.
# The size for large calls. On a CPU a larger chunk has more repeated words, which are tokenized
# only once, but beyond this size its scratch memory is mapped afresh for every call.
_PREFERRED_SIZE = {"cpu": 1 << 19, "other": 1 << 24}
_MIN_PARALLEL_SIZE = CHUNK_SIZES[1]  # Splitting work into smaller chunks costs more than it saves.
_SAMPLES = 32  # The number of texts that are encoded to estimate the size of all of them.
# A chunk has far fewer tokens than bytes, so an accelerator's results come in slices of this many
# entries, and the host fetches only those in use.
_SLICE_ENTRIES = 1 << 21
_ACCELERATOR_THREADS = 4  # They prepare the next chunks and fetch results while the device runs.
_HUGE_PAGE = 1 << 21

HostFields = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """The tokens of many texts, with one part for each chunk. Joining the parts would cost a copy.

    Part `p` has the texts from `firsts[p]` on. Text `i` has `lengths[i]` tokens, from `starts[i]`
    on in its part. In the result of `tokenize_texts`, one unused entry follows each text.
    """

    parts: list[HostFields]
    firsts: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def by_part(self, texts: np.ndarray) -> Iterator[tuple[HostFields, slice]]:
        """Each part that has any of `texts`, which are sorted indices, with its slice of them."""
        bounds = [*texts.searchsorted(self.firsts).tolist(), len(texts)]
        for part, first, stop in zip(self.parts, bounds, bounds[1:], strict=False):
            if first < stop:
                yield part, slice(first, stop)


def tokenize_texts(
    pipeline: Pipeline,
    texts: list[str] | list[bytes],
    device: jax.Device,
    batch_size: int | None,
    usual_bytes: int = 0,
    **options: bool,
) -> Tokenized:
    """Tokenize one or more strings, or texts of valid UTF-8. No special tokens are added.

    Args:
        batch_size: the most texts in a chunk.
        usual_bytes: choose the size of chunk as for a call of at least this many bytes.
        options: `split_special_tokens` and `offsets`, for `Pipeline.run`.
    """
    _fork.check_backend("tokenize")
    platform = _platform_of(device)
    # XLA runs each call on about one core.
    workers = core_count() if platform == "cpu" else _ACCELERATOR_THREADS
    preferred_size = _PREFERRED_SIZE[platform]
    planner = Planner(texts, preferred_size, batch_size, workers, usual_bytes, pipeline.may_grow)
    tables, programs = tables_on(device, pipeline), _program(platform)
    parts: dict[int, HostFields] = {}
    starts, stops = np.zeros((2, len(texts)), np.int64)

    def collect(chunk: Chunk, fields: dict[str, list[jax.Array]], sizes: jax.Array) -> None:
        count, overflow = np.asarray(sizes).tolist()
        if overflow:
            return planner.retry(chunk, overflow)
        planner.finish(chunk)
        part = {name: _fetch(slices, count) for name, slices in fields.items()}
        parts[chunk.first], separators = part, np.flatnonzero(part["ids"] == NO_TOKEN)
        starts[chunk.first + 1 : chunk.stop] = separators[:-1] + 1
        stops[chunk.first : chunk.stop] = separators

    def work() -> None:
        try:
            with _own_settings(device):
                while chunk := planner.take():
                    program = programs.get(tables, chunk.data.size, platform=platform, **options)
                    collect(chunk, *program(tables.arrays, chunk.data))
        except BaseException:
            planner.cancel()
            raise

    run_in_threads([work] * planner.workers)
    firsts = sorted(parts)
    return Tokenized([parts[first] for first in firsts], np.array(firsts), starts, stops - starts)


def prepare_programs(
    pipeline: Pipeline, device: jax.Device, max_bytes: int, **options: bool
) -> None:
    """Make the programs that `tokenize_texts` can need for up to `max_bytes` of text."""
    platform = _platform_of(device)
    tables, programs = tables_on(device, pipeline), _program(platform)
    growth = _USUAL_GROWTH * _RETRY_MARGIN if pipeline.may_grow else 1
    most = int((max_bytes + 1) * growth)
    sizes = {_size_to_hold(most >> bits) for bits in range(most.bit_length() + 1)}
    sizes.add(min(_size_for(max_bytes // 2), _PREFERRED_SIZE[platform]))  # As `Planner` chooses.

    def prepare(size: int) -> None:
        with _own_settings(device):
            program = programs.get(tables, size, platform=platform, **options)
            if size <= _PREFERRED_SIZE[platform]:  # A first run is slower: a GPU loads the kernels.
                jax.block_until_ready(program(tables.arrays, np.full(size, GAP, np.uint8)))

    run_in_threads([functools.partial(prepare, size) for size in sorted(sizes, reverse=True)])


@contextlib.contextmanager
def _own_settings(device: jax.Device) -> Iterator[None]:
    """Undo the caller's settings, so that one program serves every call and every thread."""
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    with (
        jax.set_mesh(None) if has_mesh else contextlib.nullcontext(),
        jax.enable_x64(False),
        jax.disable_jit(False),
        jax.default_device(device),
    ):
        yield


class Chunk(NamedTuple):
    """The texts from `first` to `stop`, each followed by `SEPARATOR`, and padded with `GAP`."""

    first: int
    stop: int
    data: np.ndarray


class Planner:
    """Hands out chunks to threads. It encodes strings only when a chunk needs them.

    Normalizing can lengthen text. If it `may_grow`, chunks leave some room for that. When a chunk
    overflows all the same, its texts are handed out again, and later chunks leave more room.

    Attributes:
        size: of a chunk, unless a single text needs a larger one.
        workers: how many threads have work, at most as many as were offered.
    """

    def __init__(
        self,
        texts: list[str] | list[bytes],
        preferred_size: int,
        batch_size: int | None,
        workers: int,
        usual_bytes: int,
        may_grow: bool,
    ) -> None:
        self.texts: list[Any] = list(texts)  # Strings are replaced by their bytes, in order.
        self.encode: Callable[[Any], bytes] = str.encode if isinstance(texts[0], str) else bytes
        self.encoded = 0  # How many texts have been encoded. `offsets` is known up to here.
        self.characters = _text_offsets(texts)
        self.offsets = np.zeros_like(self.characters)  # Like `characters`, but in bytes.
        # The ranges of texts that are left, each with how much it is known to grow.
        self.pending = collections.deque([(0, len(texts), 1.0)])
        self.growth = 1.02 if may_grow else 1.0
        self.lock = threading.Lock()

        sample = [text[:1024] for text in self.texts[:: -(-len(texts) // _SAMPLES)]]
        sample_bytes = sum(map(len, map(self.encode, sample)))
        self.bytes_per_character = (sample_bytes + 1) / (sum(map(len, sample)) + 1)
        total = int(int(self.characters[-1]) * self.bytes_per_character)
        self.batch_size = min(batch_size or len(texts), len(texts))
        if batch_size:
            self.size = _size_to_hold(total * self.batch_size // len(texts))
        else:  # Several small chunks beat one that is mostly empty, and they can run in parallel.
            usual_bytes = max(total, usual_bytes)
            self.size = min(_size_for(usual_bytes // 2), preferred_size)
            if self.size > _MIN_PARALLEL_SIZE and 4 * usual_bytes < self.size * workers:
                self.size = CHUNK_SIZES[CHUNK_SIZES.index(self.size) - 1]
        count = max(math.ceil(total * self.growth / self.size), -(-len(texts) // self.batch_size))
        self.workers = min(workers, count)
        # The bytes of text per chunk that give all workers equal work, so that they end together.
        self.fill = math.inf if batch_size else 1.03 * total / round_up(count, self.workers)

    def take(self) -> Chunk | None:
        """The next chunk, with as many texts as fit, or None if no text is left."""
        with self.lock:
            if not self.pending:
                return None
            first, stop, known_growth = self.pending.popleft()
            growth = max(self.growth, known_growth)
            self._encode_until(first + 1)
            first_size = int(self.offsets[first + 1] - self.offsets[first])
            if first_size * known_growth >= CHUNK_SIZES[-1]:
                raise ValueError(
                    f"text {first} has {first_size - 1} bytes; the limit is {CHUNK_SIZES[-1] - 2}, "
                    "before normalizing and after. Split it into documents."
                )
            size = max(self.size, _size_to_hold(int(first_size * growth)))
            room = size / growth
            if size == self.size and self.workers > 1:
                room = min(room, self.fill)
            limit = self.offsets[first] + room
            while self.encoded < stop and (missing := limit - self.offsets[self.encoded]) > 0:
                wanted = self.characters[self.encoded] + math.ceil(
                    missing / self.bytes_per_character
                )
                self._encode_until(int(self.characters.searchsorted(wanted)))
            fits = int(self.offsets[: self.encoded + 1].searchsorted(math.ceil(limit))) - 1
            end = min(max(fits, first + 1), stop, first + self.batch_size)
            if end < stop:
                self.pending.appendleft((end, stop, known_growth))
        gaps = bytes([GAP]) * (size - int(self.offsets[end] - self.offsets[first]))
        data = bytes([SEPARATOR]).join([*self.texts[first:end], gaps])
        return Chunk(first, end, np.frombuffer(data, np.uint8))

    def finish(self, chunk: Chunk) -> None:
        """Free the chunk's texts, so that the next ones reuse their memory."""
        self.texts[chunk.first : chunk.stop] = [b""] * (chunk.stop - chunk.first)

    def retry(self, chunk: Chunk, overflow: int) -> None:
        """Queue a chunk's texts again, since `overflow` bytes did not fit after normalizing."""
        with self.lock:
            size = self.offsets[chunk.stop] - self.offsets[chunk.first]
            growth = _RETRY_MARGIN * (chunk.data.size + overflow) / size
            self.pending.appendleft((chunk.first, chunk.stop, growth))
            self.growth = max(self.growth, min(growth, _USUAL_GROWTH))

    def cancel(self) -> None:
        with self.lock:
            self.pending.clear()

    def _encode_until(self, stop: int) -> None:
        first, stop = self.encoded, min(stop, len(self.texts))
        if first < stop:
            self.texts[first:stop] = encoded = list(map(self.encode, self.texts[first:stop]))
            self.offsets[first : stop + 1] = self.offsets[first] + _text_offsets(encoded)
            self.encoded = stop


def _text_offsets(texts: Sequence[str | bytes]) -> np.ndarray:
    """`int64[texts + 1]`: where each text begins and the last ends, with a separator after each."""
    offsets = np.zeros(len(texts) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1, out=offsets[1:])
    return offsets


def _size_for(length: int) -> int:
    return next((size for size in CHUNK_SIZES if size > length), CHUNK_SIZES[-1])


def _size_to_hold(length: int) -> int:
    return min(_size_for(length), max(1 << length.bit_length(), _LONG_TEXT))


def _tokenize_chunk(
    pipeline: Pipeline, chunk: jax.Array, platform: str, split_special_tokens: bool, offsets: bool
) -> tuple[dict[str, list[jax.Array]], jax.Array]:
    """Tokenize `uint8[size]` on the device.

    Returns the fields, each as slices of `int32[size]` that starts with an entry for every token
    and separator; and `int32[2]`, the number of those entries and of the bytes that did not fit.
    """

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
        parts = 1 if platform == "cpu" else max(chunk.size // _SLICE_ENTRIES, 1)
        slices = {name: jnp.split(field, parts) for name, field in fields.items()}
        return slices, jnp.stack([count, stream.overflow[0]])

    with schedule_for(platform):
        return with_whole_loops(run)


def _fetch(slices: list[jax.Array], count: int) -> np.ndarray:
    """A copy of the first `count` entries of a field."""
    size, field = slices[0].size, empty_on_huge_pages((count,), slices[0].dtype)
    used = slices[: -(-count // size)]
    for each in used[1:]:  # The loop below waits for the first while these are copied.
        each.copy_to_host_async()
    for index, each in enumerate(used):
        field[index * size : (index + 1) * size] = np.asarray(each)[: count - index * size]
    return field


@functools.cache
def _program(platform: str) -> Programs:
    # Every core is busy with a chunk of its own, so spreading one op over them only adds waiting.
    return Programs(_tokenize_chunk, _jax_compat.single_core_options if platform == "cpu" else dict)


def _platform_of(device: jax.Device) -> str:
    return "cpu" if device.platform == "cpu" else "other"


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Cached, since starting a thread takes as long as a small call. A fork gets a new pool."""
    return ThreadPoolExecutor(max(core_count(), 2), "jaxops.text")


def run_in_threads(tasks: Sequence[Callable[[], object]]) -> None:
    """Run tasks in parallel. This thread runs the first, then any that the pool has not begun."""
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


def empty_on_huge_pages(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`np.empty`, aligned to huge pages if it is large: page faults then take a tenth as long."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE // 2:  # Over half of the page would be wasted.
        return np.empty(shape, dtype)
    # NumPy asks for huge pages from 4 MiB on, and gets them wherever a whole one fits.
    memory = np.empty(size + -size % _HUGE_PAGE + _HUGE_PAGE, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    return memory[start : start + size].view(dtype).reshape(shape)
