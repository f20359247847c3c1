"""How much memory a device's allocator and the host have."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from jaxops import _checks

if TYPE_CHECKING:
    from jaxops.devices.discovery import DeviceInfo


@dataclass(frozen=True)
class MemoryStats:
    """The statistics of this process's allocator on one device. One that it lacks is None.

    Attributes:
        bytes_in_use: held by live arrays and running programs.
        peak_bytes_in_use: the most that was ever in use.
        bytes_limit: the most that the allocator may take, which on a GPU is part of its memory.
        num_allocs: allocations made so far, including those since freed.
        pool_bytes: taken from the driver, whether in use or not.
    """

    bytes_in_use: int | None
    peak_bytes_in_use: int | None
    bytes_limit: int | None
    num_allocs: int | None
    pool_bytes: int | None


def memory_stats(device: "jax.Device | DeviceInfo") -> MemoryStats:
    """The allocator's statistics for a `jax.Device` or a `DeviceInfo`.

    All are None for the CPU, for a device of another process, and for an allocator that keeps
    none, such as `XLA_PYTHON_CLIENT_ALLOCATOR=platform`.
    """
    jax_device: jax.Device = getattr(device, "device", device)
    is_array = hasattr(device, "shape")  # An array has a `.device` too.
    if is_array or not hasattr(jax_device, "memory_stats"):
        found = f"is of type {type(device).__name__}"
        rule = "be a jax.Device, such as select_device() returns"
        raise TypeError(_checks.message("memory_stats", "device", found, rule))
    try:
        stats = (jax_device.memory_stats() if is_local(jax_device) else None) or {}
    except jax.errors.JaxRuntimeError:  # Older XLA raises for an allocator with no statistics.
        stats = {}

    def stat(name: str, least: int = 0) -> int | None:
        return stats[name] if stats.get(name, -1) >= least else None  # Plugins say -1 for unknown.

    return MemoryStats(
        bytes_in_use=stat("bytes_in_use"),
        peak_bytes_in_use=stat("peak_bytes_in_use"),
        bytes_limit=stat("bytes_limit", least=1),
        num_allocs=stat("num_allocs"),
        pool_bytes=stat("pool_bytes"),
    )


def is_local(device: jax.Device) -> bool:
    """Whether the device belongs to this process."""
    return device.process_index == device.client.process_index()


def allocatable_bytes(stats: MemoryStats, free_on_card: int | None = None) -> int | None:
    """How much more the allocator can hand out, within its limit and what other processes leave.

    Args:
        free_on_card: the driver's count of free bytes, if known.
    """
    bounds = []
    if stats.bytes_in_use is None:
        return free_on_card
    if stats.bytes_limit is not None:
        bounds.append(stats.bytes_limit - stats.bytes_in_use)
    # The driver counts the whole pool as used, so the pool's free part must be added back.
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


# The host's memory, which all CPU devices share

_ROOT = Path("/")

# For cgroup v2 and v1: the controller, the files of the limit and of the usage, and the prefix of
# the file cache's entries in memory.stat.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def host_memory() -> tuple[int | None, int | None]:
    """Total and free bytes, within any cgroup's limit. File cache counts as free."""
    meminfo = _read_counters(_ROOT / "proc/meminfo")
    if "MemTotal" not in meminfo or "MemAvailable" not in meminfo:
        return _physical_bytes(), None
    total, free = meminfo["MemTotal"] * 1024, meminfo["MemAvailable"] * 1024
    for limit, used in _cgroup_limits(below=total):
        total, free = min(total, limit), min(free, max(limit - used, 0))
    return total, free


def _physical_bytes() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


def _cgroup_limits(below: int) -> Iterator[tuple[int, int]]:
    """The limit and usage of this process's cgroup and its ancestors, for limits under `below`."""
    groups = dict(re.findall(r"^\d+:([^:]*):/(.*)$", _read(_ROOT / "proc/self/cgroup"), re.M))
    for controller, limit_file, usage_file, prefix in _CGROUP_FILES:
        group = Path(groups.get(controller, ""))
        for each in (group, *group.parents):
            folder = _ROOT / "sys/fs/cgroup" / controller / each
            limit = _read(folder / limit_file)
            if limit.isdigit() and int(limit) < below and (used := _read(folder / usage_file)):
                parts = _read_counters(folder / "memory.stat")
                cache = sum(parts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield int(limit), int(used) - cache


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", _read(path), re.M)}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
