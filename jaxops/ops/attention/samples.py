"""What a trial runs attention on. It cannot see the caller's lengths or segments."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.dispatch import Operands, Results, sample_mask
from jaxops.ops.attention import xla
from jaxops.ops.attention.layouts import FlatCall
from jaxops.ops.attention.options import INPUTS, AttentionOptions, lengths_of

# Packed sequences, the last of them padding. The ids differ only in bits that a narrow type drops.
_SEGMENT_IDS = (5, 5 + 2**8, 5 + 2**16, -1)
_SEGMENT_ENDS = (0.3, 0.55, 0.9)


def plausible(options: AttentionOptions, key: jax.Array, operands: Operands) -> Operands:
    """Noise, with most of each sequence in use and saved results that belong to the inputs.

    Lengths and offsets differ between rows, so that a kernel must read each row's own.
    """
    queries, keys = lengths_of(operands)
    least_offset = max(keys - queries - keys // 8, 1)
    ranges = {
        "query_offset": (least_offset, least_offset + keys // 8),
        "query_lengths": (queries - queries // 4, queries - queries // 16),
        "key_lengths": (keys - keys // 4, keys - keys // 16),
    }
    operands = dict(operands)
    for at, (name, each) in enumerate(operands.items()):
        own_key = jax.random.fold_in(key, at)
        if name in ranges:
            least, most = ranges[name]
            operands[name] = jax.random.randint(own_key, each.shape, least, most + 1, each.dtype)
        elif name == "mask":
            operands[name] = sample_mask(own_key, each)
        elif name.endswith("_segments"):
            length = each.shape[-1]
            ends = [math.ceil(end * length) for end in _SEGMENT_ENDS]
            ids = np.repeat(_SEGMENT_IDS, np.diff([0, *ends, length]))
            operands[name] = jnp.broadcast_to(ids.astype(each.dtype), each.shape)
    # The default scale keeps the logits of noise near 1. Any other is undone, for the same effect.
    spread = abs(options.scale) * operands["query"].shape[-1] ** 0.5
    operands["query"] /= max(spread, 1)
    return operands | _saved_results(options, operands) if "output" in operands else operands


def _saved_results(options: AttentionOptions, operands: Operands) -> Operands:
    leading = operands["output"].shape[:-4]
    inputs = {}
    for name in INPUTS.keys() & operands.keys():
        # Under `vmap` only the results are sure to have every mapped axis. Where an input has some
        # but not all, a trial cannot tell which, and these results may not fit the inputs. That
        # costs cuDNN, which recomputes them, its chance.
        x, rank = operands[name], len(INPUTS[name].split()) - 1
        own = x.shape[: x.ndim - rank]
        if len(own) != len(leading):
            x = x[(0,) * (len(own) - 1) + (None,) * (len(leading) - 1)]
        inputs[name] = x
    inputs["query"] = jnp.broadcast_to(inputs["query"], operands["output"].shape)
    call = FlatCall.of(options, inputs)
    output, residual = xla.forward(options, **call.operands)
    return {
        "output": call.restored(output, "query"),
        "residual": call.restored(residual, "residual"),
    }


def compared(results: Results) -> Results:
    """The output, and the sum that the residual is the logarithm of.

    The gradient's weights are divided by that sum, so it is its relative error that counts.
    """
    output, *residual = results
    return (output, *map(jnp.exp, residual))
