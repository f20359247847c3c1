"""What the ops' XLA implementations need to know about this machine's processor."""

import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np


def product_dtype(dtype: np.dtype) -> np.dtype:
    """The fastest dtype that holds these factors. Emulated bfloat16 is half as fast as float32."""
    return np.dtype(np.float32) if dtype == jnp.bfloat16 and not _multiplies_bfloat16() else dtype


@functools.cache
def _multiplies_bfloat16() -> bool:
    """Linux lists `avx512_bf16` or `amx_bf16` for x86, and `bf16` for Arm."""
    features = Path("/proc/cpuinfo")
    return features.exists() and b"bf16" in features.read_bytes()
