"""`run_batched`: the public function and its checks."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import get_args

import jax

from jaxops import _checks, _fork
from jaxops._types import PyTree
from jaxops.devices.discovery import DeviceInfo, list_devices, preference
from jaxops.devices.memory import is_local
from jaxops.devices.run_batched.program import Program
from jaxops.devices.run_batched.rows import Rows
from jaxops.devices.run_batched.scheduling import Scheduler, Strategy
from jaxops.devices.run_batched.worker import Limits, Worker

# An accelerator is assumed to be as fast as this many CPU devices. In a hybrid run the CPU's chunks
# are that much smaller, so that the accelerators do not sit idle during its last ones.
_CPUS_PER_ACCELERATOR = 32


def run_batched(
    fn: Callable[..., PyTree],
    *arrays: PyTree,
    strategy: Strategy = "auto",
    batch_size: int | None = None,
    memory_budget: float | None = None,
    devices: Sequence[jax.Device | DeviceInfo] | None = None,
    out: PyTree = None,
    progress: bool = False,
) -> PyTree:
    """Compute `fn(*arrays)` in chunks of rows, for data that does not fit on a device.

    >>> run_batched(lambda x: 2 * x, np.arange(5), batch_size=2)
    array([0, 2, 4, 6, 8], dtype=int32)

    A device that runs out of memory halves its chunk size. If even one row does not fit, it is
    dropped with a warning; when no accelerator is left, the CPU takes over. Other errors propagate.

    Args:
        fn: maps a batch to a batch, treating rows independently. It is jitted, and the arrays
            that it closes over are copied once to each device.
        *arrays: arrays or pytrees of them, with the rows along the first axis. Anything with a
            shape, a dtype and slicing will do, such as a `np.memmap`.
        strategy: "cpu"; "accelerator", which is every accelerator, or the CPU if there is none;
            "hybrid", where both take chunks from one queue; or "auto", which times the first
            chunks to choose.
        batch_size: the rows in a chunk. By default a power of two that fits in memory.
        memory_budget: the bytes that chunks and temporaries may take on each accelerator, and on
            the CPU. By default half of what is free. With a budget, the CPU's chunks are sized to
            half of it, and the pages of memory-mapped files are released as their rows are done.
        devices: the devices to choose from; by default all of this process's.
        out: arrays to write the results into, in the structure that `fn` returns.
        progress: show a progress bar.

    Returns:
        What `fn` returns, as NumPy arrays with every row in order; or `out`.
    """
    _fork.check_backend("run_batched")
    _checks.function("run_batched", "fn", fn, "It maps a batch to a batch.")
    _checks.choice("run_batched", "strategy", strategy, get_args(Strategy))
    if batch_size is not None:
        batch_size = _checks.integer("run_batched", "batch_size", batch_size, least=1)
    if memory_budget is not None:
        memory_budget = _checks.byte_count("run_batched", "memory_budget", memory_budget, least=1)
    progress = _checks.flag("run_batched", "progress", progress)
    rows = Rows(arrays, out, release_pages=memory_budget is not None)
    chosen = _usable_devices(devices, strategy)
    trace = functools.cache(functools.partial(Program, _jitted(fn), rows))

    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.set_mesh(None))  # A chunk runs on one device.
        if not rows.length:
            trace(batch_size or 1)  # Tracing gives the results' shapes and dtypes.
            return rows.results
        if progress:
            from tqdm.auto import tqdm  # type: ignore[import-untyped]

            rows.on_stored = stack.enter_context(tqdm(total=rows.length, unit="row")).update
        workers = [
            Worker(trace, rows, info.device, info.platform != "cpu", limits)
            for info, limits in zip(chosen, _limits(chosen, batch_size, memory_budget), strict=True)
        ]
        Scheduler(rows.queue, workers, strategy).run()
    return rows.results


def _jitted(fn: Callable[..., PyTree]) -> jax.stages.Wrapped:
    try:
        hash(fn)
    except TypeError:  # `jit` refuses an unhashable model, such as Equinox's, which holds arrays.
        fn = functools.partial(fn)
    return fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)


def _usable_devices(
    devices: Sequence[jax.Device | DeviceInfo] | None, strategy: Strategy
) -> list[DeviceInfo]:
    """The devices that may get work, best first."""
    found = [info for info in list_devices() if is_local(info.device)]
    if devices is not None:
        local = [info.device for info in found]
        given = devices if isinstance(devices, Sequence) else []
        wanted = [each.device if isinstance(each, DeviceInfo) else each for each in given]
        if not wanted or any(each not in local for each in wanted):
            rule = f"be a list of one or more of this process's devices, which are {local}"
            raise ValueError(_checks.message("run_batched", "devices", f"is {devices!r}", rule))
        found = [info for info in found if info.device in wanted]
    if strategy == "cpu":
        found = [info for info in found if info.platform == "cpu"]
    if not found:
        cause = "JAX_PLATFORMS" if devices is None else "`devices`"
        rule, fix = "name devices that can be used", f"{cause} leaves out the CPU."
        raise ValueError(_checks.message("run_batched", "strategy", "is 'cpu'", rule, fix))
    return sorted(found, key=preference, reverse=True)


def _limits(chosen: list[DeviceInfo], batch_size: int | None, budget: int | None) -> list[Limits]:
    """CPU devices share one memory, so they split the budget and the free memory equally."""
    cpus = sum(info.platform == "cpu" for info in chosen)
    accelerators = len(chosen) - cpus
    parts_on_cpu = cpus + _CPUS_PER_ACCELERATOR * accelerators

    def limits_of(info: DeviceInfo) -> Limits:
        sharers, parts = (cpus, parts_on_cpu) if info.platform == "cpu" else (1, accelerators)
        own_budget, free = (each and each // sharers for each in (budget, info.free_bytes))
        return Limits(batch_size, own_budget, free, parts)

    return list(map(limits_of, chosen))
