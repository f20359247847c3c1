"""`jaxops verify`: `Corpus.verify` from the command line."""

import argparse

from jaxops import corpus
from jaxops.cli.terminal import complain, describe

SUMMARY = "Read a folder that jaxops tokenize wrote, and name any shard that is damaged."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="the --out of jaxops tokenize")
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")


def run(args: argparse.Namespace) -> int:
    try:
        documents = corpus.Corpus(args.folder)
        found = documents.verify(progress=not args.no_progress)
    except (ValueError, OSError) as error:
        complain("verify", describe(error, args.folder))
        return 1
    verdict = "all match their checksums"
    if found.without_checksum:
        verdict = f"no damage found, but {found.without_checksum:,} with no checksum"
    print(
        f"{len(documents):,} documents, {documents.token_count:,} tokens, "
        f"{found.shards:,} shard(s): {verdict}"
    )
    return 0
