"""How much memory a device's allocator and the host have."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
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


_ROOT = Path("/")

# Where a container's limit, its use, and the file cache within that use are: cgroup v2, then v1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def memory() -> tuple[int | None, int | None]:
    """Total and free bytes, within any cgroup's limit. File cache counts as free."""
    meminfo = _numbers(_ROOT / "proc/meminfo")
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
    """The limit and use of this process's group and of each above it, since any may bind."""
    groups = dict(re.findall(r"^\d+:([^:]*):/(.*)$", _text(_ROOT / "proc/self/cgroup"), re.M))
    for controller, limit_file, use_file, prefix in _CGROUP_FILES:
        group = Path(groups.get(controller, ""))
        for each in (group, *group.parents):
            folder = _ROOT / "sys/fs/cgroup" / controller / each
            limit = _text(folder / limit_file)
            if limit.isdigit() and int(limit) < below and (used := _text(folder / use_file)):
                parts = _numbers(folder / "memory.stat")
                cache = sum(parts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield int(limit), int(used) - cache


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", _text(path), re.M)}


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
