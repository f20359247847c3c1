"""`tokenize_files`: from files of text to a folder of token shards."""

import collections
import contextlib
import dataclasses
import itertools
import os
import threading
import time
import typing
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm  # type: ignore[import-untyped]

from jaxops import text
from jaxops.batching import Ragged
from jaxops.batching.arguments import check_choice, check_count
from jaxops.corpus.formats import Format, Reading, Unit
from jaxops.corpus.inputs import Batch, find_inputs, read_batches
from jaxops.corpus.storage import SKIPPED, Manifest, dtype_for, part_counts, part_folder
from jaxops.corpus.writer import PartWriter
from jaxops.text.host.chunks import Tokenized, core_count, tokenize_texts
from jaxops.text.tokenizer import check_tokenizer

# A document is tokenized in one piece, and this is the most that fits a 16 MiB chunk with room
# for normalizing. The next size of chunk takes eight times the memory.
MAX_DOCUMENT_BYTES = 16_000_000
SHARD_TOKENS = 100_000_000

_LARGEST_DOCUMENT_BYTES = 128_000_000  # Likewise, for the tokenizer's largest chunk.
_SLOW_TO_HASH_BYTES = 1 << 26  # Such a corpus has full batches, and time to compile for them.


@dataclasses.dataclass(frozen=True)
class Summary:
    """One part of a corpus, once it is complete.

    Attributes:
        documents: in the part.
        tokens: in the part, separators included.
        skipped: how many bad records were left out.
        skipped_file: where they are listed, as JSONL.
        new_tokens: the tokens that this call wrote; fewer than `tokens` if it resumed.
        seconds: how long this call took.
    """

    documents: int
    tokens: int
    skipped: int
    skipped_file: Path
    new_tokens: int
    seconds: float


def tokenize_files(
    tokenizer: text.Tokenizer,
    files: Iterable[str | os.PathLike[str]],
    folder: str | os.PathLike[str],
    *,
    format: Format | None = None,
    field: str = "text",
    unit: Unit = "line",
    separator: str | None = None,
    split_special_tokens: bool = True,
    skip_bad: bool = False,
    max_document_bytes: int = MAX_DOCUMENT_BYTES,
    shard: tuple[int, int] = (0, 1),
    shard_tokens: int = SHARD_TOKENS,
    devices: Sequence[jax.Device] | None = None,
    progress: bool = False,
) -> Summary:
    """Tokenize files of any size into shards that `Corpus` reads. Call it again to resume.

    Args:
        tokenizer: from `text.load_tokenizer`.
        files: text, JSONL or Parquet files, in order. The first two may be gzip or zstd.
        folder: where to write.
        format: that of every file. By default each one's name and first bytes tell.
        field: the JSON field or Parquet column that holds the text.
        unit: what a document is in a text file: a `"line"`, a `"paragraph"` or the `"file"`.
        separator: the token that ends each document: by default the tokenizer's end token, and
            `""` for none. Nothing else is added.
        split_special_tokens: treat text such as `<|endoftext|>` in a document as plain text.
        skip_bad: count and list bad records, where otherwise the first is an error.
        max_document_bytes: a document with more bytes of UTF-8 is a bad record.
        shard: `(i, n)` writes only the `i`th of `n` parts, from 0. Give every process the same
            files and folder.
        shard_tokens: a shard ends with the document that brings it to this many tokens.
        devices: where to tokenize. By default on every local accelerator, or else every core.
        progress: show a bar on standard error.

    Raises:
        ValueError: a record or file is bad, or `folder` was begun with other inputs or settings.
        ImportError: a file needs the `parquet` or the `zstd` extra.
        OSError: a file cannot be read, or the disk is full.
    """
    started = time.perf_counter()
    check_tokenizer(tokenizer)
    reading = _check_reading(format, field, unit, max_document_bytes)
    shard = _check_shard(shard, Path(folder))
    settings = dataclasses.asdict(reading) | {
        "separator_id": (separator_id := _separator_id(tokenizer, separator)),
        "split_special_tokens": bool(split_special_tokens),
        "shard_tokens": check_count("shard_tokens", shard_tokens),
    }
    devices = choose_devices(devices)
    inputs = find_inputs(_check_files(files), shard, reading, format)

    total = sum(len(each.share) for each in inputs)
    if total >= _SLOW_TO_HASH_BYTES:
        start_compiling(tokenizer, devices[0], split_special_tokens)

    def bar(label: str, **options: Any) -> tqdm:
        options |= {"unit": "B", "unit_scale": True, "disable": not progress}
        return tqdm(desc=label, total=total, **options)

    with bar("hashing", leave=False, delay=1) as hashed:
        entries = []
        for each in inputs:
            entries.append(each.describe())
            hashed.update(len(each.share))
    wanted = Manifest(
        tokenizer={"fingerprint": tokenizer.fingerprint, "vocab_size": tokenizer.vocab_size},
        dtype=dtype_for(tokenizer.vocab_size),
        settings=settings,
        inputs=entries,
        resume={"file": 0, "records": 0, "skipped_bytes": 0},
    )

    with closing(PartWriter(part_folder(Path(folder), *shard), wanted)) as writer:
        manifest, earlier_tokens = writer.manifest, writer.manifest.total("tokens")
        if writer.cursor is not None:
            size = batch_bytes(devices[0])
            batches = read_batches(inputs, reading, writer.cursor, size, skip_bad)
            encoded = encode_batches(
                tokenizer, batches, devices, separator_id, split_special_tokens
            )
            try:
                with closing(batches), closing(encoded), bar("tokenizing") as written:
                    for batch, documents in encoded:
                        writer.append(batch, documents)
                        written.update(batch.bytes_read - written.n)
            except ValueError:
                if not manifest.shards:  # Nothing to resume, so do not refuse the corrected run.
                    writer.abandon()
                raise

    return Summary(
        documents=manifest.total("documents"),
        tokens=manifest.total("tokens"),
        skipped=manifest.skipped,
        skipped_file=writer.folder / SKIPPED,
        new_tokens=manifest.total("tokens") - earlier_tokens,
        seconds=time.perf_counter() - started,
    )


