"""The ops. One that has a kernel of its own is a folder with these files:

- `api.py`: the public functions and their argument checks.
- `op.py`: the `dispatch.Op`s, with their signatures, derivatives and autotuning samples.
- `xla.py`: the implementation in plain JAX.
- `pallas.py`: the adapters to the kernels in `pallas_kernels`.
- `cases.py`: the cases that `jaxops check` runs.
- `masked_fill.py`: the variant that only `fuse` uses, if the op has one.
"""
