"""The `jaxops` command. A subcommand is a module here, with a summary, arguments and `run`."""

import argparse

import jaxops
from jaxops.cli import benchmark, check, devices, tokenize

COMMANDS = {"benchmark": benchmark, "check": check, "devices": devices, "tokenize": tokenize}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxops")
    parser.add_argument("--version", action="version", version=jaxops.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = module.SUMMARY
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        return 130
