"""`configure`: JAX's scattered device settings, checked, in one call."""

import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from jaxops.devices import arguments, discovery

_FRACTION, _OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def configure(
    *,
    memory_fraction: float | None = None,
    preallocate: bool | None = None,
    visible_devices: Sequence[int] | None = None,
    cpu_devices: int | None = None,
    matmul_precision: str | None = None,
    compilation_cache_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Set up JAX for this process. None leaves a setting alone, and an error changes nothing.

    The first four are read when JAX starts its backends, which the first array does.

    Args:
        memory_fraction: the share of each GPU's memory that JAX may take, above 0 and up to 1.
        preallocate: True takes that share at the start; False grows into it as needed.
        visible_devices: the GPUs to use, numbered within what `CUDA_VISIBLE_DEVICES` leaves.
        cpu_devices: how many devices the CPU appears as.
        matmul_precision: for float32 products and convolutions. "highest" keeps all their bits, and
            "tensorfloat32" allows tensor cores. Any value of `jax.default_matmul_precision` will
            do.
        compilation_cache_dir: a folder in which compiled programs are kept between runs.

    Raises:
        RuntimeError: if the backends have started, and the call would change what they read.
    """
    at_start: dict[str, Any] = {}
    if memory_fraction is not None:
        at_start["memory_fraction"] = _fraction(memory_fraction)
    if preallocate is not None:
        at_start["preallocate"] = arguments.flag("configure", "preallocate", preallocate)
    if visible_devices is not None:
        at_start["visible_devices"] = _device_list(visible_devices)
    if cpu_devices is not None:
        at_start["cpu_devices"] = arguments.count("configure", "cpu_devices", cpu_devices, 1)
    if matmul_precision is not None:
        _check_precision(matmul_precision)
    if at_start and _backends_have_started():
        _check_unchanged(at_start)
        at_start = {}

    if compilation_cache_dir is not None:  # First, since making the folder may fail.
        compilation_cache.set_cache_dir(_cache_folder(compilation_cache_dir))
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()  # JAX opens its cache once, and would keep to the old one.
    if matmul_precision is not None:
        jax.config.update("jax_default_matmul_precision", matmul_precision)
    if "memory_fraction" in at_start:
        os.environ.pop(_OLD_FRACTION, None)  # The GPU plugins refuse to start if both are set.
        os.environ[_FRACTION] = str(at_start["memory_fraction"])
    if "preallocate" in at_start:
        os.environ[_PREALLOCATE] = str(at_start["preallocate"]).lower()
    if "visible_devices" in at_start:
        for option in {f"jax_{name}_visible_devices" for name in discovery.GPU_PLATFORMS}:
            if option in jax.config.values:
                jax.config.update(option, at_start["visible_devices"])
    if "cpu_devices" in at_start:
        jax.config.update("jax_num_cpu_devices", at_start["cpu_devices"])


def _backends_have_started() -> bool:
    """JAX does not say, but from then on it refuses a new number of CPU devices."""
    before = jax.config.jax_num_cpu_devices
    try:
        jax.config.update("jax_num_cpu_devices", 2 if before == 1 else 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", before)
    return False


def _check_unchanged(wanted: dict[str, Any]) -> None:
    """Repeating what is in force is harmless, as when a notebook's cell runs twice."""
    fraction = os.environ.get(_FRACTION) or os.environ.get(_OLD_FRACTION)
    cpu = discovery.started().get("cpu")
    in_force = {
        "memory_fraction": float(fraction) if fraction else None,
        "preallocate": os.environ.get(_PREALLOCATE) not in ("false", "False", "0"),
        "visible_devices": jax.config.values["jax_cuda_visible_devices"],
        "cpu_devices": cpu and cpu.local_device_count(),
    }
    if late := [f"`{name}`" for name, value in wanted.items() if value != in_force[name]]:
        raise RuntimeError(
            f"configure: it is too late to set {' and '.join(late)}, since JAX has started its "
            "backends. Call configure before anything makes an array or asks for a device."
        )


def _fraction(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"configure: `memory_fraction` is {value!r}, but must be a number.")
    if not 0 < float(value) <= 1:
        raise ValueError(
            f"configure: `memory_fraction` is {value}, but must be above 0 and at most 1, "
            "such as 0.9 for 90%."
        )
    return float(value)


def _device_list(value: Any) -> str:
    if isinstance(value, str | bytes) or not (isinstance(value, Sequence) or np.ndim(value) == 1):
        raise TypeError(
            f"configure: `visible_devices` is {value!r}, but must be a list, such as [0, 1]."
        )
    ids = [arguments.count("configure", f"visible_devices[{i}]", v, 0) for i, v in enumerate(value)]
    if not ids or len(set(ids)) < len(ids):
        raise ValueError(
            f"configure: `visible_devices` is {ids}, but must name at least one GPU, and each only "
            "once. To use none, set JAX_PLATFORMS=cpu."
        )
    return ",".join(map(str, ids))


def _check_precision(value: Any) -> None:
    try:
        with jax.default_matmul_precision(value):
            pass
    except (ValueError, TypeError):
        raise ValueError(
            f'configure: `matmul_precision` is {value!r}, but must be "default", "tensorfloat32", '
            '"highest" or another name that jax.default_matmul_precision takes.'
        ) from None


def _cache_folder(value: Any) -> str:
    """Made now: JAX would only warn that it cannot, at the first compilation."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise TypeError(f"configure: `compilation_cache_dir` is {value!r}, but must be a path.")
    if "://" in str(value):
        return str(value)
    folder = Path(value).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"configure: `compilation_cache_dir` is {str(value)!r}, but must be a folder, and none "
            f"can be made there: {error.strerror}."
        ) from None
    return str(folder)
