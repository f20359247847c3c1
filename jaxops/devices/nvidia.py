"""What NVIDIA's driver knows and JAX does not: a GPU's overall usage, and why JAX finds no GPU."""

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import jax
import jaxlib

_ROOT = Path("/")
_PCI_VENDOR, _PCI_DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Card:
    """One GPU's usage by all processes together. `utilization` is from 0 to 1."""

    total_bytes: int | None = None
    free_bytes: int | None = None
    utilization: float | None = None


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None without a driver. Initializes no GPU."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)) or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10


def has_card() -> bool:
    """Whether Linux shows an NVIDIA GPU, with or without a driver. Initializes no GPU."""
    if any(_ROOT.glob("dev/nvidia[0-9]*")):
        return True
    if (_ROOT / "dev/dxg").exists() and driver_cuda_version():  # WSL.
        return True
    for device in _ROOT.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _PCI_VENDOR and kind.startswith(_PCI_DISPLAY_CLASS):
                return True
    return False


def why_jax_has_no_gpu() -> str | None:
    """The likeliest cause and its fix, or None where there is neither a card nor a driver."""
    if (driver := driver_cuda_version()) is None:
        advice = "Install NVIDIA's driver, or in Docker pass `--gpus all`."
        return f"There is an NVIDIA card, but no libcuda.so.1. {advice}" if has_card() else None
    return "There is an NVIDIA driver, for CUDA {}.{}, but {}".format(*driver, _cause(driver[0]))


def _cause(driver: int) -> str:
    """Why JAX finds no GPU under a driver for this major version of CUDA."""
    if driver < 12:
        return "JAX needs CUDA 12 or later. Update the driver."
    # Unpinned, so that pip can pick a JAX release that has a plugin. The newest may not.
    install = f'pip install "jaxops[{"cuda12" if driver == 12 else "cuda"}]"'
    plugins = installed(r"jax.cuda\d+.(plugin|pjrt)")
    if not plugins:
        return f"JAX has no CUDA plugin. Install it:\n  {install}"
    platforms = jax.config.jax_platforms
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return f"JAX_PLATFORMS is {platforms!r}. Unset it to use the GPU."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides every card. Unset it."

    reinstall = f"Replace it:\n  pip uninstall {' '.join(plugins)}\n  {install}"
    built_for = {int(re.findall(r"\d+", name)[0]) for name in plugins}
    if max(built_for) > driver:
        return f"JAX's plugin is for CUDA {max(built_for)}, which needs a newer one. {reinstall}"
    if len(built_for) > 1:
        return f"JAX has plugins for several versions of CUDA, and can load only one. {reinstall}"
    for name, version in plugins.items():
        if version != jaxlib.__version__:
            return f"{name} is {version} and jaxlib is {jaxlib.__version__}. {reinstall}"
    if visible is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}. Check that `nvidia-smi -L` lists that card."
    return (
        "JAX's plugin found no GPU. Check that nvidia-smi lists one, that LD_LIBRARY_PATH holds no "
        f"other CUDA, and that CUDA's libraries are installed:\n  {install}"
    )


def installed(pattern: str) -> dict[str, str]:
    """The versions of the packages whose names match."""
    packages = importlib.metadata.distributions()
    found = {each.name: each.version for each in packages if re.fullmatch(pattern, each.name or "")}
    return dict(sorted(found.items()))


def card(ordinal: int | None) -> Card:
    """The usage of CUDA's device `ordinal`, from NVML. All None without nvidia-ml-py."""
    nvml = _nvml()
    if nvml is None or ordinal is None or (identifier := _uuid(ordinal)) is None:
        return Card()
    total = free = utilization = None
    with contextlib.suppress(nvml.NVMLError):
        try:
            handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{identifier}")
        except nvml.NVMLError:  # CUDA does not say whether the device is a MIG instance.
            handle = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{identifier}")
        with contextlib.suppress(nvml.NVMLError):  # Raised by a GPU that shares the host's memory.
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            total, free = memory.total, memory.free
        utilization = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    return Card(total, free, utilization)


def _uuid(ordinal: int) -> uuid.UUID | None:
    """NVML numbers the cards in another order than CUDA, and ignores CUDA_VISIBLE_DEVICES."""
    driver, device, raw = _driver(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), ordinal):
        return None
    # For a MIG instance `_v2` gives its own UUID, so its parent's usage is not taken for its own.
    return None if driver.cuDeviceGetUuid_v2(raw, device) else uuid.UUID(bytes=raw.raw)


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def _nvml() -> ModuleType | None:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return None
    return nvml
