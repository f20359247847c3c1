"""The modules of `pallas_kernels`, as the dispatcher wants them."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from jaxops.dispatch import Kernel, Results
from pallas_kernels import H100, Gpu


def mosaic_kernel(module: ModuleType, adapt: Callable[..., Results]) -> Kernel:
    """The "pallas" implementation of an op. `adapt` calls `launch` as it would `module.run`."""

    def for_device(query: Callable[..., Any]) -> Callable[..., Any]:
        # The interpreter stands in for an H100, and Mosaic assumes one when it sees no card.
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
