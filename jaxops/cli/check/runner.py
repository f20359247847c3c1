"""Checking tasks side by side, each kernel in a process of its own, and then timing them in turn.

Compiling is most of the work and needs no card, so many workers compile and check at once. Timing
starts only when all of them are idle, and takes one at a time. This process never starts a JAX
backend, and so takes none of the card's memory.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

from jaxops.cli.check.process import Worker, WorkerError

# The steps of a task, beside one for each candidate.
LISTING, TIMING = "listing", "timing"
# A check only launches what is compiled, so a kernel that hangs need not cost the whole time limit.
_CHECK_SECONDS = 30.0


@dataclass(frozen=True)
class Outcome:
    """What a step found.

    Attributes:
        status: "ok", "declined", or in capitals one of "WRONG", "FAILED", "CRASHED", "TIMEOUT".
        figures: whatever it measured, as JSON can hold it.
        log: after a failure, the end of what the worker printed.
    """

    status: str
    note: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    log: str = ""

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "declined")


class Task(Protocol):
    """Candidates that compute the same thing. The methods run in a worker."""

    @property
    def key(self) -> tuple[str, str]:
        """The kernel, whose tasks share a worker, and the case."""

    @property
    def is_timed(self) -> bool: ...

    def candidates(self) -> dict[str, str | None]:
        """The name of each, with the reason if it declines."""

    def compile(self, name: str) -> None:
        """Do all that is slow about a candidate, without launching it."""

    def check(self, name: str) -> Outcome: ...

    def time(self, names: Sequence[str]) -> Outcome:
        """Time the candidates that passed. Nothing else runs meanwhile."""


Step = tuple[str, str, str]  # A task's key, and LISTING, TIMING or the name of a candidate.


class _OutOfTime(Exception):
    """A step was not started, or was cut short through no fault of its own."""


@dataclass
class Runner:
    """Runs the steps that `outcomes` lacks, and adds each to it and reports it as it ends.

    Attributes:
        workers: the most processes at once.
        timeout: the seconds that one step may take.
        deadline: by `time.monotonic`. Steps that it cuts off get no outcome.
        environment: further variables for the workers.
    """

    report: Callable[[Step, Outcome], None]
    workers: int
    timeout: float
    deadline: float = math.inf
    environment: dict[str, str] = field(default_factory=dict)
    outcomes: dict[Step, Outcome] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self, tasks: Iterable[Task]) -> None:
        """`tasks` come in order of value."""
        by_kernel: dict[str, list[Task]] = {}
        for task in tasks:
            if not self.is_finished(task):
                by_kernel.setdefault(task.key[0], []).append(task)
        jobs = list(by_kernel.values())
        for first in range(0, len(jobs), self.workers):
            self._run_wave(jobs[first : first + self.workers])

    def is_finished(self, task: Task) -> bool:
        return self._is_checked(task) and not self._needs_timing(task)

    def _run_wave(self, jobs: list[list[Task]]) -> None:
        workers = [Worker(self.environment) for _ in jobs]
        # Slow checks must leave time for timing those that are done.
        halfway = (time.monotonic() + self.deadline) / 2
        pool = ThreadPoolExecutor(len(jobs))
        try:
            list(pool.map(self._check_job, workers, jobs, [halfway] * len(jobs)))
            for worker, job in zip(workers, jobs, strict=True):
                self._time_job(worker, job)
                worker.close()
            # If there is time left after all, it goes to the checks that were put off.
            unfinished = [task for job in jobs for task in job if not self.is_finished(task)]
        except BaseException:  # Such as Ctrl-C, which the other threads do not see.
            self.deadline = -math.inf
            for worker in workers:
                worker.interrupt()
            raise
        finally:
            pool.shutdown()
            for worker in workers:
                worker.close()
        if time.monotonic() < self.deadline:
            self.run(unfinished)

    def _check_job(self, worker: Worker, job: list[Task], latest_start: float) -> None:
        try:
            for task in job:
                self._check_task(worker, task, latest_start)
            # After a crash or in a resumed run, the worker has not yet compiled what it will time.
            for task in filter(self._needs_timing, job):
                for name in self._passed(task):
                    self._call(worker, task, "compile", name, latest_start=latest_start)
        except (_OutOfTime, WorkerError):
            pass  # The timing step compiles what is missing, and reports any failure.

    def _check_task(self, worker: Worker, task: Task, latest_start: float) -> None:
        def list_candidates() -> Outcome:
            found = self._call(worker, task, "candidates", latest_start=latest_start)
            return Outcome("ok", figures={"candidates": found})

        self._step(task, LISTING, list_candidates)
        for name, refusal in self._candidates(task).items():

            def check(name: str = name, refusal: str | None = refusal) -> Outcome:
                if refusal is not None:
                    return Outcome("declined", refusal)
                self._call(worker, task, "compile", name, latest_start=latest_start)
                return self._call(worker, task, "check", name, timeout=_CHECK_SECONDS)

            self._step(task, name, check)

    def _time_job(self, worker: Worker, job: list[Task]) -> None:
        for task in job:
            if self._is_checked(task) and self._needs_timing(task):
                try:
                    self._step(task, TIMING, self._call, worker, task, "time", self._passed(task))
                except _OutOfTime:
                    return

    def _step(self, task: Task, name: str, action: Callable[..., Outcome], *arguments: Any) -> None:
        step = (*task.key, name)
        if step in self.outcomes:
            return
        try:
            outcome = action(*arguments)
        except WorkerError as error:
            outcome = Outcome(error.status, str(error), log=error.log)
        with self._lock:
            self.outcomes[step] = outcome
            self.report(step, outcome)

    def _call(
        self, worker: Worker, *call: Any, latest_start: float = math.inf, timeout: float = math.inf
    ) -> Any:
        now = time.monotonic()
        if now >= min(latest_start, self.deadline):
            raise _OutOfTime
        try:
            return worker.call(*call, timeout=min(timeout, self.timeout, self.deadline - now))
        except WorkerError:
            if time.monotonic() >= self.deadline:
                raise _OutOfTime from None
            raise

    def _candidates(self, task: Task) -> dict[str, str | None]:
        return self.outcomes[(*task.key, LISTING)].figures.get("candidates", {})

    def _is_checked(self, task: Task) -> bool:
        return (*task.key, LISTING) in self.outcomes and all(
            (*task.key, name) in self.outcomes for name in self._candidates(task)
        )

    def _needs_timing(self, task: Task) -> bool:
        is_listed = not self.outcomes[(*task.key, LISTING)].failed
        return task.is_timed and is_listed and (*task.key, TIMING) not in self.outcomes

    def _passed(self, task: Task) -> list[str]:
        names = self._candidates(task)
        return [name for name in names if self.outcomes[(*task.key, name)].status == "ok"]
