"""The memory of the host, which is the memory of every CPU device."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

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
