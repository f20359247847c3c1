"""Wrap an entry module of `pallas_kernels` as a `dispatch.Kernel`."""

from collections.abc import Callable
from types import ModuleType
from typing import Literal, TypeVar

from jaxops.dispatch import Kernel, Results
from pallas_kernels import H100, Gpu

T = TypeVar("T")

# What `implementation` may be in an op whose only kernel is a Mosaic one.
XlaOrPallas = Literal["xla", "pallas", "interpret"]


def mosaic_kernel(module: ModuleType, adapt: Callable[..., Results]) -> Kernel:
    """The "pallas" implementation of an op. `adapt` calls `launch` as it would `module.run`."""

    def for_device(query: Callable[..., T]) -> Callable[..., T]:
        # With no device, plan for an H100: that is what the interpreter and Mosaic assume.
        return lambda device, *args, **kwargs: query(
            *args, **kwargs, gpu=H100 if device is None else Gpu.of(device)
        )

    return Kernel(
        name="pallas",
        platform="cuda",
        version=module.VERSION,
        adapt=adapt,
        why_unsupported=for_device(module.why_unsupported),
        candidates=for_device(module.candidates),
        run=module.run,
    )
