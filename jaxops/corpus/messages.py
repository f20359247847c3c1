"""Keeping file names and users' text from acting on the terminal that shows a message."""

import contextlib
from collections.abc import Iterator


def printable(text: object) -> str:
    """With each control character, line break and undecodable byte written as an escape."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Make the message of an error printable. The system's own errors quote their file's name."""
    try:
        yield
    except (ValueError, ImportError, FileNotFoundError) as error:
        if len(error.args) == 1:
            error.args = (printable(error.args[0]),)
            if isinstance(error, ImportError):
                error.msg = error.args[0]
        raise
