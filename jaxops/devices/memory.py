"""What a device's allocator says of itself."""

from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class MemoryStats:
    """This process's allocator on one device. A figure that it does not keep is None.

    Attributes:
        bytes_in_use: held by live arrays and running programs.
        peak_bytes_in_use: the most that was ever in use.
        bytes_limit: the most that the allocator may take, which on a GPU is a fraction of the card.
        num_allocs: allocations made so far, including those since freed.
        pool_bytes: taken from the driver, whether in use or not.
    """

    bytes_in_use: int | None
    peak_bytes_in_use: int | None
    bytes_limit: int | None
    num_allocs: int | None
    pool_bytes: int | None


def memory_stats(device: Any) -> MemoryStats:
    """The allocator's figures for a `jax.Device` or a `DeviceInfo`.

    All are None for the CPU, for a device of another process, and for an allocator that keeps
    none, such as `XLA_PYTHON_CLIENT_ALLOCATOR=platform`.
    """
    given, device = device, getattr(device, "device", device)
    if hasattr(given, "shape") or not hasattr(device, "memory_stats"):
        raise TypeError(
            f"memory_stats: `device` is of type {type(given).__name__}, but must be a jax.Device, "
            "such as select_device() returns."
        )
    try:
        stats = (device.memory_stats() if is_local(device) else None) or {}
    except jax.errors.JaxRuntimeError:  # Before it answered None, XLA raised for such allocators.
        stats = {}

    def figure(name: str, least: int = 0) -> int | None:
        return stats[name] if stats.get(name, -1) >= least else None  # Plugins say -1 for unknown.

    return MemoryStats(
        bytes_in_use=figure("bytes_in_use"),
        peak_bytes_in_use=figure("peak_bytes_in_use"),
        bytes_limit=figure("bytes_limit", least=1),
        num_allocs=figure("num_allocs"),
        pool_bytes=figure("pool_bytes"),
    )


def is_local(device: Any) -> bool:
    return device.process_index == device.client.process_index()


def allocatable_bytes(stats: MemoryStats, free_on_card: int | None = None) -> int | None:
    """How much more the allocator can hand out: up to its limit, if others have left that much."""
    bounds = []
    if stats.bytes_in_use is None:
        return free_on_card
    if stats.bytes_limit is not None:
        bounds.append(stats.bytes_limit - stats.bytes_in_use)
    # The driver counts the whole pool as taken, so its figure is no bound without the pool's size.
    if free_on_card is not None and stats.pool_bytes is not None:
        bounds.append(free_on_card + stats.pool_bytes - stats.bytes_in_use)
    return max(min(bounds), 0) if bounds else free_on_card


def format_bytes(count: int | None) -> str:
    if count is None:
        return "unknown"
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / 2**shift:.1f} {unit}"
    return f"{count} bytes"
