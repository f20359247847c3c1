"""What a run takes place on, as a worker sees it."""

import os
import platform
import re
from dataclasses import dataclass

import jax
import jaxlib

import jaxops
from jaxops import devices
from jaxops.cli.check.process import Worker, WorkerError
from jaxops.devices import nvidia

_SECONDS_TO_START = 120
# Of the device's memory, for a CUDA context, operands and results.
_BYTES_FOR_A_WORKER = 3 << 30


class UnusableMachine(Exception):
    """JAX does not start, or does not see a card that is there. The message gives the cause."""


@dataclass(frozen=True)
class Machine:
    """JAX's first device.

    Attributes:
        capability: its compute capability, or None if it is not a CUDA GPU.
        runtime: the versions of CUDA and its driver, as far as they are known.
        free_bytes: of its memory, if known.
    """

    kind: str
    capability: str | None
    runtime: str
    free_bytes: int | None

    @property
    def has_gpu(self) -> bool:
        return self.capability is not None

    @property
    def workers(self) -> int:
        """How many processes it has the cores and the memory for."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        room = 1 if self.free_bytes is None else self.free_bytes // _BYTES_FOR_A_WORKER
        return max(min(cores or 1, room), 1)

    @property
    def environment(self) -> dict[str, str]:
        """The variables for its workers."""
        if self.has_gpu:  # Or one that could not start CUDA would time the CPU in the card's name.
            return {"JAX_PLATFORMS": "cuda,cpu"}
        # The interpreter's programs take far longer to optimise than to run.
        return {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}

    def __str__(self) -> str:
        if not self.has_gpu:
            return self.kind
        return f"{self.kind}, compute capability {self.capability}, {self.runtime}"


class _Probe:
    key = "probe"

    def describe(self) -> Machine:
        first = devices.list_devices()[0]
        runtime = " ".join(first.device.client.platform_version.split())
        if driver := nvidia.driver_cuda_version():
            runtime += ", driver for CUDA {}.{}".format(*driver)
        capability = first.compute_capability if first.platform == "cuda" else None
        return Machine(first.name, capability, runtime, first.free_bytes)


def find_machine(
    environment: dict[str, str] | None = None, *, ignore_card: bool = False
) -> Machine:
    """Start JAX in a worker with these further variables, and see what it finds."""
    worker = Worker(environment)
    try:
        machine, log = worker.call(_Probe(), "describe", timeout=_SECONDS_TO_START), worker.log()
    except WorkerError as error:
        cause = nvidia.why_jax_has_no_gpu()
        raise UnusableMachine(f"JAX could not start: {error}\n{cause or ''}".strip()) from None
    finally:
        worker.close()
    if machine.has_gpu or ignore_card or not nvidia.has_card():
        return machine
    lines = ["This machine has an NVIDIA GPU that JAX cannot use.", nvidia.why_jax_has_no_gpu()]
    complaints = re.findall(r"^.*(?:Error|Warning): .*$", log, re.MULTILINE)
    lines += [f"JAX said: {each}" for each in list(dict.fromkeys(complaints))[-3:]]
    raise UnusableMachine("\n".join(filter(None, lines)))


def software() -> str:
    return (
        f"jaxops {jaxops.__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
