"""`jaxops tokenize`: `corpus.tokenize_files` from the command line."""

import argparse
import errno
import itertools
import json
import re
import sys
import typing
from pathlib import Path

from jaxops import corpus, text
from jaxops.corpus.formats import Format, Unit
from jaxops.corpus.tokenizing import MAX_DOCUMENT_BYTES, SHARD_TOKENS, Summary

SUMMARY = "Tokenize text, JSONL or Parquet files into shards of ids. Run it again to resume."

_SKIPPED_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="text and JSONL may be gzip or zstd")
    add("--tokenizer", required=True, metavar="NAME", help="a Hub name, a folder or a file")
    add("--out", required=True, metavar="FOLDER", help="where to write")
    add_reading_arguments(parser)
    add(
        "--separator",
        metavar="TOKEN",
        help="ends each document; '' for none (default: the tokenizer's end token)",
    )
    add(
        "--parse-special-tokens",
        action="store_true",
        help="read text such as <|endoftext|> in a document as that token, not as plain text",
    )
    add("--skip-bad", action="store_true", help="count and list bad records, and continue")
    add(
        "--max-document-bytes",
        type=int,
        default=MAX_DOCUMENT_BYTES,
        metavar="N",
        help=f"a larger document is a bad record (default: {MAX_DOCUMENT_BYTES:,})",
    )
    add(
        "--shard",
        type=_shard,
        default=(0, 1),
        metavar="I/N",
        help="do only part I of N, counted from 0",
    )
    add(
        "--shard-tokens",
        type=int,
        default=SHARD_TOKENS,
        metavar="N",
        help=f"about how many tokens a .npy file holds (default: {SHARD_TOKENS:,})",
    )
    add("--no-progress", action="store_true", help="show no progress bar")


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=typing.get_args(Format), help="default: detected for each file")
    add("--field", default="text", help="the JSON field or Parquet column (default: text)")
    add(
        "--unit",
        choices=typing.get_args(Unit),
        default="line",
        help="what a document is in a text file (default: line)",
    )


def _shard(value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", value)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{value!r} is not I/N with I from 0 to N - 1, as in 0/4")
    return int(match[1]), int(match[2])


def run(args: argparse.Namespace) -> int:
    try:
        summary = corpus.tokenize_files(
            text.load_tokenizer(args.tokenizer),
            args.files,
            args.out,
            format=args.format,
            field=args.field,
            unit=args.unit,
            separator=args.separator,
            split_special_tokens=not args.parse_special_tokens,
            skip_bad=args.skip_bad,
            max_document_bytes=args.max_document_bytes,
            shard=args.shard,
            shard_tokens=args.shard_tokens,
            progress=not args.no_progress,
        )
    except KeyboardInterrupt:
        print("jaxops tokenize: stopped. Run the same command to resume.", file=sys.stderr)
        raise
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"jaxops tokenize: {_explain(error, args.out)}", file=sys.stderr)
        return 1
    _report(summary)
    return 0


def _explain(error: Exception, out: str) -> str:
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{out}: {error.strerror}. Make room, then run the same command to resume."
    return f"{error.filename or out}: {error.strerror}"


def _report(summary: Summary) -> None:
    figures = [f"{summary.documents:,} documents", f"{summary.tokens:,} tokens"]
    if earlier := summary.tokens - summary.new_tokens:
        figures[-1] += f" ({earlier:,} from an earlier run)"
    figures.append(f"{summary.new_tokens / summary.seconds:,.0f} tokens a second")
    if peak := peak_memory():
        figures.append(f"peak memory {peak / 1e6:,.0f} MB")
    print(", ".join(figures))
    if summary.skipped:
        print(f"{summary.skipped:,} skipped, all listed in {summary.skipped_file}")
        with summary.skipped_file.open() as entries:
            for entry in map(json.loads, itertools.islice(entries, _SKIPPED_SHOWN)):
                line = f"  {entry['file']}:{entry['line']}: {entry['reason']}"
                print(line.encode(errors="backslashreplace").decode())


def peak_memory() -> int | None:
    """This process's peak resident memory in bytes, or None if the system does not report it."""
    if sys.platform == "linux":  # There `getrusage` includes the parent process's peak.
        peak = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        return int(peak[1]) * 1024 if peak else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
