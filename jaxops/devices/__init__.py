"""Finding devices, picking one, and running work across them."""

from jaxops.devices.configuration import configure
from jaxops.devices.discovery import DeviceInfo, list_devices, select_device
from jaxops.devices.memory import MemoryStats, memory_stats

__all__ = [
    "DeviceInfo",
    "MemoryStats",
    "configure",
    "list_devices",
    "memory_stats",
    "select_device",
]
