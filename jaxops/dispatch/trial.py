"""A trial: run XLA and each candidate on one call, drop the wrong ones, and time the rest."""

import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.devices.memory import allocatable_bytes, memory_stats
from jaxops.dispatch import accuracy
from jaxops.dispatch.accuracy import relative_error
from jaxops.dispatch.call import Call
from jaxops.dispatch.op import Kernel, Results
from jaxops.dispatch.timing import MOST_LINKS, chained, links_for, time_in_turns

_BYTES_IF_UNKNOWN = 2 << 30  # What a trial may take of a device that does not report its memory.


@dataclass(frozen=True)
class Candidate:
    kernel: Kernel
    config: Any

    def __str__(self) -> str:
        return f"{self.kernel.name} {self.config!r}"


@dataclass(frozen=True)
class Trial:
    """What a trial found, by contender: "xla", or `str` of a `Candidate`.

    Attributes:
        seconds: the time of one call, for XLA and for each candidate that agreed with it.
        rejections: why each of the others was dropped.
        complete: false if time ran out, so that `tune` has more to do.
        repeatable: false if the outcome was the moment's, such as a lack of memory.
    """

    seconds: dict[str, float] = field(default_factory=dict)
    rejections: dict[str, str] = field(default_factory=dict)
    complete: bool = True
    repeatable: bool = True

    def fastest(self, candidates: Sequence[Candidate]) -> Candidate | None:
        timed = [candidate for candidate in candidates if str(candidate) in self.seconds]
        return min(timed, key=lambda candidate: self.seconds[str(candidate)], default=None)

    def summary(self) -> str:
        return "; ".join(f"{name} {why}" for name, why in self.rejections.items())


def run_trial(
    call: Call,
    types: Sequence[jax.ShapeDtypeStruct],
    device: Any,
    candidates: Sequence[Candidate],
    budget_seconds: float,
) -> Trial:
    """Try `candidates` on `device`. Never raises, and returns within `budget_seconds`."""
    x64 = jax.enable_x64.value
    deadline = time.monotonic() + budget_seconds
    # Each report replaces the last, so whatever is known at the deadline is the answer.
    reports = [Trial(rejections={"the trial": "ran out of time"}, complete=False)]

    def work() -> None:
        try:
            with jax.default_device(device), jax.enable_x64(x64):
                _contest(call, types, device, candidates, deadline, reports.append)
        except Exception as error:
            reports.append(Trial(rejections={"the trial": _failure(error)}, repeatable=False))

    # A thread of its own is outside the caller's trace, mesh and other thread-local settings.
    thread = threading.Thread(target=work, name="jaxops-trial")
    thread.start()
    thread.join(None if math.isinf(budget_seconds) else budget_seconds)
    return reports[-1]


def _contest(
    call: Call,
    types: Sequence[jax.ShapeDtypeStruct],
    device: Any,
    candidates: Sequence[Candidate],
    deadline: float,
    report: Callable[[Trial], None],
) -> None:
    needed, allowed = _bytes_needed(call, types), _bytes_allowed(device)
    if needed > allowed:  # Before compiling, since XLA's own autotuning allocates too.
        why = f"needs {needed / 2**20:.0f} MiB, and may take {allowed / 2**20:.0f} MiB"
        return report(Trial(rejections={"the trial": why}, repeatable=False))

    xla = jax.jit(call.xla).lower(*types).compile()
    operands = jax.jit(functools.partial(_sample, call, types))()
    expected = xla(*operands)
    tolerance = accuracy.tolerance(call, (*types, *expected))

    links = links_for(xla, operands, device) if MOST_LINKS * needed <= allowed else 1

    def compile_chain(function: Callable[..., Results]) -> Callable[..., Any]:
        return jax.jit(chained(function, links)).lower(*types).compile()

    contenders = {"xla": xla if links == 1 else compile_chain(call.xla)}
    seconds, rejections = {}, {}
    for done, candidate in enumerate(candidates, start=1):
        if time.monotonic() > deadline:
            return None
        name = str(candidate)
        try:
            compiled = compile_chain(call.kernel(candidate.kernel, candidate.config))
            error = float(relative_error(compiled(*operands)[-1], expected))
            if time.monotonic() > deadline:  # Nobody waits now, and timing would disturb others.
                return None
            if error <= tolerance:
                of_chains = time_in_turns(contenders | {name: compiled}, operands)
                seconds = {each: total / links for each, total in of_chains.items()}
                contenders[name] = compiled
            else:
                rejections[name] = f"is off by {error:.1e}, where {tolerance:.1e} is allowed"
        except Exception as failure:
            rejections[name] = _failure(failure)
        untried = {str(other): "was not reached in time" for other in candidates[done:]}
        repeatable = not any("RESOURCE_EXHAUSTED" in why for why in rejections.values())
        report(Trial(seconds, rejections | untried, not untried, repeatable))
    return None


def _sample(call: Call, types: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
    """Random operands that the op can make sense of. A mask keeps most entries."""

    def noise(key: jax.Array, each: jax.ShapeDtypeStruct) -> jax.Array:
        if jnp.issubdtype(each.dtype, jnp.floating):
            return jax.random.normal(key, each.shape, jnp.float32).astype(each.dtype)
        return jax.random.bernoulli(key, 0.8, each.shape).astype(each.dtype)

    keys = jax.random.split(jax.random.key(0), len(types))
    operands = call.op.sample(call.options, call.named(list(map(noise, keys, types))))
    return [operands[name] for name in call.names]


def _bytes_needed(call: Call, types: Sequence[jax.ShapeDtypeStruct]) -> int:
    """Each array four times over: as itself, as a rival's, and as scratch that may be wider."""
    arrays = (*types, *jax.eval_shape(call.xla, *types))
    return 4 * sum(each.size * each.dtype.itemsize for each in arrays)


def _bytes_allowed(device: Any) -> int:
    """Half of what is free, which leaves room for whatever else the program is doing."""
    free = allocatable_bytes(memory_stats(device))
    return _BYTES_IF_UNKNOWN if free is None else free // 2


def _failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"failed with {type(error).__name__}: {first_line[:300]}"
