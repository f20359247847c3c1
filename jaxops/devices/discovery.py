"""Starting JAX's backends, listing their devices, and picking one."""

import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import backend

from jaxops import _checks, _jax_compat
from jaxops.devices import memory, nvidia
from jaxops.devices.memory import format_bytes, is_local

GPU_PLATFORMS = ("cuda", "rocm", "oneapi")
_ALIASES = {"gpu": (*GPU_PLATFORMS, "sycl", "metal", "mps")}
_KNOWN_PLATFORMS = ("cpu", "tpu", "gpu", *_ALIASES["gpu"])
_NEED_A_PLUGIN = {
    "vulkan": "Vulkan",
    "opencl": "OpenCL",
    "directml": "DirectML",
    "webgpu": "WebGPU",
}

_lock = threading.Lock()
failed_backends: dict[str, str] = {}  # Why each skipped backend did not start.


@dataclass(frozen=True)
class DeviceInfo:
    """A snapshot of one device. A figure that its platform does not report is None.

    Attributes:
        platform: its backend, in lower case: "cpu", "cuda", "rocm", "tpu", or a plugin's name.
        id: unique within the platform, across all processes.
        name: such as "NVIDIA H100 80GB HBM3".
        compute_capability: such as "9.0", or "gfx942" on ROCm.
        process_index: the process that it belongs to.
        total_bytes: the device's memory, or for a CPU the host's. Not the allocator's limit.
        free_bytes: how much more this process can allocate there.
        utilization: the fraction of recent time in which any process ran a kernel on it, 0 to 1.
        device: the device itself.
    """

    platform: str
    id: int
    name: str
    compute_capability: str | None
    process_index: int
    total_bytes: int | None
    free_bytes: int | None
    utilization: float | None
    device: jax.Device = field(repr=False)


def list_devices(platform: str | None = None) -> list[DeviceInfo]:
    """The devices of every backend and every process, accelerators first.

    A plugin that fails to start is left out with a warning.

    Args:
        platform: list only this one, such as "cuda", or "gpu" for any vendor's.
    """
    return _filter_by_platform("list_devices", _all_devices(), platform)


def select_device(
    platform: str | None = None, device_id: int | None = None, *, min_free_bytes: float = 0
) -> jax.Device:
    """Pick this process's accelerator with the most free memory, or else its CPU.

    Args:
        platform: consider only this one, such as "cuda", or "gpu" for any vendor's.
        device_id: consider only devices with this id.
        min_free_bytes: consider only devices that are known to have this much free.

    Raises:
        RuntimeError: if no device qualifies. The message lists those that were found.
    """
    least = _checks.byte_count("select_device", "min_free_bytes", min_free_bytes)
    if device_id is not None:
        device_id = _checks.integer("select_device", "device_id", device_id, least=0)
    found = _all_devices()
    matches = [
        info
        for info in _filter_by_platform("select_device", found, platform)
        if is_local(info.device) and device_id in (None, info.id)
        if (info.free_bytes or 0) >= least
    ]
    if not matches:
        wanted = {"platform": platform, "device_id": device_id, "min_free_bytes": least or None}
        asked = ", ".join(
            f"{name}={value!r}" for name, value in wanted.items() if value is not None
        )
        raise RuntimeError(
            f"select_device: no device of this process has {asked}. {_inventory(found)}"
        )
    return max(matches, key=preference).device


def preference(info: DeviceInfo) -> tuple[bool, int, float]:
    """A sort key, highest for the best device: an accelerator, most free memory, least busy."""
    return info.platform != "cpu", info.free_bytes or 0, -(info.utilization or 0)


def _all_devices() -> list[DeviceInfo]:
    clients = sorted(start_backends().items(), key=lambda item: item[0] == "cpu")
    host_memory = memory.host_memory()  # Read once, so that all CPU devices report the same.
    return [
        _describe(device, platform, host_memory)
        for platform, client in clients
        for device in client.devices()
    ]


