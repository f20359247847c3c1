"""Printing text that may hold a file's name or content, which must not act on the terminal."""

import sys

from jaxops.corpus.messages import printable

__all__ = ["complain", "describe", "printable", "printable_lines"]


def printable_lines(message: object) -> str:
    """For a message of several lines, which may quote environment variables."""
    return "\n".join(map(printable, str(message).split("\n")))


def complain(command: str, message: object) -> None:
    print(f"jaxops {command}: {printable(message)}", file=sys.stderr)


def describe(error: Exception, path: str) -> str:
    """An error's message. One from the system gets its file's name, or else `path`."""
    if isinstance(error, BrokenPipeError):
        raise error  # Nobody is reading, and `main` ends quietly.
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or path}: {error.strerror}"
    return str(error)
