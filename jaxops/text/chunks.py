"""Tokenizing many Python strings: end to end in chunks of a few fixed sizes, on every core."""

import collections
import dataclasses
import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxops.text.core.arrays import schedule_for
from jaxops.text.core.scans import positions_of
from jaxops.text.core.stream import GAP, NO_TOKEN, SEPARATOR
from jaxops.text.pipeline import Pipeline

# Each is one compiled program. The large ones are for accelerators and for long documents.
CHUNK_SIZES = tuple(1 << bits for bits in (12, 15, 18, 21, 24, 27))
_USUAL_SIZE = {"cpu": 1 << 18, "other": 1 << 24}


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """The tokens of many texts. Text `i` has `fields[name][starts[i] : starts[i] + lengths[i]]`."""

    fields: dict[str, np.ndarray]
    starts: np.ndarray
    lengths: np.ndarray


@functools.partial(jax.jit, static_argnames=("platform", "split_special_tokens", "offsets"))
def _tokenize_chunk(
    pipeline: Pipeline, chunk: jax.Array, platform: str, split_special_tokens: bool, offsets: bool
) -> tuple[dict[str, jax.Array], jax.Array, jax.Array]:
    """The fields of each token and separator, their number, and the bytes that did not fit."""
    with schedule_for(platform):
        stream, fields = pipeline.run(
            chunk[None], chunk.size, split_special_tokens=split_special_tokens, offsets=offsets
        )
        positions, count = positions_of((stream.tokens != NO_TOKEN) | (stream.data == SEPARATOR))
        return fields(positions[: chunk.size]), count, stream.overflow[0]


class _Planner:
    """Hands out runs of texts, each with the size of a chunk that should hold it.

    Normalizing can lengthen text. Chunks leave room for that, and more of it once one has proved
    too full, whose texts are then handed out again.
    """

    def __init__(self, texts: list[bytes], usual_size: int, batch_size: int | None) -> None:
        sizes = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
        self.offsets = np.concatenate([[0], sizes.cumsum()])
        self.batch_size = batch_size or len(texts)
        wanted = int(self.offsets[-1]) * self.batch_size // max(len(texts), 1)
        # Several small chunks beat one that is mostly empty, and they can run side by side.
        fitting = _size_for(min(wanted if batch_size else wanted // 2, CHUNK_SIZES[-1] - 1))
        self.usual_size = fitting if batch_size else min(fitting, usual_size)
        self.pending = collections.deque([(0, len(texts), 1.0)] if texts else [])
        self.growth = 1.02
        self.lock = threading.Lock()

    def take(self) -> tuple[int, int, int] | None:
        with self.lock:
            if not self.pending:
                return None
            first, stop, own_growth = self.pending.popleft()
            growth = max(self.growth, own_growth)
            own = int(self.offsets[first + 1] - self.offsets[first])
            if own * own_growth >= CHUNK_SIZES[-1]:
                raise ValueError(
                    f"text {first} has {own - 1} bytes; the limit is {CHUNK_SIZES[-1] - 2}, "
                    "before normalizing and after. Split it into documents."
                )
            size = max(self.usual_size, _size_for(min(int(own * growth), CHUNK_SIZES[-1] - 1)))
            fits = np.searchsorted(self.offsets, self.offsets[first] + size / growth) - 1
            end = int(np.clip(fits, first + 1, min(stop, first + self.batch_size)))
            if end < stop:
                self.pending.appendleft((end, stop, own_growth))
            return first, end, size

    def give_back(self, first: int, stop: int, needed: int) -> None:
        with self.lock:
            growth = 1.1 * needed / (self.offsets[stop] - self.offsets[first])
            self.pending.appendleft((first, stop, growth))
            self.growth = max(self.growth, min(growth, 3))  # One odd text must not slow the rest.

    def cancel(self) -> None:
        with self.lock:
            self.pending.clear()


def _size_for(length: int) -> int:
    return next(size for size in CHUNK_SIZES if size > length)


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_device(pipeline: Pipeline, device: Any) -> Pipeline:
    table = jax.tree.leaves(pipeline)[0]
    if isinstance(table, jax.core.Tracer):
        raise TypeError("tokenize takes Python strings on the host; inside jit, use encode")
    is_there = isinstance(table, jax.Array) and table.devices() == {device}
    return pipeline if is_there else jax.device_put(pipeline, device)


def tokenize_texts(
    pipeline: Pipeline, texts: list[bytes], device: Any, batch_size: int | None, **options: bool
) -> Tokenized:
    """Tokenize valid UTF-8 `texts` on `device`, without special tokens."""
    platform = "cpu" if device.platform == "cpu" else "other"
    planner = _Planner(texts, _USUAL_SIZE[platform], batch_size)
    pipeline = _on_device(pipeline, device)
    results: dict[int, tuple[dict[str, np.ndarray], np.ndarray]] = {}

    def work() -> None:
        with jax.enable_x64(False), jax.disable_jit(False):
            while run := planner.take():
                first, stop, size = run
                text = bytes([SEPARATOR]).join([*texts[first:stop], b""]).ljust(size, bytes([GAP]))
                chunk = jax.device_put(np.frombuffer(text, np.uint8), device)
                fields, count, overflow = _tokenize_chunk(pipeline, chunk, platform, **options)
                if overflow := int(overflow):
                    planner.give_back(first, stop, size + overflow)
                else:
                    results[first] = _without_separators(fields, int(count))

    # XLA runs each call on about one core. An accelerator needs only its next chunk made ready.
    chunks = -(-int(planner.offsets[-1]) // planner.usual_size)
    workers = min(chunks, _core_count() if platform == "cpu" else 2)
    if workers <= 1:
        work()
    else:
        with ThreadPoolExecutor(workers) as pool:
            try:
                for future in [pool.submit(work) for _ in range(workers)]:
                    future.result()
            finally:
                planner.cancel()

    parts, part_lengths = zip(*(results[first] for first in sorted(results)), strict=True)
    fields = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    lengths = np.concatenate(part_lengths)
    return Tokenized(fields, lengths.cumsum() - lengths, lengths)


def _without_separators(
    fields: dict[str, jax.Array], count: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The fields of a chunk's tokens, and how many tokens each of its texts has."""
    is_token = np.asarray(fields["ids"])[:count] != NO_TOKEN
    lengths = np.diff(np.flatnonzero(~is_token), prepend=-1) - 1
    return {name: np.asarray(values)[:count][is_token] for name, values in fields.items()}, lengths
