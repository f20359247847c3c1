"""FlashAttention for Hopper.

`forward.py` and `backward.py` are the entry points, and `plan.py` chooses their configurations.
`kernels.py` has the arithmetic, `pipeline.py` the warp-specialised pipeline that runs it, and
`sweep.py` the tiles that each thread block visits. `score_operands.py` brings in biases and masks.
`decoding.py` and `hidden_values.py` have what attending to a KV cache needs.
"""
