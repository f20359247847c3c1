"""`tokenize_files`: from files of text to a folder of token shards.

The caller's thread reads batches (`inputs.py`) and writes their ids (`writer.py`), while a pool of
threads tokenizes the batches in between on every device.
"""

import collections
import contextlib
import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm  # type: ignore[import-untyped]

from jaxops import _checks, text
from jaxops.batching import Ragged
from jaxops.corpus import arguments
from jaxops.corpus.conversations import ChatOptions
from jaxops.corpus.formats import Format, Unit
from jaxops.corpus.inputs import (
    Batch,
    find_inputs,
    first_documents,
    read_batches,
    some_documents,
)
from jaxops.corpus.messages import printable_errors
from jaxops.corpus.storage import MANIFEST, SKIPPED, Manifest, dtype_for, part_counts, part_folder
from jaxops.corpus.writer import PartWriter, Tokens
from jaxops.text.host.texts import from_bytes, size_of
from jaxops.text.host.threads import core_count
from jaxops.text.host.tokenize import tokenize_documents
from jaxops.text.load.reading import Json
from jaxops.text.tokenizer import check_tokenizer

# A document is tokenized in one piece, and this is the most that fits a 16 MiB chunk with room
# for normalizing.
MAX_DOCUMENT_BYTES = 16_000_000
SHARD_TOKENS = 100_000_000

_DEFAULT_FIELD = arguments.Default("text")
_SLOW_TO_HASH_BYTES = 1 << 26  # From this size on, compiling starts while inputs are hashed.
_BATCHES_PER_DEVICE = 2  # While the host collects one batch's ids, the other keeps the device busy.
# Memory follows the longest document, so a device runs one batch with a larger one at a time.
_LARGE_DOCUMENT_BYTES = 2_000_000


