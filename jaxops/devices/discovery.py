"""Starting JAX's backends, listing their devices, and picking one."""

import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import backend

from jaxops import _jax_compat
from jaxops.devices import arguments, memory, nvidia
from jaxops.devices.memory import allocatable_bytes, format_bytes, is_local, memory_stats

GPU_PLATFORMS = ("cuda", "rocm", "oneapi")

_lock = threading.Lock()
failures: dict[str, str] = {}  # Why each backend that was left out did not start.


def started() -> dict[str, Any]:
    """Each backend that runs, by its name in lower case: "cpu", "cuda", "metal"."""
    with _lock:
        known = set(failures)
        named = jax.config.jax_platforms
        try:
            clients = _start()
        finally:
            if jax.config.jax_platforms != named:
                jax.config.update("jax_platforms", named)
    for name in sorted(failures.keys() - known):
        message = f"JAX's {name} backend did not start, and is left out: {failures[name]}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return {name.lower(): client for name, client in clients.items()}


def _start() -> dict[str, Any]:
    """JAX stops at the first plugin that fails, so start again without it until none does."""
    left_out: set[str] = set()
    while True:
        try:
            return backend.backends()
        except AssertionError:  # JAX skips CUDA where there is no card, then finds itself empty.
            raise RuntimeError(
                f"JAX_PLATFORMS is {jax.config.jax_platforms!r}, but this machine has no such "
                "device. Unset it to use what there is."
            ) from None
        except RuntimeError as error:
            failure = _jax_compat.failed_backend(error)
            # The processes of a job exchange their devices only once.
            if not failure or failure[0] in left_out or jax.distributed.is_initialized():
                raise
            name, reason = failure
            if not _leave_out(name, reason):
                raise
        left_out.add(name)
        failures[name.lower()] = reason
        backend.clear_backends()  # Nothing is lost: until now there was no device to hold it.


def _leave_out(name: str, reason: str) -> bool:
    """Make the next start skip this backend. False if that would leave none."""
    if not jax.config.jax_platforms:
        if name != "cpu":
            _jax_compat.disable_backend(name, reason)
        return name != "cpu"
    named = jax.config.jax_platforms.split(",")
    spelled_out = (each for one in named for each in (GPU_PLATFORMS if one == "gpu" else [one]))
    others = [each for each in spelled_out if each != name]
    if others:
        jax.config.update("jax_platforms", ",".join(others))
    return bool(others)


_ALIASES = {"gpu": (*GPU_PLATFORMS, "sycl", "metal", "mps")}
_KNOWN = ("cpu", "tpu", "gpu", *_ALIASES["gpu"])
_ONLY_BY_PLUGIN = {
    "vulkan": "Vulkan",
    "opencl": "OpenCL",
    "directml": "DirectML",
    "webgpu": "WebGPU",
}


@dataclass(frozen=True)
class DeviceInfo:
    """One device at one moment. A figure that its platform does not give is None.

    Attributes:
        platform: its backend, in lower case: "cpu", "cuda", "rocm", "tpu", or a plugin's name.
        id: unique within the platform, across all processes.
        name: such as "NVIDIA H100 80GB HBM3".
        compute_capability: such as "9.0", or "gfx942" on ROCm.
        process_index: the process that it belongs to.
        total_bytes: the size of the card, or of the host's memory. Not the allocator's limit.
        free_bytes: how much more this process can allocate there.
        utilization: the share of recent time in which any process ran a kernel on it, from 0 to 1.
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
    return _on_platform("list_devices", _every_device(), platform)


def select_device(
    platform: str | None = None, device_id: int | None = None, *, min_free_bytes: int = 0
) -> jax.Device:
    """This process's accelerator with the most free memory, or else its CPU.

    Args:
        platform: take only this one, such as "cuda", or "gpu" for any vendor's.
        device_id: take only a device with this id.
        min_free_bytes: take only a device that is known to have this much free.

    Raises:
        RuntimeError: if no device qualifies. The message lists those that were found.
    """
    least = arguments.byte_count("select_device", "min_free_bytes", min_free_bytes, 0)
    if device_id is not None:
        device_id = arguments.count("select_device", "device_id", device_id, 0)
    found = _every_device()
    matches = [
        info
        for info in _on_platform("select_device", found, platform)
        if is_local(info.device) and device_id in (None, info.id)
        if (info.free_bytes or 0) >= least
    ]
    if not matches:
        wishes = {"platform": platform, "device_id": device_id, "min_free_bytes": least or None}
        asked = ", ".join(f"{name}={wish!r}" for name, wish in wishes.items() if wish is not None)
        raise RuntimeError(
            f"select_device: no device of this process has {asked}. {_inventory(found)}"
        )
    return max(matches, key=preference).device


def preference(info: DeviceInfo) -> tuple[bool, int, float]:
    """Greater is better. Of two that have as much free, the less busy one wins."""
    return info.platform != "cpu", info.free_bytes or 0, -(info.utilization or 0)


def _every_device() -> list[DeviceInfo]:
    clients = sorted(started().items(), key=lambda item: item[0] == "cpu")
    host_memory = memory.memory()  # Once, so that CPU devices tie.
    return [
        _describe(device, platform, host_memory)
        for platform, client in clients
        for device in client.devices()
    ]


def _describe(device: Any, platform: str, host_memory: tuple[int | None, int | None]) -> DeviceInfo:
    card = nvidia.Card()
    if platform == "cuda" and is_local(device):
        card = nvidia.card(device.local_hardware_id)
    total, free = card.total_bytes, allocatable_bytes(memory_stats(device), card.free_bytes)
    if platform == "cpu" and is_local(device):
        total, free = host_memory
    # Despite its name, XLA's GPU client fills this attribute with the size of the card.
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


def _on_platform(function: str, found: list[DeviceInfo], platform: Any) -> list[DeviceInfo]:
    if platform is None:
        return found
    if not isinstance(platform, str):
        raise TypeError(
            f'{function}: `platform` is {platform!r}, but must be a name, such as "cuda", or None.'
        )
    name = platform.lower()
    matches = [info for info in found if info.platform in _ALIASES.get(name, (name,))]
    if matches or name in _KNOWN or name in failures:
        return matches
    if name in _ONLY_BY_PLUGIN:
        raise ValueError(
            f"{function}: JAX reaches {_ONLY_BY_PLUGIN[name]} only through a PJRT plugin, and none "
            f"of that name is running. {_inventory(found)}"
        )
    raise ValueError(
        f"{function}: `platform` is {platform!r}, but must be one of {_KNOWN} or the name of a "
        f"plugin that is installed. {_inventory(found)}"
    )


def _inventory(found: list[DeviceInfo]) -> str:
    local = [info for info in found if is_local(info.device)]
    lines = [
        f"{info.platform}:{info.id} ({info.name}), free memory {format_bytes(info.free_bytes)}"
        for info in local
    ]
    if len(found) > len(local):
        lines.append(f"{len(found) - len(local)} of other processes")
    lines += [f"{name} did not start: {why}" for name, why in failures.items()]
    if jax.config.jax_platforms:
        lines.append(f"no others, since JAX_PLATFORMS is {jax.config.jax_platforms!r}")
    return "\n  ".join(["Found:", *lines])
