"""A trial is the autotuning of one call: check each candidate against XLA, and time the right ones.

A candidate is a kernel in one configuration.
"""

import atexit
import contextlib
import functools
import math
import re
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp

from jaxops.devices.memory import allocatable_bytes, memory_stats
from jaxops.dispatch.autotuning import accuracy
from jaxops.dispatch.autotuning.accuracy import relative_error
from jaxops.dispatch.autotuning.markers import Markers
from jaxops.dispatch.autotuning.timing import Workload
from jaxops.dispatch.call import Call, describe_types
from jaxops.dispatch.op import Kernel, Results

_BYTES_IF_UNKNOWN = 2 << 30  # What a trial may take of a device that does not report its memory.
# A launch has hung once it takes this long on top of a hundred times XLA's time.
_HANG_SECONDS = 5.0
_EXIT_SECONDS = 60.0  # How long an exiting process waits for a trial that is still compiling.
# After one of these, CUDA refuses all further work in the process.
_STICKY_ERROR = re.compile(
    r"CUDA_ERROR_(ILLEGAL_|MISALIGNED_|INVALID_(PC|ADDRESS_SPACE)|LAUNCH_(FAILED|TIMEOUT)|ASSERT"
    r"|HARDWARE_STACK)"
)
_SWITCH_OFF = "Later processes skip this kernel, and JAXOPS_TRIALS=0 switches autotuning off."

# A trial may start inside XLA's compiler, which flushes subnormals to zero. Older NumPy measures a
# dtype's limits at first use, and there it would warn and keep wrong ones. So measure them now.
for _dtype in jnp.float16, jnp.float32, jnp.float64:
    jnp.finfo(_dtype)


class DeviceFault(RuntimeError):
    """A candidate left the device unusable, so that not even XLA can run on it any more."""


@dataclass(frozen=True)
class Candidate:
    kernel: Kernel
    config: Hashable

    def __str__(self) -> str:
        return f"{self.kernel.name} {self.config!r}"


