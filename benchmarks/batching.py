"""How full and how fast packing is, and `jaxops tokenize` against tokenizing in memory."""

import functools
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.documents import read_documents
from jaxops import batching, corpus, text

GPT2 = "openai-community/gpt2"
ROW_LENGTH = 1024
CORPUS_BYTES = 100_000_000, 1_000_000_000

# The numbers of sequences for each median length. Ten million fit in memory only if they are short.
PACKING_CASES = {150: (50_000, 100_000, 1_000_000), 12: (1_000_000, 10_000_000)}
_MAX_SEQUENCES_TO_CHECK = 100_000


def run_packing() -> list[dict[str, object]]:
    """Best fit of log-normal lengths, from a `Ragged` of uint16 to finished rows."""
    rows = []
    for median, counts in PACKING_CASES.items():
        times: dict[int, tuple[float, float]] = {}
        for count in counts:
            sequences = _log_normal(count, median)
            fill = _checked_fill(sequences)
            pack = functools.partial(batching.pack, sequences, ROW_LENGTH)
            seconds, user_seconds = times[count] = _median_seconds(pack)
            tenth = times.get(count // 10)
            rows.append(
                {
                    "sequences": f"{count:,}",
                    "median length": median,
                    "million tokens": len(sequences.values) / 1e6,
                    "fill": f"{fill:.2%}",
                    "seconds": seconds,
                    "against a tenth": tenth and seconds / tenth[0],
                    # This leaves out the kernel's time to hand over gigabytes of fresh pages.
                    "the same in user CPU time": tenth and user_seconds / tenth[1],
                }
            )
    return rows


def _log_normal(count: int, median: int) -> batching.Ragged:
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(np.log(median), 1, count).round().clip(1, ROW_LENGTH)
    splits = np.concatenate([[0], lengths.astype(np.int64).cumsum()])
    return batching.Ragged(generator.integers(1 << 16, size=splits[-1], dtype=np.uint16), splits)


def _checked_fill(sequences: batching.Ragged) -> float:
    packed = batching.pack(sequences, ROW_LENGTH)
    if len(sequences) <= _MAX_SEQUENCES_TO_CHECK:
        unpacked = batching.unpack(packed, packed.values)
        if not all(itertools.starmap(np.array_equal, zip(unpacked, sequences, strict=True))):
            raise SystemExit("unpack did not give back what was packed")
    return np.count_nonzero(packed.segment_ids) / packed.segment_ids.size


def _median_seconds(function: Callable[[], object], rounds: int = 3) -> tuple[float, float]:
    """The median wall time and the median user CPU time."""
    samples = []
    for _ in range(rounds):
        start, user_start = time.perf_counter(), os.times().user
        function()
        samples.append((time.perf_counter() - start, os.times().user - user_start))
    seconds, user_seconds = np.median(samples, axis=0).tolist()
    return seconds, user_seconds


def run_corpus(paths: Sequence[Path], names: Sequence[str] = (GPT2,)) -> list[dict[str, object]]:
    return [{"tokenizer": name} | row for name in names for row in _corpus_rows(paths, name)]


def _corpus_rows(paths: Sequence[Path], name: str) -> list[dict[str, object]]:
    """The files' text, cut into documents and repeated, as JSONL in a temporary folder.

    The command is timed from outside, so starting Python, compiling and hashing count against it.
    The difference between its two runs leaves out the first two. The call in memory is timed once
    it has compiled.
    """
    documents = [document for path in paths for document in read_documents(path)]
    size = sum(len(document.encode()) for document in documents)
    repeats = [-(-total // size) for total in CORPUS_BYTES]

    tokenize = functools.partial(
        text.tokenize,
        text.load_tokenizer(name),
        add_special_tokens=False,
        split_special_tokens=True,
    )
    tokens = int(tokenize(documents).lengths.sum())
    tokenize(documents * -(-repeats[0] // 4))  # Enough to compile the usual size of chunk.
    in_memory = _median_seconds(lambda: tokenize(documents * repeats[0]))[0] / repeats[0]

    def row(label: str, times: int, seconds: float, peak: int | None) -> dict[str, object]:
        return {
            "run": label,
            "MB of text": times * size / 1e6,
            "seconds": seconds,
            "MB/s": times * size / 1e6 / seconds,
            "of in-memory speed": f"{in_memory * times / seconds:.0%}",
            "peak MB": peak,
        }

    rows = [row("tokenize", repeats[0], in_memory * repeats[0], None)]
    durations = []
    for times in repeats:
        seconds, peak, written = _run_command(documents, times, name)
        if written != times * (tokens + len(documents)):
            raise SystemExit(f"jaxops tokenize wrote {written:,} tokens, not those of tokenize")
        rows.append(row("jaxops tokenize", times, seconds, peak))
        durations.append(seconds)
    if further := repeats[1] - repeats[0]:
        rows.append(row("the second less the first", further, durations[1] - durations[0], None))
    return rows


def _run_command(documents: list[str], times: int, name: str) -> tuple[float, int | None, int]:
    """Its seconds, its peak memory in MB, and the tokens that it wrote."""
    lines = "".join(json.dumps({"text": each}, ensure_ascii=False) + "\n" for each in documents)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corpus.jsonl")
        with path.open("wb") as file:
            file.writelines(itertools.repeat(lines.encode(), times))
            os.fsync(file.fileno())  # Or the command's first fsync would wait for this file too.
        command = [sys.executable, "-m", "jaxops", "tokenize", path, "--tokenizer", name]
        start = time.perf_counter()
        report = subprocess.check_output(
            [*command, "--out", folder, "--no-progress"],
            text=True,
            env=os.environ | {"JAXOPS_TOKENIZER_CACHE": "0"},  # Each run starts equally cold.
        )
        seconds = time.perf_counter() - start
        peak = re.search(r"peak memory ([\d,]+) MB", report)
        return seconds, peak and int(peak[1].replace(",", "")), corpus.Corpus(folder).token_count
