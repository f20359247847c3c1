"""Timing contenders fairly, and printing the results."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxops.dispatch.autotuning.timing import chain_length_for, chained

_BURST_SECONDS = 0.01  # Calls are queued for about this long, so one wait is spread over many.
_IDLE_SECONDS = 0.02  # The process is idle when it uses under a tenth of a core for this long.
_LONGEST_SPIN_SECONDS = 2.0


def compile_timed(function: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], float]:
    """`function` compiled for `args`, and the seconds that tracing, trials and compiling took."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    return compiled, time.perf_counter() - start


def time_interleaved(
    contenders: Mapping[str, Callable[[], Any]], rounds: int = 15, *, settle: bool = False
) -> dict[str, float]:
    """The median seconds of one call of each contender.

    They take turns, in an order that flips each round, so that drift in the machine's speed and
    whatever one leaves in the caches fall on all alike.

    Args:
        settle: before each turn, wait for the threads of the last one to stop, then warm up again.
            PyTorch's OpenMP threads can spin for 200 ms after a call, and slow the next contender.
    """

    def burst(contender: Callable[[], Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            contender()
        jax.block_until_ready(contender())
        return (time.perf_counter() - start) / calls

    quickest = min(
        burst(contender, 1) for contender in contenders.values() for _ in range(2)
    )  # Warms up, too.
    calls = math.ceil(_BURST_SECONDS / quickest)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            if settle:
                _wait_until_idle()
                burst(contenders[name], calls)
            times[name].append(burst(contenders[name], calls))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _wait_until_idle() -> None:
    for _ in range(round(_LONGEST_SPIN_SECONDS / _IDLE_SECONDS)):
        used = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - used < _IDLE_SECONDS / 10:
            return
    raise RuntimeError(
        f"threads are still busy {_LONGEST_SPIN_SECONDS:g} s after a call, and would slow the next "
        "contender. Is OMP_WAIT_POLICY or KMP_BLOCKTIME set?"
    )


def time_on_device(
    functions: Mapping[str, Callable[..., Any]], arrays: Sequence[Any], rounds: int = 15
) -> dict[str, float]:
    """`time_interleaved` under `jit`. Short calls on an accelerator go several to a program."""
    chain_length = chain_length_for(
        jax.jit(next(iter(functions.values()))), arrays, jax.devices()[0]
    )
    contenders = {
        name: functools.partial(jax.jit(chained(each)), *[arrays] * chain_length)
        if chain_length > 1
        else functools.partial(jax.jit(each), *arrays)
        for name, each in functions.items()
    }
    return {
        name: each / chain_length for name, each in time_interleaved(contenders, rounds).items()
    }


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Flat rows as a Markdown table, with numbers to the right."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(3, *(len(line[index]) for line in lines)) for index in range(len(columns))]
    numeric = [any(isinstance(row.get(column), int | float) for row in rows) for column in columns]
    layout = list(zip(widths, numeric, strict=True))
    lines.insert(1, ["-" * (width - 1) + (":" if right else "-") for width, right in layout])

    def render(line: Sequence[str]) -> str:
        cells = (
            cell.rjust(width) if right else cell.ljust(width)
            for cell, (width, right) in zip(line, layout, strict=True)
        )
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(render, lines))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return "" if value is None else str(value)
