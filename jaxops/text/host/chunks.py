"""Running many texts through the tokenizer's pipeline, a chunk at a time on every core.

Each thread takes a chunk from the `Planner`, runs it on the device, and copies its tokens back.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxops import _fork, _jax_compat
from jaxops.text.host import planner
from jaxops.text.host.chunk_programs import (
    MAX_UNCHECKED_SIZE,
    Report,
    Request,
    Slices,
    input_shapes,
    tokenize_chunk,
    tokenize_chunk_with_cache,
)
from jaxops.text.host.collector import Collector, Part, Tokenized
from jaxops.text.host.planner import Chunk, Planner
from jaxops.text.host.programs import Programs, own_settings, tables_on
from jaxops.text.host.texts import Blocks, are_utf8, bytes_of, from_bytes, is_utf8, size_of
from jaxops.text.host.threads import core_count, run_in_threads
from jaxops.text.stages.pipeline import Pipeline
from jaxops.text.stages.word_cache import WordCache

_ACCELERATOR_THREADS = 4  # They prepare the next chunks and fetch results while the device runs.
# The chunks that use a word cache. A smaller one has too few repeats, and for a larger one the
# cache would take too much memory.
_CACHED_SIZES = range(1 << 19, (1 << 22) + 1)
_ALIGNMENT = 64  # A CPU reads an array in place if its address is a multiple of this.


def tokenize_texts(
    pipeline: Pipeline,
    blocks: Blocks,
    device: jax.Device,
    batch_size: int | None,
    *,
    split_special_tokens: bool,
    offsets: bool,
    spacing: int = 0,
    usual_bytes: int = 0,
    fetch: bool = True,
) -> Tokenized:
    """Tokenize texts, with no special tokens. If there is none, the result has one empty text.

    Args:
        batch_size: the most texts in a chunk.
        split_special_tokens, offsets: as for `Pipeline.run`.
        spacing: the unused entries around each text's tokens. Rows with that many special tokens
            then need no copy.
        usual_bytes: choose the size of chunk as for a call of at least this many bytes.
        fetch: whether to copy the tokens to the host.
    """
    _fork.check_backend("tokenize")
    blocks, platform = blocks or [from_bytes([b""])], platform_of(device)
    # XLA runs each call on about one core.
    workers = core_count() if platform == "cpu" else _ACCELERATOR_THREADS
    preferred_size = planner.PREFERRED_SIZE[platform]
    plan = Planner(blocks, preferred_size, batch_size, workers, usual_bytes, pipeline.may_grow)
    collector = Collector(sum(map(len, blocks)), plan.total, spacing, fetch)

    def without_invalid(chunk: Chunk) -> Chunk:
        texts = [row.tobytes() for block in chunk.blocks for row in block]
        for index in [index for index, text in enumerate(texts) if not is_utf8(text)]:
            texts[index], collector.valid[chunk.first + index] = b"", False
        return chunk._replace(blocks=[from_bytes(texts)])

    def process(runner: _Runner, chunk: Chunk) -> None:
        if chunk.size <= MAX_UNCHECKED_SIZE and not all(map(are_utf8, chunk.blocks)):
            chunk = without_invalid(chunk)
        fields, report, ends = runner.run(chunk, spacing)
        if report.is_invalid:
            chunk = without_invalid(chunk)
            fields, report, ends = runner.run(chunk, spacing)
        if report.overflow:
            plan.retry(chunk, report.overflow)
        else:
            collector.add(chunk.first, Part(fields, report.entries, ends, chunk.used_size))

    def work() -> None:
        try:
            with _Runner(pipeline, device, split_special_tokens, offsets).open() as runner:
                while chunk := plan.take():
                    process(runner, chunk)
        except BaseException:
            plan.cancel()
            raise

    run_in_threads([work] * plan.workers)
    return collector.result()


def prepare_programs(
    pipeline: Pipeline, device: jax.Device, max_bytes: int, **options: bool
) -> None:
    """Make the programs that `tokenize_texts` can need for up to `max_bytes` of text."""
    preferred_size = planner.PREFERRED_SIZE[platform_of(device)]

    def prepare(size: int, may_cache: bool) -> None:
        with _Runner(pipeline, device, **options).open() as runner:
            runner.may_cache &= may_cache
            runner.program(size)
            if size <= preferred_size:  # A first run is slower: a GPU loads the kernels.
                runner.run(Chunk(0, [from_bytes([b""])], size))

    sizes = sorted(planner.sizes_for_calls(max_bytes, preferred_size, pipeline.may_grow))
    # A chunk that defeats the word cache needs the program without it.
    cases = [(size, False) for size in sizes] + [
        (size, True) for size in sizes if size in _CACHED_SIZES
    ]
    run_in_threads([functools.partial(prepare, *case) for case in reversed(cases)])


class _Runner:
    """Runs the chunks of one thread in one call. On a CPU they share a word cache."""

    def __init__(
        self, pipeline: Pipeline, device: jax.Device, split_special_tokens: bool, offsets: bool
    ) -> None:
        self._tables, self._platform = tables_on(device, pipeline), platform_of(device)
        self._split_special_tokens, self._offsets = split_special_tokens, offsets
        self.may_cache = self._platform == "cpu" and pipeline.gains_from_word_cache and not offsets
        self._caches: dict[int, WordCache] = {}  # By size of chunk.

    @contextlib.contextmanager
    def open(self) -> Iterator["_Runner"]:
        """Afterwards, the memory of its cache is left for a later call."""
        with own_settings(self._tables.device):
            yield self
        spare = _spare_caches(self._tables.device)
        if (cache := self._caches.get(_CACHED_SIZES.start)) and len(spare) < core_count():
            spare.append(cache)

    def program(self, size: int) -> jax.stages.Compiled:
        options: dict[str, Any] = {"split_special_tokens": self._split_special_tokens}
        if self._uses_cache(size):
            return _programs_with_cache().get(self._tables, size, **options)
        options |= {"platform": self._platform, "offsets": self._offsets}
        return _programs(self._platform).get(self._tables, size, **options)

    def run(self, chunk: Chunk, spacing: int = 0) -> tuple[Slices, Report, np.ndarray]:
        """The chunk's fields, its report, and int32[texts]: where each text's tokens end."""
        count, size, program = chunk.text_count, chunk.size, self.program(chunk.size)
        inputs = _inputs(chunk, Request(count, spacing, int(size not in self._caches)))
        if self._uses_cache(size):
            cache = self._caches.pop(size, None) or _any_cache(self._tables.device, size)
            fields, packed, self._caches[size] = program(self._tables.arrays, *inputs, cache)
        else:
            fields, packed = program(self._tables.arrays, *inputs)
        values, header = np.asarray(packed), len(Report._fields)
        report = Report(*values[:header].tolist())
        if report.cache_failed:  # Text with one huge word is likely to have more.
            self.may_cache = False
            return self.run(chunk, spacing)
        return fields, report, values[header : header + count]

    def _uses_cache(self, size: int) -> bool:
        return self.may_cache and size in _CACHED_SIZES


def _inputs(chunk: Chunk, request: Request[int]) -> tuple[np.ndarray, np.ndarray]:
    """The arguments `data` and `request` of a chunk's program."""
    packed = _aligned(4 * (len(request) + planner.max_texts(chunk.size))).view(np.int32)
    packed[: len(request)] = request
    first = chunk.blocks[0]
    data = first.values[first.row_splits[0] :][: chunk.size]
    needs_copy = len(chunk.blocks) > 1 or len(data) < chunk.size
    data = _aligned(chunk.size) if needs_copy else data
    row, at = len(request), 0
    for block in chunk.blocks:
        splits, size = block.row_splits, size_of(block)
        packed[row : row + len(block)] = splits[1:] - (int(splits[0]) - at)
        if needs_copy:
            data[at : at + size] = bytes_of(block)
        row, at = row + len(block), at + size
    return data, packed


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


@functools.cache
def _spare_caches(device: jax.Device) -> list[WordCache]:
    """The memory of earlier calls' caches. Mapping it afresh would take as long as a chunk does."""
    return []


_jax_compat.clear_with_jax_caches(_spare_caches)


def _any_cache(device: jax.Device, size: int) -> WordCache:
    """A cache for chunks of `size` bytes. It must be told to forget what it holds."""
    if size == _CACHED_SIZES.start:
        with contextlib.suppress(IndexError):
            return _spare_caches(device).pop()
    return jax.device_put(WordCache.blank(size), device, may_alias=False)


@functools.cache
def _programs(platform: str) -> Programs:
    # Every core is busy with a chunk of its own, so spreading one op over them only adds waiting.
    options = _jax_compat.single_core_options if platform == "cpu" else dict
    return Programs(tokenize_chunk, input_shapes, options)


@functools.cache
def _programs_with_cache() -> Programs:
    def shapes(size: int) -> tuple:
        return *input_shapes(size), WordCache.blank(size)

    return Programs(tokenize_chunk_with_cache, shapes, _jax_compat.single_core_options, donated=2)


def platform_of(device: jax.Device) -> str:
    return "cpu" if device.platform == "cpu" else "other"
