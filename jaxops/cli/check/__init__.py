"""`jaxops check`. `python -m benchmarks.card` builds on the same cases, tasks and runner."""

from jaxops.cli.check.command import SUMMARY, add_arguments, run

__all__ = ["SUMMARY", "add_arguments", "run"]