@dataclasses.dataclass(frozen=True)
class Summary:
    """What `tokenize_files` wrote to its part of the corpus.

    Attributes:
        documents: the number of documents in the part.
        tokens: the number of tokens in the part, separators included.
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


@printable_errors()
def tokenize_files(
    tokenizer: text.Tokenizer,
    files: Iterable[str | os.PathLike[str]],
    folder: str | os.PathLike[str],
    *,
    format: Format | None = None,
    field: str = _DEFAULT_FIELD,
    unit: Unit = "line",
    encoding: str | None = None,
    quoting: bool = True,
    chat: bool = False,
    chat_template: str | None = None,
    begin: str | None = None,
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
        files: text, JSONL, JSON, CSV, TSV or Parquet files, in order. All but Parquet may be
            compressed with gzip, zstd, xz or bzip2.
        folder: where to write.
        format: the format of every file. By default it is detected by name and first bytes.
        field: the JSON field, or the table's column, that holds the text. With `chat` the
            default is `"messages"`.
        unit: what a document is in a text file: a `"line"`, a `"paragraph"` or the `"file"`.
        encoding: of files that have no byte order mark, such as `"cp1252"`; by default UTF-8.
        quoting: False for CSV or TSV in which quotation marks are ordinary characters.
        chat: each record's field is a list of messages, and it may have `tools`. They are stored as
            `text.tokenize_chat` gives them, with their assistant masks, and by default with no
            begin token and no separator: the template writes its own.
        chat_template: as for `text.render_chat`.
        begin: the token that begins each document, as Llama, Gemma and Mistral need. By default
            there is none, with a warning if the tokenizer's template has one. `""` silences it.
        separator: the token that ends each document: by default the tokenizer's end token, and
            `""` for none.
        split_special_tokens: treat text such as `<|endoftext|>` in a document as plain text.
        skip_bad: count and list bad records, instead of stopping at the first.
        max_document_bytes: a document with more bytes of UTF-8 is a bad record.
        shard: `(i, n)` writes only the `i`th of `n` parts, from 0. Give every process the same
            files and folder.
        shard_tokens: a shard ends with the document that brings it to this many tokens.
        devices: where to tokenize. By default on every local accelerator, or else every core.
        progress: show a bar on standard error.

    Raises:
        ValueError: a record or file is bad, every record was skipped, or `folder` was begun with
            other inputs or settings.
        ImportError: a file needs the `parquet` or the `zstd` extra, or `chat` its own.
        OSError: a file cannot be read, or the disk is full.
    """
    started = time.perf_counter()
    check_tokenizer("tokenize_files", tokenizer)
    reader = arguments.check_reader(
        format, field, unit, max_document_bytes, encoding, quoting, chat
    )
    arguments.check_chat_template(chat, chat_template)
    chats = ChatOptions(chat_template, bool(split_special_tokens), skip_bad) if chat else None
    separator = "" if chat and separator is None else separator
    shard = arguments.check_shard(shard, Path(folder))
    settings: dict[str, Json] = {
        "field": reader.field,
        "unit": reader.unit,
        "max_document_bytes": reader.max_document_bytes,
        "separator_id": (separator_id := arguments.separator_id(tokenizer, separator)),
        "split_special_tokens": bool(split_special_tokens),
        "shard_tokens": _checks.integer("tokenize_files", "shard_tokens", shard_tokens, least=1),
    }
    # These are stored only if they are given, so that a folder begun without them still resumes.
    optional = {
        "begin_id": (begin_id := arguments.token_id(tokenizer, "begin", begin)),
        "encoding": reader.encoding,
        "quoting": None if reader.quoting else False,
        "chat_template": chats and chats.template_hash(tokenizer),
    }
    settings |= {name: value for name, value in optional.items() if value is not None}
    devices = arguments.choose_devices(devices)
    part = part_folder(Path(folder), *shard)
    inputs = find_inputs(
        arguments.check_files(files),
        shard,
        reader,
        format,
        is_begun=bool(part_counts(Path(folder))),
        is_resumed=(part / MANIFEST).exists() and bool(Manifest.load(part).shards),
    )
    if begin is None and not chat:
        arguments.warn_of_missing_begin(tokenizer)
    arguments.warn_of_unused_field(field, inputs)

    total = sum(len(each.share) for each in inputs)
    if total >= _SLOW_TO_HASH_BYTES and not chat:
        start_compiling(tokenizer, devices[0], split_special_tokens)

    def bar(label: str, **options: object) -> tqdm:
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

    def tokenize(
        placed: text.Tokenizer, batch: Batch, device: jax.Device, usual_bytes: int
    ) -> Tokens:
        if chats:
            return chats.tokenize(placed, batch, device).wrapped(begin_id, separator_id)
        ids = tokenize_documents(
            placed,
            batch.blocks,
            device,
            separator_id=separator_id,
            split_special_tokens=split_special_tokens,
            usual_bytes=usual_bytes,
        )
        return Tokens(ids).wrapped(begin_id, None)

    def others_have_documents() -> bool:
        """One process of many may have a small share of nothing but strays, which is no error."""
        found = some_documents(inputs, reader, format) if shard[1] > 1 else []
        return bool(len(chats.try_each(tokenizer, found, devices[0])[0].ids) if chats else found)

    with closing(PartWriter(part, wanted)) as writer:
        manifest, earlier_tokens = writer.manifest, writer.manifest.total("tokens")
        if writer.cursor is not None:
            size = batch_bytes(devices[0])
            batches = read_batches(inputs, reader, writer.cursor, size, skip_bad)
            tokenized = tokenize_batches(tokenizer, batches, devices, tokenize)
            try:
                with closing(batches), closing(tokenized), bar("tokenizing") as written:
                    for batch, tokens in _unless_all_skipped(
                        tokenized, manifest, others_have_documents
                    ):
                        writer.append(batch, tokens)
                        written.update(batch.bytes_read - written.n)
            except ValueError:
                if not manifest.shards:  # Nothing to resume, so allow a run with corrected inputs.
                    writer.abandon()
                raise
    if chat or len(inputs) > 1:  # Reading warns only of what it skips within one file.
        arguments.warn_of_mostly_skipped(manifest.skipped, manifest.total("documents"))

    return Summary(
        documents=manifest.total("documents"),
        tokens=manifest.total("tokens"),
        skipped=manifest.skipped,
        skipped_file=writer.folder / SKIPPED,
        new_tokens=manifest.total("tokens") - earlier_tokens,
        seconds=time.perf_counter() - started,
    )


