"""`configure`: JAX's device settings in one call, with checks."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from jaxops import _checks, _jax_compat
from jaxops.devices import discovery

_FRACTION, _OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"

# JAX's names for precisions, and its dot algorithms that take float32.
MatmulPrecision = Literal[
    "default", "high", "highest", "bfloat16", "tensorfloat32", "float32",
    "F16_F16_F16", "F16_F16_F32", "BF16_BF16_BF16", "BF16_BF16_F32",
    "BF16_BF16_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9",
    "TF32_TF32_F32", "TF32_TF32_F32_X3", "F32_F32_F32", "F64_F64_F64",
]  # fmt: skip


def configure(
    *,
    memory_fraction: float | None = None,
    preallocate: bool | None = None,
    visible_devices: Sequence[int] | None = None,
    cpu_devices: int | None = None,
    matmul_precision: MatmulPrecision | None = None,
    compilation_cache_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Set up JAX for this process. None leaves a setting alone, and a failed call changes nothing.

    JAX reads the first four when it starts its backends, at the first array or device query.

    Args:
        memory_fraction: the fraction of each GPU's memory that JAX may take, above 0 and up to 1.
            It is a hard cap: JAX's pool never grows past it, even if the GPU has room.
        preallocate: True allocates that memory at the start, and False as it is needed.
        visible_devices: the GPUs to use, as indices into `CUDA_VISIBLE_DEVICES` if that is set.
        cpu_devices: how many devices the CPU appears as.
        matmul_precision: for float32 matmuls and convolutions: "highest" for full precision,
            "tensorfloat32" to allow tensor cores, or another `jax.default_matmul_precision`.
        compilation_cache_dir: a folder in which compiled programs are kept between runs.

    Raises:
        RuntimeError: if the backends have started, and the call would change what they read.
    """
    startup: dict[str, object] = {}
    if memory_fraction is not None:
        startup["memory_fraction"] = _checks.number(
            "configure",
            "memory_fraction",
            memory_fraction,
            above=0,
            most=1,
            allow_bool=False,
            fix="For 90%, pass 0.9.",
        )
    if preallocate is not None:
        startup["preallocate"] = _checks.flag("configure", "preallocate", preallocate)
    if visible_devices is not None:
        startup["visible_devices"] = _check_visible_devices(visible_devices)
    if cpu_devices is not None:
        startup["cpu_devices"] = _checks.integer("configure", "cpu_devices", cpu_devices, least=1)
    if matmul_precision is not None:
        _check_precision(matmul_precision)
    if startup and _jax_compat.backends_have_started():
        _check_unchanged(startup)
        startup = {}

    if compilation_cache_dir is not None:  # First, since making the folder may fail.
        compilation_cache.set_cache_dir(_make_cache_folder(compilation_cache_dir))
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()  # Otherwise JAX keeps using the folder it opened first.
    if matmul_precision is not None:
        jax.config.update("jax_default_matmul_precision", matmul_precision)
    if "memory_fraction" in startup:
        os.environ.pop(_OLD_FRACTION, None)  # The GPU plugins refuse to start if both are set.
        os.environ[_FRACTION] = str(startup["memory_fraction"])
    if "preallocate" in startup:
        os.environ[_PREALLOCATE] = str(startup["preallocate"]).lower()
    if "visible_devices" in startup:
        for option in {f"jax_{name}_visible_devices" for name in discovery.GPU_PLATFORMS}:
            if option in jax.config.values:
                jax.config.update(option, startup["visible_devices"])
    if "cpu_devices" in startup:
        jax.config.update("jax_num_cpu_devices", startup["cpu_devices"])


def _check_unchanged(wanted: dict[str, object]) -> None:
    """Repeating the current settings is allowed, as when a notebook's cell runs twice."""
    fraction = os.environ.get(_FRACTION) or os.environ.get(_OLD_FRACTION)
    cpu = discovery.start_backends().get("cpu")
    current = {
        "memory_fraction": float(fraction) if fraction else None,
        "preallocate": os.environ.get(_PREALLOCATE) not in ("false", "False", "0"),
        "visible_devices": jax.config.values["jax_cuda_visible_devices"],
        "cpu_devices": cpu and cpu.local_device_count(),
    }
    if late := [f"`{name}`" for name, value in wanted.items() if value != current[name]]:
        raise RuntimeError(
            f"configure: it is too late to set {' and '.join(late)}, since JAX has started its "
            "backends. Call configure before anything makes an array or asks for a device."
        )


def _message(name: str, value: object, rule: str, fix: str = "") -> str:
    return _checks.message("configure", name, f"is {value!r}", rule, fix)


def _check_visible_devices(value: Sequence[int]) -> str:
    """The ids as JAX's option takes them, such as "0,1"."""
    if isinstance(value, str | bytes) or not (isinstance(value, Sequence) or np.ndim(value) == 1):
        raise TypeError(_message("visible_devices", value, "be a list, such as [0, 1]"))
    ids = [
        _checks.integer("configure", f"visible_devices[{index}]", each, least=0)
        for index, each in enumerate(value)
    ]
    if not ids or len(set(ids)) < len(ids):
        rule, fix = "name at least one GPU, and each only once", "For none, set JAX_PLATFORMS=cpu."
        raise ValueError(_message("visible_devices", ids, rule, fix))
    return ",".join(map(str, ids))


def _check_precision(value: str) -> None:
    try:
        with jax.default_matmul_precision(value):
            pass
    except (ValueError, TypeError):
        names = '"default", "tensorfloat32", "highest"'
        rule = f"be {names} or another name that jax.default_matmul_precision takes"
        raise ValueError(_message("matmul_precision", value, rule)) from None


def _make_cache_folder(value: object) -> str:
    """Create it now, so that a bad path raises. JAX would only warn, at the first compilation."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise TypeError(_message("compilation_cache_dir", value, "be a path"))
    if "://" in str(value):
        return str(value)
    folder = Path(value).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        rule = f"be a folder, and none can be created there: {error.strerror}"
        raise ValueError(_message("compilation_cache_dir", str(value), rule)) from None
    return str(folder)
