"""Timing compiled functions against one another, as a program that contains them would see it."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch.op import ArrayType

_ROUNDS = 7  # Each function is timed once a round, so that drift falls on all alike.
_BURST_SECONDS = 2e-3  # Calls are queued for about this long, so that one wait is spread over many.
_MOST_CALLS_IN_A_BURST = 50
# Python takes tens of microseconds to start a call, which hides a shorter time on an accelerator.
_SHORT_SECONDS, CHAIN_LENGTH = 1e-4, 8
# A weight is read again only after this many bytes of others: twice the largest L2 cache, a B200's.
_COLD_BYTES = 256 << 20
_MOST_COPIES = 2048  # Each costs a dispatch. Weights under 128 KiB may therefore stay in L2.


@dataclass(frozen=True)
class Workload:
    """One call's operands, arranged so that its time is what a model would see.

    Short calls go several to a program, so that Python's time does not hide the device's. And a
    model reads each layer's weights once a step, from memory, where a loop over one weight would
    find it in the L2 cache. So each call gets the copy of the weights that was used longest ago.

    Attributes:
        chain_length: the number of calls in a program.
        types: of the operands of one call.
        operands: endless, the operands for each call in turn.
    """

    chain_length: int
    types: Sequence[ArrayType]
    operands: Iterator[Sequence[jax.Array]]

    @classmethod
    def of(
        cls,
        compiled: Callable[..., object],
        operands: Sequence[jax.Array],
        device: jax.Device,
        *,
        weights: Collection[int] = (),
        spare_bytes: float = math.inf,
    ) -> "Workload":
        """Arrange `operands` for timing functions that take about as long as `compiled`.

        Args:
            compiled: one of the functions, such as XLA's.
            operands: arrays on `device`.
            device: on a CPU, calls are neither chained nor given copies.
            weights: the positions of the operands that a model would not have in L2.
            spare_bytes: the most memory that chained results and copies may take.
        """
        result_bytes = _bytes_of(compiled(*operands))
        fits = CHAIN_LENGTH * result_bytes <= spare_bytes / 2
        chain_length = chain_length_for(compiled, operands, device) if fits else 1

        copies = [list(operands)]
        weight_bytes = _bytes_of([operands[index] for index in weights])
        if weight_bytes and device.platform != "cpu":
            count = min(int(min(_COLD_BYTES, spare_bytes / 2) // weight_bytes), _MOST_COPIES - 1)
            copies += [
                [jnp.copy(each) if at in weights else each for at, each in enumerate(operands)]
                for _ in range(count)
            ]
        return cls(
            chain_length,
            jax.eval_shape(lambda *each: list(each), *operands),
            itertools.cycle(copies),
        )

    def lower(self, function: Callable[..., object]) -> jax.stages.Lowered:
        """A program of `chain_length` calls of `function`, for `program` once it is compiled."""
        return jax.jit(chained(function)).lower(*[self.types] * self.chain_length)

    def program(self, compiled: Callable[..., list[Any]]) -> Callable[[], Any]:
        """A function of no arguments that runs the chain, and returns its last call's results."""
        return lambda: compiled(*itertools.islice(self.operands, self.chain_length))[-1]

    def compile(self, function: Callable[..., object]) -> Callable[[], Any]:
        return self.program(self.lower(function).compile())

    def seconds(
        self, programs: Mapping[str, Callable[[], object]], rounds: int = _ROUNDS
    ) -> dict[str, float]:
        """The median time of one call in each of these programs."""
        totals = time_in_turns(programs, (), rounds)
        return {name: total / self.chain_length for name, total in totals.items()}


def _bytes_of(arrays: object) -> int:
    return sum(each.nbytes for each in jax.tree.leaves(arrays))


def time_in_turns(
    functions: Mapping[str, Callable[..., object]],
    operands: Sequence[jax.Array],
    rounds: int = _ROUNDS,
) -> dict[str, float]:
    """The median seconds that a call of each compiled function takes."""

    def burst(function: Callable[..., object], calls: int) -> float:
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


def chain_length_for(
    compiled: Callable[..., object], operands: Sequence[jax.Array], device: jax.Device
) -> int:
    """How long a chain of such calls must be for its time to be the device's, and not Python's."""
    if device.platform == "cpu":
        return 1
    return CHAIN_LENGTH if time_in_turns({"": compiled}, operands, 3)[""] < _SHORT_SECONDS else 1


def chained(function: Callable[..., object]) -> Callable[..., list[object]]:
    """A function that takes the operands of several calls, and makes those one after another."""
    traced_once = jax.jit(function)

    def chain(*operands_by_call: Sequence[jax.Array]) -> list[object]:
        results: list[object] = []
        for operands in operands_by_call:
            if results:  # The barrier stops XLA from merging or overlapping the calls.
                operands, results[-1] = jax.lax.optimization_barrier((operands, results[-1]))
            results.append(traced_once(*operands))
        return results

    return chain
