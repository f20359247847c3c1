"""Running seeded cases under a cap on time and memory. Each ends in a result or a clear error.

`JAXOPS_FUZZ=50` runs fifty times the cases, and `JAXOPS_FUZZ_SEED=7` runs others.
"""

import contextlib
import os
import random
import resource
import signal
import sys
import traceback
from pathlib import Path

import hypothesis
import pytest

SCALE = float(os.environ.get("JAXOPS_FUZZ") or 1)
SEED = int(os.environ.get("JAXOPS_FUZZ_SEED") or 0)

CPU_SECONDS = 10  # A guard against a hang: nearly every case takes milliseconds.
MEMORY_BYTES = 2 << 30
LONGEST_MESSAGE = 1000


class OutOfTime(BaseException):
    """Not an `Exception`, so that the code under test cannot swallow it."""


@contextlib.contextmanager
def capped():
    """Raise `OutOfTime` past the time, and on Linux `MemoryError` past the memory."""

    def stop(number, frame):
        raise OutOfTime(f"still running after {CPU_SECONDS} s")

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and limits[0] == resource.RLIM_INFINITY:
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY_BYTES, limits[1]))
    handler = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def result_or_none(function, *arguments, naming="", **keywords):
    """What `function` returns, or None if it refuses clearly, with `naming` in its message."""
    try:
        return function(*arguments, **keywords)
    except (ValueError, FileNotFoundError) as error:
        message = str(error)
        if not _is_deliberate(error):
            raise
        assert str(naming) in message, f"does not name {naming}: {message[:200]}"
        assert len(message) <= LONGEST_MESSAGE, f"is too long: {message[:200]}"
        assert message.isprintable(), f"is not one printable line: {message[:300]!a}"
        return None


def _is_deliberate(error):
    """Whether jaxops raised it itself, rather than adding a field's path to a library's error."""
    frames = traceback.extract_tb(error.__traceback__)
    if "jaxops" not in Path(frames[-1].filename).parts or not frames[-1].line.startswith("raise"):
        return False
    cause = error.__context__
    is_relayed = (
        cause is not None
        and str(error).endswith(str(cause))
        and (
            type(cause).__name__ == "SpecError"
            or any(frame.name == "blamed" for frame in frames[-2:])
        )
    )
    return not is_relayed or _is_deliberate(cause)


def fuzz(case, count):
    """Call `case(rng)` many times, then report the first failure at each place in the code.

    A case returns whether its input was accepted. A run must see both outcomes, or it tests
    only the checks, or only the code after them.
    """
    count, failures, accepted = max(int(count * SCALE), 1), {}, 0
    for number in range(count):
        try:
            with capped():
                accepted += bool(case(random.Random(f"{SEED} {number}")))
        except (Exception, OutOfTime) as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = type(error), *(frame.lineno for frame in frames[-3:])
            report = "".join(traceback.format_list(frames[-3:])) + f"{error!r:.600}"
            failures.setdefault(place, f"case {number} of seed {SEED}:\n{report}")
    if failures:
        pytest.fail("\n\n".join(failures.values()), pytrace=False)
    print(f"{count} cases, {accepted} accepted")
    assert 0 < accepted < count


def examples(count):
    """The same scale and seed for a test that Hypothesis drives."""
    settings = hypothesis.settings(max_examples=max(int(count * SCALE), 1), database=None)
    return lambda test: hypothesis.seed(SEED)(settings(test))
