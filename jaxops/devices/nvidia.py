"""What NVIDIA's driver knows and JAX does not: how much other processes use of a card."""

import contextlib
import ctypes
import functools
import importlib
import uuid
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Card:
    """Figures for all processes together. `utilization` is from 0 to 1."""

    total_bytes: int | None = None
    free_bytes: int | None = None
    utilization: float | None = None


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None without a driver. This starts no card."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)) or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10


def card(ordinal: int | None) -> Card:
    """The figures of CUDA's device `ordinal`, as far as the package nvidia-ml-py gives them."""
    nvml = _nvml()
    if nvml is None or ordinal is None or (name := _uuid(ordinal)) is None:
        return Card()
    total = free = utilization = None
    with contextlib.suppress(nvml.NVMLError):
        handle = nvml.nvmlDeviceGetHandleByUUID(name)
        with contextlib.suppress(nvml.NVMLError):  # A card that shares the host's has no figure.
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            total, free = memory.total, memory.free
        utilization = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    return Card(total, free, utilization)


def _uuid(ordinal: int) -> str | None:
    """NVML numbers the cards in another order than CUDA, and ignores CUDA_VISIBLE_DEVICES."""
    driver, device, raw = _driver(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), ordinal):
        return None
    # The second version names a MIG instance, which then matches no card, rather than its parent.
    return None if driver.cuDeviceGetUuid_v2(raw, device) else f"GPU-{uuid.UUID(bytes=raw.raw)}"


@functools.cache
def _driver() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def _nvml() -> Any:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return None
    return nvml
