"""What a trial runs attention on. It cannot see the caller's lengths or segments."""

import jax
import jax.numpy as jnp

from jaxops.dispatch import Operands
from jaxops.ops.attention import forms
from jaxops.ops.attention.fused import FlatCall
from jaxops.ops.attention.problem import INPUTS, AttentionOptions, lengths_of

_SEGMENTS = 3


def plausible(options: AttentionOptions, operands: Operands) -> Operands:
    """Noise, with most of each sequence in use and saved results that belong to the inputs."""
    queries, keys = lengths_of(operands)
    constants = {
        "query_offset": max(keys - queries, 0),
        "query_lengths": queries - queries // 8,
        "key_lengths": keys - keys // 8,
    }
    operands = operands | {
        name: jnp.full_like(operands[name], value)
        for name, value in constants.items()
        if name in operands
    }
    for name in {"query_segments", "key_segments"} & operands.keys():
        shape = operands[name].shape
        index = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        operands[name] = index * _SEGMENTS // shape[-1]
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
    output, residual = forms.forward(options, **call.operands)
    return {
        "output": call.restored(output, "query"),
        "residual": call.restored(residual, "residual"),
    }


def tolerance(options: AttentionOptions) -> float:
    """A trial measures error against an array's spread, and in attention rows differ widely.

    A query that sees few keys has a large output, and so a large rounding error in bfloat16,
    beside the many that average over thousands. A wrong mask or weight is off by 1 or more.
    """
    return 0.15
