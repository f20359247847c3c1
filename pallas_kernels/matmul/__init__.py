"""The matmul behind the entry modules `linear`, `norm_linear` and `gated_linear`.

`problem.py` describes a call, `plan.py` picks tile sizes, and `kernel.py` launches the blocks. All
GPUs share the order of the tiles (`block.py`), the norm and tf32 rounding (`prologue.py`), split K
(`cluster.py`) and the epilogue. Each tensor-core instruction has a main loop of its own:

- `mma.py`, for Ampere, Ada and RTX 50: every warpgroup copies with `cp.async`, and multiplies.
- `wgmma.py`, for Hopper: a producer warpgroup copies with TMA, and one or two consumers multiply.
- `tcgen05.py`, for a B200: the same producer, a warpgroup that multiplies and one for the epilogue.

Terms used throughout, for `x[M, K] @ weight[K, N]`:

- tile: the `[tile_rows, columns]` part of the output that a block computes in one pass over K.
- product: a tile's float32 sums. A gated call has two weights, and so a product that is twice as
  wide as its tile: the gate's columns, then those of the up projection.
- run: adjacent tiles in a row, which one block computes with one set of row statistics.
- band: a group of rows of tiles, which are visited together for L2 reuse (Triton's `GROUP_M`).
- panel: 128 bytes along K, the width of a swizzled row in shared memory.
- stage: the panels of `x` and each weight for one step of the loop over K.
- share: the steps that one block takes, when several blocks split a tile's K.
- position: a stage's number, counted from the start of the kernel. Its slot is the shared-memory
  buffer that it uses: `position % stages`.
- strip: the columns of a weight that one copy and one tensor-core instruction cover.
- slab: the columns of a tile that the epilogue handles at once (CUTLASS's epilogue subtile).
"""
