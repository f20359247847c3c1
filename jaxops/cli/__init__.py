"""The `jaxops` command."""

from jaxops.cli.commands import COMMANDS, main

__all__ = ["COMMANDS", "main"]
