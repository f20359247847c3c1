"""`jaxops benchmark`: the tokenizer's speed on the user's text, by device and batch size."""

import argparse
import contextlib
import dataclasses
import json
import re
import statistics
import sys
import time
from pathlib import Path

import jax

from jaxops import devices, text
from jaxops.cli.terminal import complain, describe, printable
from jaxops.cli.tokenize import add_reading_arguments, peak_memory, reading_options
from jaxops.corpus.tokenizing import sample_documents

SUMMARY = "Time the tokenizer on your own text, and name the best device and batch size."

_ROW = "{:<8} {:>10} {:>13} {:>8} {:>11} {:>12} {:>14}"
_HEADINGS = "device", "batch size", "tokens/s", "MB/s", "first call", "host memory", "device memory"


@dataclasses.dataclass(frozen=True)
class _Result:
    """One setting, as `--json` prints it. One that failed has an `error` and no figures."""

    device: str
    batch_size: int | None
    tokens: int | None = None
    tokens_per_second: float | None = None
    bytes_per_second: float | None = None
    first_call_seconds: float | None = None
    peak_host_bytes: int | None = None
    peak_device_bytes: int | None = None
    error: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="as for jaxops tokenize")
    add("--tokenizer", required=True, metavar="NAME", help="a Hub name, a folder or a file")
    add_reading_arguments(parser)
    add("--skip-bad", action="store_true", help="leave out bad records, and continue")
    add(
        "--sample-bytes",
        type=_positive,
        default=8_000_000,
        metavar="N",
        help="about how much text to take, from the start of each file (default: 8,000,000)",
    )
    add(
        "--batch-sizes",
        type=_batch_sizes,
        default="auto,16,256,4096",
        metavar="N,...",
        help="in documents; auto leaves it to jaxops (default: %(default)s)",
    )
    add(
        "--devices",
        type=_device_names,
        metavar="NAME,...",
        help="such as cpu,cuda:1 (default: one of each kind)",
    )
    add(
        "--repeats",
        type=_positive,
        default=3,
        metavar="N",
        help="timed runs of each setting (default: 3)",
    )
    add("--json", action="store_true", help="print JSON, not a table")


def _positive(value: str) -> int:
    if not value.strip().isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"{value!r} is not a positive whole number")
    return int(value)


def _batch_sizes(value: str) -> list[int | None]:
    return [None if each.strip() == "auto" else _positive(each) for each in value.split(",")]


def _device_names(value: str) -> list[tuple[str, int | None]]:
    if not re.fullmatch(r"\w+(:\d+)?(, ?\w+(:\d+)?)*", value):
        raise argparse.ArgumentTypeError(f"{value!r} is not a list of devices, as in cpu,cuda:1")
    return [(name, int(id_) if id_ else None) for name, id_ in re.findall(r"(\w+):?(\d*)", value)]


def run(args: argparse.Namespace) -> int:
    try:
        chosen, (documents, skipped) = _choose_devices(args.devices), _sample(args)
        tokenizer = text.load_tokenizer(args.tokenizer)
    except (ValueError, TypeError, OSError, ImportError, RuntimeError) as error:
        complain("benchmark", describe(error, args.tokenizer))
        return 1
    size = sum(len(document.encode()) for document in documents)
    if not args.json:
        left_out = f", {skipped:,} skipped" if skipped else ""
        print(f"{len(documents):,} documents, {size:,} bytes{left_out}")
        print(_ROW.format(*_HEADINGS), flush=True)

    # Batch sizes that hold every document are all the same setting. Sizes run in rising order,
    # because a device's peak memory cannot be reset.
    sizes = {each and min(each, len(documents)) for each in args.batch_sizes}
    results = []
    for name, device in chosen.items():
        for batch_size in sorted(sizes, key=lambda each: each or sys.maxsize):
            setting = _Result(name, batch_size)
            results.append(_measure(setting, tokenizer, documents, size, device, args.repeats))
            if not args.json:
                print(_row(results[-1]), flush=True)

    timed = (result for result in results if result.error is None)
    best = max(timed, key=lambda result: result.bytes_per_second or 0, default=None)
    if args.json:
        sample = {"documents": len(documents), "bytes": size, "skipped": skipped}
        print(json.dumps(sample | {"results": results, "best": best}, default=vars, indent=1))
    elif best:
        selected = 'devices.select_device("{}", {})'.format(*best.device.split(":"))
        print(f"Best: device={selected}, batch_size={best.batch_size}")
    return 0 if best else 1


def _choose_devices(names: list[tuple[str, int | None]] | None) -> dict[str, jax.Device]:
    found = [info for info in devices.list_devices() if info.process_index == jax.process_index()]
    if names is None:
        wanted = list({(info.platform, info.name): info.device for info in found[::-1]}.values())
    else:
        wanted = [devices.select_device(*name) for name in names]
    return {f"{info.platform}:{info.id}": info.device for info in found if info.device in wanted}


def _sample(args: argparse.Namespace) -> tuple[list[str], int]:
    """The first documents of each file, and how many bad records were among them."""
    documents, skipped = sample_documents(
        args.files, args.sample_bytes, skip_bad=args.skip_bad, **reading_options(args)
    )
    if not any(documents):
        raise ValueError(f"there is no text to time in {', '.join(args.files):.200}")
    return documents, skipped


def _measure(
    setting: _Result,
    tokenizer: text.Tokenizer,
    documents: list[str],
    size: int,
    device: jax.Device,
    repeats: int,
) -> _Result:
    def timed() -> tuple[float, int]:
        started = time.perf_counter()
        encoding = text.tokenize_ragged(
            tokenizer,
            documents,
            device=device,
            batch_size=setting.batch_size,
            add_special_tokens=False,
            split_special_tokens=True,
        )
        return time.perf_counter() - started, int(encoding.lengths.sum())

    try:
        tokenizer = jax.device_put(tokenizer, device)
        first_seconds, tokens = timed()
        with contextlib.suppress(OSError):  # On Linux, reset the peak that compiling left.
            Path("/proc/self/clear_refs").write_text("5")
        seconds = statistics.median(timed()[0] for _ in range(repeats))
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        return dataclasses.replace(setting, error=str(error).partition("\n")[0] or repr(error))
    return dataclasses.replace(
        setting,
        tokens=tokens,
        tokens_per_second=tokens / seconds,
        bytes_per_second=size / seconds,
        first_call_seconds=first_seconds,
        peak_host_bytes=peak_memory(),
        peak_device_bytes=devices.memory_stats(device).peak_bytes_in_use,
    )


def _row(result: _Result) -> str:
    def millions(count: float | None, style: str) -> str:
        return "-" if count is None else style.format(count / 1e6)

    setting = result.device, result.batch_size or "auto"
    if result.error is not None:
        return "{:<8} {:>10} failed: {}".format(*setting, printable(result.error))
    return _ROW.format(
        *setting,
        f"{result.tokens_per_second:,.0f}",
        millions(result.bytes_per_second, "{:,.1f}"),
        f"{result.first_call_seconds:.1f} s",
        millions(result.peak_host_bytes, "{:,.0f} MB"),
        millions(result.peak_device_bytes, "{:,.0f} MB"),
    )
