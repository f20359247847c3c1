"""The warp-specialised Hopper matmul behind the entry modules `linear` and `norm_linear`.

`plan.py` picks tile sizes, and `kernel.py` launches persistent blocks. In each block, a producer
warpgroup copies operands into shared memory with TMA. One or two consumer warpgroups run the
prologue (norm and tf32 rounding), `wgmma` and the epilogue.

Terms used throughout, for `x[M, K] @ weight[K, N]`:

- tile: the `[tile_rows, columns]` part of the output that a block computes in one pass over K.
- run: adjacent tiles in a row, which one block computes with one set of row statistics.
- band: a group of rows of tiles, which are visited together for L2 reuse (Triton's `GROUP_M`).
- panel: 128 bytes along K, the width of a swizzled row in shared memory.
- stage: the panels of `x` and the weight for one step of the loop over K.
- position: a stage's number, counted from the start of the kernel. Its slot is the shared-memory
  buffer that it uses: `position % stages`.
- strip: the columns of the weight that one TMA copy and one `wgmma` cover.
- slab: the columns of a tile that the epilogue handles at once (CUTLASS's epilogue subtile).
"""
