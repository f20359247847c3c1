"""Mosaic GPU kernels: arrays in, arrays out. Not public API.

`rows/`, `matmul/` and `attention/` each hold a family of kernels that share their code.
A kernel's entry module, such as `rows/softmax.py`, has these four names. The functions all take the
same operands and options.

- `why_unsupported(..., gpu)` gives the reason that the kernel does not support the call, or None.
- `candidates(..., gpu)` gives the configurations worth timing, best guess first.
- `run(..., config, interpret)` launches one of them.
- `VERSION` is part of the autotuning cache's key. Raise it whenever the kernel's code changes.

The first two read only shapes and dtypes. Only `run` imports Mosaic, so that importing an entry
module is cheap, and safe on a JAX too old for the kernels.
"""

from pallas_kernels.support import H100, Gpu

__all__ = ["H100", "Gpu"]
