"""Ops as JAX primitives: choosing an implementation, autotuning and sharding. Not public API.

An op describes itself as an `Op` and calls `bind`; the rest happens when it is lowered.
"""

from jaxops.dispatch.autotuning.accuracy import sample_mask
from jaxops.dispatch.call import Call
from jaxops.dispatch.implementation import Implementation, requested, use_implementation
from jaxops.dispatch.op import Kernel, Op, Operands, Results, Signature
from jaxops.dispatch.primitive import bind, result_types, show_to_checkify
from jaxops.dispatch.sharding import align, align_labelled, broadcast_alike, vary_alike, vary_over

__all__ = [
    "Call",
    "Implementation",
    "Kernel",
    "Op",
    "Operands",
    "Results",
    "Signature",
    "align",
    "align_labelled",
    "bind",
    "broadcast_alike",
    "requested",
    "result_types",
    "sample_mask",
    "show_to_checkify",
    "use_implementation",
    "vary_alike",
    "vary_over",
]
