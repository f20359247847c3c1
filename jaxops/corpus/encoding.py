"""Tokenizing batches on every device, while the caller's thread reads and writes."""

import collections
import contextlib
import itertools
import os
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from jaxops import text
from jaxops.batching import Ragged
from jaxops.corpus.inputs import Batch

# While one batch's ids are put together on the host, the other keeps the device at work.
_BATCHES_A_DEVICE = 2
# A larger document needs the tokenizer's 16 MiB chunk and most of a gigabyte, so such batches take
# turns on a device.
_LARGE_DOCUMENT_BYTES = 2_000_000


def choose_devices(devices: Sequence[jax.Device] | None) -> list[jax.Device]:
    if devices is None:
        local = jax.local_devices()
        return local[:1] if local[0].platform == "cpu" else local  # One CPU device has every core.
    chosen = list(devices) if isinstance(devices, Sequence) else []
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(f"devices must be a list from jax.local_devices(), but it is {devices!r}")
    return chosen


def batch_bytes(device: jax.Device) -> int:
    """Enough text for several chunks a core, or two on an accelerator. Memory grows with it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max(cores or 1, 4), 32) << 20 if device.platform == "cpu" else 32_000_000


def encode_batches(
    tokenizer: text.Tokenizer,
    batches: Iterator[Batch],
    devices: list[jax.Device],
    separator_id: int | None,
    split_special_tokens: bool,
) -> Generator[tuple[Batch, Ragged], None, None]:
    """Each batch with its documents' ids, in order. A few batches are in memory at a time."""
    tokenizers = {device: jax.device_put(tokenizer, device) for device in devices}
    turns = {device: threading.Lock() for device in devices}

    def encode(batch: Batch, device: jax.Device) -> Ragged:
        if not batch.texts:
            return Ragged(np.zeros(0, np.int32), np.zeros(1, np.int64))
        with turns[device] if batch.longest > _LARGE_DOCUMENT_BYTES else contextlib.nullcontext():
            ids = text.tokenize_ragged(
                tokenizers[device],
                batch.texts,
                device=device,
                add_special_tokens=False,
                split_special_tokens=split_special_tokens,
            ).ids
        return ids if separator_id is None else _ending_with(ids, separator_id)

    workers = _BATCHES_A_DEVICE * len(devices)
    pool = ThreadPoolExecutor(workers, "jaxops.corpus")
    running: collections.deque[tuple[Batch, Future[Ragged]]] = collections.deque()
    try:
        for batch, device in zip(batches, itertools.cycle(devices)):
            running.append((batch, pool.submit(encode, batch, device)))
            if len(running) > workers:
                yield running[0][0], running.popleft()[1].result()
        while running:
            yield running[0][0], running.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _ending_with(documents: Ragged, token: int) -> Ragged:
    splits = documents.row_splits
    return Ragged(np.insert(documents.values, splits[1:], token), splits + np.arange(len(splits)))