def _check_files(files: Any) -> list[str | os.PathLike[str]]:
    if isinstance(files, str | bytes | os.PathLike | Set) or not isinstance(files, Iterable):
        raise TypeError(f"files must be a list of paths, in order, but it is {files!r}")
    if not (listed := list(files)):
        raise ValueError("files is empty. Did a pattern match nothing?")
    return listed


def _check_reading(format: Any, field: Any, unit: Any, max_document_bytes: Any) -> Reading:
    if format is not None:
        check_choice("format", format, typing.get_args(Format))
    check_choice("unit", unit, typing.get_args(Unit))
    if not isinstance(field, str):
        raise TypeError(f"field must be the name of a field or column, but it is {field!r}")
    if (limit := check_count("max_document_bytes", max_document_bytes)) > _LARGEST_DOCUMENT_BYTES:
        raise ValueError(
            f"max_document_bytes can be at most {_LARGEST_DOCUMENT_BYTES:,}, but it is {limit:,}"
        )
    return Reading(field, unit, limit)


def _check_shard(shard: Any, folder: Path) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be a pair (index, count), but it is {shard!r}")
    index, count = check_count("shard's index", shard[0], 0), check_count("shard's count", shard[1])
    if index >= count:
        raise ValueError(f"shard is {index}/{count}, but its index counts from 0 to {count - 1}")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but the shards need a folder")
    for other in part_counts(folder) - {count}:
        raise ValueError(
            f"{folder} holds a run in {other} part(s), but this one has {count}. Use the same "
            "--shard I/N as before, or another folder."
        )
    return index, count


def _separator_id(tokenizer: text.Tokenizer, separator: str | None) -> int | None:
    if separator is None:
        if tokenizer.eos_id is None:
            raise ValueError(
                "the tokenizer has no end token. Name the token that ends a document with "
                "--separator, such as '[SEP]', or pass --separator '' for none."
            )
        return tokenizer.eos_id
    if not isinstance(separator, str):
        raise TypeError(f"separator must be a token's text, but it is {separator!r}")
    if separator and tokenizer.token_to_id(separator) is None:
        raise ValueError(f"the separator {separator!r} is not in the tokenizer's vocabulary")
    return tokenizer.token_to_id(separator) if separator else None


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
