"""Kernels that reduce each row to a few statistics, then compute each output from them.

`softmax.py`, `softmax_backward.py` and `norm_backward.py` are the entry points. Each is a
`RowProgram` from `plan.py`, which `kernel.py` runs on the tiles of `tile.py`.
"""