def _describe(
    device: jax.Device, platform: str, host_memory: tuple[int | None, int | None]
) -> DeviceInfo:
    card = nvidia.Card()
    if platform == "cuda" and is_local(device):
        card = nvidia.card(device.local_hardware_id)
    stats = memory.memory_stats(device)
    total, free = card.total_bytes, memory.allocatable_bytes(stats, card.free_bytes)
    if platform == "cpu" and is_local(device):
        total, free = host_memory
    # Despite its name, XLA's GPU client sets this attribute to the GPU's whole memory.
    if platform in GPU_PLATFORMS and getattr(device, "device_memory_bytes_limit", 0) > 0:
        total = device.device_memory_bytes_limit
    capability = getattr(device, "compute_capability", None)
    return DeviceInfo(
        platform=platform,
        id=device.id,
        name=device.device_kind,
        compute_capability=None if capability in (None, "", "unknown") else str(capability),
        process_index=device.process_index,
        total_bytes=total,
        free_bytes=free,
        utilization=card.utilization,
        device=device,
    )


def _filter_by_platform(
    function: str, found: list[DeviceInfo], platform: str | None
) -> list[DeviceInfo]:
    if platform is None:
        return found
    if not isinstance(platform, str):
        rule = 'be a name, such as "cuda", or None'
        raise TypeError(_checks.message(function, "platform", f"is {platform!r}", rule))
    name = platform.lower()
    matches = [info for info in found if info.platform in _ALIASES.get(name, (name,))]
    if matches or name in _KNOWN_PLATFORMS or name in failed_backends:
        return matches
    rule = f"be one of {_KNOWN_PLATFORMS} or the name of a plugin that is installed"
    fix = _inventory(found)
    if name in _NEED_A_PLUGIN:
        rule = "be a backend that is running"
        fix = f"JAX supports {_NEED_A_PLUGIN[name]} only through a PJRT plugin. {fix}"
    raise ValueError(_checks.message(function, "platform", f"is {platform!r}", rule, fix))


def _inventory(found: list[DeviceInfo]) -> str:
    """The devices that were found, and why there are no others, for an error message."""
    local = [info for info in found if is_local(info.device)]
    lines = [
        f"{info.platform}:{info.id} ({info.name}), free memory {format_bytes(info.free_bytes)}"
        for info in local
    ]
    if len(found) > len(local):
        lines.append(f"{len(found) - len(local)} of other processes")
    lines += [f"{name} did not start: {why}" for name, why in failed_backends.items()]
    if jax.config.jax_platforms:
        lines.append(f"no others, since JAX_PLATFORMS is {jax.config.jax_platforms!r}")
    return "\n  ".join(["Found:", *lines])


# Starting the backends, so that one that fails does not stop the others


def start_backends() -> dict[str, Any]:
    """The client of each backend that started, by its lower-case name: "cpu", "cuda", "metal"."""
    with _lock:
        failed_before = set(failed_backends)
        platforms = jax.config.jax_platforms
        try:
            clients = _start_skipping_failures()
        finally:
            if jax.config.jax_platforms != platforms:
                jax.config.update("jax_platforms", platforms)
    for name in sorted(failed_backends.keys() - failed_before):
        message = f"JAX's {name} backend did not start, and is left out: {failed_backends[name]}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return {name.lower(): client for name, client in clients.items()}


def _start_skipping_failures() -> dict[str, Any]:
    """JAX stops at the first plugin that fails, so retry without that plugin until none fails."""
    skipped: set[str] = set()
    while True:
        try:
            return backend.backends()
        except AssertionError:  # JAX skips CUDA if there is no GPU, and then has no backend left.
            raise RuntimeError(
                f"JAX_PLATFORMS is {jax.config.jax_platforms!r}, but this machine has no such "
                "device. Unset it to use the devices that it has."
            ) from None
        except RuntimeError as error:
            failure = _jax_compat.failed_backend(error)
            # A multi-process job cannot retry: its processes exchange device lists only once.
            if not failure or failure[0] in skipped or jax.distributed.is_initialized():
                raise
            name, reason = failure
            if not _skip_backend(name, reason):
                raise
        skipped.add(name)
        failed_backends[name.lower()] = reason
        backend.clear_backends()  # Safe: no backend had started, so there are no arrays to lose.


def _skip_backend(name: str, reason: str) -> bool:
    """Make the next start skip this backend. False if that would leave none."""
    if not jax.config.jax_platforms:
        if name != "cpu":
            _jax_compat.disable_backend(name, reason)
        return name != "cpu"
    platforms = jax.config.jax_platforms.split(",")
    expanded = (each for one in platforms for each in (GPU_PLATFORMS if one == "gpu" else [one]))
    others = [each for each in expanded if each != name]
    if others:
        jax.config.update("jax_platforms", ",".join(others))
    return bool(others)
