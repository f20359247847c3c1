"""Finding devices, picking one, and running work across them."""

from jaxops.devices.configure import configure
from jaxops.devices.discovery import DeviceInfo, list_devices, select_device
from jaxops.devices.memory import MemoryStats, memory_stats
from jaxops.devices.parallel import data_parallel
from jaxops.devices.run_batched.api import run_batched

__all__ = [
    "DeviceInfo",
    "MemoryStats",
    "configure",
    "data_parallel",
    "list_devices",
    "memory_stats",
    "run_batched",
    "select_device",
]
