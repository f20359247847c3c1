"""One device's part of `run_batched`: choosing a chunk size, and running chunks."""

import functools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import jax

from jaxops.devices.run_batched import program as programs
from jaxops.devices.run_batched.program import Program
from jaxops.devices.run_batched.rows import Chunk, Rows, bytes_of

_TIMED_CHUNKS = 2  # The first one's time may include loading kernels.


@dataclass(frozen=True)
class Cost:
    """Seconds per row."""

    transfer: float
    compute: float


@dataclass(frozen=True)
class Limits:
    """What decides the size of a device's chunks.

    Attributes:
        batch_size, memory_budget: the caller's, if any; the budget is this device's part.
        free_bytes: this device's part of the free memory, if known.
        parts: the device is expected to do about `1 / parts` of the rows.
    """

    batch_size: int | None
    memory_budget: int | None
    free_bytes: int | None
    parts: int


class Worker:
    """Runs chunks from the queue on one device.

    `prepare` traces, so it must run on the caller's thread, whose JAX settings `fn` must see.
    """

    def __init__(
        self,
        trace: Callable[[int], Program],
        rows: Rows,
        device: jax.Device,
        is_accelerator: bool,
        limits: Limits,
    ) -> None:
        self.device, self.is_accelerator = device, is_accelerator
        self._trace, self._rows, self._limits = trace, rows, limits
        self._size = programs.cap_at_input(limits.batch_size or 0, rows)  # 0: not yet chosen.
        self._call: Callable[[Chunk], list[jax.Array]] | None = None

    def prepare(self) -> None:
        """Choose the chunk size, compile, and copy the constants, unless that is done."""
        if self._call is not None:
            return
        program = self._trace_at(self._size) if self._size else self._trace_at_best_size()
        if (budget := self._limits.memory_budget) is not None:
            programs.check_fits(program, self.device, self.is_accelerator, budget)
        compiled = program.compiled_for(self.device)
        self._size = 1  # If the constants do not fit, `halve` must give up at once.
        constants = jax.block_until_ready(jax.device_put(program.constants, self.device))
        self._size = program.size
        self._call = functools.partial(compiled, constants)

    def halve(self) -> bool:
        """Halve the chunk size after running out of memory. False if it was already one row."""
        self._size, self._call = self._size // 2, None
        return self._size > 0

    def drain(self) -> None:
        """Work until the queue is empty. On an error, unfinished rows go back to it."""
        spans: deque[range] = deque()
        outputs: deque[list[jax.Array]] = deque()
        try:
            while True:
                while len(spans) < programs.CHUNKS_IN_FLIGHT and (span := self._take()):
                    spans.append(span)
                    outputs.append(self._launch(self._chunk(span)))
                if not spans:
                    return
                self._rows.store(spans[0], outputs.popleft())
                spans.popleft()
        finally:
            self._rows.queue.give_back(spans)

    def measure(self) -> Cost | None:
        """Run the next chunks, timing transfer and compute apart. None if the queue is empty."""
        costs: list[Cost] = []
        while len(costs) < _TIMED_CHUNKS and (span := self._take()):
            try:
                start = time.perf_counter()
                inputs = jax.block_until_ready(jax.device_put(self._chunk(span), self.device))
                sent = time.perf_counter()
                outputs = jax.block_until_ready(self._launch(inputs))
                compute = time.perf_counter() - sent
                self._rows.store(span, outputs)
            except BaseException:
                self._rows.queue.give_back([span])
                raise
            transfer = time.perf_counter() - start - compute
            costs.append(Cost(transfer / self._size, compute / self._size))
        return min(costs, key=lambda cost: cost.transfer + cost.compute, default=None)

    def _take(self) -> range | None:
        return self._rows.queue.take(self._size)

    def _chunk(self, span: range) -> Chunk:
        """NumPy arrays are left for the call to transfer, which is far faster than `device_put`."""
        return [
            jax.device_put(leaf, self.device) if isinstance(leaf, jax.Array) else leaf
            for leaf in self._rows.chunk(span, self._size)
        ]

    def _launch(self, inputs: Chunk) -> list[jax.Array]:
        assert self._call is not None
        outputs = self._call(inputs)
        if self.is_accelerator:
            for output in outputs:
                output.copy_to_host_async()
        return outputs

    def _trace_at(self, size: int) -> Program:
        self._size = size  # For `halve`, since compiling can run out of memory too.
        return self._trace(size)

    def _trace_at_best_size(self) -> Program:
        limits = self._limits
        size = programs.initial_size(self._rows, self.is_accelerator, limits.parts)
        budget = limits.memory_budget
        if budget is None and limits.free_bytes is not None:
            here = {self.device}
            to_copy = [
                constant
                for constant in self._trace_at(size).constants
                if not isinstance(constant, jax.Array) or constant.devices() != here
            ]
            # Half, since free memory is fragmented, and libraries need workspace.
            budget = max(limits.free_bytes - bytes_of(to_copy), 0) // 2
        elif budget is not None and not self.is_accelerator:
            # Half, since malloc keeps freed chunks resident, and XLA does not count its workspace.
            budget //= 2
        return programs.largest_that_fits(
            self._trace_at, size, self.device, self.is_accelerator, budget
        )
