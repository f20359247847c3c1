"""`jaxops tokenize`: `corpus.tokenize_files` from the command line."""

import argparse
import errno
import inspect
import itertools
import json
import re
import sys
import typing
from pathlib import Path

from jaxops import corpus, text
from jaxops.cli.terminal import complain, describe, printable

SUMMARY = "Tokenize text, JSON, CSV or Parquet files into shards of ids. Run it again to resume."

# The flags take their defaults and their choices from the function.
_PARAMETERS = inspect.signature(corpus.tokenize_files).parameters
_FORMATS = typing.get_args(typing.get_args(_PARAMETERS["format"].annotation)[0])
_UNITS = typing.get_args(_PARAMETERS["unit"].annotation)
_SKIPPED_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="all but Parquet may be gzip, zstd, xz or bzip2")
    add("--tokenizer", required=True, metavar="NAME", help="a Hub name, a folder or a file")
    add("--out", required=True, metavar="FOLDER", help="where to write")
    add_reading_arguments(parser)
    add(
        "--chat",
        action="store_true",
        help="store conversations with their assistant masks; --field is then messages by default",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template (default: the tokenizer's)")
    add("--begin", metavar="TOKEN", help="begins each document, such as '<s>' (default: none)")
    add(
        "--separator",
        metavar="TOKEN",
        help="ends each document; '' for none (default: the end token, or with --chat none)",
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
        default=(largest := _PARAMETERS["max_document_bytes"].default),
        metavar="N",
        help=f"a larger document is a bad record (default: {largest:,})",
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
        default=(tokens := _PARAMETERS["shard_tokens"].default),
        metavar="N",
        help=f"about how many tokens a .npy file holds (default: {tokens:,})",
    )
    add("--no-progress", action="store_true", help="show no progress bar")


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=_FORMATS, help="default: detected for each file")
    add(
        "--field",
        default=_PARAMETERS["field"].default,
        help="the JSON field or the column (default: text)",
    )
    add(
        "--unit",
        choices=_UNITS,
        default="line",
        help="what a document is in a text file (default: line)",
    )
    add("--encoding", metavar="NAME", help="of files with no byte order mark (default: UTF-8)")
    add("--no-quoting", action="store_true", help="in CSV and TSV, quotation marks are plain text")


def reading_options(args: argparse.Namespace) -> dict[str, typing.Any]:
    """The keywords that the arguments of `add_reading_arguments` stand for."""
    names = "format", "field", "unit", "encoding"
    return {name: getattr(args, name) for name in names} | {"quoting": not args.no_quoting}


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
            **reading_options(args),
            chat=args.chat,
            chat_template=args.chat_template and _read_template(args.chat_template),
            begin=args.begin,
            separator=args.separator,
            split_special_tokens=not args.parse_special_tokens,
            skip_bad=args.skip_bad,
            max_document_bytes=args.max_document_bytes,
            shard=args.shard,
            shard_tokens=args.shard_tokens,
            progress=not args.no_progress,
        )
    except KeyboardInterrupt:
        complain("tokenize", "stopped. Run the same command to resume.")
        raise
    except (ValueError, TypeError, OSError, ImportError) as error:
        complain("tokenize", _explain(error, args.out))
        return 1
    _report(summary)
    return 0


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def _explain(error: Exception, out: str) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{out}: {error.strerror}. Make room, then run the same command to resume."
    return describe(error, out)


def _report(summary: corpus.Summary) -> None:
    figures = [f"{summary.documents:,} documents", f"{summary.tokens:,} tokens"]
    if earlier := summary.tokens - summary.new_tokens:
        figures[-1] += f" ({earlier:,} from an earlier run)"
    figures.append(f"{summary.new_tokens / summary.seconds:,.0f} tokens a second")
    if peak := peak_memory():
        figures.append(f"peak memory {peak / 1e6:,.0f} MB")
    print(", ".join(figures))
    if summary.skipped:
        print(f"{summary.skipped:,} skipped, all listed in {printable(summary.skipped_file)}")
        with summary.skipped_file.open() as entries:
            for entry in map(json.loads, itertools.islice(entries, _SKIPPED_SHOWN)):
                print(printable(f"  {entry['file']}:{entry['line']}: {entry['reason']}"))


def peak_memory() -> int | None:
    """This process's peak resident memory in bytes, or None if the system does not report it."""
    if sys.platform == "linux":  # There `getrusage` includes the parent process's peak.
        peak = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        return int(peak[1]) * 1024 if peak else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
