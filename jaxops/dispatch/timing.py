"""Timing compiled functions against one another, as a program that contains them would see it."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

_ROUNDS = 7  # Each contender is timed once a round, so that drift falls on all alike.
_BURST_SECONDS = 2e-3  # Calls are queued for about this long, so that one wait is spread over many.
_MOST_CALLS_IN_A_BURST = 50
# Python takes tens of microseconds to start a call, which hides a shorter time on an accelerator.
_SHORT_SECONDS, MOST_LINKS = 1e-4, 8


def time_in_turns(
    functions: dict[str, Callable[..., Any]], operands: Sequence[Any], rounds: int = _ROUNDS
) -> dict[str, float]:
    """The median seconds that a call of each compiled function takes."""

    def burst(function: Callable[..., Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            function(*operands)
        jax.block_until_ready(function(*operands))
        return (time.perf_counter() - start) / calls

    lengths = {}
    for name, function in functions.items():
        once = min(burst(function, 1), burst(function, 1))  # The first may load the kernel.
        lengths[name] = min(math.ceil(_BURST_SECONDS / once), _MOST_CALLS_IN_A_BURST)
    times = [
        {name: burst(f, lengths[name]) for name, f in functions.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(each[name] for each in times) for name in functions}


def links_for(compiled: Callable[..., Any], operands: Sequence[Any], device: Any) -> int:
    """How long a chain of such calls must be for its time to be the device's, and not Python's."""
    if device.platform == "cpu":
        return 1
    return MOST_LINKS if time_in_turns({"": compiled}, operands, 3)[""] < _SHORT_SECONDS else 1


def chained(function: Callable[..., Any], links: int) -> Callable[..., list[Any]]:
    """A function that makes `links` calls one after another, and lists their results."""
    traced_once = jax.jit(function)

    def chain(*operands: Any) -> list[Any]:
        results = [traced_once(*operands)]
        for _ in range(links - 1):  # The barrier hides from XLA that the calls are all the same.
            operands, results[-1] = jax.lax.optimization_barrier((operands, results[-1]))
            results.append(traced_once(*operands))
        return results

    return chain
