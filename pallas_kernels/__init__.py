"""Mosaic GPU kernels: arrays in, arrays out. Not public API.

Each kernel is a module (`softmax`, `softmax_backward`, `norm_backward`, `linear`, `norm_linear`,
`attention`, `attention_backward`) with three functions that take the same operands and options:

- `why_unsupported(..., gpu)` gives the reason that the kernel cannot take the call, or None;
- `candidates(..., gpu)` gives the configurations worth timing, best guess first;
- `run(..., config, interpret)` launches one of them.

The first two read only shapes and dtypes. Only `run` imports Mosaic, so that importing these
modules is cheap, and safe on a JAX too old for the kernels.
"""

from pallas_kernels.support import H100, Gpu

# Part of the key of a cached trial: raise it whenever a schedule or a list of candidates changes.
KERNEL_VERSION = 3

__all__ = ["H100", "KERNEL_VERSION", "Gpu"]
