"""Choosing a subcommand and running it. Each is a module with a summary, arguments and `run`."""

import argparse
import contextlib
import io
import os
import sys
import warnings
from typing import NoReturn

import jaxops
from jaxops.cli import benchmark, check, devices, tokenize, verify
from jaxops.cli.terminal import complain, printable

COMMANDS = {
    "benchmark": benchmark,
    "check": check,
    "devices": devices,
    "tokenize": tokenize,
    "verify": verify,
}

# What a shell reports for a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _CLOSED_PIPE = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may quote an argument, such as a file's name.


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a file name's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _run(argv)
        finally:  # Python would flush at exit, where a closed pipe cannot be caught.
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_unwritable_output()
        return _CLOSED_PIPE


def _run(argv: list[str] | None) -> int:
    parser = _Parser(prog="jaxops")
    parser.add_argument("--version", action="version", version=jaxops.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = module.SUMMARY
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    with warnings.catch_warnings():
        # A line of source code means nothing to the user of a command.
        warnings.showwarning = lambda message, *_, **__: complain(
            args.command, f"warning: {message}"
        )
        return COMMANDS[args.command].run(args)


def _discard_unwritable_output() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except BrokenPipeError:
            with open(os.devnull, "wb") as null, contextlib.suppress(OSError):
                os.dup2(null.fileno(), stream.fileno())
