"""Tokenizing batches on every device, while the caller's thread reads and writes."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from jaxops import text
from jaxops.batching import Ragged
from jaxops.corpus.inputs import Batch
from jaxops.text.host.chunks import Tokenized, tokenize_texts
from jaxops.text.host.threads import core_count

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
    """Text that fills two chunks a core, or two on an accelerator. Memory grows with it."""
    return 1_000_000 * (min(max(core_count(), 4), 32) if device.platform == "cpu" else 32)


def _tokenizing_on(
    tokenizer: text.Tokenizer, device: jax.Device, split_special_tokens: bool
) -> Callable[[list[bytes], int], Tokenized]:
    """From texts and the size of a usual batch to tokens. All such calls share their programs."""
    pipeline = jax.device_put(tokenizer._pipeline, device)
    options = {"split_special_tokens": bool(split_special_tokens), "offsets": False}
    return lambda texts, like: tokenize_texts(pipeline, texts, device, None, like, **options)


def start_compiling(
    tokenizer: text.Tokenizer, device: jax.Device, split_special_tokens: bool
) -> Future[Tokenized]:
    """Compile for full batches while the caller does something else. An error will come again."""
    pool = ThreadPoolExecutor(1, "jaxops.corpus")
    tokenize = _tokenizing_on(tokenizer, device, split_special_tokens)
    future = pool.submit(tokenize, [b""], batch_bytes(device))
    pool.shutdown(wait=False)
    return future


def encode_batches(
    tokenizer: text.Tokenizer,
    batches: Iterator[Batch],
    devices: list[jax.Device],
    separator_id: int | None,
    split_special_tokens: bool,
) -> Generator[tuple[Batch, Ragged], None, None]:
    """Each batch with its documents' ids, in order. A few batches are in memory at a time."""
    tokenize = {each: _tokenizing_on(tokenizer, each, split_special_tokens) for each in devices}
    turns = {device: threading.Lock() for device in devices}

    def encode(batch: Batch, device: jax.Device, like: int) -> Ragged:
        if not batch.texts:
            return Ragged(np.zeros(0, np.int32), np.zeros(1, np.int64))
        is_large = max(map(len, batch.texts)) > _LARGE_DOCUMENT_BYTES
        with turns[device] if is_large else contextlib.nullcontext():
            tokenized = tokenize[device](batch.texts, like)
        return _documents(tokenized, separator_id)

    workers = _BATCHES_A_DEVICE * len(devices)
    pool = ThreadPoolExecutor(workers, "jaxops.corpus")
    running: collections.deque[tuple[Batch, Future[Ragged]]] = collections.deque()
    usual = 0  # The last batch is small, and must not compile a program of its own.
    try:
        for batch, device in zip(batches, itertools.cycle(devices)):
            running.append((batch, pool.submit(encode, batch, device, usual)))
            usual = usual or sum(map(len, batch.texts))
            if len(running) > workers:
                yield running[0][0], running.popleft()[1].result()
        while running:
            yield running[0][0], running.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _documents(tokenized: Tokenized, separator_id: int | None) -> Ragged:
    """The tokenizer leaves one spare place after each text. The separator takes it, or it goes."""
    ids = np.concatenate([part["ids"] for part in tokenized.parts])
    splits = np.append(0, (tokenized.lengths + 1).cumsum())
    if separator_id is None:
        return Ragged(np.delete(ids, splits[1:] - 1), splits - np.arange(len(splits)))
    ids[splits[1:] - 1] = separator_id
    return Ragged(ids, splits)
