"""Which devices work on a `run_batched`, and what happens when one runs out of memory."""

import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax

from jaxops.devices.run_batched.program import OverBudgetError
from jaxops.devices.run_batched.rows import Queue
from jaxops.devices.run_batched.worker import Cost, Lane

# The slower kind of device joins in if it has this share of the other's speed. Below it, the wait
# for its last chunk and its load on the host outweigh what it adds.
_WORTHWHILE = 0.25


class Scheduler:
    """Empties a queue with some accelerators, best first, and some CPU devices."""

    def __init__(self, queue: Queue, lanes: Sequence[Lane], strategy: str) -> None:
        self._queue, self._asked = queue, strategy
        self._lanes = list(lanes)  # Less those that have given up.

    def run(self) -> None:
        strategy = self._measured_strategy() if self._asked == "auto" else self._asked
        running: dict[Future[None], Lane] = {}
        with ThreadPoolExecutor(len(self._lanes), "jaxops-run-batched") as pool:
            try:
                while self._queue or running:
                    # Each starts as soon as it has compiled, and none compiles for an empty queue.
                    for lane in self._lanes_of(strategy):
                        if self._queue and lane not in running.values() and self._prepared(lane):
                            running[pool.submit(self._with_our_settings(lane.drain))] = lane
                    for done in wait(running, return_when=FIRST_COMPLETED).done:
                        lane = running.pop(done)
                        if error := done.exception():
                            self._recover(lane, error)
            finally:
                self._queue.close()

    def _lanes_of(self, strategy: str) -> list[Lane]:
        accelerators = [lane for lane in self._lanes if lane.is_accelerator]
        cpus = [lane for lane in self._lanes if not lane.is_accelerator]
        if strategy == "hybrid":
            return accelerators + cpus
        return (cpus or accelerators) if strategy == "cpu" else (accelerators or cpus)

    def _measured_strategy(self) -> str:
        if len({lane.is_accelerator for lane in self._lanes}) < 2:
            return "accelerator"
        accelerators = self._lanes_of("accelerator")
        cost = self._cost_of(accelerators[0])
        # An accelerator that is kept busy wins, and timing so heavy a job on the CPU takes long.
        if cost is None or cost.compute >= cost.transfer:
            return "accelerator"
        if (on_cpu := self._cost_of(self._lanes_of("cpu")[0])) is None:
            return "accelerator"
        # Transfers hide an accelerator's computing. CPU devices do both, and share the same cores.
        speed_of_cpu = cost.transfer / len(accelerators) / (on_cpu.transfer + on_cpu.compute)
        if speed_of_cpu < _WORTHWHILE:
            return "accelerator"
        return "cpu" if speed_of_cpu > 1 / _WORTHWHILE else "hybrid"

    def _cost_of(self, lane: Lane) -> Cost | None:
        while self._queue and self._prepared(lane):
            try:
                return lane.measure()
            except Exception as error:
                self._recover(lane, error)
        return None

    def _prepared(self, lane: Lane) -> bool:
        while lane in self._lanes:
            try:
                lane.prepare()
                return True
            except OverBudgetError as error:
                # The same chunks take more on the CPU, which is no reason to stop accelerators.
                if lane.is_accelerator or not any(each.is_accelerator for each in self._lanes):
                    raise
                self._lanes.remove(lane)
                if self._asked == "hybrid":
                    warnings.warn(f"{error} It gets no work.", RuntimeWarning, stacklevel=4)
            except Exception as error:
                self._recover(lane, error)
        return False

    def _recover(self, lane: Lane, error: BaseException) -> None:
        if not _is_out_of_memory(error):
            raise error
        traceback.clear_frames(error.__traceback__)  # They hold the chunks that were in flight.
        if lane.halve():
            return
        self._lanes.remove(lane)
        if not self._lanes:
            error.add_note("run_batched: no device has the memory for even one row at a time.")
            raise error
        heirs = "other devices" if any(each.is_accelerator for each in self._lanes) else "the CPU"
        warnings.warn(
            f"run_batched: {lane.device} has no memory for even one row at a time, so its work "
            f"goes to {heirs}. {str(error).splitlines()[0]}",
            RuntimeWarning,
            stacklevel=2,
        )

    def _with_our_settings(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work`, for another thread, with the thread-local settings that running reads."""
        settings: list[Any] = [jax.enable_x64, jax.debug_nans, jax.debug_infs]
        x64, nans, infs = (setting(setting.value) for setting in settings)

        def run() -> None:
            try:
                with x64, nans, infs:
                    work()
            except BaseException as error:
                if not _is_out_of_memory(error):  # The caller's thread may be busy compiling.
                    self._queue.close()
                raise

        return run


def _is_out_of_memory(error: BaseException) -> bool:
    """A failed allocation may reach us through a later step, under that step's status code."""
    # JAX's fast path for transfers turns XLA's status into a ValueError.
    if isinstance(error, ValueError):
        return str(error).startswith("RESOURCE_EXHAUSTED")
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError)
    return is_from_xla and any(
        sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
    )
