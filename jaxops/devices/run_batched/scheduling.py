"""Which devices work on a `run_batched`, and what happens when one runs out of memory."""

import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Literal

import jax

from jaxops.devices.run_batched.program import OverBudgetError
from jaxops.devices.run_batched.rows import RowQueue
from jaxops.devices.run_batched.worker import Cost, Worker

Strategy = Literal["auto", "cpu", "accelerator", "hybrid"]

# "auto" also uses the slower kind of device if it has this fraction of the other's speed. Below
# that, waiting for its last chunk and its load on the host cost more than it adds.
_MIN_RELATIVE_SPEED = 0.25


class Scheduler:
    """Runs the workers, which are ordered best first, on threads until the queue is empty."""

    def __init__(self, queue: RowQueue, workers: Sequence[Worker], strategy: Strategy) -> None:
        self._queue, self._strategy = queue, strategy
        self._workers = list(workers)  # A worker that cannot run even one row is removed.

    def run(self) -> None:
        strategy = self._measured_strategy() if self._strategy == "auto" else self._strategy
        running: dict[Future[None], Worker] = {}
        with ThreadPoolExecutor(len(self._workers), "jaxops-run-batched") as pool:
            try:
                while self._queue or running:
                    # Each starts as soon as it has compiled, and none compiles for an empty queue.
                    for worker in self._workers_for(strategy):
                        is_idle = worker not in running.values()
                        if self._queue and is_idle and self._try_prepare(worker):
                            running[pool.submit(self._with_callers_settings(worker.drain))] = worker
                    for done in wait(running, return_when=FIRST_COMPLETED).done:
                        worker = running.pop(done)
                        if error := done.exception():
                            self._recover(worker, error)
            finally:
                self._queue.close()

    def _workers_for(self, strategy: Strategy) -> list[Worker]:
        accelerators = [worker for worker in self._workers if worker.is_accelerator]
        cpus = [worker for worker in self._workers if not worker.is_accelerator]
        if strategy == "hybrid":
            return accelerators + cpus
        return (cpus or accelerators) if strategy == "cpu" else (accelerators or cpus)

    def _has_accelerator(self) -> bool:
        return any(worker.is_accelerator for worker in self._workers)

    def _measured_strategy(self) -> Strategy:
        if len({worker.is_accelerator for worker in self._workers}) < 2:
            return "accelerator"
        accelerators = self._workers_for("accelerator")
        cost = self._measure(accelerators[0])
        # A compute-bound job is faster on the accelerator, and would be slow to time on the CPU.
        if cost is None or cost.compute >= cost.transfer:
            return "accelerator"
        if (on_cpu := self._measure(self._workers_for("cpu")[0])) is None:
            return "accelerator"
        # An accelerator computes during transfers. CPU devices pay for both, and share their cores.
        relative_cpu_speed = cost.transfer / len(accelerators) / (on_cpu.transfer + on_cpu.compute)
        if relative_cpu_speed < _MIN_RELATIVE_SPEED:
            return "accelerator"
        return "cpu" if relative_cpu_speed > 1 / _MIN_RELATIVE_SPEED else "hybrid"

    def _measure(self, worker: Worker) -> Cost | None:
        while self._queue and self._try_prepare(worker):
            try:
                return worker.measure()
            except Exception as error:
                self._recover(worker, error)
        return None

    def _try_prepare(self, worker: Worker) -> bool:
        """Prepare the worker, with smaller chunks if need be. False if it had to be removed."""
        while worker in self._workers:
            try:
                worker.prepare()
                return True
            except OverBudgetError as error:
                # A chunk takes more memory on the CPU, so the accelerators may still fit.
                if worker.is_accelerator or not self._has_accelerator():
                    raise
                self._workers.remove(worker)
                if self._strategy == "hybrid":
                    warnings.warn(f"{error} It gets no work.", RuntimeWarning, stacklevel=4)
            except Exception as error:
                self._recover(worker, error)
        return False

    def _recover(self, worker: Worker, error: BaseException) -> None:
        """After running out of memory, halve the worker's chunks or remove it. Raise all else."""
        if not _is_out_of_memory(error):
            raise error
        traceback.clear_frames(error.__traceback__)  # They hold the chunks that were in flight.
        if worker.halve():
            return
        self._workers.remove(worker)
        if not self._workers:
            error.add_note("run_batched: no device has the memory for even one row at a time.")
            raise error
        fallback = "other devices" if self._has_accelerator() else "the CPU"
        warnings.warn(
            f"run_batched: {worker.device} has no memory for even one row at a time, so its work "
            f"goes to {fallback}. {str(error).splitlines()[0]}",
            RuntimeWarning,
            stacklevel=2,
        )

    def _with_callers_settings(self, work: Callable[[], None]) -> Callable[[], None]:
        """Wrap `work` to run on another thread with this thread's JAX settings."""
        settings: list[Any] = [jax.enable_x64, jax.debug_nans, jax.debug_infs]
        x64, nans, infs = (setting(setting.value) for setting in settings)

        def run() -> None:
            try:
                with x64, nans, infs:
                    work()
            except BaseException as error:
                if not _is_out_of_memory(error):  # Stop now: the caller may be busy compiling.
                    self._queue.close()
                raise

        return run


def _is_out_of_memory(error: BaseException) -> bool:
    """Goes by the text, since a failed allocation may surface under a later step's status code."""
    # JAX's fast path for transfers turns XLA's status into a ValueError.
    if isinstance(error, ValueError):
        return str(error).startswith("RESOURCE_EXHAUSTED")
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError)
    return is_from_xla and any(
        sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
    )