@dataclass(frozen=True)
class Trial:
    """What a trial found, by name: "xla", or `str` of a `Candidate`.

    Attributes:
        seconds: the time of one call, for XLA and for each candidate that agreed with it.
        rejections: why each candidate that would be dropped every time was: it is wrong, or it
            cannot be lowered.
        failures: why each of the others was dropped this time, such as for a lack of memory.
        interruption: why the trial ended before it reached every candidate.
    """

    seconds: dict[str, float] = field(default_factory=dict)
    rejections: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    interruption: str | None = None

    def fastest(self, candidates: Sequence[Candidate]) -> Candidate | None:
        timed = [candidate for candidate in candidates if str(candidate) in self.seconds]
        return min(timed, key=lambda candidate: self.seconds[str(candidate)], default=None)

    def settled(self) -> "Trial":
        """What will recur, and so is worth storing."""
        return Trial(self.seconds, self.rejections)

    def untried(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        tried = self.seconds | self.rejections | self.failures
        return [candidate for candidate in candidates if str(candidate) not in tried]

    def summary(self) -> str:
        reasons = [f"{name} {why}" for name, why in (self.rejections | self.failures).items()]
        return "; ".join(
            [*reasons, f"autotuning {self.interruption}"] if self.interruption else reasons
        )


def run_trial(
    call: Call,
    types: Sequence[jax.ShapeDtypeStruct],
    device: jax.Device,
    candidates: Sequence[Candidate],
    budget_seconds: float,
    markers: Markers | None = None,
    so_far: Trial | None = None,
) -> Trial:
    """Try on `device` those `candidates` that are not in the trial `so_far`.

    Returns what is known after `budget_seconds`, or as soon as a launch under way then has ended.

    Raises:
        DeviceFault: the only error, since after any other XLA can still run.
    """
    so_far = so_far or Trial()
    if any(runner.has_hung() for runner in _runners if runner.device == device):
        return replace(so_far, interruption="did not start, as an earlier kernel is still running")
    runner = _Runner(call, types, device, candidates, markers, so_far)
    runner.start()
    return runner.outcome(time.monotonic() + budget_seconds)


class _Runner(threading.Thread):
    """The work of one trial.

    A thread is outside the caller's trace, mesh and other thread-local settings, and can be left
    behind. It is a daemon, so that a kernel that hangs does not keep the process from exiting.
    """

    def __init__(
        self,
        call: Call,
        types: Sequence[jax.ShapeDtypeStruct],
        device: jax.Device,
        candidates: Sequence[Candidate],
        markers: Markers | None,
        so_far: Trial,
    ) -> None:
        super().__init__(name="jaxops-trial", daemon=True)
        self.call, self.types, self.device, self.markers = call, types, device, markers
        self.candidates = so_far.untried(candidates)
        self.x64 = jax.enable_x64.value
        self.trial = so_far  # Replaced as each result comes in.
        self.fault: DeviceFault | None = None
        self.launch: tuple[str, float] | None = None  # Its candidate, and when it counts as hung.
        self.abandoned = False
        self.lock = threading.Lock()  # No launch begins once the trial is abandoned.
        _runners.add(self)

    def has_hung(self) -> bool:
        return (launch := self.launch) is not None and time.monotonic() > launch[1]

    def outcome(self, deadline: float) -> Trial:
        """Wait for the trial, in the caller's thread."""
        try:
            self.wait(lambda: time.monotonic() < deadline)
        finally:
            with self.lock:
                self.abandoned = True
        self.wait(lambda: self.launch is not None)
        if self.fault:
            raise self.fault
        trial = self.trial
        if launch := self.launch:
            warnings.warn(
                f"{self.describe(launch[0])} has not finished in autotuning, and was dropped. If "
                f"the device stays busy with it, restart the program. {_SWITCH_OFF}",
                RuntimeWarning,
                stacklevel=2,
            )
            failures = trial.failures | {launch[0]: "did not finish"}
            return replace(trial, failures=failures, interruption="stopped there")
        if trial.interruption is None and trial.untried(self.candidates):
            return replace(trial, interruption="ran out of time")
        return trial

    def wait(self, condition: Callable[[], bool]) -> None:
        while self.is_alive() and condition() and not self.has_hung():
            self.join(0.02)

    def describe(self, candidate: str) -> str:
        operands = describe_types(self.call.names, self.types)
        return f"jaxops.{self.call.op.name}({operands}): the kernel {candidate}"

    def run(self) -> None:
        try:
            with jax.default_device(self.device), jax.enable_x64(self.x64):
                self.try_candidates()
        except DeviceFault as fault:
            self.fault = fault
        except Exception as error:
            self.trial = replace(self.trial, interruption=describe_failure(error))
        finally:
            self.launch = None
            _runners.discard(self)

    def try_candidates(self) -> None:
        call, types = self.call, self.types
        needed, allowed = _bytes_needed(call, types), _bytes_allowed(self.device)
        if needed > allowed:  # Before compiling, since XLA's own autotuning allocates too.
            why = f"needs {needed / 2**20:.0f} MiB, and may take {allowed / 2**20:.0f} MiB"
            self.trial = replace(self.trial, interruption=why)
            return

        reference = None
        for candidate in self.candidates:
            name = str(candidate)
            if self.abandoned:
                return
            if self.markers and (skipped := self.markers.why_skipped(name)):
                self.add(failures={name: skipped})
                continue
            reference = reference or _Reference.of(call, types, self.device, allowed - needed)
            try:
                self.try_candidate(candidate, reference)
            except DeviceFault:
                raise
            except Exception as error:
                self.add(failures={name: describe_failure(error)})

    def try_candidate(self, candidate: Candidate, reference: "_Reference") -> None:
        name, workload = str(candidate), reference.workload
        marker = self.markers and self.markers.place(name, "compiling")  # Mosaic can abort.
        try:
            try:
                lowered = workload.lower(self.call.kernel(candidate.kernel, candidate.config))
            except (NotImplementedError, ValueError, TypeError) as failure:
                # These come from the code, which is in the cache's key, and not from the machine.
                return self.add(rejections={name: describe_failure(failure)})
            program = workload.program(lowered.compile())
        finally:
            if marker:
                marker.remove()

        with self.lock:
            if self.abandoned:  # Nobody waits now, and timing would disturb the user's program.
                return None
            self.launch = (name, math.inf)
        with self.launching(name):
            hang_seconds = _HANG_SECONDS + 100 * reference.seconds
            program = self.watched(program, name, hang_seconds)
            error = float(relative_error(self.call.op.compared(program()), reference.results))
            if error > reference.tolerance:
                why = f"is off by {error:.1e}, where {reference.tolerance:.1e} is allowed"
                return self.add(rejections={name: why})
            seconds = workload.seconds({"xla": reference.program, name: program})
            # XLA is timed beside each candidate, so the ratios compare where the clock drifts.
            xla = self.trial.seconds.get("xla", seconds["xla"])
            return self.add(seconds={"xla": xla, name: xla * seconds[name] / seconds["xla"]})

    def watched(
        self, program: Callable[[], Results], name: str, seconds: float
    ) -> Callable[[], Results]:
        """`program`, which counts as hung when it has not been called again in `seconds`."""

        def call() -> Results:
            self.launch = (name, time.monotonic() + seconds)
            return program()

        return call

    @contextlib.contextmanager
    def launching(self, name: str) -> Iterator[None]:
        """Leave a marker while the candidate runs, and for good if it breaks the device."""
        marker = self.markers and self.markers.place(name, "launched", self.has_hung)
        try:
            yield
        except Exception as error:
            if _STICKY_ERROR.search(str(error)) or not _still_works():
                self.fault = DeviceFault(
                    f"{self.describe(name)} {describe_failure(error)}. The device cannot be used "
                    f"again in this process. {_SWITCH_OFF}"
                )
                raise self.fault from error
            raise
        finally:
            if marker and self.fault:
                marker.leave_behind()
            elif marker:
                marker.remove()
            self.launch = None

    def add(self, **found: Mapping[str, object]) -> None:
        merged = {name: getattr(self.trial, name) | new for name, new in found.items()}
        self.trial = replace(self.trial, **merged)


_runners: set[_Runner] = set()  # Those still at work.


@atexit.register
def _finish_compiling() -> None:
    """A process that exits while one of its threads is inside the compiler can crash."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for runner in list(_runners):
        runner.wait(lambda: time.monotonic() < deadline)


@dataclass(frozen=True)
class _Reference:
    """What the candidates must match: XLA's results on sample operands, and its program."""

    workload: Workload
    program: Callable[[], Results]
    results: Results
    tolerance: float
    seconds: float  # Of one run of the program, roughly.

    @classmethod
    def of(
        cls, call: Call, types: Sequence[jax.ShapeDtypeStruct], device: jax.Device, spare_bytes: int
    ) -> "_Reference":
        operands = jax.jit(functools.partial(accuracy.sample_operands, call, types))()
        xla = jax.jit(call.xla).lower(*types).compile()
        workload = Workload.of(
            xla, operands, device, weights=call.weight_positions, spare_bytes=spare_bytes
        )
        if workload.chain_length == 1:
            program = workload.program(lambda operands: [xla(*operands)])
        else:
            program = workload.compile(call.xla)
        start = time.monotonic()
        results = jax.block_until_ready(program())
        seconds = time.monotonic() - start
        tolerance = accuracy.tolerance(call, (*types, *results))
        results = call.op.compared(results)
        relative_error(results, results)  # Compiled now, so that no launch is charged for it.
        return cls(workload, program, results, tolerance, seconds)


def _still_works() -> bool:
    try:
        jax.block_until_ready(jnp.zeros(8) + 1)
    except Exception as error:
        return "RESOURCE_EXHAUSTED" in str(error)
    return True


def _bytes_needed(call: Call, types: Sequence[jax.ShapeDtypeStruct]) -> int:
    """Each array four times over: as itself, as a candidate's, and as scratch that may be wider."""
    arrays = (*types, *jax.eval_shape(call.xla, *types))
    return 4 * sum(each.size * each.dtype.itemsize for each in arrays)


def _bytes_allowed(device: jax.Device) -> int:
    """Half of what is free, which leaves room for whatever else the program is doing."""
    free = allocatable_bytes(memory_stats(device))
    return _BYTES_IF_UNKNOWN if free is None else free // 2


def describe_failure(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    most_useful = next(filter(_STICKY_ERROR.search, lines), lines[0])
    return f"failed with {type(error).__name__}: {most_useful[:300]}"
