"""What every kernel requires of the GPU, of JAX and of its operands."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

WARP = 32  # Threads.
WARPGROUP = 128  # Threads.
MAX_INDEX = 2**31 - 1  # Kernels index in int32, and this is the limit of the grid's first axis too.


class Shaped(Protocol):
    """An array, or anything that describes one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


Operand = Any  # An array when the kernel runs, and anything `Shaped` while it is planned.


@dataclass(frozen=True)
class Gpu:
    """The properties of a GPU that the choice of configurations depends on."""

    compute_capability: tuple[int, int]
    multiprocessors: int

    @classmethod
    def of(cls, device: Any) -> "Gpu":
        """Describe a CUDA device, real or compile-only."""
        major, minor = device.compute_capability.split(".")
        return cls((int(major), int(minor)), device.core_count)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may have."""
        kibibytes = {(8, 0): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
        return 1024 * kibibytes.get(self.compute_capability, 99)

    @property
    def has_clusters(self) -> bool:
        return self.compute_capability >= (9, 0)

    def __str__(self) -> str:
        return "compute capability {}.{}".format(*self.compute_capability)


H100 = Gpu((9, 0), 132)


def why_no_kernel(**floats: Shaped | None) -> str | None:
    """The reason, if any, that no kernel supports these floating-point operands."""
    if jax.__version_info__ < (0, 11, 2):
        return f"the kernels need JAX 0.11.2 or later, and this is {jax.__version__}"
    for name, operand in floats.items():
        if operand is None:
            continue
        if operand.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"{name} is {operand.dtype}, and the kernels take float32, bfloat16 and float16"
        if not all(isinstance(size, int) for size in operand.shape):
            return f"{name} has the symbolic shape {operand.shape}"
        if 0 in operand.shape:
            return f"{name} is empty: its shape is {operand.shape}"
    return None


def itemsize(operand: Shaped) -> int:
    return jnp.dtype(operand.dtype).itemsize


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two_below(value: int) -> int:
    """The greatest power of two that is at most `value`, and at least 1."""
    return 1 << max(value.bit_length() - 1, 0)


def power_of_two_above(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()