def sample_documents(
    files: Sequence[str],
    size: int,
    *,
    format: Format | None,
    field: str,
    unit: Unit,
    encoding: str | None,
    quoting: bool,
    skip_bad: bool,
) -> tuple[list[str], int]:
    """About `size` bytes of what `tokenize_files` would read, and the number of records skipped."""
    reader = arguments.check_reader(format, field, unit, MAX_DOCUMENT_BYTES, encoding, quoting)
    inputs = find_inputs(files, (0, 1), reader, format)
    arguments.warn_of_unused_field(field, inputs)
    return first_documents(inputs, reader, size, skip_bad)


def _unless_all_skipped(
    tokenized: Iterator[tuple[Batch, Tokens]], manifest: Manifest, is_allowed: Callable[[], bool]
) -> Iterator[tuple[Batch, Tokens]]:
    """Raise before the last batch would complete a part in which every record was skipped."""
    first: Mapping[str, object] | None = None
    for batch, tokens in tokenized:
        first = first or next(iter(batch.skipped), None)
        is_empty = not (manifest.shards or len(tokens.ids))
        if first and is_empty and batch.cursor.file == len(manifest.inputs) and not is_allowed():
            cause = "{file}:{line}: {reason}".format_map(first)
            raise ValueError(f"every record is bad, so nothing was written. The first is {cause}")
        yield batch, tokens


def batch_bytes(device: jax.Device) -> int:
    """The size of a batch: two chunks for each core, or two for an accelerator."""
    return 1_000_000 * (min(max(core_count(), 4), 32) if device.platform == "cpu" else 32)


def start_compiling(
    tokenizer: text.Tokenizer, device: jax.Device, split_special_tokens: bool
) -> Future[Ragged[np.ndarray]]:
    """Compile for full batches in the background. Any error recurs with the first real batch."""
    pool = ThreadPoolExecutor(1, "jaxops.corpus")
    future = pool.submit(
        tokenize_documents,
        jax.device_put(tokenizer, device),
        [from_bytes([b""])],
        device,
        separator_id=None,
        split_special_tokens=split_special_tokens,
        usual_bytes=batch_bytes(device),
    )
    pool.shutdown(wait=False)
    return future


def tokenize_batches(
    tokenizer: text.Tokenizer,
    batches: Iterator[Batch],
    devices: list[jax.Device],
    tokenize: Callable[[text.Tokenizer, Batch, jax.Device, int], Tokens],
) -> Generator[tuple[Batch, Tokens], None, None]:
    """Each batch with its tokens, in order. A few batches are in memory at a time.

    Args:
        tokenize: takes the tokenizer on a device, a batch, that device and a batch's usual size.
    """
    tokenizers = {device: jax.device_put(tokenizer, device) for device in devices}
    locks = {device: threading.Lock() for device in devices}

    def run(batch: Batch, device: jax.Device, usual_bytes: int) -> Tokens:
        is_large = any(block.lengths.max() > _LARGE_DOCUMENT_BYTES for block in batch.blocks)
        with locks[device] if is_large else contextlib.nullcontext():
            return tokenize(tokenizers[device], batch, device, usual_bytes)

    workers = _BATCHES_PER_DEVICE * len(devices)
    pool = ThreadPoolExecutor(workers, "jaxops.corpus")
    running: collections.deque[tuple[Batch, Future[Tokens]]] = collections.deque()
    usual_bytes = 0  # The first batch's size, so that the small last batch reuses its program.
    try:
        for batch, device in zip(batches, itertools.cycle(devices)):
            size = sum(map(size_of, batch.blocks))
            running.append((batch, pool.submit(run, batch, device, usual_bytes)))
            usual_bytes = usual_bytes or size
            if len(running) > workers:
                yield running[0][0], running.popleft()[1].result()
        while running:
            yield running[0][0], running.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)
