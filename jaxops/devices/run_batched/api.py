"""`run_batched`: the public function and its checks."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops.devices import arguments
from jaxops.devices.discovery import DeviceInfo, list_devices, preference
from jaxops.devices.memory import is_local
from jaxops.devices.run_batched.program import Program
from jaxops.devices.run_batched.rows import Rows
from jaxops.devices.run_batched.scheduling import Scheduler
from jaxops.devices.run_batched.worker import Lane, Limits

_STRATEGIES = ("auto", "cpu", "accelerator", "hybrid")

# Beside accelerators the CPU's chunks are this much finer, or all would wait for its last ones.
_CPUS_TO_AN_ACCELERATOR = 32


def run_batched(
    fn: Callable[..., Any],
    *arrays: Any,
    strategy: str = "auto",
    batch_size: int | None = None,
    memory_budget: int | None = None,
    devices: Sequence[jax.Device | DeviceInfo] | None = None,
    out: Any = None,
    progress: bool = False,
) -> Any:
    """`fn(*arrays)` in chunks of rows, for data that does not fit on a device.

    >>> run_batched(lambda x: 2 * x, np.arange(5), batch_size=2)
    array([0, 2, 4, 6, 8], dtype=int32)

    A device that runs out of memory halves its chunks. If one row is too much it drops out with a
    warning, and the CPU takes over from the last accelerator. Any other error propagates.

    Args:
        fn: maps a batch to a batch, each row by itself. It is compiled, and the arrays that it
            closes over are copied once to each device.
        *arrays: arrays or pytrees of them, with the rows along the first axis. Anything with a
            shape, a dtype and slicing will do, such as a `np.memmap`.
        strategy: "cpu"; "accelerator", which is every accelerator, or the CPU if there is none;
            "hybrid", where both draw from one queue; or "auto", which times the first chunks to
            choose.
        batch_size: the rows in a chunk. By default as many as are worth sending and fit the memory.
        memory_budget: the bytes that chunks and temporaries may take on each accelerator, and on
            the CPU. By default half of what is free. With a budget, the pages of memory-mapped
            files are released as their rows are done.
        devices: the devices to choose from; by default all of this process's.
        out: arrays to write the results into, in the structure that `fn` returns.
        progress: show a progress bar.

    Returns:
        What `fn` returns, as NumPy arrays with every row in order; or `out`.
    """
    arguments.check_callable("run_batched", fn)
    if strategy not in _STRATEGIES:
        raise ValueError(
            f"run_batched: `strategy` is {strategy!r}, but must be one of {_STRATEGIES}."
        )
    if batch_size is not None:
        batch_size = arguments.count("run_batched", "batch_size", batch_size, 1)
    if memory_budget is not None:
        memory_budget = arguments.byte_count("run_batched", "memory_budget", memory_budget, 1)
    progress = arguments.flag("run_batched", "progress", progress)
    rows = Rows(arrays, out, release_pages=memory_budget is not None)
    chosen = _chosen(devices, strategy)
    trace = functools.cache(functools.partial(Program, _jitted(fn), rows))

    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.set_mesh(None))  # A chunk runs on one device.
        if not rows.length:
            trace(batch_size or 1)  # Tracing tells the types of the results.
            return rows.results()
        if progress:
            from tqdm.auto import tqdm  # type: ignore[import-untyped]

            rows.on_stored = stack.enter_context(tqdm(total=rows.length, unit="row")).update
        lanes = [
            Lane(trace, rows, info.device, info.platform != "cpu", limits)
            for info, limits in zip(chosen, _limits(chosen, batch_size, memory_budget), strict=True)
        ]
        Scheduler(rows.queue, lanes, strategy).run()
    return rows.results()


def _jitted(fn: Callable[..., Any]) -> jax.stages.Wrapped:
    try:
        hash(fn)
    except TypeError:  # A model that holds its arrays, as Equinox's do, which `jit` would refuse.
        fn = functools.partial(fn)
    return fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)


def _chosen(devices: Any, strategy: str) -> list[DeviceInfo]:
    """The devices that may get work, best first."""
    found = [info for info in list_devices() if is_local(info.device)]
    if devices is not None:
        local = [info.device for info in found]
        given = devices if isinstance(devices, Sequence) else []
        wanted = [each.device if isinstance(each, DeviceInfo) else each for each in given]
        if not wanted or any(each not in local for each in wanted):
            raise ValueError(
                f"run_batched: `devices` is {devices!r}, but must be a list of one or more of this "
                f"process's devices, which are {local}."
            )
        found = [info for info in found if info.device in wanted]
    if strategy == "cpu":
        found = [info for info in found if info.platform == "cpu"]
    if not found:
        cause = "JAX_PLATFORMS" if devices is None else "`devices`"
        raise ValueError(f'run_batched: `strategy` is "cpu", but {cause} leaves out the CPU.')
    return sorted(found, key=preference, reverse=True)


def _limits(chosen: list[DeviceInfo], batch_size: int | None, budget: int | None) -> list[Limits]:
    """CPU devices share one memory, so each has a part of the budget and of what is free."""
    cpus = sum(info.platform == "cpu" for info in chosen)
    accelerators = len(chosen) - cpus
    parts_on_cpu = cpus + _CPUS_TO_AN_ACCELERATOR * accelerators

    def limits_of(info: DeviceInfo) -> Limits:
        sharers, parts = (cpus, parts_on_cpu) if info.platform == "cpu" else (1, accelerators)
        part, free = (each and each // sharers for each in (budget, info.free_bytes))
        return Limits(batch_size, part, free, parts)

    return list(map(limits_of, chosen))
