"""Starting JAX's backends so that one that fails does not take the others with it."""

import threading
import warnings
from typing import Any

import jax
from jax.extend import backend

from jaxops import _jax_compat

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
